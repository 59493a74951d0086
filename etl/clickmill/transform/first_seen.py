"""Ranks values by the row in which each first stands, without sorting or holding them.

No two values of a column share a first row. So with a bit set for each, a value's rank is the
number of bits before its own.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.storage.array_file import create_mapped

WORD_ROWS = 64
BATCH = 1 << 18


def first_seen_ranks(firsts: Array, folder: Path) -> Iterator[tuple[slice, Array]]:
    words = int(firsts.max(initial=0)) // WORD_ROWS + 1
    bits = create_mapped(folder / "first rows.npy", words, np.uint64)
    before = create_mapped(folder / "ranks.npy", words, np.uint32)
    for some in _batches(len(firsts)):
        np.add.at(bits, *_word_and_bit(firsts[some]))
    total = 0
    for some in _batches(words):
        ones = np.bitwise_count(bits[some])
        before[some] = total + np.cumsum(ones, dtype=np.int64) - ones
        total += int(ones.sum())
    for some in _batches(len(firsts)):
        word, bit = _word_and_bit(firsts[some])
        yield some, before[word] + np.bitwise_count(bits[word] & (bit - np.uint64(1)))


def _batches(size: int) -> Iterator[slice]:
    return (slice(first, min(size, first + BATCH)) for first in range(0, size, BATCH))


def _word_and_bit(rows: Array) -> tuple[Array, Array]:
    return rows // WORD_ROWS, np.uint64(1) << (rows % WORD_ROWS).astype(np.uint64)
