"""This module defines the arrays that carry rows and their counts between the layers.

Every value is held as a *key*, by which counts are sorted. In Criteo's logs, a key is a 32-bit
unsigned integer. A category's key is its hex value. A dense column's key is its integer plus 2^31,
so that keys sort as the integers do.

In a user's own log, a number's key is the number itself, as a float64. A category's key is a 32-bit
hash of its text. Several texts may have that key, so the texts are kept beside their keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clickmill.schema import Schema

Array = NDArray[Any]
ArrowArray = Any
"""A `pyarrow.Array`. This module does not import pyarrow, because KMeans starts faster without."""

KEY_SPACE = 1 << 32
"""The number of possible keys."""

DENSE_ZERO_KEY = 1 << 31
"""The key of the integer 0 in a dense column."""

CODE_GROUP = 8
"""Codes are packed in groups of eight, because eight codes of any width fill whole bytes."""

CODE_SLACK_BYTES = 8
"""Packed codes end in this many spare bytes, because kernels read and write whole 64-bit words."""


def dense_values(keys: Array) -> Array:
    """Returns the numbers that the keys of a dense column stand for, as int32 or float64."""
    if keys.dtype == np.float64:
        return keys
    return (keys ^ np.uint32(DENSE_ZERO_KEY)).view(np.int32)


def dense_keys(values: NDArray[np.int32]) -> NDArray[np.uint32]:
    """Returns the keys of a dense column's integers. It is the inverse of `dense_values`."""
    return values.view(np.uint32) ^ np.uint32(DENSE_ZERO_KEY)


def flip_negatives(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """Converts the bits of float32 numbers to integers that sort as those numbers do.

    Negative floats sort backwards when they are read as integers, so all their bits but the sign
    are inverted. The function is its own inverse.
    """
    return bits ^ ((bits >> 31) & np.int32(DENSE_ZERO_KEY - 1))


def sorted_distinct(values: Array) -> Array:
    """Returns the distinct values in ascending order."""
    # Without the counts, np.unique would import numpy.ma, which a small job notices.
    return np.unique(values, return_counts=True)[0]


@dataclass(frozen=True)
class Block:
    """A batch of parsed and validated rows in host memory, stored column by column."""

    labels: NDArray[np.uint8]
    """Each row's label. All of them are 0 if the rows have no label."""
    keys: NDArray[np.uint32]
    """Each cell's key, shaped (features, rows). The key of a missing cell is arbitrary."""
    missing: NDArray[np.bool_]
    """Whether each cell is missing, shaped like `keys`."""
    labelled: bool
    """Whether the rows have a label."""

    @classmethod
    def empty(cls, schema: Schema, rows: int, *, labelled: bool) -> "Block":
        """Returns a block of `rows` rows, with labels of 0 and uninitialized features."""
        shape = len(schema.features), rows
        keys = np.empty(shape, np.uint32)
        missing = np.empty(shape, np.bool_)
        return cls(np.zeros(rows, np.uint8), keys, missing, labelled)

    @classmethod
    def concatenate(cls, blocks: Sequence["Block"]) -> "Block":
        """Returns the rows of all blocks as one block. A single block is not copied."""
        if len(blocks) == 1:
            return blocks[0]
        return cls(
            labels=np.concatenate([block.labels for block in blocks]),
            keys=np.concatenate([block.keys for block in blocks], axis=1),
            missing=np.concatenate([block.missing for block in blocks], axis=1),
            labelled=all(block.labelled for block in blocks),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def head(self, rows: int) -> "Block":
        """Returns a view of the first `rows` rows."""
        return self[:rows]

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.labels[rows], self.keys[:, rows], self.missing[:, rows], self.labelled)


@dataclass(frozen=True)
class IndexedColumn:
    """A column of a part as a table of keys, and each row's index in that table.

    Index 0 stands for a missing cell, and its key is arbitrary. The other keys may be in any order,
    may repeat, and may be unused.
    """

    keys: NDArray[np.uint32]
    indices: NDArray[np.uint32]


class TextBuffers(NamedTuple):
    """Strings as Arrow stores them: string i is `data[offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    data: NDArray[np.uint8]

    @property
    def size(self) -> int:
        """Returns the number of bytes in the strings. `data` may have others around them."""
        return int(self.offsets[-1] - self.offsets[0])


@dataclass(frozen=True)
class DistinctColumn:
    """A feature of a user's log, as its distinct values in sorted order and an index for each cell.

    The cells of a list column are the items of all its lists.
    """

    keys: Array
    texts: ArrowArray | None
    """The text of each key, or None for a numeric column."""
    indices: NDArray[np.uint32]
    """For each cell, the index of its key plus one, or 0 if it is missing."""
    lengths: NDArray[np.int32] | None = None
    """The number of items in each row, or None if the column does not hold lists."""


@dataclass(frozen=True)
class LogRows:
    """A batch of converted and validated rows of a user's log, in host memory."""

    labels: NDArray[np.uint8]
    """Each row's first label. All of them are 0 if the rows have none."""
    features: dict[str, DistinctColumn]
    carried: dict[str, ArrowArray]
    """The columns that go to the output as they are: ids, weights, times and further labels."""
    labelled: bool

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Counts:
    """A table of a column's distinct keys, with the number of rows and of clicks that each has.

    The keys are in ascending order, so the table is a sorted *run* that can be merged with others.
    Missing cells are not in it.
    """

    keys: Array
    rows: Array
    clicks: Array
    texts: ArrowArray | None = field(default=None, kw_only=True)
    """The text of each key, in a category of a user's log. Its keys may then repeat."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: slice | Array) -> "Counts":
        """Returns the selected entries. The result never has first rows."""
        texts = self.texts
        if texts is not None and isinstance(index, slice):
            texts = texts[index]
        elif texts is not None and not isinstance(index, slice):
            texts = texts.filter(index) if index.dtype == np.bool_ else texts.take(index)
        return Counts(self.keys[index], self.rows[index], self.clicks[index], texts=texts)

    def with_keys(self, keys: Array) -> Self:
        """Returns a copy with other keys, which may be unsorted or repeat until it is merged."""
        return replace(self, keys=keys, texts=None)


@dataclass(frozen=True)
class SeenCounts(Counts):
    """Counts that also record where each key first occurs, for ids in first-seen order."""

    first_rows: NDArray[np.int64]
    """The index of the first row that has each key."""


@dataclass(frozen=True)
class Codes:
    """A dictionary-encoded column, which holds each row's index in a table of distinct values."""

    packed: NDArray[np.uint8]
    """The codes, bit-packed with the lowest bit first, as in Parquet."""
    width: int
    """The number of bits in each code."""
    rows: int

    @staticmethod
    def width_for(table_size: int) -> int:
        """Returns the number of bits that an index needs in a table of this size."""
        return max(1, (table_size - 1).bit_length())

    @staticmethod
    def bytes_for(rows: int, width: int) -> int:
        """Returns the length of `packed` for this many codes of `width` bits."""
        group_count = -(-rows // CODE_GROUP)
        return group_count * width + CODE_SLACK_BYTES
