"""This module holds the KMeans passes that read every tile of a matrix.

`profile` summarizes the columns, `assign` runs a Lloyd pass, and `nearest` measures each row's
distance to its nearest center.
"""

from typing import Any

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.nearest import (
    CENTER_GROUP_SIZE,
    differing_labels,
    min_distances,
    min_dot_products,
)
from clickmill.backends.cpu.clustering.tiling import FLOAT_DTYPES, PREFETCH_TILES
from clickmill.backends.cpu.intrinsics import prefetch_range, trailing_zeros
from clickmill.backends.cpu.jit import FLAG, FLOAT, INT, helper, kernel, reads, writes
from clickmill.backends.tiles import TILE_ROWS, Assignment, Tiles

ROUNDING_OFFSET = 1.5 * 2**52
"""Adding this to a float64 below 2^51 rounds it to an integer, which is left in the low bits.

Unlike a conversion to int64, the addition is a vector operation on every CPU.
"""
ROUNDING_OFFSET_BITS = int(np.float64(ROUNDING_OFFSET).view(np.int64))
MAX_RELATIVE_ERROR = 1e-3
"""A dot product's rounding error may be this fraction of the squared gap between two centers."""
FIXED_POINT_BUFFER_TYPES = writes("float64", 2), reads("int64", 2)
"""The types of the arguments `fixed` and `fixed_bits`, which are two views of one buffer."""


def profile(tiles: Tiles) -> Array:
    """Returns each column's minimum, maximum, mean and sum of squared deviations, as four rows."""
    # Values are measured from the first row, so that the sum of squares does not cancel.
    origin = tiles.values[0, :, 0].astype(np.float64)
    accumulators = np.zeros((len(origin), 4, TILE_ROWS))
    minima, maxima, sums, squares = accumulators.swapaxes(0, 1)
    minima[:] = origin[:, None]
    maxima[:] = origin[:, None]
    _profile(tiles.values, tiles.rows, origin, accumulators.reshape(len(origin), -1))
    with np.errstate(all="ignore"):  # The caller reports columns that hold NaN or infinity.
        total = sums.sum(axis=1)
        mean = origin + total / tiles.rows
        squared_deviations = squares.sum(axis=1) - total**2 / tiles.rows
    return np.stack([minima.min(axis=1), maxima.max(axis=1), mean, squared_deviations])


@helper
def _prefetch_tile(values: Array, index: int) -> None:
    size = values.shape[1] * TILE_ROWS
    prefetch_range(values, index * size, size)


@helper
def _profile_tile(cells: Array, used_lanes: int, origin: Array, accumulators: Array) -> None:
    """Updates each column's accumulators: TILE_ROWS each of minima, maxima, sums and squares."""
    for column in range(len(origin)):
        zero = origin[column]
        totals = accumulators[column]
        for lane in range(used_lanes):
            cell = np.float64(cells[column, lane])
            totals[lane] = cell if cell < totals[lane] else totals[lane]
            max_slot = lane + TILE_ROWS
            totals[max_slot] = cell if cell > totals[max_slot] else totals[max_slot]
            totals[lane + 2 * TILE_ROWS] += cell - zero
            totals[lane + 3 * TILE_ROWS] += (cell - zero) * (cell - zero)


@kernel(*[(reads(dtype, 3), INT, reads("float64"), writes("float64", 2)) for dtype in FLOAT_DTYPES])
def _profile(values: Array, row_count: int, origin: Array, accumulators: Array) -> None:
    full_tiles = row_count // TILE_ROWS
    for index in range(full_tiles):
        _prefetch_tile(values, index + PREFETCH_TILES)
        _profile_tile(values[index], TILE_ROWS, origin, accumulators)
    if full_tiles < len(values):
        _profile_tile(values[full_tiles], row_count % TILE_ROWS, origin, accumulators)


def _padded_weights(coefficients: Array, biases: Array | float, dtype: Any) -> Array:
    """Returns a row of coefficients and a bias for each center, padded to whole groups of centers.

    The padding rows have an infinite bias, so they are never the nearest.
    """
    center_count, columns = coefficients.shape
    padded_count = center_count + -center_count % CENTER_GROUP_SIZE
    weights = np.zeros((padded_count, columns + 1), dtype)
    weights[:center_count, :-1] = coefficients
    weights[:center_count, -1] = biases
    weights[center_count:, -1] = np.inf
    return weights


