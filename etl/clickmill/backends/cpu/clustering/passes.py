"""This module runs a Lloyd pass: it relabels the rows that `bounds` cannot skip, a tile at a time.

A row is first labelled with the integer arithmetic of `quantized`. If that leaves it no margin, it
is labelled again from squared differences. Margins allow for all rounding, so every label is
exactly the one that `kmeans.nearest` gives.
"""

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.bounds import (
    MASK_ROWS,
    add_drift,
    differing_labels,
    find_margins,
    list_expired_rows,
    scatter,
)
from clickmill.backends.cpu.clustering.nearest import padded_centers, two_min_distances
from clickmill.backends.cpu.clustering.quantized import (
    GRID_COLUMNS,
    PADDING_SCORE,
    choose_grid,
    quantize_centers,
    quantize_rows,
    two_min_scores,
)
from clickmill.backends.cpu.clustering.sums import move_row, padded_scaling
from clickmill.backends.cpu.clustering.tiling import (
    FLOAT_DTYPES,
    TRANSPOSE_COLUMNS,
    aligned_empty,
    can_transpose,
    transpose_tile,
)
from clickmill.backends.cpu.clustering.vectors import CENTER_GROUP_SIZE
from clickmill.backends.cpu.intrinsics import prefetch, trailing_zeros
from clickmill.backends.cpu.jit import FLOAT, INT, helper, kernel, reads, writes
from clickmill.backends.tiles import TILE_ROWS, Assignment, Tiles

BATCH_ROWS = 4096
"""About this many rows are listed before they are relabelled, so their bounds stay in the cache."""
PREFETCH_ROWS = 2 * TILE_ROWS
"""The row that is listed this far ahead is prefetched."""
INDEX_PADDING = TILE_ROWS + PREFETCH_ROWS
"""The last index of a batch is repeated this often, for whole tiles and for looking ahead."""
SPARE_ROWS = GRID_COLUMNS // TRANSPOSE_COLUMNS
"""Vector loads run past the end of a row, into at most this many of the following rows."""

# These are the layouts of a table. Rows that are not ROW_MAJOR are copied to a buffer that is.
ROW_MAJOR = 0
STRIDED = 1
TILED = 2

_thread_state = threading.local()


class _Buffers(NamedTuple):
    """The working arrays of the kernel, which cannot allocate any."""

    weights: Array
    rounded_drift: Array
    indices: Array
    lanes: Array
    copied_rows: Array
    cells: Array
    pairs: Array
    tile_labels: Array
    squares: Array


def _thread_buffers(center_count: int, columns: int, dtype: Any) -> _Buffers:
    """Returns this thread's buffers, which it keeps for as long as its passes have one shape."""
    shape = center_count, columns, dtype
    if getattr(_thread_state, "shape", None) != shape:
        _thread_state.buffers = _new_buffers(*shape)
        _thread_state.shape = shape
    buffers: _Buffers = _thread_state.buffers
    return buffers


