"""This module holds the KMeans passes that read every row of a matrix.

`profile` summarizes the columns, and `nearest` measures each row's distance to its nearest center.
"""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.nearest import add_square, min_distances, padded_centers
from clickmill.backends.cpu.clustering.tiling import FLOAT_DTYPES, PREFETCH_TILES
from clickmill.backends.cpu.intrinsics import prefetch_range
from clickmill.backends.cpu.jit import kernel, reads, writes
from clickmill.backends.tiles import TILE_ROWS, Tiles

PROFILE_TILES = 4
"""The profile's accumulators are updated once for this many tiles."""
SIZE_COPIES = 4
"""Rows take turns among this many counters, so that equal labels do not wait for each other."""


def profile(rows: Tiles | Array) -> Array:
    """Returns each column's minimum, maximum, mean and sum of squared deviations, as four rows.

    An array must be C-contiguous. It gives exactly the same result as its tiles.
    """
    # Either way, TILE_ROWS rows are one flat run of cells, with an accumulator for each cell.
    row_count = rows.rows if isinstance(rows, Tiles) else len(rows)
    run_count = row_count // (PROFILE_TILES * TILE_ROWS) * PROFILE_TILES
    if isinstance(rows, Tiles):
        first_row = rows.values[0, :, 0]
        rest = rows.take(np.arange(run_count * TILE_ROWS, row_count))
        runs = rows.values[:run_count]
        run_origins = np.repeat(first_row, TILE_ROWS)
    else:
        first_row = rows[0]
        rest = rows[run_count * TILE_ROWS :]
        runs = rows[: run_count * TILE_ROWS]
        run_origins = np.tile(first_row, TILE_ROWS)

    # Values are measured from the first row, so that the sum of squares does not cancel.
    extremes = np.stack([run_origins, run_origins])
    moments = np.zeros(extremes.shape)
    _profile(runs.reshape(run_count, len(run_origins)), run_origins, *extremes, *moments)
    accumulators = np.concatenate([extremes, moments])
    if isinstance(rows, Tiles):
        by_lane = accumulators.reshape(4, -1, TILE_ROWS).swapaxes(1, 2).copy()
    else:
        by_lane = accumulators.reshape(4, TILE_ROWS, -1)
    minima, maxima, sums, squares = by_lane
    with np.errstate(all="ignore"):  # The caller reports columns that hold NaN or infinity.
        offsets = np.subtract(rest, first_row, dtype=np.float64, order="C")
        total = sums.sum(axis=0) + offsets.sum(axis=0)
        squared_deviations = squares.sum(axis=0) + (offsets**2).sum(axis=0) - total**2 / row_count
        mean = first_row + total / row_count
    minimum = np.concatenate([minima, rest]).min(axis=0)
    maximum = np.concatenate([maxima, rest]).max(axis=0)
    return np.stack([minimum, maximum, mean, squared_deviations])


@kernel(
    *[
        (reads(dtype, 2), reads(dtype), *[writes(dtype)] * 2, *[writes("float64")] * 2)
        for dtype in FLOAT_DTYPES
    ]
)
def _profile(
    runs: Array, origins: Array, minima: Array, maxima: Array, sums: Array, squares: Array
) -> None:
    for start in range(0, len(runs), PROFILE_TILES):
        group = runs[start:]
        for index in range(len(origins)):
            minimum, maximum = minima[index], maxima[index]
            total, square = sums[index], squares[index]
            for run in range(PROFILE_TILES):
                cell = group[run, index]
                minimum = cell if cell < minimum else minimum
                maximum = cell if cell > maximum else maximum
                offset = np.float64(cell) - np.float64(origins[index])
                total += offset
                square += offset * offset
            minima[index], maxima[index] = minimum, maximum
            sums[index], squares[index] = total, square


def nearest(tiles: Tiles, centers: Array) -> tuple[Array, Array]:
    """Returns the index of each row's nearest center, and the squared distance to it.

    Distances are sums of squared differences, which are more accurate than dot products.
    """
    dtype = tiles.values.dtype
    labels = np.empty(tiles.padded_rows, np.int32)
    squared_distances = np.empty(tiles.padded_rows, dtype)
    _nearest(tiles.values, padded_centers(centers, dtype), labels, squared_distances)
    return labels[: tiles.rows], squared_distances[: tiles.rows]


@kernel(
    *[(reads(dtype, 3), reads(dtype, 2), writes("int32"), writes(dtype)) for dtype in FLOAT_DTYPES]
)
def _nearest(values: Array, weights: Array, labels: Array, squared_distances: Array) -> None:
    size = values.shape[1] * TILE_ROWS
    for index in range(len(values)):
        prefetch_range(values, (index + PREFETCH_TILES) * size, size)
        start = index * TILE_ROWS
        min_distances(values[index], weights, labels[start:], squared_distances[start:])


def squared_distances(table: Array, centers: Array, labels: Array) -> Array:
    """Returns each row's squared distance to the center of its label, rounded as by `nearest`."""
    squares = np.empty(len(table), table.dtype)
    _squared_distances(table, centers.astype(table.dtype, order="C"), labels, squares)
    return squares


@kernel(
    *[
        (reads(dtype, 2).copy(layout="A"), reads(dtype, 2), reads("int32"), writes(dtype))
        for dtype in FLOAT_DTYPES
    ]
)
def _squared_distances(table: Array, centers: Array, labels: Array, squares: Array) -> None:
    # Four rows take turns, because each row's additions have to wait for one another.
    for start in range(0, len(table), 4):
        a = uint64(start)
        b = uint64(min(start + 1, len(table) - 1))
        c = uint64(min(start + 2, len(table) - 1))
        d = uint64(min(start + 3, len(table) - 1))
        sum_a = sum_b = sum_c = sum_d = squares.dtype.type(0)
        for column in range(table.shape[1]):
            sum_a = add_square(sum_a, table[a, column] - centers[uint64(labels[a]), column])
            sum_b = add_square(sum_b, table[b, column] - centers[uint64(labels[b]), column])
            sum_c = add_square(sum_c, table[c, column] - centers[uint64(labels[c]), column])
            sum_d = add_square(sum_d, table[d, column] - centers[uint64(labels[d]), column])
        squares[a], squares[b], squares[c], squares[d] = sum_a, sum_b, sum_c, sum_d


def cluster_sizes(labels: Array, cluster_count: int, mask: Array | None) -> Array:
    """Returns the number of rows with each label. A boolean `mask` selects which rows count."""
    if mask is not None and mask.shape != labels.shape:
        raise IndexError(f"The mask has {len(mask):,} entries for {len(labels):,} rows.")
    sizes = np.zeros((SIZE_COPIES, cluster_count), np.int64)
    _count_labels(labels, np.ones(len(labels), np.bool_) if mask is None else mask, sizes)
    return np.asarray(sizes.sum(axis=0))


@kernel((reads("int32"), reads("boolean"), writes("int64", 2)))
def _count_labels(labels: Array, mask: Array, sizes: Array) -> None:
    for row in range(len(labels)):
        sizes[row & (SIZE_COPIES - 1), uint64(labels[row])] += mask[row]
