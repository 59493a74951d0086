"""Matches the names in --columns with the columns of a schema."""

from collections.abc import Sequence

from clickmill.errors import UsageError
from clickmill.schema import Schema, describe_columns

ALL_COLUMNS = "all"
"""The value of --columns that selects the default columns."""


def default_columns(schema: Schema) -> tuple[str, ...]:
    """Returns the numeric columns, or the categories if the schema has no numeric column."""
    return schema.dense or schema.scalar_categorical


def match_columns(names: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Returns the columns that have these names in any case, with the numeric ones first.

    The name "all" stands for the default columns. Raises a UsageError if a name is unknown or
    repeated.
    """
    groups = [group for group in (schema.dense, schema.scalar_categorical) if group]
    by_name = {column.lower(): column for group in groups for column in group}
    lists = {column.lower(): column for column in schema.lists}
    columns: list[str] = []
    for name in _rejoin([name.lower() for name in names], [*by_name, *lists]):
        if name in lists:
            raise UsageError(
                f"--columns cannot take {lists[name]}, because it holds lists.\nLeave it out, or "
                "derive a single value from it with `sql` in the schema."
            )
        if name == ALL_COLUMNS and name not in by_name:
            columns += default_columns(schema)
        else:
            columns.append(by_name.get(name, ""))
    if not columns or "" in columns or len(set(columns)) < len(columns):
        raise UsageError(
            "--columns must be all, or different columns from "
            f"{' and '.join(map(describe_columns, groups))}, not {','.join(names)!r}."
        )
    dense = set(schema.dense)
    return tuple(sorted(columns, key=lambda column: column not in dense))


def _rejoin(names: list[str], known: Sequence[str]) -> list[str]:
    """Puts together again the names that have commas, which the option has split."""
    for column in known:
        pieces = [piece.strip() for piece in column.split(",")]
        for start in range(len(names)) if len(pieces) > 1 else ():
            if names[start : start + len(pieces)] == pieces:
                names[start : start + len(pieces)] = [column]
    return names
