"""This module counts the rows and clicks of each key in a column, and gives each row its code."""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array, Codes, Counts, IndexedColumn
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.counting.merging import INDEX_BITS, INDEX_MASK, NO_KEY, sorted_entries
from clickmill.backends.cpu.jit import INT, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

# A tally holds a key's clicks above its rows, so that one addition counts both.
CLICK_SHIFT = 32
ROWS_MASK = uint64((1 << CLICK_SHIFT) - 1)

TALLY_COPIES = 4
"""Consecutive rows add to different copies of a tally, so that none waits for the one before."""
MAX_COPIED_TALLIES = 1 << 13
"""A column with more keys has one copy, since it repeats keys less and needs the cache more."""


def count_column(column: IndexedColumn, labels: Array) -> tuple[Counts, Codes]:
    """Returns a column's counts, sorted by key, and each row's index in them as packed codes.

    Missing cells are left out of the counts, and get the code after the last key's.
    """
    index_count = len(column.keys)
    copies = TALLY_COPIES if index_count <= MAX_COPIED_TALLIES else 1
    tallies = scratch("tallies", index_count * copies, np.uint64)
    tallies.fill(0)
    _tally(column.indices, labels, copies, tallies)

    entries = sorted_entries(column.keys[1:])
    counts = Counts(*np.empty((3, index_count), np.uint32))
    ranks = scratch("ranks", index_count, np.uint32)
    key_count = _rank_keys(entries, tallies, copies, counts.keys, counts.rows, counts.clicks, ranks)
    ranks[0] = key_count
    code_count = key_count + 1 if tallies[:copies].any() else key_count
    return counts[:key_count], bit_packing.pack(column.indices, ranks, Codes.width_for(code_count))


@kernel((reads("uint32"), reads("uint8"), INT, writes("uint64")))
def _tally(indices: Array, labels: Array, copies: int, tallies: Array) -> None:
    """Adds each row to one of the `copies` adjacent tallies of its index."""
    stride = uint64(copies)
    whole_steps = len(indices) // TALLY_COPIES
    for step in range(whole_steps):
        for lane in range(TALLY_COPIES):
            row = uint64(step * TALLY_COPIES + lane)
            position = indices[row] * stride + uint64(lane & (copies - 1))
            tallies[position] += uint64(1) + (uint64(labels[row]) << CLICK_SHIFT)
    for last in range(whole_steps * TALLY_COPIES, len(indices)):
        tallies[indices[last] * stride] += uint64(1) + (uint64(labels[last]) << CLICK_SHIFT)


@kernel((reads("uint64"), reads("uint64"), INT, *[writes("uint32")] * 4))
def _rank_keys(
    entries: Array,
    tallies: Array,
    copies: int,
    keys: Array,
    rows: Array,
    clicks: Array,
    ranks: Array,
) -> int:
    """Fills in the counts and the rank of each index, and returns the number of distinct keys.

    The indices of equal keys share a rank, and a key that no row has is left out.
    """
    key_count = 0
    previous_key = NO_KEY
    total = uint64(0)
    for entry in entries:
        index = (entry & INDEX_MASK) + uint64(1)  # The entries leave out index 0.
        tally = uint64(0)
        for copy in range(copies):
            tally += tallies[index * uint64(copies) + uint64(copy)]
        if tally == 0:
            continue
        key = entry >> INDEX_BITS
        # Whether a key repeats cannot be predicted, so there is no branch. `is_new - 1` is 0 for a
        # new key, which resets the total, and all ones for a repeat, which keeps it.
        is_new = int(key != previous_key)
        key_count += is_new
        total = (total & uint64(is_new - 1)) + tally
        rank = uint64(key_count - 1)
        keys[rank] = key
        rows[rank] = total & ROWS_MASK
        clicks[rank] = total >> CLICK_SHIFT
        ranks[index] = rank
        previous_key = key
    return key_count
