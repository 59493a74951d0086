"""Fetches one file: resumes it, checks it, and only then gives it its name."""

import hashlib
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from clickmill.errors import DataError, WorkspaceError
from clickmill.sources.download_records import Landed
from clickmill.storage.documents import digest
from clickmill.storage.files import READ_BYTES, Report, fingerprint_file, flush_to_disk, times_of
from clickmill.storage.remote.urls import Location

TRANSFERS = 2
"""A file that arrives wrong this often is wrong at its source."""


class Checked(NamedTuple):
    rows: int
    warning: str = ""


@dataclass(frozen=True)
class Wanted(ABC):
    url: Location
    name: str
    """Relative to the folder of raw days."""
    size: int
    """Negative if the source does not tell."""
    version: object

    @abstractmethod
    def check(self, path: Path, report: Report) -> Checked:
        """A DataError says what is wrong with this copy of the file."""

    @abstractmethod
    def expected_rows(self) -> int: ...

    def draft(self, drafts: Path) -> Path:
        """Another version of the file gets another name, so the two are never joined."""
        return drafts / f"{digest(self.name, self.size, self.version)}.partial"

    def check_digest(self, path: Path, algorithm: str, expected: str) -> None:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, algorithm).hexdigest()
        if found != expected.lower():
            raise DataError(
                f"{self.url} does not have the checksum that its source gives: its "
                f"{algorithm.upper().replace('SHA', 'SHA-')} is {found}, not {expected}.\n"
                "Try again later, or use another source."
            )


class Fetched(NamedTuple):
    landed: Landed
    warning: str
    is_draft: bool = False
    """Whether the file still waits among the drafts for `put_in_place`."""


def fetch(
    wanted: Wanted, folder: Path, drafts: Path, report: Report, *, is_ours: bool, as_draft: bool
) -> Fetched:
    """With `is_ours`, a file in its place may be replaced. With `as_draft`, that is left undone."""
    target, draft = folder / wanted.name, wanted.draft(drafts)
    if target.exists():
        try:
            return _fetched(target, wanted.check(target, report))
        except DataError as error:
            if not is_ours:
                problem = str(error).partition("\n")[0].replace(str(wanted.url), str(target))
                raise WorkspaceError(
                    f"{problem}\nIt stays, because clickmill did not write it. Move it away, and "
                    "run the command again."
                ) from None
    for transfers_left in reversed(range(TRANSFERS)):
        _transfer(wanted, draft, report)
        try:
            checked = wanted.check(draft, report)
            break
        except DataError as error:
            draft.unlink()
            if not transfers_left:
                message = str(error).replace(str(draft), str(wanted.url))
                raise DataError(f"{message} Nothing of it was kept.") from None
    flush_to_disk(draft)
    fetched = _fetched(draft, checked)
    if as_draft:
        return fetched._replace(is_draft=True)
    return fetched._replace(landed=put_in_place(wanted, fetched.landed, folder, drafts))


def put_in_place(wanted: Wanted, landed: Landed, folder: Path, drafts: Path) -> Landed:
    target = folder / wanted.name
    target.parent.mkdir(exist_ok=True)
    wanted.draft(drafts).replace(target)
    return Landed(replace(landed.file_fingerprint, times=times_of(target.stat())), landed.rows)


def _transfer(wanted: Wanted, draft: Path, report: Report) -> None:
    draft.parent.mkdir(parents=True, exist_ok=True)
    # Not opened to append: should Dask run this twice at once, both write the same bytes.
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666)
    with open(descriptor, "wb") as file, wanted.url.open("rb") as source:
        size = source.seek(file.seek(0, os.SEEK_END))
        while chunk := source.read1(READ_BYTES):
            size += file.write(chunk)
            report(size, size / max(size, wanted.size))


def _fetched(path: Path, checked: Checked) -> Fetched:
    file_fingerprint = replace(fingerprint_file(path), times=times_of(path.stat()))
    return Fetched(Landed(file_fingerprint, checked.rows), checked.warning)
