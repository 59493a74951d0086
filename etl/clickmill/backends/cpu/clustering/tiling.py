"""Rearranges rows into tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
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
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.tiles import TILE_ROWS, Tiles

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
        _transpose_tiles(columns.T, np.arange(TILE_ROWS, dtype=np.uint32), values[:done])
    if done < len(values):
        for index, column in enumerate(columns):
            _fill_column(column[done * TILE_ROWS :], index, values[done:])
    return Tiles(values, rows)


@intrinsic
def _transpose_square(_: Any, rows: Any, chosen: Any, lane: Any, column: Any, tile: Any) -> Any:
    """Eight cells from each of eight chosen rows become eight lanes of eight columns."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        numbers = ir.VectorType(context.get_value_type(rows.dtype), SQUARE)
        halves = [
            ir.Constant(
                ir.VectorType(I32, SQUARE),
                [first + lane // 2 + lane % 2 * SQUARE for lane in range(SQUARE)],
            )
            for first in (0, SQUARE // 2)
        ]
        stride = builder.extract_value(context.make_array(rows)(context, builder, args[0]).shape, 1)
        lanes = [builder.add(args[2], I64(step)) for step in range(SQUARE)]
        places = [pointer(context, builder, chosen, args[1], at, I32) for at in lanes]
        firsts = [builder.mul(builder.zext(builder.load(at), I64), stride) for at in places]
        starts = [builder.add(first, args[3]) for first in firsts]
        vectors = [
            builder.load(pointer(context, builder, rows, args[0], at, numbers), align=4)
            for at in starts
        ]
        # Interleaving the two halves, like a deck of cards, three times over is a transposition.
        for _ in range(3):
            pairs = zip(vectors[: SQUARE // 2], vectors[SQUARE // 2 :], strict=True)
            vectors = [builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]
        for step, vector in enumerate(vectors):
            at = builder.add(builder.mul(builder.add(args[3], I64(step)), I64(TILE_ROWS)), args[2])
            builder.store(vector, pointer(context, builder, tile, args[4], at, numbers), align=4)
        return context.get_dummy_value()

    return types.void(rows, chosen, INT, INT, tile), generate


@helper
def transpose_tile(rows: Array, chosen: Array, cells: Array) -> None:
    """`rows` must be C-ordered, with at least SQUARE columns."""
    columns = rows.shape[1]
    for start in range(0, columns, SQUARE):
        column = min(start, columns - SQUARE)  # The last square overlaps the one before.
        for lane in range(0, TILE_ROWS, SQUARE):
            _transpose_square(rows, chosen, lane, column, cells)


@kernel(*[(reads(kind, 2), reads("uint32"), writes(kind, 3)) for kind in FLOATS])
def _transpose_tiles(rows: Array, lanes: Array, values: Array) -> None:
    size = TILE_ROWS * rows.shape[1]
    for index in range(len(values)):
        prefetch_range(rows, (index + PREFETCH_TILES) * size, size)
        transpose_tile(rows[index * TILE_ROWS :], lanes, values[index])


@kernel(*[(reads(kind).copy(layout="A"), INT, writes(kind, 3)) for kind in FLOATS])
def _fill_column(cells: Array, column: int, values: Array) -> None:
    whole = len(cells) // TILE_ROWS
    for index in range(whole):
        for lane in range(TILE_ROWS):
            values[index, uint64(column), lane] = cells[uint64(index * TILE_ROWS + lane)]
    for lane in range(TILE_ROWS if len(cells) % TILE_ROWS else 0):
        values[whole, column, lane] = cells[min(whole * TILE_ROWS + lane, len(cells) - 1)]
