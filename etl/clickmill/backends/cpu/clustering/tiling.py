"""This module copies rows into the tile layout that `backends/tiles.py` describes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    I32,
    I64,
    intrinsic,
    pointer,
    prefetch_range,
)
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, types, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.tiles import TILE_ROWS, Tiles

FLOAT_DTYPES = "float32", "float64"
"""The KMeans kernels are compiled for each of these dtypes."""
TRANSPOSE_SIZE = 8
"""Rows are transposed in registers, in squares with this many rows and columns."""
PREFETCH_TILES = 3
"""A pass prefetches the tile that lies this far ahead."""


def tile(columns: Array | Sequence[Array], *, keep: bool = True) -> Tiles:
    """Copies float columns of equal length into tiles. For a row-major array, pass `array.T`.

    If `keep` is false, the tiles use this thread's scratch buffer, and the next such call
    overwrites them.
    """
    row_count = len(columns[0])
    dtype = columns[0].dtype
    tile_count = (row_count + TILE_ROWS - 1) // TILE_ROWS
    byte_count = tile_count * len(columns) * TILE_ROWS * dtype.itemsize
    # The tiles are aligned, because a vector that straddles two cache lines takes two loads.
    capacity = byte_count + CACHE_LINE_BYTES
    memory = np.empty(capacity, np.uint8) if keep else scratch("tiles", capacity, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    values = memory[start : start + byte_count].view(dtype)
    values = values.reshape(tile_count, len(columns), TILE_ROWS)

    transposed_tiles = 0
    if (
        isinstance(columns, np.ndarray)
        and columns.T.flags.c_contiguous
        and len(columns) >= TRANSPOSE_SIZE
    ):
        transposed_tiles = row_count // TILE_ROWS
        lanes = np.arange(TILE_ROWS, dtype=np.uint32)
        _transpose_tiles(columns.T, lanes, values[:transposed_tiles])
    if transposed_tiles < tile_count:
        for index, column in enumerate(columns):
            _fill_column(column[transposed_tiles * TILE_ROWS :], index, values[transposed_tiles:])
    return Tiles(values, row_count)


@intrinsic
def _transpose_square(_: Any, rows: Any, indices: Any, lane: Any, column: Any, tile: Any) -> Any:
    """Copies the square `rows[indices[lane:][:8], column:][:, :8]` into the tile, transposed."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows_value, indices_value, first_lane, first_column, tile_value = args
        vector = ir.VectorType(context.get_value_type(rows.dtype), TRANSPOSE_SIZE)
        half = TRANSPOSE_SIZE // 2
        # These masks interleave the lower halves of two vectors, and their upper halves.
        masks = [
            ir.Constant(
                ir.VectorType(I32, TRANSPOSE_SIZE),
                [first + slot // 2 + slot % 2 * TRANSPOSE_SIZE for slot in range(TRANSPOSE_SIZE)],
            )
            for first in (0, half)
        ]
        shape = context.make_array(rows)(context, builder, rows_value).shape
        stride = builder.extract_value(shape, 1)
        lanes = [builder.add(first_lane, I64(step)) for step in range(TRANSPOSE_SIZE)]
        addresses = [pointer(context, builder, indices, indices_value, slot, I32) for slot in lanes]
        row_starts = [
            builder.mul(builder.zext(builder.load(address), I64), stride) for address in addresses
        ]
        starts = [builder.add(row_start, first_column) for row_start in row_starts]
        vectors = [
            builder.load(pointer(context, builder, rows, rows_value, start, vector), align=4)
            for start in starts
        ]
        # Three perfect shuffles, as of a deck of 64 cards, transpose an 8 by 8 square.
        for _ in range(3):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        for step, cells in enumerate(vectors):
            column_start = builder.mul(builder.add(first_column, I64(step)), I64(TILE_ROWS))
            offset = builder.add(column_start, first_lane)
            address = pointer(context, builder, tile, tile_value, offset, vector)
            builder.store(cells, address, align=4)
        return context.get_dummy_value()

    return types.void(rows, indices, INT, INT, tile), generate


@helper
def transpose_tile(rows: Array, indices: Array, cells: Array) -> None:
    """Copies the rows at the first TILE_ROWS of `indices` into the tile `cells`.

    `rows` must be C-contiguous, and have at least TRANSPOSE_SIZE columns.
    """
    columns = rows.shape[1]
    for start in range(0, columns, TRANSPOSE_SIZE):
        column = min(start, columns - TRANSPOSE_SIZE)  # The last square may overlap its neighbor.
        for lane in range(0, TILE_ROWS, TRANSPOSE_SIZE):
            _transpose_square(rows, indices, lane, column, cells)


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
