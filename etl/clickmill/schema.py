"""The columns of a click log, and the arrays that carry its rows.

Every value travels as a 32-bit unsigned *key*. A category's key is its hex value. A dense
column's key is its integer plus 2^31, so that keys sort as the integers do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

KEY_SPACE = 1 << 32
DENSE_ZERO_KEY = 1 << 31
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


def dense_values(keys: Array) -> NDArray[np.int32]:
    return (keys ^ np.uint32(DENSE_ZERO_KEY)).view(np.int32)


def dense_keys(values: NDArray[np.int32]) -> NDArray[np.uint32]:
    return values.view(np.uint32) ^ np.uint32(DENSE_ZERO_KEY)


def flip_negatives(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """From the bits of float32 to integers that sort as those numbers do, and back."""
    return bits ^ ((bits >> 31) & np.int32(DENSE_ZERO_KEY - 1))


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


@dataclass(frozen=True)
class Block:
    """Checked rows, column by column. The key of a missing cell means nothing."""

    labels: NDArray[np.uint8]
    """All 0 where the rows have no label."""
    keys: NDArray[np.uint32]
    missing: NDArray[np.bool_]
    labelled: bool

    @classmethod
    def empty(cls, rows: int, *, labelled: bool) -> "Block":
        shape = len(CRITEO.features), rows
        keys, missing = np.empty(shape, np.uint32), np.empty(shape, np.bool_)
        return cls(np.zeros(rows, np.uint8), keys, missing, labelled)

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        arrays = zip(*((each.labels, each.keys, each.missing) for each in blocks), strict=True)
        labels, keys, missing = (np.concatenate(each, axis=-1) for each in arrays)
        return cls(labels, keys, missing, all(each.labelled for each in blocks))

    def __len__(self) -> int:
        return len(self.labels)

    def head(self, rows: int) -> "Block":
        return self[:rows]

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.labels[rows], self.keys[:, rows], self.missing[:, rows], self.labelled)


@dataclass(frozen=True)
class Counts:
    """A sorted run: rising distinct keys, with the rows and clicks of each."""

    keys: NDArray[np.uint32]
    rows: Array
    clicks: Array

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, which: slice | Array) -> "Counts":
        return Counts(self.keys[which], self.rows[which], self.clicks[which])

    def with_keys(self, keys: Array) -> Self:
        return replace(self, keys=keys)


@dataclass(frozen=True)
class SeenCounts(Counts):
    firsts: NDArray[np.int64]
    """The row in which each key first stands."""


CODE_GROUP = 8
"""Eight codes always fill whole bytes."""
CODE_SLACK_BYTES = 8
"""Whole words are read and written, so packed codes end in a spare one."""


@dataclass(frozen=True)
class Codes:
    """For each row, a place in some table, packed into `width` bits, lowest bit first."""

    packed: NDArray[np.uint8]
    width: int
    rows: int

    @staticmethod
    def width_for(table_size: int) -> int:
        return max(1, (table_size - 1).bit_length())

    @staticmethod
    def bytes_for(rows: int, width: int) -> int:
        return -(-rows // CODE_GROUP) * width + CODE_SLACK_BYTES


@dataclass(frozen=True)
class ColumnChunk:
    """One column of a Parquet row group, as it is stored."""

    data: bytes
    codec: str
    rows: int
    is_text: bool
    """Hex strings, or else 32-bit integers."""
    is_optional: bool
    zero_key: int
    """The key of the integer 0."""


PARQUET_MAGIC = b"PAR1"


class ChunkFacts(NamedTuple):
    """What a Parquet footer tells of a column chunk that was encoded."""

    rows: int
    nulls: int
    size: int
    plain_size: int
    dictionary_size: int
    least: bytes
    most: bytes


TILE_ROWS = 32


@dataclass(frozen=True)
class Tiles:
    """Rows of numbers for clustering, TILE_ROWS at a time, each tile stored column by column."""

    values: Array
    """Shaped (tiles, columns, TILE_ROWS). Copies of the last row fill the last tile."""
    rows: int

    @property
    def room(self) -> int:
        return len(self.values) * TILE_ROWS

    def take(self, rows: Array) -> Array:
        return self.values[rows // TILE_ROWS, :, rows % TILE_ROWS]


@dataclass(frozen=True)
class Tree:
    """Rows in tiles, and above them tiles of the boxes round 32 tiles each. The root is last."""

    rows: NDArray[np.float64]
    lows: NDArray[np.float64]
    """Shaped (nodes, columns, TILE_ROWS): first the rows, then the boxes' least values."""
    highs: NDArray[np.float64]
    """For the boxes alone. An empty lane reaches from infinity down to minus infinity."""
    first_children: NDArray[np.int64]


@dataclass
class Assignment:
    """What one Lloyd pass over a table leaves for the next."""

    centres: Array
    labels: NDArray[np.int32]
    sums: NDArray[np.int64]
    travel: Array
    """For each cluster, how much of a margin all moves of the centres so far may have used up."""
    limits: NDArray[np.float32]
    """For each row, the travel at which it has to be looked at again."""
    noise: float = 0
    """The rounding error that the limits allow for."""

    @classmethod
    def blank(cls, rows: int, centres: Array) -> "Assignment":
        sums = np.zeros((len(centres), centres.shape[1] + 1), np.int64)
        labels, limits = np.full(rows, -1, np.int32), np.zeros(rows, np.float32)
        return cls(centres, labels, sums, np.zeros(len(centres)), limits)
