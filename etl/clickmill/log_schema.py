"""This module defines the content of a schema file, which describes a user's own log.

docs/schemas.md explains each key. The field names are a stored format: they are those keys, and the
manifest and transform.json hold them too. Fields that are marked as *bound* are not written by
users. `sources/logs/binding.py` fills them in when a workspace adopts the schema, so that every
later file, table and request is read in the same way.
"""

from collections.abc import Collection
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

MAX_COLUMNS = 2_000
"""A schema may list this many columns."""

LABEL, ID, WEIGHT, NUMERIC, CATEGORY, TIME = "label", "id", "weight", "numeric", "category", "time"
Role = Literal["label", "id", "weight", "numeric", "category", "time"]
TimePart = Literal["year", "month", "day", "weekday", "weekend", "hour", "minute"]
SqlType = Literal["text", "integer", "big-integer", "float", "boolean", "time", "list"]
"""The types in which an SQL expression can see a raw column."""


class _Table(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The base class of a schema's tables. Defaults are not stored, so keys can be added."""


class FileSettings(_Table, frozen=True, kw_only=True):
    """The settings with which a text file is read. Those that are left out are recognized."""

    separator: str = ""
    names: tuple[str, ...] = ()
    """The columns of a file that has no header."""
    missing: tuple[str, ...] | None = None
    """The words that stand for a missing cell, or None for each role's default words."""
    comment: str = ""
    """Lines that start with this text are skipped."""
    encoding: str = ""
    quote: str = '"'
    """The character around cells that contain separators. It is empty if cells are not quoted."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, or None to accept every number that has only one reading."""


class Join(_Table, frozen=True, kw_only=True):
    """A left join to a side table."""

    path: str = ""
    on: tuple[str, ...] = ()
    """The key's columns in the log."""
    right_on: tuple[str, ...] = ()
    """The key's columns in the side table, if they have other names there."""
    file: FileSettings = FileSettings()
    columns: tuple[str, ...] = ()
    """Bound: the columns that are taken from the side table."""
    table: str = ""
    """Bound: the name of the file with a copy of those columns, which is a digest of them."""


class LogColumn(_Table, frozen=True, kw_only=True):
    """One entry under [columns]."""

    name: str
    role: Role
    positive: tuple[str, ...] = ()
    """The values of a label that count as 1."""
    negative: tuple[str, ...] = ()
    """The values that count as 0. If this is empty, all but the positive ones do."""
    above: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None
    """A label is 1 if its number is above this one."""
    list: str | bool = False
    """The text between the items of a list, or True if the file stores lists itself."""
    max_length: Annotated[int, Meta(ge=0, le=100_000)] = 0
    """A list keeps its last items up to this number. With 0, it keeps all."""
    vocabulary: str = ""
    """The column whose vocabulary this one shares."""
    format: str = ""
    """How a time is written. It is ISO 8601 if this is empty."""
    parts: tuple[TimePart, ...] = ()
    sql: str = ""
    cross: tuple[str, ...] = ()
    missing: tuple[str, ...] | None = None
    """This column's words for a missing cell, in place of those in [file]."""
    whole_numbers: bool | None = None
    """Whether a category's `7.0` is the value `7`. Binding decides it if it is None."""
    type: str = ""
    """The Arrow type of an id. Binding decides it if it is empty."""
    booleans: tuple[str, ...] = ()
    """Bound: the values for false and true in any spelling, if a category holds only those."""
    reads: tuple[str, ...] = ()
    """Bound: the columns that `sql` refers to."""
    inputs: tuple[str, ...] = ()
    """Bound: the columns of the log that this one comes from, through any joins and SQL."""

    def part_name(self, part: str) -> str:
        """Returns the name of the category that holds one part of this time."""
        return f"{self.name}_{part}"

    def settings_in(self, file: FileSettings) -> FileSettings:
        """Returns a file's settings, with this column's own missing words if it has any."""
        return file if self.missing is None else msgspec.structs.replace(file, missing=self.missing)

    @property
    def output_names(self) -> tuple[str, ...]:
        """Returns the names of the prepared columns that this entry gives."""
        return self.name, *map(self.part_name, self.parts)


class RawType(NamedTuple):
    """The type in which SQL sees a raw column."""

    column: str
    type: SqlType


class LogSchema(_Table, frozen=True, kw_only=True):
    """A whole schema file."""

    columns: tuple[LogColumn, ...]
    """The columns in output order."""
    file: FileSettings = FileSettings()
    joins: tuple[Join, ...] = ()
    where: str = ""
    """An SQL condition that the rows must meet, or an empty string to keep all rows."""
    types: tuple[RawType, ...] = ()
    """The types of the raw columns in SQL. Binding adds those that the file leaves out."""
    where_reads: tuple[str, ...] = ()
    """Bound: the columns that `where` refers to."""
    where_inputs: tuple[str, ...] = ()
    """Bound: the columns of the log that those come from."""

    def with_role(self, *roles: str) -> list[LogColumn]:
        """Returns the columns that have one of these roles, in output order."""
        return [column for column in self.columns if column.role in roles]

    def with_features(self, names: Collection[str], *, with_carried: bool = True) -> "LogSchema":
        """Returns the schema without the features that these prepared columns do not need.

        With `with_carried`, it keeps the labels, the ids, the weight and what the filter reads.
        """
        needed: set[str] = set()
        if with_carried:
            needed.update(column.name for column in self.with_role(LABEL, ID, WEIGHT))
            needed.update(self.where_reads)
        needed.update(
            each.name for each in self.columns if not set(each.output_names).isdisjoint(names)
        )
        while True:
            kept = [column for column in self.columns if column.name in needed]
            sources = {name for column in kept for name in (*column.cross, *column.reads)}
            sources.update(each.name for each in self.columns if sources & set(each.output_names))
            if sources <= needed:
                return msgspec.structs.replace(self, columns=tuple(kept))
            needed |= sources

    def inputs_of(self, *roles: str) -> tuple[str, ...]:
        """Returns the columns of the log from which the columns with these roles come."""
        names = (name for column in self.with_role(*roles) for name in column.inputs)
        return tuple(dict.fromkeys(names))

    @property
    def feature_inputs(self) -> tuple[str, ...]:
        """Returns the columns of the log that a model needs in order to score a row."""
        return self.inputs_of(NUMERIC, CATEGORY, TIME)

    @property
    def inputs(self) -> tuple[str, ...]:
        """Returns all columns of the log that are read."""
        names = (name for column in self.columns for name in column.inputs)
        return tuple(dict.fromkeys([*names, *self.where_inputs]))

    @property
    def table_files(self) -> list[str]:
        """Returns the names of the files that hold the copies of the side tables."""
        return list(dict.fromkeys(join.table for join in self.joins))
