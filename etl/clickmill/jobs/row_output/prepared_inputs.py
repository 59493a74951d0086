"""Recognizes inputs that are prepared already."""

from clickmill.jobs.row_output.files import parquet_metadata
from clickmill.sources.discovery.day import Day

TRANSFORM_KEY = b"clickmill.transform"
"""The key in a prepared file's Parquet metadata whose value is the transform's fingerprint."""


def transform_fingerprints(day: Day) -> set[bytes | None]:
    """Returns the fingerprints of the transforms that prepared a day's files.

    The set is empty for a raw day. It includes None if only some of the files are prepared.
    """
    if day.members:
        return set()  # Files inside an archive are always read as raw rows.
    fingerprints = {parquet_metadata(file).get(TRANSFORM_KEY) for file in day.files}
    return fingerprints if any(fingerprints) else set()
