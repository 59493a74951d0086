"""This module sums over pairs of columns, which the counts of single columns cannot give.

Correlations need the sums of products of the dense columns' logarithms. The logarithms are
fixed-point integers, so the sums are exact and do not depend on the order of addition.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy import uint64

from clickmill.arrays import DENSE_ZERO_KEY, Array, IndexedColumn
from clickmill.backends.cpu.counting.hash_table import gather
from clickmill.backends.cpu.intrinsics import count_ones
from clickmill.backends.cpu.jit import kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.schema import LOG_STEP_BITS

CHUNK_WORDS = 512
"""Words of two rows are summed this many at a time. A product has 53 bits, so the sum fits 64."""
LOW_BITS = 32
"""A part's sum can overflow 64 bits, so each chunk's sum is split here and added in two halves."""
LOW_MASK = uint64((1 << LOW_BITS) - 1)
WORD_BITS = 64
LOG_TABLE = np.rint(np.ldexp(np.log1p(np.arange(1 << 16)), LOG_STEP_BITS)).astype(np.uint32)
"""This holds ln(1 + x) in fixed point for small x. Larger values are rare, and are computed."""


class DenseLogs:
    """The logarithms of a part's dense columns. A thread can have one of these at a time."""

    def __init__(self, column_count: int, row_count: int) -> None:
        # A 64-bit word holds two rows, so an odd number of rows is padded with a zero.
        shape = column_count, row_count + row_count % 2
        self._logs = scratch("dense logs", math.prod(shape), np.uint32).reshape(shape)
        self._logs[:, row_count:] = 0
        self._sums = [0] * column_count
        self._row_count = row_count

    def add(self, role: int, column: IndexedColumn) -> None:
        """Records the logarithm of each of a column's cells."""
        logs_by_index = fixed_point_logs(column.keys)
        logs_by_index[0] = 0  # A missing cell counts as 0.
        self.add_factors(role, IndexedColumn(logs_by_index, column.indices))

    def add_factors(self, role: int, column: IndexedColumn) -> None:
        """Records a column whose keys are logarithms already, including that of a missing cell."""
        self._sums[role] = int(gather(column.keys, column.indices, self._logs[role]))

    def products(self) -> Array:
        """Returns the `products` of a `CountedPart`, once all dense columns have been added."""
        factor_count = len(self._logs) + 1  # The last factor is a column of ones.
        halves = np.zeros((2, factor_count, factor_count), np.uint64)
        _add_products(self._logs.view(np.uint64), halves[0], halves[1])
        high, low = halves.astype(object)  # Python's integers cannot overflow.
        lower_triangle = (high << LOW_BITS) + low
        lower_triangle[-1] = [*self._sums, self._row_count]
        return np.asarray(lower_triangle + np.tril(lower_triangle, -1).T)


class MissingCells:
    """A bitmap of the missing cells in each of a part's features."""

    def __init__(self, column_count: int, row_count: int) -> None:
        self._bitmaps = np.zeros((column_count, -(-row_count // WORD_BITS)), np.uint64)

    def add(self, role: int, is_missing: Array) -> None:
        """Records a column's missing cells. A column that has none may be left out."""
        packed = np.packbits(is_missing, bitorder="little")
        self._bitmaps[role].view(np.uint8)[: len(packed)] = packed

    def together(self) -> Array:
        """Returns the number of rows in which both columns are missing, for each pair of them."""
        together = np.zeros((len(self._bitmaps), len(self._bitmaps)), np.int64)
        _count_common_bits(self._bitmaps, together)
        return together


def sum_pairs(
    logs: Sequence[IndexedColumn], missing: Sequence[Array | None], row_count: int
) -> tuple[Array, Array]:
    """Returns the sums of the products of these logarithms, and of the missing cells, by pair."""
    dense_logs = DenseLogs(len(logs), row_count)
    for role, column in enumerate(logs):
        dense_logs.add_factors(role, column)
    missing_cells = MissingCells(len(missing), row_count)
    for role, is_missing in enumerate(missing):
        if is_missing is not None:
            missing_cells.add(role, is_missing)
    return dense_logs.products(), missing_cells.together()


def fixed_point_logs(keys: Array) -> Array:
    """Returns ln(1 + x) in fixed point for each dense key. Negative values count as 0."""
    logs = np.empty(len(keys), np.uint32)
    _compute_logs(keys, LOG_TABLE, logs)
    return logs


@kernel((reads("uint32"), reads("uint32"), writes("uint32")))
def _compute_logs(keys: Array, table: Array, logs: Array) -> None:
    for index in range(len(keys)):
        value = max(0, keys[index] - DENSE_ZERO_KEY)
        if value < len(table):
            logs[index] = table[value]
        else:
            logs[index] = round(math.log1p(value) * (1 << LOG_STEP_BITS))


@kernel((reads("uint64", 2), writes("uint64", 2), writes("uint64", 2)))
def _add_products(words: Array, high: Array, low: Array) -> None:
    """Adds the products of each pair of columns to the lower triangles of `high` and `low`.

    Vector units multiply the low halves of 64-bit lanes. Reading two rows as one word therefore
    saves widening them.
    """
    for start in range(0, words.shape[1], CHUNK_WORDS):
        for left_column in range(len(words)):
            left = words[left_column][start : start + CHUNK_WORDS]
            for right_column in range(left_column + 1):
                right = words[right_column][start:]
                total = uint64(0)
                for index in range(len(left)):
                    total += (left[index] & LOW_MASK) * (right[index] & LOW_MASK)
                    total += (left[index] >> LOW_BITS) * (right[index] >> LOW_BITS)
                high[left_column, right_column] += total >> LOW_BITS
                low[left_column, right_column] += total & LOW_MASK


@kernel((reads("uint64", 2), writes("int64", 2)))
def _count_common_bits(bitmaps: Array, together: Array) -> None:
    """Counts the bits that are set in both bitmaps, for each pair of them."""
    for left in range(len(bitmaps)):
        # The diagonal comes first, so that a pair can be skipped if either bitmap is empty.
        for right in range(left, -1, -1):
            if right == left or (together[left, left] and together[right, right]):
                total = 0
                for word in range(bitmaps.shape[1]):
                    total += count_ones(bitmaps[left, word] & bitmaps[right, word])
                together[left, right] = together[right, left] = total
