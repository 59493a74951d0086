"""The passes over tiles of rows that KMeans is made of."""

from typing import Any

import numpy as np
from numba import float64
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.nearest import (
    CENTER_GROUP,
    differing_labels,
    least_distances,
    least_dot_products,
)
from clickmill.backends.cpu.clustering.tiling import FLOATS, PREFETCH_TILES
from clickmill.backends.cpu.intrinsics import prefetch_range, trailing_zeros
from clickmill.backends.cpu.jit import FLAG, INT, helper, kernel, reads, writes
from clickmill.backends.tiles import TILE_ROWS, Assignment, Tiles

# Adding this to a float64 below 2^51 rounds it to an integer, and leaves that in the low bits.
# Unlike a conversion, it is a vector operation on every CPU.
ROUNDER = 1.5 * 2**52
ROUNDER_BITS = int(np.float64(ROUNDER).view(np.int64))
MAX_ROUNDING_SHARE = 1e-3
"""The rounding error of a dot product may be this share of the squared gap between two centers."""


def profile(tiles: Tiles) -> Array:
    # Deviations from the first row keep the sum of squares from cancelling.
    origin = tiles.values[0, :, 0].astype(np.float64)
    by_column = np.zeros((len(origin), 4, TILE_ROWS))
    lanes = by_column.swapaxes(0, 1)
    lanes[:2] = origin[:, None]
    _profile(tiles.values, tiles.rows, origin, by_column.reshape(len(origin), -1))
    with np.errstate(all="ignore"):
        total, squares = lanes[2].sum(axis=1), lanes[3].sum(axis=1)
        mean, deviations = origin + total / tiles.rows, squares - total**2 / tiles.rows
    return np.stack([lanes[0].min(axis=1), lanes[1].max(axis=1), mean, deviations])


@helper
def _prefetch_tile(values: Array, index: int) -> None:
    size = values.shape[1] * TILE_ROWS
    prefetch_range(values, index * size, size)


@helper
def _profile_tile(cells: Array, filled: int, origin: Array, lanes: Array) -> None:
    for column in range(len(origin)):
        zero, found = origin[column], lanes[column]
        for lane in range(filled):
            cell = np.float64(cells[column, lane])
            found[lane] = cell if cell < found[lane] else found[lane]
            most = lane + TILE_ROWS
            found[most] = cell if cell > found[most] else found[most]
            found[lane + 2 * TILE_ROWS] += cell - zero
            found[lane + 3 * TILE_ROWS] += (cell - zero) * (cell - zero)


@kernel(*[(reads(kind, 3), INT, reads("float64"), writes("float64", 2)) for kind in FLOATS])
def _profile(values: Array, rows: int, origin: Array, lanes: Array) -> None:
    whole = rows // TILE_ROWS
    for index in range(whole):
        _prefetch_tile(values, index + PREFETCH_TILES)
        _profile_tile(values[index], TILE_ROWS, origin, lanes)
    if whole < len(values):
        _profile_tile(values[whole], rows % TILE_ROWS, origin, lanes)