def _new_buffers(center_count: int, columns: int, dtype: Any) -> _Buffers:
    width = columns + 1 + -(columns + 1) % GRID_COLUMNS
    padded_count = center_count + -center_count % CENTER_GROUP_SIZE
    weights = np.zeros((padded_count, (columns + 1) // 2 + 1), np.int32)
    weights[:, -1] = PADDING_SCORE
    return _Buffers(
        weights=weights,
        rounded_drift=np.zeros((2, padded_count + 1), np.float32),
        indices=np.empty(BATCH_ROWS + MASK_ROWS + INDEX_PADDING, np.uint32),
        lanes=np.arange(TILE_ROWS, dtype=np.uint32),
        copied_rows=np.zeros((TILE_ROWS, width), dtype),
        cells=aligned_empty((width, TILE_ROWS), dtype),
        pairs=aligned_empty((width // 2, TILE_ROWS), np.int32),
        tile_labels=aligned_empty((2, TILE_ROWS), np.int32),
        squares=aligned_empty((2, TILE_ROWS), dtype),
    )


class Reassigner:
    """The constants of one Lloyd pass, which serve any number of matrices."""

    def __init__(self, centers: Array, scaling: Array, dtype: Any) -> None:
        """Takes the fixed-point `scaling` that `backends.matrices.LloydPass` describes."""
        self._center_count, columns = centers.shape
        self._centers = padded_centers(centers, dtype)
        self._scaling = scaling
        self._padded_scaling = padded_scaling(scaling)
        # These are the relative and the absolute error of a distance from squared differences.
        precision = np.finfo(dtype)
        self._errors = (columns + 8) * float(precision.eps), math.sqrt(columns * precision.tiny)

    def initial_state(self, rows: Array | Tiles) -> Assignment:
        """Returns the state before the first pass, in which no row belongs to a cluster."""
        row_count = rows.rows if isinstance(rows, Tiles) else len(rows)
        grid, radius = choose_grid(rows, row_count)
        return Assignment(
            centers=self._centers[: self._center_count, :-1].astype(np.float64),
            scaling=self._scaling,
            labels=np.full(row_count, -1, np.int32),
            padded_sums=np.zeros((self._center_count, self._padded_scaling.shape[1]), np.int64),
            drift=np.zeros(self._center_count),
            limits=np.zeros(row_count, np.float32),
            grid=grid,
            radius=radius,
        )

    def reassign(self, rows: Array | Tiles, state: Assignment) -> None:
        """Assigns each row to its nearest center, and updates `state` in place."""
        if isinstance(rows, Tiles):
            table, layout = rows.values.reshape(-1, TILE_ROWS), TILED
        else:
            table, layout = rows, ROW_MAJOR if can_transpose(rows) else STRIDED
        _reassign(
            table,
            layout,
            self._centers,
            *self._errors,
            self._padded_scaling,
            state.radius,
            state.grid,
            state.centers,
            state.drift,
            state.labels,
            state.limits,
            state.padded_sums,
            *_thread_buffers(self._center_count, state.centers.shape[1], table.dtype),
        )


@helper
def _copy_rows(table: Array, layout: int, indices: Array, columns: int, copies: Array) -> None:
    """Copies the rows at the first TILE_ROWS of `indices` to `copies`."""
    for lane in range(TILE_ROWS):
        row = np.int64(indices[lane])
        if layout == TILED:
            cells = table[row // TILE_ROWS * columns :, row % TILE_ROWS]
        else:
            cells = table[row]
        for column in range(columns):
            copies[lane, column] = cells[column]


@helper
def _prefetch_rows(table: Array, layout: int, indices: Array, columns: int, quarter: int) -> None:
    """Prefetches a quarter of the tile that is listed PREFETCH_ROWS into `indices`.

    Asking for a whole tile at once would fill the CPU's queue of cache misses, and stall it.
    """
    if layout != STRIDED:
        # Only the two ends of a row are prefetched. The CPU fetches the rest of a long row itself.
        # A tile lies where its rows would lie, so this also prefetches the tiles of a full pass.
        for lane in range(TILE_ROWS // 4):
            row = indices[uint64(PREFETCH_ROWS + quarter * (TILE_ROWS // 4) + lane)]
            start = np.int64(row) * columns
            prefetch(table, start)
            prefetch(table, start + columns - 1)


def _reassign_signature(dtype: str) -> tuple[Any, ...]:
    rows = reads(dtype, 2).copy(layout="A"), INT
    constants = reads(dtype, 2), FLOAT, FLOAT, reads("float64", 2)
    matrix_state = FLOAT, writes(dtype, 2), writes("float64", 2), writes("float64")
    row_state = writes("int32"), writes("float32"), writes("int64", 2)
    lists = writes("int32", 2), writes("float32", 2), writes("uint32"), writes("uint32")
    tiles = *[writes(dtype, 2)] * 2, *[writes("int32", 2)] * 2, writes(dtype, 2)
    return *rows, *constants, *matrix_state, *row_state, *lists, *tiles


@kernel(*map(_reassign_signature, FLOAT_DTYPES))
def _reassign(
    table: Array,
    layout: int,
    centers: Array,
    relative_error: float,
    absolute_error: float,
    scaling: Array,
    radius: float,
    grid: Array,
    state_centers: Array,
    drift: Array,
    labels: Array,
    limits: Array,
    sums: Array,
    weights: Array,
    rounded_drift: Array,
    indices: Array,
    lanes: Array,
    copied_rows: Array,
    cells: Array,
    pairs: Array,
    tile_labels: Array,
    squares: Array,
) -> None:
    """Relabels the rows whose limit is reached, and updates their limits and the sums."""
    columns = state_centers.shape[1]
    add_drift(centers, state_centers, relative_error, drift, rounded_drift)
    grid_error = quantize_centers(state_centers, radius, grid, weights)
    step = 1 / grid[1, 0]
    use_grid = grid_error < math.inf

    start = count = uncertain_count = 0
    while start < len(labels) or uncertain_count:
        # A batch holds either the rows of the last batch that the grid could not label, or the next
        # rows whose limit is reached. If the grid fails on most rows, it is not tried again.
        on_grid = use_grid and not uncertain_count
        use_grid &= 2 * uncertain_count <= count
        count, uncertain_count = uncertain_count, 0
        if not count:
            count, start = list_expired_rows(
                labels, limits, rounded_drift[1], start, indices, BATCH_ROWS
            )
        for index in range(count, count + INDEX_PADDING if count else 0):
            indices[uint64(index)] = indices[uint64(count - 1)]
        unit = step if on_grid else 1.0
        error = absolute_error / unit + (grid_error if on_grid else 0.0)

        for first in range(0, count, TILE_ROWS):
            rows = indices[first:]
            source, source_rows = table, rows
            if layout != ROW_MAJOR or rows[TILE_ROWS - 1] + SPARE_ROWS >= len(labels):
                _copy_rows(table, layout, rows, columns, copied_rows)
                source, source_rows = copied_rows, lanes
            _prefetch_rows(table, layout, rows, columns, 0)
            if on_grid:
                quantize_rows(source, source_rows, grid, pairs)
                _prefetch_rows(table, layout, rows, columns, 1)
                two_min_scores(pairs, weights, tile_labels[1], squares)
            else:
                transpose_tile(source, source_rows, cells)
                _prefetch_rows(table, layout, rows, columns, 1)
                two_min_distances(cells, centers, tile_labels[1], squares)
            _prefetch_rows(table, layout, rows, columns, 2)
            used_lanes = (uint64(1) << uint64(min(TILE_ROWS, count - first))) - uint64(1)
            uncertain = find_margins(squares, 2 * relative_error, error, unit)
            uncertain &= used_lanes if on_grid else uint64(0)

            for lane in range(TILE_ROWS):
                tile_labels[0, lane] = labels[rows[lane]]
                squares[0, lane] += rounded_drift[0, uint64(tile_labels[1, lane])]
            _prefetch_rows(table, layout, rows, columns, 3)
            scatter(squares, rows, limits)
            changed = differing_labels(tile_labels) & used_lanes & ~uncertain
            while changed:
                position = uint64(trailing_zeros(changed))
                changed &= changed - uint64(1)  # This clears the lowest set bit.
                old_label, new_label = tile_labels[0, position], tile_labels[1, position]
                move_row(source, source_rows[position], scaling, old_label, new_label, sums)
                labels[rows[position]] = new_label
            while uncertain:  # These overwrite indices that have been used already.
                indices[uint64(uncertain_count)] = rows[uint64(trailing_zeros(uncertain))]
                uncertain_count += 1
                uncertain &= uncertain - uint64(1)
