"""Prints the figures, and remembers what failed and which targets were missed."""

from benchmarks.measure import Report


class Verdicts(Report):
    """Notes wait for the end of their table. Everything else is printed as soon as it is known."""

    def __init__(self, *, judges_speed: bool) -> None:
        super().__init__()
        self.problems: list[str] = []
        self._judges_speed, self._title = judges_speed, ""
        self._notes: list[str] = []

    def begin(self, title: str) -> None:
        self._title = title

    def end(self) -> None:
        if self._notes:
            print("", *(f"- {note}" for note in dict.fromkeys(self._notes)), sep="\n", flush=True)
        self._notes.clear()

    def note(self, sentence: str) -> None:
        self._notes.append(sentence)

    def fail(self, sentence: str) -> None:
        self.note(f"FAILED: {sentence}")
        self.problems.append(f"{self._title}: {sentence}")

    def speed(self, value: float | None, target: float, unit: str) -> None:
        """Judges a figure that must reach its target. None means that it was not measured."""
        if value is None:
            self.fail(f"The target of {target:g} {unit} was not measured.")
            return
        sentence = f"{value:.2f} {unit}, where the target is {target:g}."
        if self._judges_speed:
            self._judge(sentence, met=value >= target)
        else:
            self.note(f"Not judged: {sentence}")

    def within(self, what: str, difference: float | None, margin: float, form: str) -> None:
        """Judges a result against the CPU's. Unlike a speed, it must hold on any machine."""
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
