"""Detects the character that separates the fields of a text file."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from clickmill.errors import DataError
from clickmill.schema import MAX_LINE_BYTES, Schema
from clickmill.sources.problems import long_line_error, quote_value
from clickmill.sources.text.lines import (
    MAX_TITLE_LINES,
    SAMPLE_ROWS,
    Sample,
    locate_line,
    looks_like_header,
    looks_like_row,
    min_separators,
)

MAX_FIELDS = 1 << 14
"""The maximum number of fields in a line. A spreadsheet has no more columns than this."""

_SEPARATOR = re.compile(rb"[,;|\x00-\x09\x0b\x0c\x0e-\x1f\x7f]")


def detect_separator(sample: Sample, file_name: str, schema: Schema) -> bytes:
    """Returns the first candidate that makes a row or a header of some line.

    If there is none, the file is not a click log, and it raises a DataError.
    """
    lines = [line for line in sample.values() if len(line) < MAX_LINE_BYTES]
    for separator in _candidates(lines):
        for line in lines:
            if line.count(separator) < min_separators(schema):
                continue
            fields = line.split(separator)
            if looks_like_row(fields, schema) or looks_like_header(fields, schema):
                return separator
    raise _not_a_click_log_error(sample, file_name, schema)


def check_field_counts(sample: Sample, separator: bytes, file_name: str, schema: Schema) -> None:
    """Raises a DataError if a line has more than MAX_FIELDS fields."""
    for index, line in sample.items():
        field_count = line.count(separator) + 1
        if field_count <= MAX_FIELDS:
            continue
        location = locate_line(file_name, index)
        if len(line) >= MAX_LINE_BYTES:
            raise long_line_error(location, schema)
        raise DataError(
            f"{location}: the line has {field_count:,} fields, and the limit is "
            f"{MAX_FIELDS:,} columns.\nRemove the columns that are not part of the click log."
        )


def _candidates(lines: Sequence[bytes]) -> Iterator[bytes]:
    """Yields the possible separators, the most likely first."""
    # The last lines are below any titles. But in a short file they may be notes below the rows.
    for searched_lines in lines[-SAMPLE_ROWS:], lines:
        if counts := Counter(_SEPARATOR.findall(b"".join(searched_lines))):
            yield max(counts, key=counts.__getitem__)
    # Spaces may also surround cells, so they are the separator only if nothing else is.
    yield b" "


def _not_a_click_log_error(sample: Sample, file_name: str, schema: Schema) -> DataError:
    for index, line in sample.items():
        if len(line) >= MAX_LINE_BYTES:
            return long_line_error(locate_line(file_name, index), schema)
    if not sample:
        return DataError(f"{file_name} starts with over 1 MB of blank lines.\nRemove them.")
    index, line = next(iter(sample.items()))
    cause = ""
    if line.lstrip().startswith(b"<"):
        cause = "It is a web page, perhaps from a failed download. "
    elif line.startswith(b"#") and len(sample) > MAX_TITLE_LINES:
        cause = f"At most {MAX_TITLE_LINES} lines of comments are allowed above the rows. "
    elif line.startswith(b"version https://git-lfs"):
        cause = "It is a Git LFS pointer, and `git lfs pull` fetches the data. "
    return DataError(
        f"{locate_line(file_name, index)}: {quote_value(line)} is not a row of a click log.\n"
        f"{cause}Use "
        f"files whose rows have {len(schema.dense)} integers and {len(schema.categorical)} hashes, "
        "or move this one out of the input."
    )
