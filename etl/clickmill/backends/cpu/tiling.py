"""Rearranges rows into tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import uint64

from clickmill.backends.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    I32,
    I64,
    intrinsic,
    pointer,
    prefetch_range,
)
from clickmill.backends.cpu.jit import INT, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.schema import TILE_ROWS, Array, Tiles

FLOATS = "float32", "float64"
SQUARE = 8
PREFETCH_TILES = 3


def tile(columns: Array | Sequence[Array], *, keep: bool = True) -> Tiles:
    rows, dtype = len(columns[0]), columns[0].dtype
    shape = -(-rows // TILE_ROWS), len(columns), TILE_ROWS
    size = shape[0] * shape[1] * shape[2] * dtype.itemsize
    # A vector that straddles two cache lines takes two loads.
    room = size + CACHE_LINE_BYTES
    memory = np.empty(room, np.uint8) if keep else scratch("tiles", room, np.uint8)
    values = memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:size].view(dtype).reshape(shape)
    done = 0
    if isinstance(columns, np.ndarray) and columns.T.flags.c_contiguous and len(columns) >= SQUARE:
        done = rows // TILE_ROWS
        _transpose_tiles(columns.T, values[:done])
    if done < len(values):
        for index, column in enumerate(columns):
            _fill_column(column[done * TILE_ROWS :], index, values[done:])
    return Tiles(values, rows)


@intrinsic
def _transpose_square(_: Any, rows: Any, source: Any, stride: Any, tile: Any, target: Any) -> Any:
    """Eight cells from each of eight rows, `stride` apart, become eight lanes of eight columns."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        numbers = ir.VectorType(context.get_value_type(rows.dtype), SQUARE)
        halves = [
            ir.Constant(
                ir.VectorType(I32, SQUARE),
                [first + lane // 2 + lane % 2 * SQUARE for lane in range(SQUARE)],
            )
            for first in (0, SQUARE // 2)
        ]
        starts = [builder.add(args[1], builder.mul(args[2], I64(row))) for row in range(SQUARE)]
        vectors = [
            builder.load(pointer(context, builder, rows, args[0], at, numbers), align=4)
            for at in starts
        ]
        # Interleaving the two halves, like a deck of cards, three times over is a transposition.
        for _ in range(3):
            pairs = zip(vectors[: SQUARE // 2], vectors[SQUARE // 2 :], strict=True)
            vectors = [builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]
        for column, vector in enumerate(vectors):
            at = builder.add(args[4], I64(column * TILE_ROWS))
            builder.store(vector, pointer(context, builder, tile, args[3], at, numbers), align=4)
        return context.get_dummy_value()

    return types.void(rows, INT, INT, tile, INT), generate


@kernel(*[(reads(kind, 2), writes(kind, 3)) for kind in FLOATS])
def _transpose_tiles(rows: Array, values: Array) -> None:
    columns = rows.shape[1]
    for index in range(len(values)):
        prefetch_range(rows, (index + PREFETCH_TILES) * TILE_ROWS * columns, TILE_ROWS * columns)
        for start in range(0, columns, SQUARE):
            column = min(start, columns - SQUARE)  # The last square overlaps the one before.
            for lane in range(0, TILE_ROWS, SQUARE):
                source = (index * TILE_ROWS + lane) * columns + column
                target = (index * columns + column) * TILE_ROWS + lane
                _transpose_square(rows, source, columns, values, target)


@kernel(*[(reads(kind).copy(layout="A"), INT, writes(kind, 3)) for kind in FLOATS])
def _fill_column(cells: Array, column: int, values: Array) -> None:
    whole = len(cells) // TILE_ROWS
    for index in range(whole):
        for lane in range(TILE_ROWS):
            values[index, uint64(column), lane] = cells[uint64(index * TILE_ROWS + lane)]
    for lane in range(TILE_ROWS if len(cells) % TILE_ROWS else 0):
        values[whole, column, lane] = cells[min(whole * TILE_ROWS + lane, len(cells) - 1)]
