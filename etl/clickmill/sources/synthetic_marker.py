"""Reads the hidden file that marks a day as synthetic."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from clickmill.errors import DataError
from clickmill.sources.discovery.days import Day
from clickmill.sources.file_format import RawFile, read_head
from clickmill.storage import documents
from clickmill.storage.files import UNREAD, FileFingerprint
from clickmill.storage.remote.urls import Location

FORMAT = 1

HEAD_BYTES = 4096


@dataclass(frozen=True)
class Marker:
    format: int
    key: str
    """Of the settings that made the day."""
    files: dict[str, FileFingerprint]
    heads: list[int]
    """The checksum of each file's first bytes, by which it is known even after an edit."""


def marker_path(location: Location, day: str) -> Any:
    """A hidden file beside the day, so that every workspace that reads the day finds it."""
    return location.with_name(f".{day}.synthetic.json")


def read_marker(day: Day) -> Marker | None:
    """The day's marker, unless other files have taken the place of those that it describes."""
    path = marker_path(day.location, day.name)
    if str(path).startswith("http") or not path.is_file():  # Web servers answer all sorts.
        return None
    remedy = f"Delete it and {day.location}, and run `clickmill synth` again."
    with path.open("rb") as file:
        marker = documents.decode(file.read(), Marker, newest=FORMAT, path=path, remedy=remedy)
    return marker if any(head_checksum(file) in marker.heads for file in day.files) else None


def head_checksum(path: Location) -> int:
    """Of the unpacked bytes, so that a day stays synthetic when it is decompressed."""
    with suppress(DataError):
        return zlib.crc32(read_head(RawFile(path), HEAD_BYTES).content[:HEAD_BYTES])
    return UNREAD
