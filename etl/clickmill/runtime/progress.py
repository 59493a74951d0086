"""Progress on stderr: bars on a terminal, plain lines elsewhere. A run's log gets the lines."""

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


class Stage:
    """Tasks report what they have done in all, so one that runs twice is counted once."""

    def __init__(self, name: str, weights: Sequence[float], *, in_bytes: bool) -> None:
        self.name, self.note, self._in_bytes = name, "", in_bytes
        self._weights, self._total = weights, sum(weights) or 1
        self._reports: dict[int, tuple[int, float]] = {}
        self._rows, self._done = 0, 0.0
        self._started, self._lock = time.monotonic(), threading.Lock()

    def update(self, task: int, rows: int, share: float) -> None:
        with self._lock:
            rows_before, share_before = self._reports.get(task, (0, 0.0))
            rows, share = max(rows, rows_before), max(share, share_before)
            self._reports[task] = rows, share
            self._rows += rows - rows_before
            if self._weights:
                self._done += (share - share_before) * self._weights[task]

    @property
    def share(self) -> float | None:
        return min(1, self._done / self._total) if self._weights else None

    def describe(self, *, finished: bool = False) -> str:
        seconds = time.monotonic() - self._started
        words = [self.note] if self.note else []
        if self._rows and self._in_bytes:
            words += [format_bytes(self._rows), f"{format_bytes(self._rows / seconds)}/s"]
        elif self._rows:
            words += [f"{self._rows:,} rows", f"{self._rows / seconds:,.0f} rows/s"]
        if finished:
            words.append(f"{seconds:.1f} s")
        elif share := self.share:
            left = datetime.timedelta(seconds=round(seconds * (1 - share) / share))
            words += [f"{share:.0%}", f"{left} left"]
        return ", ".join(words)


class Progress:
    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self.log_file: Path | None = None
        self.stage_seconds: dict[str, float] = {}
        """The time of the finished stages of each name."""

    def say(self, message: str) -> None:
        self._write(message, shown=not self._quiet)

    def warn(self, message: str) -> None:
        self._write(f"Warning: {message}", shown=True)

    def log(self, message: str) -> None:
        self._write(message, shown=False)

    @contextmanager
    def stage(
        self, name: str, weights: Sequence[float], *, in_bytes: bool = False
    ) -> Iterator[Stage]:
        """Without weights, the amount of work is unknown."""
        stage, finished = Stage(name, weights, in_bytes=in_bytes), threading.Event()
        with_bar, began = not self._quiet and sys.stderr.isatty(), time.monotonic()

        def write_lines() -> None:
            while not finished.wait(LINE_INTERVAL_SECONDS):
                line = f"{name}: {stage.describe() or 'working'}"
                self._write(line, shown=not (self._quiet or with_bar))

        threading.Thread(target=write_lines, name="progress", daemon=True).start()
        with ExitStack() as stack:
            stack.callback(finished.set)
            if with_bar:
                stack.enter_context(_bar(stage))
            yield stage
        self.stage_seconds[name] = self.stage_seconds.get(name, 0) + time.monotonic() - began
        self.say(f"{name}: {stage.describe(finished=True)}")

    def _write(self, message: str, *, shown: bool) -> None:
        # Neither a closed pipe nor a full disk should end a job through its log.
        with suppress(OSError):
            if shown:
                print(message, file=sys.stderr, flush=True)
        with suppress(OSError):
            if self.log_file:
                with self.log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    print(time.strftime("%Y-%m-%d %H:%M:%S"), message, file=file)


def _bar(stage: Stage) -> Any:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def render() -> Table:
        share = stage.share
        bar = ProgressBar(1, share or 0, width=16, pulse=share is None)
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(stage.name), bar, Text(stage.describe(), no_wrap=True))
        return row

    return Live(console=Console(stderr=True), get_renderable=render, transient=True)
