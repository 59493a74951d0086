"""Reads the hidden JSON file that marks a day as synthetic."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from clickmill.errors import DataError
from clickmill.sources.discovery.day import Day
from clickmill.sources.file_format import RawFile, read_head
from clickmill.storage import documents
from clickmill.storage.files import NO_CHECKSUM, FileFingerprint
from clickmill.storage.remote.urls import Location

FORMAT = 1

HEAD_BYTES = 4096
"""A synthetic file is recognized by the checksum of this many bytes from its start."""


@dataclass(frozen=True)
class SyntheticMarker:
    """The content of a marker file. The field names are a stored format."""

    format: int
    key: str
    """A digest of the settings that the day was generated with."""
    files: dict[str, FileFingerprint]
    heads: list[int]
    """The `head_checksum` of each file, which still identifies it after an edit further on."""


def marker_path(location: Location, day: str) -> Any:
    """Returns the marker's path. It is beside the day, so every workspace that reads it sees it."""
    return location.with_name(f".{day}.synthetic.json")


def read_marker(day: Day) -> SyntheticMarker | None:
    """Returns the day's marker, or None if it has none or its files have all been replaced."""
    path = marker_path(day.location, day.name)
    # A web server may answer for a file that does not exist, so it is not asked.
    if str(path).startswith("http") or not path.is_file():
        return None
    remedy = f"Delete it and {day.location}, and run `clickmill synth` again."
    with path.open("rb") as file:
        marker = documents.decode(
            file.read(), SyntheticMarker, newest=FORMAT, path=path, remedy=remedy
        )
    if any(head_checksum(file) in marker.heads for file in day.files):
        return marker
    return None


def head_checksum(path: Location) -> int:
    """Returns the CRC-32 of the start of the file's content, or NO_CHECKSUM if it is damaged.

    The content is decompressed first, so that a day stays synthetic after `decompress`.
    """
    with suppress(DataError):
        return zlib.crc32(read_head(RawFile(path), HEAD_BYTES).content[:HEAD_BYTES])
    return NO_CHECKSUM