def score_weights(centers: Array, dtype: Any) -> tuple[Array, Array, bool]:
    """Returns the centers' median, the weights that score a row, and whether to use differences.

    Normally, the score of a row x for a center c is the dot product of x with c's weights, which
    equals |x - c|^2 - |x - median|^2. Measuring from the median keeps the rounding error as small
    as that of x itself, however far x is from 0.

    However, two centers that are close together and far from the median get scores that differ by
    less than that error. In that case the weights are the centers themselves, and the score is a
    sum of squared differences, which takes twice the operations. The choice depends only on the
    centers, so it is the same for every chunk of rows.
    """
    median = np.sort(centers, axis=0)[len(centers) // 2].astype(dtype).astype(np.float64)
    offsets = np.subtract(centers, median, order="C")
    tolerance = float(np.finfo(dtype).eps) / MAX_RELATIVE_ERROR
    if _has_close_pair(offsets, median, tolerance, np.empty(len(centers))):
        return median, _padded_weights(centers, 0, dtype), True
    biases = (offsets * (offsets + 2 * median)).sum(axis=1)
    return median, _padded_weights(-2 * offsets, biases, dtype), False


@kernel((reads("float64", 2), reads("float64"), FLOAT, writes("float64")))
def _has_close_pair(offsets: Array, median: Array, tolerance: float, min_gaps: Array) -> bool:
    """Returns whether two distinct centers are too close for dot products to tell them apart.

    That is so if their squared gap is below `tolerance` times the size of the terms in either
    one's score. `offsets` holds the centers minus the median, and `min_gaps` is a buffer.
    """
    for first in range(len(offsets)):
        terms = 0.0
        for column in range(len(median)):
            offset = offsets[first, column]
            terms += abs(offset) * (abs(offset) + 2 * abs(median[column]))
        min_gaps[first] = tolerance * terms
        for second in range(first):
            min_gap = max(min_gaps[first], min_gaps[second])
            gap = 0.0
            for column in range(len(median)):
                gap += (offsets[first, column] - offsets[second, column]) ** 2
                if gap >= min_gap:  # The first column settles nearly every pair.
                    break
            if 0 < gap < min_gap:
                return True
    return False


def assign(tiles: Tiles, centers: Array, state: Assignment, scaling: Array) -> None:
    """Assigns each row to its nearest center, and updates the labels and sums in `state`.

    Only rows whose label changes touch the sums. `scaling` is the fixed-point scale of the sums,
    as `backends.matrices.LloydPass` describes it.
    """
    dtype = tiles.values.dtype
    _, weights, by_differences = score_weights(centers, dtype)
    fixed = np.empty(tiles.values.shape[1:])
    _assign(
        tiles.values,
        tiles.rows,
        weights,
        by_differences,
        state.labels,
        state.sums,
        scaling,
        np.empty(TILE_ROWS, np.int32),
        np.empty(TILE_ROWS, dtype),
        fixed,
        fixed.view(np.int64),
    )


@helper
def to_fixed_point(cells: Array, scaling: Array, fixed: Array) -> None:
    """Writes a tile's fixed-point values to `fixed`, each with ROUNDING_OFFSET added."""
    for column in range(len(cells)):
        origin = scaling[0, column]
        scale = scaling[1, column]
        for lane in range(cells.shape[1]):
            fixed[column, lane] = (cells[column, lane] - origin) * scale + ROUNDING_OFFSET


@helper
def _add_row(fixed_bits: Array, lane: int, sign: int, sums: Array) -> None:
    """Adds one row to a cluster's sums and row count, or subtracts it if `sign` is -1."""
    for column in range(len(fixed_bits)):
        sums[column] += sign * (fixed_bits[column, uint64(lane)] - ROUNDING_OFFSET_BITS)
    sums[len(fixed_bits)] += sign


@helper
def move_row(fixed_bits: Array, lane: int, old_label: int, new_label: int, sums: Array) -> None:
    """Moves one row from the sums of its old cluster, if it has one, to those of its new cluster.

    `fixed_bits` is the output of `to_fixed_point`, viewed as int64.
    """
    if old_label >= 0:
        _add_row(fixed_bits, lane, -1, sums[old_label])
    _add_row(fixed_bits, lane, 1, sums[new_label])


def _assign_signature(dtype: str) -> tuple[Any, ...]:
    inputs = reads(dtype, 3), INT, reads(dtype, 2), FLAG
    state = writes("int32"), writes("int64", 2), reads("float64", 2)
    buffers = writes("int32"), writes(dtype), *FIXED_POINT_BUFFER_TYPES
    return *inputs, *state, *buffers


@kernel(*map(_assign_signature, FLOAT_DTYPES))
def _assign(
    values: Array,
    row_count: int,
    weights: Array,
    by_differences: bool,
    labels: Array,
    sums: Array,
    scaling: Array,
    new_labels: Array,
    scores: Array,
    fixed: Array,
    fixed_bits: Array,
) -> None:
    """Runs the pass of `assign`. The arguments from `new_labels` on are buffers for one tile."""
    for index in range(len(values)):
        _prefetch_tile(values, index + PREFETCH_TILES)
        cells = values[index]
        old_labels = labels[index * TILE_ROWS :]
        if by_differences:
            min_distances(cells, weights, new_labels, scores)
        else:
            min_dot_products(cells, weights, new_labels, scores)
        changed = differing_labels(old_labels, new_labels)
        if changed:
            to_fixed_point(cells, scaling, fixed)
        while changed:
            lane = trailing_zeros(changed)
            changed &= changed - uint64(1)  # This clears the lowest set bit.
            if index * TILE_ROWS + lane < row_count:  # The padding stays out of the sums.
                move_row(fixed_bits, lane, old_labels[lane], new_labels[lane], sums)
            old_labels[lane] = new_labels[lane]


def nearest(tiles: Tiles, centers: Array) -> tuple[Array, Array]:
    """Returns the index of each row's nearest center, and the squared distance to it.

    Distances are sums of squared differences, which are more accurate than dot products.
    """
    dtype = tiles.values.dtype
    labels = np.empty(tiles.padded_rows, np.int32)
    squared_distances = np.empty(tiles.padded_rows, dtype)
    _nearest(tiles.values, _padded_weights(centers, 0, dtype), labels, squared_distances)
    return labels[: tiles.rows], squared_distances[: tiles.rows]


@kernel(
    *[(reads(dtype, 3), reads(dtype, 2), writes("int32"), writes(dtype)) for dtype in FLOAT_DTYPES]
)
def _nearest(values: Array, weights: Array, labels: Array, squared_distances: Array) -> None:
    for index in range(len(values)):
        _prefetch_tile(values, index + PREFETCH_TILES)
        start = index * TILE_ROWS
        min_distances(values[index], weights, labels[start:], squared_distances[start:])
