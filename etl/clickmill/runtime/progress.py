"""This module shows progress on stderr: bars on a terminal, and plain lines elsewhere.

The lines also go to the run's log file.
"""

import datetime
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from clickmill.units import format_bytes

LINE_INTERVAL_SECONDS = 10
BAR_WIDTH = 16


class Stage:
    """The progress of one named group of tasks. Any thread may update it.

    Tasks report running totals rather than increments, so a task that runs twice is counted once.
    """

    def __init__(self, name: str, weights: Sequence[float], *, in_bytes: bool) -> None:
        self.name = name
        self.note = ""
        """Text to show before the numbers, such as the current iteration."""
        self._in_bytes = in_bytes
        self._weights = weights
        self._total_weight = sum(weights) or 1
        self._done_weight = 0.0
        self._rows = 0
        self._latest_by_task: dict[int, tuple[int, float]] = {}
        self._started_at = time.monotonic()
        self._lock = threading.Lock()

    def update(self, task: int, rows: int, fraction: float) -> None:
        """Records that the task with this index has done `rows` rows and `fraction` of its work."""
        with self._lock:
            previous_rows, previous_fraction = self._latest_by_task.get(task, (0, 0.0))
            rows = max(rows, previous_rows)
            fraction = max(fraction, previous_fraction)
            self._latest_by_task[task] = rows, fraction
            self._rows += rows - previous_rows
            if self._weights:
                self._done_weight += (fraction - previous_fraction) * self._weights[task]

    @property
    def fraction_done(self) -> float | None:
        """Returns the fraction of the work that is done, or None if the total is unknown."""
        if not self._weights:
            return None
        return min(1, self._done_weight / self._total_weight)

    def describe(self, *, finished: bool = False) -> str:
        """Returns the amount done, the rate, and the time left or, if `finished`, taken."""
        seconds = time.monotonic() - self._started_at
        phrases = [self.note] if self.note else []
        if self._rows and self._in_bytes:
            phrases += [format_bytes(self._rows), f"{format_bytes(self._rows / seconds)}/s"]
        elif self._rows:
            phrases += [f"{self._rows:,} rows", f"{self._rows / seconds:,.0f} rows/s"]
        if finished:
            phrases.append(f"{seconds:.1f} s")
        elif fraction := self.fraction_done:
            time_left = datetime.timedelta(seconds=round(seconds * (1 - fraction) / fraction))
            phrases += [f"{fraction:.0%}", f"{time_left} left"]
        return ", ".join(phrases)


class Progress:
    """The destination of a command's messages. With `quiet`, stderr gets only the warnings."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self.log_file: Path | None = None
        """The file that every message is appended to, if there is one."""
        self.stage_seconds: dict[str, float] = {}
        """The total duration of the finished stages, by stage name."""

    def info(self, message: str) -> None:
        """Logs a message, and shows it unless the command is quiet."""
        self._write(message, show=not self._quiet)

    def warn(self, message: str) -> None:
        """Logs a warning, and shows it even if the command is quiet."""
        self._write(f"Warning: {message}", show=True)

    def log(self, message: str) -> None:
        """Logs a message without showing it."""
        self._write(message, show=False)

    @contextmanager
    def stage(
        self, name: str, weights: Sequence[float], *, in_bytes: bool = False
    ) -> Iterator[Stage]:
        """Shows a stage's progress during the block, and a summary if the block succeeds.

        `weights` has each task's amount of work, and is empty if the amount is unknown. With
        `in_bytes`, the tasks report bytes rather than rows.
        """
        stage = Stage(name, weights, in_bytes=in_bytes)
        finished = threading.Event()
        has_bar = not self._quiet and sys.stderr.isatty()
        started_at = time.monotonic()

        def write_lines() -> None:
            while not finished.wait(LINE_INTERVAL_SECONDS):
                line = f"{name}: {stage.describe() or 'working'}"
                self._write(line, show=not self._quiet and not has_bar)

        threading.Thread(target=write_lines, name="progress", daemon=True).start()
        with ExitStack() as stack:
            stack.callback(finished.set)
            if has_bar:
                stack.enter_context(_live_bar(stage))
            yield stage
        seconds = time.monotonic() - started_at
        self.stage_seconds[name] = self.stage_seconds.get(name, 0) + seconds
        self.info(f"{name}: {stage.describe(finished=True)}")

    def _write(self, message: str, *, show: bool) -> None:
        # Neither a closed pipe nor a full disk should end a job because of a message.
        if show:
            with suppress(OSError):
                print(message, file=sys.stderr, flush=True)
        if self.log_file:
            with (
                suppress(OSError),
                self.log_file.open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                print(time.strftime("%Y-%m-%d %H:%M:%S"), message, file=file)


def _live_bar(stage: Stage) -> Any:
    """Returns a context manager that keeps the stage's progress bar on the terminal."""
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def render() -> Table:
        fraction = stage.fraction_done
        bar = ProgressBar(1, fraction or 0, width=BAR_WIDTH, pulse=fraction is None)
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(stage.name), bar, Text(stage.describe(), no_wrap=True))
        return row

    return Live(console=Console(stderr=True), get_renderable=render, transient=True)
