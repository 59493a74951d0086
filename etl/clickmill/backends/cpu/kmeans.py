"""The passes over tiles of rows that KMeans is made of."""

from collections.abc import Sequence

import numpy as np
from numpy import uint64

from clickmill.backends.cpu.intrinsics import prefetch, trailing_zeros
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.nearest import CENTRE_GROUP, nearest_centres
from clickmill.schema import TILE_ROWS, Array, Tiles

FLOATS = "float32", "float64"
CACHE_LINE_BYTES = 64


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
    lanes = np.zeros((4, len(origin), TILE_ROWS))
    lanes[:2] = origin[:, None]
    _profile(tiles.values, tiles.rows, origin, lanes)
    with np.errstate(all="ignore"):
        total, squares = lanes[2].sum(axis=1), lanes[3].sum(axis=1)
        mean, deviations = origin + total / tiles.rows, squares - total**2 / tiles.rows
    return np.stack([lanes[0].min(axis=1), lanes[1].max(axis=1), mean, deviations])


@kernel(*[(reads(kind, 3), INT, reads("float64"), writes("float64", 3)) for kind in FLOATS])
def _profile(values: Array, rows: int, origin: Array, lanes: Array) -> None:
    for index in range(len(values)):
        filled = min(TILE_ROWS, rows - index * TILE_ROWS)
        for column in range(len(origin)):
            cells, zero = values[index, column], origin[column]
            least, most = lanes[0, column], lanes[1, column]
            total, squares = lanes[2, column], lanes[3, column]
            for lane in range(filled):
                cell = np.float64(cells[lane])
                least[lane] = cell if cell < least[lane] else least[lane]
                most[lane] = cell if cell > most[lane] else most[lane]
                total[lane] += cell - zero
                squares[lane] += (cell - zero) * (cell - zero)


def assign(tiles: Tiles, centres: Array, labels: Array, sums: Array, grid: Array) -> None:
    # Less what all centres share, |x - c|^2 is a dot product. Measuring the centres from their
    # middle keeps its rounding error as small as the error of x itself, however far from 0 x is.
    centres = centres.astype(np.float64)
    middle = np.sort(centres, axis=0)[len(centres) // 2]
    offsets = centres - middle
    shape = -(-len(centres) // CENTRE_GROUP) * CENTRE_GROUP, centres.shape[1] + 1
    weights = np.zeros(shape, tiles.values.dtype)
    weights[:, -1] = np.inf
    weights[: len(centres), :-1] = -2 * offsets
    weights[: len(centres), -1] = (offsets * (offsets + 2 * middle)).sum(axis=1)
    _assign(tiles.values, tiles.rows, weights, labels, sums, grid, np.empty(TILE_ROWS, np.int32))


@helper
def _add_row(cells: Array, lane: int, grid: Array, sign: int, sums: Array) -> None:
    for column in range(len(cells)):
        steps = (cells[column, uint64(lane)] - grid[0, column]) * grid[1, column]
        sums[column] += sign * np.int64(np.rint(steps))
    sums[len(cells)] += sign


_STATE = writes("int32"), writes("int64", 2), reads("float64", 2), writes("int32")


@kernel(*[(reads(kind, 3), INT, reads(kind, 2), *_STATE) for kind in FLOATS])
def _assign(
    values: Array, rows: int, weights: Array, labels: Array, sums: Array, grid: Array, new: Array
) -> None:
    tile_size, line = values.shape[1] * TILE_ROWS, CACHE_LINE_BYTES // values.itemsize
    for index in range(len(values)):
        for ahead in range((index + 3) * tile_size, (index + 4) * tile_size, line):
            prefetch(values, ahead)
        cells, old = values[index], labels[index * TILE_ROWS :]
        changed = nearest_centres(cells, weights, old, new)
        while changed:
            lane = trailing_zeros(changed)
            changed &= changed - uint64(1)
            if len(sums) and index * TILE_ROWS + lane < rows:
                if old[lane] >= 0:
                    _add_row(cells, lane, grid, -1, sums[old[lane]])
                _add_row(cells, lane, grid, 1, sums[new[lane]])
            old[lane] = new[lane]


def distances(tiles: Tiles, centres: Array, labels: Array) -> Array:
    squares = np.zeros(len(labels))
    _distances(tiles.values, np.ascontiguousarray(centres, np.float64), labels, squares)
    return squares[: tiles.rows]


@kernel(
    *[(reads(kind, 3), reads("float64", 2), reads("int32"), writes("float64")) for kind in FLOATS]
)
def _distances(values: Array, centres: Array, labels: Array, squares: Array) -> None:
    for index in range(len(values)):
        for lane in range(TILE_ROWS):
            row = uint64(index * TILE_ROWS + lane)
            centre, total = centres[uint64(labels[row])], 0.0
            for column in range(len(centre)):
                gap = values[index, column, lane] - centre[column]
                total += gap * gap
            squares[row] = total


def trial_distances(tiles: Tiles, centre: Array, nearest: Array, out: Array) -> None:
    _trial_distances(tiles.values, centre, nearest, out)


@kernel(*[(reads(kind, 3), reads(kind), reads(kind), writes(kind)) for kind in FLOATS])
def _trial_distances(values: Array, centre: Array, nearest: Array, out: Array) -> None:
    for index in range(len(values)):
        first = index * TILE_ROWS
        squares, so_far = out[first : first + TILE_ROWS], nearest[first : first + TILE_ROWS]
        squares[:] = 0
        for column in range(len(centre)):
            cells, middle = values[index, column], centre[column]
            for lane in range(len(squares)):
                squares[lane] += (cells[lane] - middle) * (cells[lane] - middle)
        for lane in range(len(squares)):
            squares[lane] = min(squares[lane], so_far[lane])
