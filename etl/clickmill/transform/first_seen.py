"""This module ranks values by the first row that has each, without a sort and in bounded memory.

No two values of a column have the same first row. So in a bitmap that marks all first rows, a
value's rank is the number of set bits before its own.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.storage.array_file import temporary_array

WORD_BITS = 64
"""One word of the bitmap covers this many rows."""
BATCH_SIZE = 1 << 18
"""The number of values or words that are processed at a time."""


def first_seen_ranks(first_rows: Array, folder: Path) -> Iterator[tuple[slice, Array]]:
    """Yields consecutive slices of `first_rows`, each with the ranks of its entries from 0.

    A large bitmap is kept in memory-mapped files in `folder`, which the caller must delete.
    """
    word_count = int(first_rows.max(initial=0)) // WORD_BITS + 1
    bitmap = temporary_array(folder / "first rows.npy", word_count, np.uint64)
    for batch in _batches(len(first_rows)):
        # No bit is set twice, so adding a bit is the same as setting it.
        np.add.at(bitmap, *_word_and_bit(first_rows[batch]))

    bits_before_word = temporary_array(folder / "ranks.npy", word_count, np.uint32)
    total = 0
    for batch in _batches(word_count):
        bit_counts = np.bitwise_count(bitmap[batch])
        bits_before_word[batch] = total + np.cumsum(bit_counts, dtype=np.int64) - bit_counts
        total += int(bit_counts.sum())

    for batch in _batches(len(first_rows)):
        word, bit = _word_and_bit(first_rows[batch])
        lower_bits = bitmap[word] & (bit - np.uint64(1))
        yield batch, bits_before_word[word] + np.bitwise_count(lower_bits)


def _batches(size: int) -> Iterator[slice]:
    return (slice(start, min(size, start + BATCH_SIZE)) for start in range(0, size, BATCH_SIZE))


def _word_and_bit(rows: Array) -> tuple[Array, Array]:
    """Returns the index of each row's word in the bitmap, and the mask of its bit in that word."""
    return rows // WORD_BITS, np.uint64(1) << (rows % WORD_BITS).astype(np.uint64)
