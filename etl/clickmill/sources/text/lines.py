"""Classifies the lines at the start of a text file, before its dialect is known."""

import re
from collections.abc import Iterable, Iterator

from clickmill.schema import Schema
from clickmill.sources.column_names import feature_role
from clickmill.sources.problems import as_text
from clickmill.sources.text import cells
from clickmill.sources.text.cells import Cells

SAMPLE_ROWS = 32
"""The number of rows from which the separator and the role of each field are inferred."""
MAX_TITLE_LINES = 200
"""The maximum number of titles and comments above the rows."""

Sample = dict[int, bytes]
"""The first lines of a file that are not blank, by their index from 0."""

_NUMBER_LIKE = re.compile(rb"[-+.,0-9eE]+")
_WORD = re.compile(rb"[A-Za-z_].*")


def min_separators(schema: Schema) -> int:
    """Returns how many separators a line needs in order to pass for a damaged row or a header."""
    return max(1, len(schema.features) // 3)


def looks_like_row(line: Cells, schema: Schema) -> bool:
    """Returns whether a line has enough cells, and half of the filled are hashes or numbers."""
    filled = [cell for cell in map(cells.strip_cell, line) if not cells.is_missing(cell)]
    values = [cell for cell in filled if cells.is_hash(cell) or _NUMBER_LIKE.fullmatch(cell)]
    return len(line) > min_separators(schema) and 2 * len(values) >= len(filled)


def looks_like_header(line: Cells, schema: Schema) -> bool:
    """Returns whether a line has no hash, and enough cells that look like column names.

    Such a name ends in a digit or is in the schema, which tells a header from a sentence.
    """
    stripped = list(map(cells.strip_cell, line))
    names = [
        word
        for word in filter(_WORD.fullmatch, stripped)
        if word[-1:].isdigit() or feature_role(as_text(word), schema) is not None
    ]
    return len(names) > min_separators(schema) and not any(map(cells.is_hash, stripped))


def has_content(line: bytes, separator: bytes) -> bool:
    """Returns whether a line has anything besides separators and blanks."""
    return bool(line.strip(cells.BLANKS + separator))


def possible_rows(lines: Iterable[bytes], separator: bytes, schema: Schema) -> Iterator[bytes]:
    """Yields the lines that have enough fields to be rows, and are not empty."""
    for line in lines:
        if line.count(separator) >= min_separators(schema) and has_content(line, separator):
            yield line


def locate_line(file_name: str, index: int) -> str:
    """Names a line of the sample for an error message, where lines count from 1."""
    return f"{file_name}, line {index + 1:,}"
