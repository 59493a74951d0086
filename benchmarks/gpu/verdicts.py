"""This module prints the GPU benchmark's metrics, and records failures and missed targets."""

from benchmarks.measure import Report


class Verdicts(Report):
    """A report that adds notes below each table, and collects failures and misses in `problems`.

    Table rows are printed immediately, and notes when the workload ends. Speed targets are only
    enforced if `judges_speed` is true.
    """

    def __init__(self, *, judges_speed: bool) -> None:
        super().__init__()
        self.problems: list[str] = []
        self._judges_speed, self._title = judges_speed, ""
        self._notes: list[str] = []

    def begin(self, title: str) -> None:
        """Starts a workload. Its title is prefixed to the problems that are recorded for it."""
        self._title = title

    def end(self) -> None:
        """Prints the workload's notes, without duplicates."""
        if self._notes:
            print("", *(f"- {note}" for note in dict.fromkeys(self._notes)), sep="\n", flush=True)
        self._notes.clear()

    def note(self, sentence: str) -> None:
        """Adds a note to print when the workload ends."""
        self._notes.append(sentence)

    def fail(self, sentence: str) -> None:
        """Records a failure, and adds it to the notes."""
        self.note(f"FAILED: {sentence}")
        self.problems.append(f"{self._title}: {sentence}")

    def speed(self, value: float | None, target: float, unit: str) -> None:
        """Checks a rate or speedup against its minimum. None means unmeasured, and is a failure."""
        if value is None:
            self.fail(f"The target of {target:g} {unit} was not measured.")
            return
        sentence = f"{value:.2f} {unit}, where the target is {target:g}."
        if self._judges_speed:
            self._judge(sentence, met=value >= target)
        else:
            self.note(f"Not judged: {sentence}")

    def within(self, what: str, difference: float | None, margin: float, form: str) -> None:
        """Checks that a difference from the CPU's result is within the margin.

        Unlike a speed target, this applies on every machine. None means that the results were not
        compared, and is a failure. `form` is the format specification for both numbers.
        """
        if difference is None:
            self.fail(f"{what} was not compared with the CPU's.")
            return
        sentence = (
            f"{what} is {difference:+{form}} from the CPU's, where {margin:{form}} is allowed."
        )
        self._judge(sentence, met=abs(difference) <= margin)

    def _judge(self, sentence: str, *, met: bool) -> None:
        self.note(f"{'Met' if met else 'MISSED'}: {sentence}")
        if not met:
            self.problems.append(f"{self._title}: {sentence}")
