"""Finds the header of a text file, and the titles and comments above its rows."""

from typing import NamedTuple

from clickmill.schema import Schema
from clickmill.sources.column_names import are_field_numbers, names_for_field_numbers
from clickmill.sources.problems import MAX_TITLE_CELLS, as_text
from clickmill.sources.text.cells import split_cells
from clickmill.sources.text.lines import Sample, looks_like_header, looks_like_row, min_separators


class Header(NamedTuple):
    """What a text file has above its first row."""

    line_count: int
    """The number of lines above the rows, including titles, comments and blank lines."""
    names: list[str] | None
    """The column names. It is None without a header, and [] if they only number the fields."""


def find_header(sample: Sample, separator: bytes, schema: Schema) -> Header:
    """Returns where the rows start, and the names in the header if there is one."""
    commented_header = None
    first_row_index = None
    max_title_cells = min(MAX_TITLE_CELLS, min_separators(schema))
    for index, line in sample.items():
        is_comment = line.startswith(b"#")
        cells = split_cells(line.removeprefix(b"# ").removeprefix(b"#"), separator)
        names = list(map(as_text, cells))
        is_numbering = are_field_numbers(names, schema)
        if is_numbering or looks_like_header(cells, schema):
            if is_numbering:
                names = names_for_field_numbers(names, schema)
            if not is_comment:
                return Header(index + 1, names)
            # NumPy writes its header as a comment, but a plain header may still follow.
            commented_header = Header(index + 1, names)
        # A title that a spreadsheet padded with separators has few filled cells.
        filled_count = sum(1 for cell in cells if cell)
        is_row = looks_like_row(cells, schema) and filled_count > max_title_cells
        # Without a header, only comments are skipped, since any other line may be a damaged row.
        if first_row_index is None and (is_row or not is_comment):
            first_row_index = index
        if is_row and not is_numbering:
            break
    return commented_header or Header(first_row_index or 0, None)


def header_advice(schema: Schema) -> str:
    """Returns the remedy for a file whose fields cannot be told apart."""
    return (
        f"Add a header that names the fields, such as {schema.label} or id, then "
        f"{schema.describe_features()}."
    )
