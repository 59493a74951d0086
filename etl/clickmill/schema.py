"""The columns of a click log, and the arrays that carry its rows.

Every value travels as a 32-bit unsigned *key*. A category's key is its hex value. A dense
column's key is its integer plus 2^31, so that keys sort as the integers do.
"""

from dataclasses import dataclass
from functools import cached_property

MAX_LINE_BYTES = 1 << 16
FULL_PART_ROWS = 800_000
"""A part of this size holds a typical published Parquet file whole."""
LOG_STEP_BITS = 20
"""Logarithms are summed as whole multiples of 2^-20, so that no order of adding shows."""

# A field's *role* is its place among the features, or one of these.
LABEL_ROLE, IGNORED_ROLE, BLANK_ROLE = -1, -2, -3

MISSING_WORDS = b"na", b"nan", b"null", b"\\n", b"n/a", b"<na>", b"none"
"""What tools write for a missing cell, in lower case."""

FLAG_SUFFIX = "_missing"
"""After a dense column's name, this names the output column that flags its missing cells."""
PAIRS_GROUP = "pairs"
"""In a file of counts, this names the sums over pairs of columns."""


@dataclass(frozen=True)
class Column:
    """Of prepared rows."""

    name: str
    dtype: str
    ids: int | None = None
    """For a column of ids, one more than the greatest."""
    is_optional: bool = False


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
            if not name.isidentifier() or name == PAIRS_GROUP or name.endswith(FLAG_SUFFIX):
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
        """Returns the features as a message names them."""
        return f"{describe_columns(self.dense)} and {describe_columns(self.categorical)}"


def describe_columns(names: tuple[str, ...]) -> str:
    """Returns numbered columns as "x1 to x9", and any others as a list."""
    stem = names[0].removesuffix("1")
    if len(names) > 1 and names == tuple(f"{stem}{n}" for n in range(1, len(names) + 1)):
        return f"{names[0]} to {names[-1]}"
    return ", ".join(names)


@dataclass(frozen=True)
class LineRules:
    """How a line of text becomes a row."""

    separator: bytes
    roles: tuple[int, ...]
    short_hashes: bool = False
    """Whether hashes may lack their leading zeros."""
    pad_short_rows: bool = False

    @property
    def labelled(self) -> bool:
        return LABEL_ROLE in self.roles
