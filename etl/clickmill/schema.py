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


@dataclass(frozen=True)
class Schema:
    label: str
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    published_names: tuple[str, ...]
    """What the Hub's Parquet calls each of `features`."""

    @cached_property
    def features(self) -> tuple[str, ...]:
        return self.dense + self.categorical

    def role_name(self, role: int) -> str:
        return self.label if role == LABEL_ROLE else self.features[role]

    def fields(self, *, labelled: bool) -> tuple[str, ...]:
        return (self.label, *self.features) if labelled else self.features


CRITEO = Schema(
    label="label",
    dense=tuple(f"I{n}" for n in range(1, 14)),
    categorical=tuple(f"C{n}" for n in range(1, 27)),
    published_names=(
        *(f"integer_feature_{n}" for n in range(1, 14)),
        *(f"categorical_feature_{n}" for n in range(1, 27)),
    ),
)


@dataclass(frozen=True)
class Column:
    """Of prepared rows."""

    name: str
    dtype: str
    ids: int | None = None
    """For a column of ids, one more than the greatest."""
    is_optional: bool = False


LABEL_COLUMN = Column(CRITEO.label, "int32")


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
