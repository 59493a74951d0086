"""The passes over tiles of rows that KMeans is made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import uint64

from clickmill.backends.cpu.intrinsics import CACHE_LINE_BYTES, prefetch_range, trailing_zeros
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.nearest import (
    CENTRE_GROUP,
    differing_labels,
    least_distances,
    least_dot_products,
)
from clickmill.schema import TILE_ROWS, Array, Tiles

FLOATS = "float32", "float64"
PREFETCH_TILES = 3


def tile(columns: Sequence[Array]) -> Tiles:
    rows, dtype = len(columns[0]), columns[0].dtype
    shape = -(-rows // TILE_ROWS), len(columns), TILE_ROWS
    size = shape[0] * shape[1] * shape[2] * dtype.itemsize
    # A vector that straddles two cache lines takes two loads.
    memory = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    values = memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:size].view(dtype).reshape(shape)
    # Columns of a row-major table share cache lines, so they are copied a stretch at a time.
    stretch = max(1, (1 << 14) // len(columns)) * TILE_ROWS
    for first in range(0, rows, stretch):
        for index, column in enumerate(columns):
            _fill_column(column[first : first + stretch], index, values[first // TILE_ROWS :])
    return Tiles(values, rows)


@kernel(*[(reads(kind).copy(layout="A"), INT, writes(kind, 3)) for kind in FLOATS])
def _fill_column(cells: Array, column: int, values: Array) -> None:
    whole = len(cells) // TILE_ROWS
    for index in range(whole):
        for lane in range(TILE_ROWS):
            values[index, uint64(column), lane] = cells[uint64(index * TILE_ROWS + lane)]
    for lane in range(TILE_ROWS if len(cells) % TILE_ROWS else 0):
        values[whole, column, lane] = cells[min(whole * TILE_ROWS + lane, len(cells) - 1)]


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
    """Filled up to whole groups with centres that never win."""
    weights = np.zeros((-(-len(terms) // CENTRE_GROUP) * CENTRE_GROUP, terms.shape[1] + 1), dtype)
    weights[: len(terms), :-1], weights[: len(terms), -1] = terms, starts
    weights[len(terms) :, -1] = np.inf
    return weights


def assign(tiles: Tiles, centres: Array, labels: Array, sums: Array, grid: Array) -> None:
    # Less what all centres share, |x - c|^2 is a dot product. Measuring the centres from their
    # middle keeps its rounding error as small as the error of x itself, however far from 0 x is.
    middle = np.sort(centres, axis=0)[len(centres) // 2]
    offsets, dtype = centres.astype(np.float64) - middle, tiles.values.dtype
    weights = _weights(-2 * offsets, (offsets * (offsets + 2 * middle)).sum(axis=1), dtype)
    found = np.empty(TILE_ROWS, np.int32), np.empty(TILE_ROWS, dtype)
    _assign(tiles.values, tiles.rows, weights, labels, sums, grid, *found)


@helper
def _add_row(cells: Array, lane: int, grid: Array, sign: int, sums: Array) -> None:
    for column in range(len(cells)):
        steps = (cells[column, uint64(lane)] - grid[0, column]) * grid[1, column]
        sums[column] += sign * np.int64(np.rint(steps))
    sums[len(cells)] += sign


_STATE = writes("int32"), writes("int64", 2), reads("float64", 2), writes("int32")


@kernel(*[(reads(kind, 3), INT, reads(kind, 2), *_STATE, writes(kind)) for kind in FLOATS])
def _assign(
    values: Array,
    rows: int,
    weights: Array,
    labels: Array,
    sums: Array,
    grid: Array,
    new: Array,
    scores: Array,
) -> None:
    for index in range(len(values)):
        _prefetch_tile(values, index + PREFETCH_TILES)
        cells, old = values[index], labels[index * TILE_ROWS :]
        least_dot_products(cells, weights, new, scores)
        changed = differing_labels(old, new)
        while changed:
            lane = trailing_zeros(changed)
            changed &= changed - uint64(1)
            if index * TILE_ROWS + lane < rows:
                if old[lane] >= 0:
                    _add_row(cells, lane, grid, -1, sums[old[lane]])
                _add_row(cells, lane, grid, 1, sums[new[lane]])
            old[lane] = new[lane]


def nearest(tiles: Tiles, centres: Array) -> tuple[Array, Array]:
    size, dtype = len(tiles.values) * TILE_ROWS, tiles.values.dtype
    labels, distances = np.empty(size, np.int32), np.empty(size, dtype)
    _nearest(tiles.values, _weights(centres, 0, dtype), labels, distances)
    return labels[: tiles.rows], distances[: tiles.rows]


@kernel(*[(reads(kind, 3), reads(kind, 2), writes("int32"), writes(kind)) for kind in FLOATS])
def _nearest(values: Array, weights: Array, labels: Array, distances: Array) -> None:
    for index in range(len(values)):
        _prefetch_tile(values, index + PREFETCH_TILES)
        first = index * TILE_ROWS
        least_distances(values[index], weights, labels[first:], distances[first:])
