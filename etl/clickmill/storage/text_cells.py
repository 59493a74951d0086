"""Turns the ids, times and lists of prepared or raw rows into cells of a CSV file."""

import pyarrow as pa
import pyarrow.compute as pc

FORMULA = r"^(=|[-+@\t\r].*[(|!=])"
"""A spreadsheet could run a cell that starts like this. Ids such as -12 or @name cannot run."""


def as_csv_column(column: pa.Array) -> pa.Array:
    """Joins each list's items with spaces, and puts an apostrophe before text that is a formula."""
    if pa.types.is_list(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.replace_substring_regex(column, f"(?s){FORMULA}", r"'\1")
    return column
