"""A record of finished steps, so that a run that was stopped need not repeat them.

It is one JSON line for each step. A line is trusted only if the files that it names still have
their checksums, so neither the ledger nor those files need to reach the disk before a crash.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, intact
from clickmill.workspace.layout import Layout

FORMAT = 1


@dataclass(frozen=True)
class TaskResult:
    """What a step returns: the files that it wrote, and a little plain data."""

    files: Mapping[Path, FileFingerprint] = field(default_factory=dict)
    details: Any = None


@dataclass(frozen=True)
class _Line:
    format: int
    key: str
    files: dict[str, FileFingerprint]
    details: Any


class Journal:
    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout = path, layout
        self._task_results: dict[str, TaskResult] = {}
        self._unchecked: dict[Path, FileFingerprint] = {}
        self._whole: dict[Path, FileFingerprint] = {}
        for text in path.read_bytes().splitlines() if path.exists() else []:
            try:
                line = msgspec.json.decode(text, type=_Line)
            except (msgspec.DecodeError, UnicodeDecodeError):  # Torn by a crash.
                continue
            if line.format == FORMAT:
                files = {
                    layout.root / name: file_fingerprint
                    for name, file_fingerprint in line.files.items()
                }
                self._task_results[line.key] = TaskResult(files, line.details)
                self._unchecked.update(files)

    def whole(self, paths: Iterable[Path]) -> dict[Path, FileFingerprint]:
        """Those of the files that a step wrote, and that are still as it left them."""
        wanted = set(paths)
        unchecked = {path: self._unchecked.pop(path) for path in wanted if path in self._unchecked}
        self._whole.update(intact(unchecked))
        return {path: self._whole[path] for path in wanted if path in self._whole and path.exists()}

    def recorded(self, key: str) -> TaskResult | None:
        """The step's receipt, whether or not its files are still there."""
        return self._task_results.get(key)

    def forget(self, key: str) -> None:
        """Lets the step run again, although its files may be whole."""
        del self._task_results[key]

    def finished(self, keys: Iterable[str]) -> dict[str, TaskResult]:
        task_results = {key: self._task_results[key] for key in keys if key in self._task_results}
        whole = self.whole(
            path for task_result in task_results.values() for path in task_result.files
        )
        return {
            key: task_result
            for key, task_result in task_results.items()
            if all(
                path in whole and file_fingerprint.same_content(self._whole[path])
                for path, file_fingerprint in task_result.files.items()
            )
        }

    def record(self, key: str, task_result: TaskResult) -> None:
        files = {
            self._layout.stored(path): file_fingerprint
            for path, file_fingerprint in task_result.files.items()
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            # The newline comes first, to end any line that a crash left torn.
            file.write(b"\n" + documents.encode(_Line(FORMAT, key, files, task_result.details)))
        self._task_results[key] = task_result
        self._whole.update(task_result.files)
        for path in task_result.files:
            self._unchecked.pop(path, None)
