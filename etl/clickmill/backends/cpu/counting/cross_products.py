"""Sums over pairs of columns, which the counts of single columns cannot give."""

import math

import numpy as np
from numpy import uint64

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.schema import LOG_STEP_BITS, Schema

SPAN_ROWS = 512
"""A product has 50 bits, so the sum over a stretch fits a word."""
LOW_BITS = 32
TABLE = np.rint(np.ldexp(np.log1p(np.arange(1 << 16)), LOG_STEP_BITS)).astype(np.uint32)


def pair_sums(block: Block, schema: Schema) -> tuple[Array, Array]:
    """Returns the `products` and `missing_together` of a `CountedPart`."""
    size = len(schema.dense) + 1
    halves, steps = np.zeros((2, size, size), np.uint64), np.ones((size, SPAN_ROWS), np.uint32)
    _add_products(block.keys, block.missing, len(block), TABLE, steps, halves)
    products = (halves[0].astype(object) << LOW_BITS) + halves[1].astype(object)
    return products + np.tril(products, -1).T, _missing_together(block.missing)


def log_steps(keys: Array) -> Array:
    """Returns the factor that stands for each dense key in the products."""
    steps = np.empty(len(keys), np.uint32)
    _fill_log_steps(keys, np.zeros(len(keys), np.bool_), TABLE, steps)
    return steps


@helper
def _log_steps(keys: Array, missing: Array, table: Array, steps: Array) -> None:
    has_large = False
    for row in range(len(steps)):
        value = max(0, np.int64(keys[uint64(row)]) - DENSE_ZERO_KEY) * (1 - missing[uint64(row)])
        steps[row] = table[uint64(min(value, len(table) - 1))]
        has_large |= value >= len(table)
    for row in range(len(steps) if has_large else 0):
        if keys[row] >= DENSE_ZERO_KEY + len(table) and not missing[row]:
            logarithm = math.log1p(np.int64(keys[row]) - DENSE_ZERO_KEY)
            steps[row] = round(logarithm * (1 << LOG_STEP_BITS))


@kernel((reads("uint32"), reads("boolean"), reads("uint32"), writes("uint32")))
def _fill_log_steps(keys: Array, missing: Array, table: Array, steps: Array) -> None:
    _log_steps(keys, missing, table, steps)


_BLOCK = reads("uint32", 2).copy(layout="A"), reads("boolean", 2).copy(layout="A"), INT


@kernel((*_BLOCK, reads("uint32"), writes("uint32", 2), writes("uint64", 3)))
def _add_products(
    keys: Array, missing: Array, rows: int, table: Array, steps: Array, halves: Array
) -> None:
    for first in range(0, rows, SPAN_ROWS):
        size = min(SPAN_ROWS, rows - first)
        for column in range(len(steps) - 1):
            _log_steps(keys[column, first:], missing[column, first:], table, steps[column][:size])
        for one in range(len(steps)):
            for other in range(one + 1):
                left, right, total = steps[one], steps[other], uint64(0)
                for row in range(size):
                    total += uint64(left[uint64(row)]) * uint64(right[uint64(row)])
                halves[0, one, other] += total >> LOW_BITS
                halves[1, one, other] += total & uint64((1 << LOW_BITS) - 1)


def _missing_together(missing: Array) -> Array:
    bits = np.zeros((len(missing), -(-missing.shape[1] // 64)), np.uint64)
    for words, column in zip(bits, missing, strict=True):
        words.view(np.uint8)[: -(-len(column) // 8)] = np.packbits(column)
    some, together = np.flatnonzero(bits.any(axis=1)), np.zeros((len(bits), len(bits)), np.int64)
    bits = bits[some]
    for at, column in enumerate(some):
        counts = np.bitwise_count(bits[: at + 1] & bits[at]).sum(axis=1, dtype=np.uint32)
        together[column, some[: at + 1]] = together[some[: at + 1], column] = counts
    return together
