"""Matches the names that --columns gives to the dense columns of a workspace's schema."""

from collections.abc import Sequence

from clickmill.errors import UsageError
from clickmill.schema import Schema, describe_columns

ALL_COLUMNS = "all"


def match_columns(names: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Returns the dense columns that have these names in any case, or all of them for "all"."""
    wanted = [name.lower() for name in names]
    by_name = {column.lower(): column for column in schema.dense}
    if set(wanted) <= set(by_name) and len(set(wanted)) == len(wanted):
        return tuple(by_name[name] for name in wanted)
    if wanted == [ALL_COLUMNS]:
        return schema.dense
    raise UsageError(
        f"--columns must be all, or different columns from {describe_columns(schema.dense)}, "
        f"not {','.join(names)!r}."
    )
