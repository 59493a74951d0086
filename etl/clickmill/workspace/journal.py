"""Records finished tasks, so that an interrupted job can resume without repeating them.

The journal has one line of JSON for each task. A line is trusted only if the files that it names
still have their checksums. Neither the journal nor those files therefore need an fsync.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files
from clickmill.workspace.layout import Layout

FORMAT = 1


@dataclass(frozen=True)
class TaskResult:
    """The outcome of a task, which is the files that it wrote and a little data."""

    files: Mapping[Path, FileFingerprint] = field(default_factory=dict)
    details: Any = None
    """Anything that can be written as JSON. After a restart, it comes back as plain JSON types."""


@dataclass(frozen=True)
class _JournalLine:
    format: int
    key: str
    files: dict[str, FileFingerprint]
    details: Any


class Journal:
    """An append-only log of a job's task results, each under a key that identifies its task."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path = path
        self._layout = layout
        self._results: dict[str, TaskResult] = {}
        self._unverified: dict[Path, FileFingerprint] = {}
        """The files of earlier runs that have not been compared with their fingerprints yet."""
        self._verified: dict[Path, FileFingerprint] = {}
        """The files that this run has written, or has found to match their fingerprints."""
        if path.exists():
            self._load()

    def intact_files(self, paths: Iterable[Path]) -> dict[Path, FileFingerprint]:
        """Returns those of the files that a task wrote and that are still intact.

        Each file's content is verified at most once. Later calls only check that it exists.
        """
        requested = set(paths)
        unverified = {
            path: self._unverified.pop(path) for path in requested if path in self._unverified
        }
        self._verified.update(find_intact_files(unverified))
        return {
            path: self._verified[path]
            for path in requested
            if path in self._verified and path.exists()
        }

    def recorded_result(self, key: str) -> TaskResult | None:
        """Returns the task's result without checking its files, or None if it has not finished."""
        return self._results.get(key)

    def forget(self, key: str) -> None:
        """Drops the task's result from memory, so that it runs again even with intact files."""
        del self._results[key]

    def finished_results(self, keys: Iterable[str]) -> dict[str, TaskResult]:
        """Returns the results of those of the tasks that have finished and have intact files."""
        results = {key: self._results[key] for key in keys if key in self._results}
        on_disk = self.intact_files(path for result in results.values() for path in result.files)

        def has_its_files(result: TaskResult) -> bool:
            # A later task may have overwritten a path with other content.
            return all(
                path in on_disk and fingerprint.same_content(on_disk[path])
                for path, fingerprint in result.files.items()
            )

        return {key: result for key, result in results.items() if has_its_files(result)}

    def record(self, key: str, task_result: TaskResult) -> None:
        """Appends a task's result to the journal. It replaces any earlier result with this key."""
        files = {
            self._layout.stored_path(path): fingerprint
            for path, fingerprint in task_result.files.items()
        }
        line = _JournalLine(FORMAT, key, files, task_result.details)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            # The newline comes first, to end any line that a crash left incomplete.
            file.write(b"\n" + documents.encode(line))
        self._results[key] = task_result
        self._verified.update(task_result.files)
        for path in task_result.files:
            self._unverified.pop(path, None)

    def _load(self) -> None:
        root = self._layout.root
        for text in self._path.read_bytes().splitlines():
            try:
                line = msgspec.json.decode(text, type=_JournalLine)
            except (msgspec.DecodeError, UnicodeDecodeError):  # A crash left the line incomplete.
                continue
            if line.format == FORMAT:
                files = {root / name: fingerprint for name, fingerprint in line.files.items()}
                self._results[line.key] = TaskResult(files, line.details)
                self._unverified.update(files)
