"""What was downloaded of a day: a hidden file beside it, so that it travels with the day."""

from dataclasses import dataclass, field
from pathlib import Path

from clickmill.sources.discovery.days import Day
from clickmill.sources.discovery.names import is_part
from clickmill.storage import documents
from clickmill.storage.files import UNREAD, FileFingerprint, write_file

FORMAT = 1


@dataclass(frozen=True)
class Landed:
    file_fingerprint: FileFingerprint
    rows: int

    def doubted(self) -> "Landed":
        """No file matches this, so it is checked against its source again."""
        return Landed(FileFingerprint(self.file_fingerprint.size, UNREAD), self.rows)


@dataclass
class Record:
    format: int
    source: str
    revision: str | None
    parts: int
    """How many files the source has for the day."""
    files: dict[str, Landed] = field(default_factory=dict)
    """Named relative to the folder of raw days."""


def read_record(folder: Path, day: str) -> Record | None:
    path = _path(folder, day)
    if not path.is_file():
        return None
    remedy = "Delete it, and run `clickmill download` again, which checks the files that are there."
    return documents.decode(path.read_bytes(), Record, newest=FORMAT, path=path, remedy=remedy)


def write_record(folder: Path, day: str, record: Record) -> None:
    write_file(_path(folder, day), [documents.encode_readably(record)], durable=True)


def recorded_revision(folder: Path) -> str | None:
    days = (
        path.name[1:].removesuffix(".download.json") for path in folder.glob(".*.download.json")
    )
    records = (read_record(folder, day) for day in sorted(days))
    return next((r.revision for r in records if r and r.revision and r.files), None)


def is_partial(day: Day) -> bool:
    """Whether the day was downloaded, and lacks some of the parts that its source has."""
    if not is_part(day.files[0]) or not isinstance(day.location, Path):
        return False
    record = read_record(day.location.parent, day.name)
    return record is not None and len(day.files) < record.parts


def _path(folder: Path, day: str) -> Path:
    return folder / f".{day}.download.json"
