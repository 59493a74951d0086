"""Reads and writes the record of which files were downloaded for a day.

The record is a hidden JSON file beside the day, so that it moves with the folder of raw days. Its
field names are a stored format.
"""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.names import is_part_file
from clickmill.storage import documents
from clickmill.storage.files import NO_CHECKSUM, FileFingerprint, write_file

FORMAT = 1
_SUFFIX = ".download.json"


class DownloadedFile(msgspec.Struct, frozen=True):
    """A file that has been downloaded and verified."""

    fingerprint: FileFingerprint = msgspec.field(name="stamp")
    """The file's fingerprint, which is stored under the key "stamp"."""
    rows: int

    def as_unverified(self) -> "DownloadedFile":
        """Returns a copy that no file matches, so that the file is verified again at its source."""
        return DownloadedFile(FileFingerprint(self.fingerprint.size, NO_CHECKSUM), self.rows)


@dataclass
class DownloadRecord:
    """A record of where one day came from, and of which of its files have arrived."""

    format: int
    source: str
    """The address of the Hub repository or of the mirror's file, without any secrets."""
    revision: str | None
    """The Hub commit that the files come from, or None for a mirror."""
    parts: int
    """The number of files that the source has for the day."""
    files: dict[str, DownloadedFile] = field(default_factory=dict)
    """The files that have arrived, by their paths relative to the folder of raw days."""


def read_record(folder: Path, day: str) -> DownloadRecord | None:
    """Returns the day's record from the folder of raw days, or None if it has none."""
    path = _record_path(folder, day)
    if not path.is_file():
        return None
    remedy = "Delete it and run `clickmill download` again, which will verify the existing files."
    return documents.decode(
        path.read_bytes(), DownloadRecord, newest=FORMAT, path=path, remedy=remedy
    )


def write_record(folder: Path, day: str, record: DownloadRecord) -> None:
    """Writes the day's record into the folder of raw days, atomically and durably."""
    write_file(_record_path(folder, day), [documents.encode_indented(record)], durable=True)


def recorded_revision(folder: Path) -> str | None:
    """Returns the Hub revision of the first day, by name, that has files from the Hub, or None."""
    paths = folder.glob(f".*{_SUFFIX}")
    for day in sorted(path.name.removeprefix(".").removesuffix(_SUFFIX) for path in paths):
        record = read_record(folder, day)
        if record and record.revision and record.files:
            return record.revision
    return None


def is_partial(day: Day) -> bool:
    """Returns whether the day was downloaded, and lacks some of the files that its source has."""
    if not is_part_file(day.files[0]) or not isinstance(day.location, Path):
        return False
    record = read_record(day.location.parent, day.name)
    return record is not None and len(day.files) < record.parts


def _record_path(folder: Path, day: str) -> Path:
    return folder / f".{day}{_SUFFIX}"
