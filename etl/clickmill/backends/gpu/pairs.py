"""Sums over pairs of columns, as one matrix product of whole numbers that float64 holds exactly."""

import numpy as np

from clickmill.backends.gpu.device import to_device, to_host, xp
from clickmill.schema import CRITEO, DENSE_ZERO_KEY, LOG_STEP_BITS, Array, Block

DENSE_COLUMNS = len(CRITEO.dense)
STRETCH_ROWS = 1 << 18
LOW_BITS = 13
"""A logarithm is cut in two, so that a product has 26 bits."""


def pair_sums(block: Block) -> tuple[Array, Array]:
    size = DENSE_COLUMNS + 1
    sums = np.zeros((2 * size + len(CRITEO.features),) * 2, np.int64)
    for first in range(0, len(block), STRETCH_ROWS):
        some = block[first : first + STRETCH_ROWS]
        keys, missing = to_device(some.keys[:DENSE_COLUMNS]), to_device(some.missing)
        values = xp.maximum(keys.astype(np.float64) - DENSE_ZERO_KEY, 0) * ~missing[:DENSE_COLUMNS]
        steps = xp.ones((size, len(some)), np.int64)
        steps[:-1] = xp.rint(xp.log1p(values) * (1 << LOG_STEP_BITS)).astype(np.int64)
        pieces = steps >> LOW_BITS, steps & ((1 << LOW_BITS) - 1), missing
        rows = xp.concatenate([each.astype(np.float64) for each in pieces])
        sums += to_host(xp.matmul(rows, rows.T)).astype(np.int64)
    high, low = slice(size), slice(size, 2 * size)
    exact = sums.astype(object)
    across = exact[high, low] + exact[low, high]
    products = (exact[high, high] << 2 * LOW_BITS) + (across << LOW_BITS) + exact[low, low]
    return products, sums[2 * size :, 2 * size :]
