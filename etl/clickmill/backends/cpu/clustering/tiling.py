"""This module copies rows into the tile layout that `backends/tiles.py` describes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.vectors import row_groups, shuffle, transpose_halves
from clickmill.backends.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    I64,
    intrinsic,
    pointer,
    prefetch_range,
)
from clickmill.backends.cpu.jit import INT, cgutils, kernel, reads, types, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.tiles import TILE_ROWS, Tiles

FLOAT_DTYPES = "float32", "float64"
"""The KMeans kernels are compiled for each of these dtypes."""
TRANSPOSE_COLUMNS = 4
"""Rows are transposed in registers, this many columns at a time."""
PREFETCH_TILES = 3
"""A pass over all rows prefetches the tile that lies this far ahead."""


def aligned_empty(shape: tuple[int, ...], dtype: Any, *, keep: bool = True) -> Array:
    """Returns an uninitialized array that starts at a cache line, so that no vector straddles two.

    If `keep` is false, it uses this thread's scratch buffer, which the next such call overwrites.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    capacity = byte_count + CACHE_LINE_BYTES
    memory = np.empty(capacity, np.uint8) if keep else scratch("tiles", capacity, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    aligned: Array = memory[start : start + byte_count].view(dtype)
    return aligned.reshape(shape)


def can_transpose(rows: Array) -> bool:
    """Returns whether `transpose_tile` can read this two-dimensional array."""
    return bool(rows.flags.c_contiguous and rows.shape[1] >= TRANSPOSE_COLUMNS)


def tile(columns: Array | Sequence[Array], *, keep: bool = True) -> Tiles:
    """Copies float columns of equal length into tiles. For a row-major array, pass `array.T`.

    If `keep` is false, the tiles use this thread's scratch buffer, and the next such call
    overwrites them.
    """
    row_count = len(columns[0])
    tile_count = (row_count + TILE_ROWS - 1) // TILE_ROWS
    values = aligned_empty((tile_count, len(columns), TILE_ROWS), columns[0].dtype, keep=keep)

    if isinstance(columns, np.ndarray) and can_transpose(columns.T):
        full_tiles = row_count // TILE_ROWS
        _transpose_tiles(columns.T, np.arange(TILE_ROWS, dtype=np.uint32), values[:full_tiles])
        last_rows = np.arange(full_tiles * TILE_ROWS, tile_count * TILE_ROWS).reshape(-1, TILE_ROWS)
        values[full_tiles:] = columns.T[np.minimum(last_rows, row_count - 1)].swapaxes(1, 2)
    else:
        for index, column in enumerate(columns):
            _fill_column(column, index, values)
    return Tiles(values, row_count)


@intrinsic
def transpose_tile(_: Any, rows: Any, indices: Any, tile: Any) -> Any:
    """Copies the rows at the first TILE_ROWS of `indices` into the tile."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, indices, tile = zip(signature.args, args, strict=True)
        piece = ir.VectorType(context.get_value_type(rows[0].dtype), TRANSPOSE_COLUMNS)
        shape = context.make_array(rows[0])(context, builder, rows[1]).shape
        columns = builder.extract_value(shape, 1)
        last_column = builder.sub(columns, I64(TRANSPOSE_COLUMNS))

        def load(array: Any, offset: Any, value_type: Any) -> Any:
            return builder.load(
                pointer(context, builder, array[0], array[1], offset, value_type), align=4
            )

        for lane, starts in row_groups(context, builder, indices, columns):
            groups = I64(0), columns, I64(TRANSPOSE_COLUMNS)
            with cgutils.for_range_slice(builder, *groups) as (column, _):
                # The last group of columns may overlap the one before it.
                is_inside = builder.icmp_signed("<", column, last_column)
                column = builder.select(is_inside, column, last_column)
                pieces = [load(rows, builder.add(start, column), piece) for start in starts]
                halves = [shuffle(builder, pieces[i], pieces[i + 4], range(8)) for i in range(4)]
                first_cell = builder.add(builder.mul(column, I64(TILE_ROWS)), lane)
                for step, cells in enumerate(transpose_halves(builder, halves)):
                    offset = builder.add(first_cell, I64(step * TILE_ROWS))
                    address = pointer(context, builder, *tile, offset, cells.type)
                    builder.store(cells, address, align=4)
        return context.get_dummy_value()

    return types.void(rows, indices, tile), generate


@kernel(*[(reads(dtype, 2), reads("uint32"), writes(dtype, 3)) for dtype in FLOAT_DTYPES])
def _transpose_tiles(rows: Array, lanes: Array, values: Array) -> None:
    size = TILE_ROWS * rows.shape[1]
    for index in range(len(values)):
        prefetch_range(rows, (index + PREFETCH_TILES) * size, size)
        transpose_tile(rows[index * TILE_ROWS :], lanes, values[index])


@kernel(*[(reads(dtype).copy(layout="A"), INT, writes(dtype, 3)) for dtype in FLOAT_DTYPES])
def _fill_column(cells: Array, column: int, values: Array) -> None:
    """Copies one column into the tiles, and pads a partial last tile with the last value."""
    full_tiles = len(cells) // TILE_ROWS
    for index in range(full_tiles):
        for lane in range(TILE_ROWS):
            values[index, uint64(column), lane] = cells[uint64(index * TILE_ROWS + lane)]
    if len(cells) % TILE_ROWS:
        for lane in range(TILE_ROWS):
            row = min(full_tiles * TILE_ROWS + lane, len(cells) - 1)
            values[full_tiles, column, lane] = cells[row]
