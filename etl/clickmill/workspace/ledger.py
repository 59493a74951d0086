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
from clickmill.storage.files import Stamp, intact
from clickmill.workspace.layout import Layout

FORMAT = 1


@dataclass(frozen=True)
class Receipt:
    """What a step returns: the files that it wrote, and a little plain data."""

    files: Mapping[Path, Stamp] = field(default_factory=dict)
    details: Any = None


@dataclass(frozen=True)
class _Line:
    format: int
    key: str
    files: dict[str, Stamp]
    details: Any


class Ledger:
    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout = path, layout
        self._receipts: dict[str, Receipt] = {}
        self._unchecked: dict[Path, Stamp] = {}
        self._whole: dict[Path, Stamp] = {}
        for text in path.read_bytes().splitlines() if path.exists() else []:
            try:
                line = msgspec.json.decode(text, type=_Line)
            except (msgspec.DecodeError, UnicodeDecodeError):  # Torn by a crash.
                continue
            if line.format == FORMAT:
                files = {layout.root / name: stamp for name, stamp in line.files.items()}
                self._receipts[line.key] = Receipt(files, line.details)
                self._unchecked.update(files)

    def whole(self, paths: Iterable[Path]) -> dict[Path, Stamp]:
        """Those of the files that a step wrote, and that are still as it left them."""
        wanted = set(paths)
        unchecked = {path: self._unchecked.pop(path) for path in wanted if path in self._unchecked}
        self._whole.update(intact(unchecked))
        return {path: self._whole[path] for path in wanted if path in self._whole and path.exists()}

    def recorded(self, key: str) -> Receipt | None:
        """The step's receipt, whether or not its files are still there."""
        return self._receipts.get(key)

    def forget(self, key: str) -> None:
        """Lets the step run again, although its files may be whole."""
        del self._receipts[key]

    def finished(self, keys: Iterable[str]) -> dict[str, Receipt]:
        receipts = {key: self._receipts[key] for key in keys if key in self._receipts}
        whole = self.whole(path for receipt in receipts.values() for path in receipt.files)
        return {
            key: receipt
            for key, receipt in receipts.items()
            if all(
                path in whole and stamp.same_content(self._whole[path])
                for path, stamp in receipt.files.items()
            )
        }

    def record(self, key: str, receipt: Receipt) -> None:
        files = {self._layout.stored(path): stamp for path, stamp in receipt.files.items()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            # The newline comes first, to end any line that a crash left torn.
            file.write(b"\n" + documents.encode(_Line(FORMAT, key, files, receipt.details)))
        self._receipts[key] = receipt
        self._whole.update(receipt.files)
        for path in receipt.files:
            self._unchecked.pop(path, None)
