"""This module sums over pairs of columns, which the counts of single columns cannot give.

Correlations need the sums of products of the dense columns' logarithms. The logarithms are
fixed-point integers, so the sums are exact and do not depend on the order of addition.
"""

import math

import numpy as np
from numpy import uint64

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.schema import LOG_STEP_BITS, Schema

CHUNK_ROWS = 512
"""Rows are summed this many at a time. A product has 50 bits, so a chunk's sum fits in 64."""
LOW_BITS = 32
"""A block's sum can overflow 64 bits, so each chunk's sum is split here and added in two halves."""
LOG_TABLE = np.rint(np.ldexp(np.log1p(np.arange(1 << 16)), LOG_STEP_BITS)).astype(np.uint32)
"""This holds ln(1 + x) in fixed point for small x. Larger values are rare, and are computed."""


def sum_cross_products(block: Block, schema: Schema) -> tuple[Array, Array]:
    """Returns the `products` and `missing_together` of a `CountedPart`."""
    factor_count = len(schema.dense) + 1  # The last factor is a column of ones.
    halves = np.zeros((2, factor_count, factor_count), np.uint64)
    logs = np.ones((factor_count, CHUNK_ROWS), np.uint32)
    _add_products(block.keys, block.missing, len(block), LOG_TABLE, logs, halves)
    high, low = halves.astype(object)  # Python's integers cannot overflow.
    lower_triangle = (high << LOW_BITS) + low
    products = lower_triangle + np.tril(lower_triangle, -1).T
    return products, _missing_together(block.missing)


def fixed_point_logs(keys: Array) -> Array:
    """Returns ln(1 + x) in fixed point for each dense key. Negative values count as 0."""
    logs = np.empty(len(keys), np.uint32)
    _compute_logs_kernel(keys, np.zeros(len(keys), np.bool_), LOG_TABLE, logs)
    return logs


@helper
def _compute_logs(keys: Array, missing: Array, table: Array, logs: Array) -> None:
    """Fills `logs` from the table, and then corrects any values that lie beyond it."""
    has_large = False
    for row in range(len(logs)):
        # Multiplying by 0 or 1 zeroes a missing cell without a branch.
        value = max(0, np.int64(keys[uint64(row)]) - DENSE_ZERO_KEY) * (1 - missing[uint64(row)])
        logs[row] = table[uint64(min(value, len(table) - 1))]
        has_large |= value >= len(table)
    for row in range(len(logs) if has_large else 0):
        if keys[row] >= DENSE_ZERO_KEY + len(table) and not missing[row]:
            logarithm = math.log1p(np.int64(keys[row]) - DENSE_ZERO_KEY)
            logs[row] = round(logarithm * (1 << LOG_STEP_BITS))


@kernel((reads("uint32"), reads("boolean"), reads("uint32"), writes("uint32")))
def _compute_logs_kernel(keys: Array, missing: Array, table: Array, logs: Array) -> None:
    _compute_logs(keys, missing, table, logs)


# Layout "A" also accepts the first rows of a larger block, which are not contiguous.
_BLOCK_TYPES = reads("uint32", 2).copy(layout="A"), reads("boolean", 2).copy(layout="A"), INT


@kernel((*_BLOCK_TYPES, reads("uint32"), writes("uint32", 2), writes("uint64", 3)))
def _add_products(
    keys: Array, missing: Array, row_count: int, table: Array, logs: Array, halves: Array
) -> None:
    """Adds the products to the lower triangles of `halves`, the high half first.

    `logs` is working space for one chunk. Its last row holds ones, and is never overwritten.
    """
    for start in range(0, row_count, CHUNK_ROWS):
        chunk_rows = min(CHUNK_ROWS, row_count - start)
        for column in range(len(logs) - 1):
            _compute_logs(
                keys[column, start:], missing[column, start:], table, logs[column][:chunk_rows]
            )
        for left_column in range(len(logs)):
            for right_column in range(left_column + 1):
                left = logs[left_column]
                right = logs[right_column]
                total = uint64(0)
                for row in range(chunk_rows):
                    total += uint64(left[uint64(row)]) * uint64(right[uint64(row)])
                halves[0, left_column, right_column] += total >> LOW_BITS
                halves[1, left_column, right_column] += total & uint64((1 << LOW_BITS) - 1)


def _missing_together(missing: Array) -> Array:
    """Returns the number of rows in which both columns are missing, for each pair of columns."""
    column_count, row_count = missing.shape
    # With one bit for each row, an AND and a population count compare 64 rows at once.
    bitmaps = np.zeros((column_count, -(-row_count // 64)), np.uint64)
    for bitmap, flags in zip(bitmaps, missing, strict=True):
        packed = np.packbits(flags)
        bitmap.view(np.uint8)[: len(packed)] = packed
    incomplete_columns = np.flatnonzero(bitmaps.any(axis=1))
    bitmaps = bitmaps[incomplete_columns]
    together = np.zeros((column_count, column_count), np.int64)
    for index, column in enumerate(incomplete_columns):
        others = incomplete_columns[: index + 1]
        both_missing = bitmaps[: index + 1] & bitmaps[index]
        counts = np.bitwise_count(both_missing).sum(axis=1, dtype=np.uint32)
        together[column, others] = counts
        together[others, column] = counts
    return together
