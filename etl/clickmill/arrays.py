"""The arrays that carry rows and their counts.

Every value travels as a 32-bit unsigned key. A category's key is its hex value. A dense
column's key is its integer plus 2^31, so that keys sort as the integers do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from clickmill.schema import Schema

Array = NDArray[Any]

KEY_SPACE = 1 << 32

DENSE_ZERO_KEY = 1 << 31


def dense_values(keys: Array) -> NDArray[np.int32]:
    return (keys ^ np.uint32(DENSE_ZERO_KEY)).view(np.int32)


def dense_keys(values: NDArray[np.int32]) -> NDArray[np.uint32]:
    return values.view(np.uint32) ^ np.uint32(DENSE_ZERO_KEY)


def flip_negatives(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """From the bits of float32 to integers that sort as those numbers do, and back."""
    return bits ^ ((bits >> 31) & np.int32(DENSE_ZERO_KEY - 1))


@dataclass(frozen=True)
class Block:
    """Checked rows, column by column. The key of a missing cell means nothing."""

    labels: NDArray[np.uint8]
    """All 0 where the rows have no label."""
    keys: NDArray[np.uint32]
    missing: NDArray[np.bool_]
    labelled: bool

    @classmethod
    def empty(cls, schema: Schema, rows: int, *, labelled: bool) -> "Block":
        """Returns a block with room for so many rows, whose features are not filled in."""
        shape = len(schema.features), rows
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
