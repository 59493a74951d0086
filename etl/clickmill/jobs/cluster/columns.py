"""Matches the names in --columns with the dense columns of a schema."""

from collections.abc import Sequence

from clickmill.errors import UsageError
from clickmill.schema import Schema, describe_columns

ALL_COLUMNS = "all"
"""The value of --columns that selects every dense column."""


def match_columns(names: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Returns the dense columns that have these names in any case, or all of them for "all".

    Raises a UsageError if a name is unknown or repeated.
    """
    if not schema.dense:
        raise UsageError("--columns takes numeric columns, and the schema has none.")
    lower_names = [name.lower() for name in names]
    by_name = {column.lower(): column for column in schema.dense}
    if set(lower_names) <= set(by_name) and len(set(lower_names)) == len(lower_names):
        return tuple(by_name[name] for name in lower_names)
    if lower_names == [ALL_COLUMNS]:
        return schema.dense
    raise UsageError(
        f"--columns must be all, or different columns from {describe_columns(schema.dense)}, "
        f"not {','.join(names)!r}."
    )
