"""This module describes the columns of a click log, and how the fields of a line map to them.

A field's *role* says which column it holds. The role is either an index into `Schema.features`, or
one of the negative constants below.
"""

from dataclasses import dataclass
from functools import cached_property

MAX_LINE_BYTES = 1 << 16
"""A line of this many bytes or more is a bad row. That bounds the memory that reading takes."""
FULL_PART_ROWS = 800_000
"""The default size of a part, in rows. It holds a typical published Parquet file whole."""
LOG_STEP_BITS = 20
"""Logarithms are summed as whole multiples of 2^-20, so a sum does not depend on their order."""

LABEL_ROLE = -1
"""The role of the field that holds the label."""
IGNORED_ROLE = -2
"""The role of a field that is skipped, whatever it holds."""
BLANK_ROLE = -3
"""The role of a field that must be empty, such as the one after a trailing separator."""

MISSING_WORDS = b"na", b"nan", b"null", b"\\n", b"n/a", b"<na>", b"none"
"""The words that other tools write for a missing cell, in lower case."""

FLAG_SUFFIX = "_missing"
"""A dense column's name plus this suffix names the output column that flags its missing cells."""
CROSS_PRODUCTS_GROUP = "pairs"
"""A file of counts stores the cross-products under this name, so no column may have it."""


@dataclass(frozen=True)
class Column:
    """A column of prepared rows."""

    name: str
    dtype: str
    """The name of its NumPy type."""
    ids: int | None = None
    """The greatest possible id plus one, or None if the column does not hold ids."""
    is_optional: bool = False
    """Whether the column can hold nulls."""


@dataclass(frozen=True)
class Schema:
    """The columns of a click log: a label of 0 or 1, 32-bit integers, and 32-bit hashes.

    The field names are a stored format, since the manifest and transform.json can hold a schema.
    """

    label: str
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    published_names: tuple[str, ...] = ()
    """The names that the data set's publisher gives to `features`, if they are different."""

    def __post_init__(self) -> None:
        if not self.dense or not self.categorical:
            raise ValueError("A schema needs at least one dense and one categorical column")
        if len(self.published_names) not in (0, len(self.features)):
            raise ValueError("A schema needs a published name for every feature, or for none")
        names = self.fields(labelled=True)
        if len({name.lower() for name in names}) < len(names):
            raise ValueError("The names of a schema's columns must differ by more than case")
        for name in names:
            # A column's name becomes the name of a file, and of arrays in the files of counts.
            is_reserved = name == CROSS_PRODUCTS_GROUP or name.endswith(FLAG_SUFFIX)
            if is_reserved or not name.isidentifier():
                raise ValueError(f"{name!r} cannot be the name of a column")

    @cached_property
    def features(self) -> tuple[str, ...]:
        """Returns the dense columns and then the categorical ones, in the order of their roles."""
        return self.dense + self.categorical

    @property
    def width(self) -> int:
        """Returns the number of columns, including the label."""
        return len(self.features) + 1

    @property
    def label_column(self) -> Column:
        """Returns the label as it is stored in prepared rows."""
        return Column(self.label, "int32")

    def role_name(self, role: int) -> str:
        """Returns the name of the label or of the feature that has this role."""
        return self.label if role == LABEL_ROLE else self.features[role]

    def is_dense(self, role: int) -> bool:
        """Returns whether the role is that of a column of integers."""
        return 0 <= role < len(self.dense)

    def is_categorical(self, role: int) -> bool:
        """Returns whether the role is that of a column of hashes."""
        return role >= len(self.dense)

    def fields(self, *, labelled: bool) -> tuple[str, ...]:
        """Returns the names of a row's fields, in the order of a file without a header."""
        return (self.label, *self.features) if labelled else self.features

    def row_bytes(self, bytes_per_cell: float) -> int:
        """Returns the estimated size of a row, given the average size of one of its cells."""
        return max(1, round(bytes_per_cell * self.width))

    def describe_features(self) -> str:
        """Returns the features for use in a message, such as "I1 to I13 and C1 to C26"."""
        return f"{describe_columns(self.dense)} and {describe_columns(self.categorical)}"


def describe_columns(names: tuple[str, ...]) -> str:
    """Returns numbered columns as "x1 to x9", and any others as a list."""
    stem = names[0].removesuffix("1")
    numbered = tuple(f"{stem}{number}" for number in range(1, len(names) + 1))
    if len(names) > 1 and names == numbered:
        return f"{names[0]} to {names[-1]}"
    return ", ".join(names)


@dataclass(frozen=True)
class LineRules:
    """The settings with which a parser turns a line of text into a row."""

    separator: bytes
    roles: tuple[int, ...]
    """The role of each field, in the order of the line."""
    short_hashes: bool = False
    """Whether hashes may lack their leading zeros."""
    pad_short_rows: bool = False
    """Whether a line with too few fields is padded with missing cells, instead of rejected."""

    @property
    def labelled(self) -> bool:
        """Returns whether one of the fields holds the label."""
        return LABEL_ROLE in self.roles
