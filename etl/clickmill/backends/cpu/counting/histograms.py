"""This module holds the loops that decode prepared columns for clustering, and count them."""

from collections.abc import Sequence

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.jit import INT, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

BLOCK_ROWS = 128
"""Rows are filled this many at a time, so that they stay in the cache."""
COPIES = 4
"""Rows take turns among this many tables, so that equal cells do not wait for each other."""


def scratch_codes(column_count: int, row_count: int) -> Array:
    """Returns an unfilled array of codes that is valid until this thread asks for another."""
    return scratch("column codes", column_count * row_count, np.uint32).reshape(-1, row_count)


def look_up_rows(codes: Array, sources: Array, tables: Sequence[Array]) -> Array:
    """Returns row-major float32 rows whose column i is `tables[i][codes[sources[i]]]`."""
    starts = np.cumsum([0, *map(len, tables)])
    rows = np.empty((codes.shape[1], len(tables)), np.float32)
    _look_up_rows(codes, sources, np.concatenate(tables, dtype=np.float32), starts, rows)
    return rows


@kernel(
    (reads("uint32", 2), reads("int64"), reads("float32"), reads("int64"), writes("float32", 2))
)
def _look_up_rows(codes: Array, sources: Array, values: Array, starts: Array, rows: Array) -> None:
    for first in range(0, len(rows), BLOCK_ROWS):
        for column in range(len(sources)):
            column_codes, table = codes[sources[column]], values[starts[column] :]
            for row in range(first, min(first + BLOCK_ROWS, len(rows))):
                rows[uint64(row), uint64(column)] = table[uint64(column_codes[uint64(row)])]


def count_bins(codes: Array, bins: Array, groups: Array, shape: tuple[int, int]) -> Array:
    """Returns the number of rows in each group and bin. A row's bin is `bins[code]`."""
    if len(codes) != len(groups):
        raise IndexError(f"There are {len(groups):,} groups for {len(codes):,} rows.")
    group_count, bin_count = shape
    counts = np.zeros((COPIES, bin_count * group_count), np.uint32)
    _count_bins(codes, (bins * group_count).astype(np.uint32), groups, counts)
    return np.asarray(counts.sum(axis=0, dtype=np.uint32).reshape(bin_count, -1).T, np.int64)


@kernel((reads("uint32"), reads("uint32"), reads("uint8"), writes("uint32", 2)))
def _count_bins(codes: Array, offsets: Array, groups: Array, counts: Array) -> None:
    whole_rows = len(codes) - len(codes) % COPIES
    for first in range(0, whole_rows, COPIES):
        for copy in range(COPIES):
            row = uint64(first + copy)
            counts[copy, uint64(offsets[codes[row]]) + groups[row]] += 1
    for last in range(whole_rows, len(codes)):
        counts[0, offsets[codes[last]] + groups[last]] += 1


@kernel((writes("uint32"), reads("uint32"), INT, INT))
def override_codes(codes: Array, overrides: Array, no_override: int, offset: int) -> None:
    """Replaces each code by `offset` plus its override, unless that is `no_override`."""
    for row in range(len(codes)):
        override = overrides[row]
        codes[row] = codes[row] if override == no_override else np.uint32(offset + override)
