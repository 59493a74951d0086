"""This module counts the rows and clicks of each key in a column, and gives each row its code."""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array, Codes, Counts, IndexedColumn
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.counting.merging import INDEX_BITS, INDEX_MASK, NO_KEY, sorted_entries
from clickmill.backends.cpu.jit import kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

TALLY_COPIES = 4
"""Consecutive rows add to different copies of a tally, so that none waits for the one before."""
MAX_COPIED_TALLIES = 1 << 13
"""A column with more keys has one copy, since it repeats keys less and needs the cache more."""


class Labels:
    """The labels of a part, in the form in which its columns are counted."""

    def __init__(self, labels: Array) -> None:
        self.values = labels
        self.clicked_rows = np.flatnonzero(labels.view(np.bool_)).astype(np.uint32)
        """Few rows have a click, so listing them is cheaper than reading each label again."""

    def __len__(self) -> int:
        return len(self.values)


def count_column(column: IndexedColumn, labels: Labels) -> tuple[Counts, Codes]:
    """Returns a column's counts, sorted by key, and each row's index in them as packed codes.

    Missing cells are left out of the counts, and get the code after the last key's.
    """
    index_count = len(column.keys)
    copies = TALLY_COPIES if index_count <= MAX_COPIED_TALLIES else 1
    tallies = scratch("tallies", index_count * (copies + 1), np.uint32)
    tallies.fill(0)
    rows, clicks = tallies[index_count:], tallies[:index_count]
    _tally(column.indices, labels.clicked_rows, rows, clicks)

    counts = Counts(*np.empty((3, index_count), np.uint32))
    ranks = scratch("ranks", index_count, np.uint32)
    entries = sorted_entries(column.keys[1:])
    key_count = _rank_keys(entries, rows, clicks, counts.keys, counts.rows, counts.clicks, ranks)
    ranks[0] = key_count
    code_count = key_count + 1 if rows[0] else key_count
    return counts[:key_count], bit_packing.pack(column.indices, ranks, Codes.width_for(code_count))


@kernel((reads("uint32"), reads("uint32"), writes("uint32"), writes("uint32")))
def _tally(indices: Array, clicked_rows: Array, rows: Array, clicks: Array) -> None:
    """Counts the rows and clicks of each index. If `rows` is longer, it is used for the copies."""
    whole_steps = len(indices) // TALLY_COPIES if len(rows) > len(clicks) else 0
    for step in range(whole_steps):
        for copy in range(TALLY_COPIES):
            index = indices[uint64(step * TALLY_COPIES + copy)]
            rows[uint64(index * TALLY_COPIES + copy)] += 1
    for first in range(len(clicks) if whole_steps else 0):
        total = 0
        for copy in range(TALLY_COPIES):
            total += rows[first * TALLY_COPIES + copy]
        rows[first] = total
    for row in range(whole_steps * TALLY_COPIES, len(indices)):
        rows[indices[uint64(row)]] += 1
    for clicked_row in clicked_rows:
        clicks[indices[clicked_row]] += 1


@kernel((reads("uint64"), *[reads("uint32")] * 2, *[writes("uint32")] * 4))
def _rank_keys(
    entries: Array,
    rows_by_index: Array,
    clicks_by_index: Array,
    keys: Array,
    rows: Array,
    clicks: Array,
    ranks: Array,
) -> int:
    """Fills in the counts and the rank of each index, and returns the number of distinct keys.

    The indices of equal keys share a rank, and a key that no row has is left out.
    """
    key_count = row_sum = click_sum = 0
    previous_key = NO_KEY
    for entry in entries:
        index = (entry & INDEX_MASK) + uint64(1)  # The entries leave out index 0.
        if rows_by_index[index] == 0:
            continue
        key = entry >> INDEX_BITS
        if key != previous_key:
            key_count += 1
            row_sum = click_sum = 0
            previous_key = key
        row_sum += rows_by_index[index]
        click_sum += clicks_by_index[index]
        rank = uint64(key_count - 1)
        keys[rank] = key
        rows[rank] = row_sum
        clicks[rank] = click_sum
        ranks[index] = rank
    return key_count