def _weights(terms: Array, starts: Array | float, dtype: Any) -> Array:
    """Filled up to whole groups with centers that never win."""
    weights = np.zeros((-(-len(terms) // CENTER_GROUP) * CENTER_GROUP, terms.shape[1] + 1), dtype)
    weights[: len(terms), :-1], weights[: len(terms), -1] = terms, starts
    weights[len(terms) :, -1] = np.inf
    return weights


def score_weights(centers: Array, dtype: Any) -> tuple[Array, Array, bool]:
    """Returns the centers' middle, the weights that score a row x, and whether to use differences.

    As a rule, the dot product of the weights with x is |x - c|^2 - |x - middle|^2. Measuring from
    the middle keeps its rounding error as small as that of x itself, however far from 0 x is. But
    two centers that are close together and far from the middle get scores that differ by less
    than that error. The weights are then the centers themselves, and the score is a sum of
    squared differences, which takes twice the operations. The choice depends on the centers alone,
    so it is the same for every piece of the rows.
    """
    middle = np.sort(centers, axis=0)[len(centers) // 2].astype(dtype).astype(np.float64)
    offsets = np.subtract(centers, middle, order="C")
    share = float(np.finfo(dtype).eps) / MAX_ROUNDING_SHARE
    if _has_close_pair(offsets, middle, share, np.empty(len(centers))):
        return middle, _weights(centers, 0, dtype), True
    starts = (offsets * (offsets + 2 * middle)).sum(axis=1)
    return middle, _weights(-2 * offsets, starts, dtype), False


@kernel((reads("float64", 2), reads("float64"), float64, writes("float64")))
def _has_close_pair(offsets: Array, middle: Array, share: float, min_gaps: Array) -> bool:
    """Tells whether the squared gap of two distinct centers is below `share` of their terms."""
    for first in range(len(offsets)):
        terms = 0.0
        for column in range(len(middle)):
            offset = offsets[first, column]
            terms += abs(offset) * (abs(offset) + 2 * abs(middle[column]))
        min_gaps[first] = share * terms
        for second in range(first):
            min_gap, gap = max(min_gaps[first], min_gaps[second]), 0.0
            for column in range(len(middle)):
                gap += (offsets[first, column] - offsets[second, column]) ** 2
                if gap >= min_gap:  # The first column settles nearly every pair.
                    break
            if 0 < gap < min_gap:
                return True
    return False


def assign(tiles: Tiles, centers: Array, state: Assignment, grid: Array) -> None:
    """Only the rows that changed cluster are moved within the sums."""
    dtype, labels, sums = tiles.values.dtype, state.labels, state.sums
    _, weights, by_differences = score_weights(centers, dtype)
    found = np.empty(TILE_ROWS, np.int32), np.empty(TILE_ROWS, dtype)
    steps = np.empty(tiles.values.shape[1:])
    rows = tiles.values, tiles.rows
    _assign(*rows, weights, by_differences, labels, sums, grid, *found, steps, steps.view(np.int64))


@helper
def round_to_grid(cells: Array, grid: Array, steps: Array) -> None:
    for column in range(len(cells)):
        origin, scale = grid[0, column], grid[1, column]
        for lane in range(cells.shape[1]):
            steps[column, lane] = (cells[column, lane] - origin) * scale + ROUNDER


@helper
def _add_row(step_bits: Array, lane: int, sign: int, sums: Array) -> None:
    for column in range(len(step_bits)):
        sums[column] += sign * (step_bits[column, uint64(lane)] - ROUNDER_BITS)
    sums[len(step_bits)] += sign


@helper
def move_row(step_bits: Array, lane: int, old: int, new: int, sums: Array) -> None:
    if old >= 0:
        _add_row(step_bits, lane, -1, sums[old])
    _add_row(step_bits, lane, 1, sums[new])


STEPS = writes("float64", 2), reads("int64", 2)
_STATE = writes("int32"), writes("int64", 2), reads("float64", 2), writes("int32")


@kernel(
    *[(reads(kind, 3), INT, reads(kind, 2), FLAG, *_STATE, writes(kind), *STEPS) for kind in FLOATS]
)
def _assign(
    values: Array,
    rows: int,
    weights: Array,
    by_differences: bool,
    labels: Array,
    sums: Array,
    grid: Array,
    new: Array,
    scores: Array,
    steps: Array,
    step_bits: Array,
) -> None:
    for index in range(len(values)):
        _prefetch_tile(values, index + PREFETCH_TILES)
        cells, old = values[index], labels[index * TILE_ROWS :]
        if by_differences:
            least_distances(cells, weights, new, scores)
        else:
            least_dot_products(cells, weights, new, scores)
        changed = differing_labels(old, new)
        if changed:
            round_to_grid(cells, grid, steps)
        while changed:
            lane = trailing_zeros(changed)
            changed &= changed - uint64(1)
            if index * TILE_ROWS + lane < rows:
                move_row(step_bits, lane, old[lane], new[lane], sums)
            old[lane] = new[lane]


def nearest(tiles: Tiles, centers: Array) -> tuple[Array, Array]:
    size, dtype = tiles.room, tiles.values.dtype
    labels, distances = np.empty(size, np.int32), np.empty(size, dtype)
    _nearest(tiles.values, _weights(centers, 0, dtype), labels, distances)
    return labels[: tiles.rows], distances[: tiles.rows]


@kernel(*[(reads(kind, 3), reads(kind, 2), writes("int32"), writes(kind)) for kind in FLOATS])
def _nearest(values: Array, weights: Array, labels: Array, distances: Array) -> None:
    for index in range(len(values)):
        _prefetch_tile(values, index + PREFETCH_TILES)
        first = index * TILE_ROWS
        least_distances(values[index], weights, labels[first:], distances[first:])
