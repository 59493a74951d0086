"""This module finds the nearest center for a tile's rows, with coordinates rounded to 16 bits.

One instruction multiplies and adds two such columns, so this takes about half the time of float
arithmetic. The integer distances are exact, and rounding moves a point by at most half a step in
each column. So a row's label is certain if its margin exceeds that, as it does for most rows.

A `grid` has two rows, with each column's origin and its steps per unit. Columns of zeros pad it to
a multiple of GRID_COLUMNS, so that whatever follows a row in memory is rounded to 0.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.vectors import (
    TileCode,
    register_sized_code,
    row_groups,
    shuffle,
    transpose_halves,
)
from clickmill.backends.cpu.intrinsics import I32, I64, intrinsic, pointer
from clickmill.backends.cpu.jit import cgutils, helper, types
from clickmill.backends.tiles import TILE_ROWS, Tiles

GRID_COLUMNS = 16
"""This many columns of a row are rounded at once."""
MAX_ROW_STEPS = 24_000
MAX_CENTER_STEPS = 13_000
"""Rows and centers lie within this many steps of the origin.

Then a row and twice a center fit in int16, and their squared distance fits in int32.
"""
MAX_ROUNDING_STEPS = 0.51
"""A coordinate is off by at most this many steps, which includes the error of float32."""
MAX_RADIUS = 1e18
"""The grid is not used for points this far apart, whose squared distances overflow float32."""
INT16_MAX = 2**15 - 1
INT32_MAX = 2**31 - 1
PADDING_SCORE = (MAX_ROW_STEPS + MAX_CENTER_STEPS) ** 2
"""The centers that pad a group have this score, which no real one reaches."""
ROUNDING_OFFSET = 1.5 * 2**23
"""Adding this to a float32 below 2^22 rounds it to an integer, which is left in the low bits."""
ROUNDING_OFFSET_BITS = int(np.float32(ROUNDING_OFFSET).view(np.int32))
SAMPLE_ROWS = 64
"""A grid is chosen from this many rows. The choice affects the speed, but no label."""
REACH = 3
"""A grid reaches this many times as far as the rows' root-mean-square distance from their mean."""


def choose_grid(rows: Array | Tiles, row_count: int) -> tuple[Array, float]:
    """Returns a grid around the rows, still without steps, and the radius that it should reach."""
    indices = np.arange(SAMPLE_ROWS) * row_count // SAMPLE_ROWS
    sample = rows.take(indices) if isinstance(rows, Tiles) else rows[indices]
    columns = sample.shape[1]
    grid = np.zeros((2, columns + -columns % GRID_COLUMNS), sample.dtype)
    grid[0, :columns] = sample.mean(axis=0)
    return grid, REACH * math.sqrt(sample.var(axis=0, dtype=np.float64).sum())


@helper
def quantize_centers(centers: Array, radius: float, grid: Array, weights: Array) -> float:
    """Sets the steps per unit of `grid`, so that it reaches `radius` and every center.

    Each row of `weights` receives -2 c, in pairs of int16, and then |c|^2. A row's score against it
    is |x - c|^2 - |x|^2, plus 1 if that gives it the same lowest bit as the center's index.

    The result is the most steps by which rounding can change a margin, or infinity if the grid
    cannot be used.
    """
    columns = centers.shape[1]
    for cluster in range(len(centers)):
        square = 0.0
        for column in range(columns):
            offset = centers[cluster, column] - grid[0, column]
            square += offset * offset
        radius = max(radius, math.sqrt(square) * (MAX_ROW_STEPS / MAX_CENTER_STEPS))
    for column in range(columns):
        grid[1, column] = np.float32(MAX_ROW_STEPS / radius)
    if not 1 / MAX_RADIUS < radius < MAX_RADIUS:
        return math.inf

    max_error = 0.0
    for cluster in range(len(centers)):
        norm = pair = 0
        error = 0.0
        for column in range(columns):
            exact = (centers[cluster, column] - grid[0, column]) * grid[1, column]
            steps = math.floor(exact + 0.5)
            pair = (pair & 0xFFFF) | ((-2 * steps) << 16) if column & 1 else -2 * steps
            weights[cluster, column >> 1] = pair
            norm += steps * steps
            error += (exact - steps) * (exact - steps)
        weights[cluster, -1] = norm + ((norm ^ cluster) & 1)
        max_error = max(max_error, error)
    return 2 * (math.sqrt(max_error) + MAX_ROUNDING_STEPS * math.sqrt(columns))


def _add_pair_products(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Emits `total` plus each lane's dot product of two pairs of int16, which is x86's pmaddwd."""
    count = 2 * total.type.count
    halves = ir.VectorType(ir.IntType(16), count)
    wide = ir.VectorType(I32, count)
    products = builder.mul(*(builder.sext(builder.bitcast(v, halves), wide) for v in (left, right)))
    evens, odds = (
        builder.shuffle_vector(products, products, total.type(list(range(first, count, 2))))
        for first in (0, 1)
    )
    return builder.add(total, builder.add(evens, odds))


@intrinsic
def quantize_rows(_: Any, rows: Any, indices: Any, grid: Any, pairs: Any) -> Any:
    """Rounds the rows at the first TILE_ROWS of `indices` to the grid, into the tile `pairs`.

    Each int32 of the tile holds two columns. A value that does not fit becomes the largest or the
    smallest int16. `rows` is C-contiguous, and is read past the end of a row as far as `grid` goes.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, indices, grid, pairs = zip(signature.args, args, strict=True)
        code = TileCode(context, builder, GRID_COLUMNS)
        cells = code.vector_type(rows)
        floats = ir.VectorType(ir.FloatType(), GRID_COLUMNS)
        halves = ir.VectorType(ir.IntType(16), GRID_COLUMNS)
        row_pairs = ir.VectorType(I32, GRID_COLUMNS // 2)
        _, width = code.shape(grid)

        def load(array: Any, start: Any, column: Any) -> Any:
            address = pointer(
                context, builder, array[0], array[1], builder.add(start, column), cells
            )
            return builder.load(address, align=4)

        def round_row(start: Any, column: Any, origins: Any, scales: Any) -> Any:
            offsets = builder.fptrunc(builder.fsub(load(rows, start, column), origins), floats)
            rounded = code.call("fmuladd", offsets, scales, floats(ROUNDING_OFFSET))
            bits = builder.bitcast(rounded, code.integers)
            steps = builder.sub(bits, code.integers(ROUNDING_OFFSET_BITS))
            steps = code.call("smax", steps, code.integers(-INT16_MAX - 1))
            steps = code.call("smin", steps, code.integers(INT16_MAX))
            return builder.bitcast(builder.trunc(steps, halves), row_pairs)

        with cgutils.for_range_slice(builder, I64(0), width, I64(GRID_COLUMNS)) as (column, _):
            origins = load(grid, I64(0), column)
            scales = builder.fptrunc(load(grid, width, column), floats)
            for lane, starts in row_groups(context, builder, indices, code.shape(rows)[1]):
                rounded = [round_row(start, column, origins, scales) for start in starts]
                first_cell = builder.add(builder.mul(column, I64(TILE_ROWS // 2)), lane)
                for first in 0, 4:
                    # The halves of each vector take the same four pairs, from two rows.
                    positions = [*range(first, first + 4), *range(first + 8, first + 12)]
                    squares = [
                        shuffle(builder, rounded[row], rounded[row + 4], positions)
                        for row in range(4)
                    ]
                    for pair, vector in enumerate(transpose_halves(builder, squares), first):
                        offset = builder.add(first_cell, I64(pair * TILE_ROWS))
                        address = pointer(context, builder, *pairs, offset, row_pairs)
                        builder.store(vector, address, align=4)
        return context.get_dummy_value()

    return types.void(rows, indices, grid, pairs), generate


@intrinsic
def two_min_scores(_: Any, pairs: Any, weights: Any, labels: Any, squares: Any) -> Any:
    """Stores each row's nearest center, and bounds on its two lowest squared distances in steps.

    `pairs` comes from `quantize_rows`, and `weights` from `quantize_centers`. The two rows of
    `squares` receive an upper bound on the lowest, and a lower bound on the second lowest. That is
    0 for a row beyond the grid's reach.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs, weights, labels, squares = zip(signature.args, args, strict=True)
        add_products = partial(_add_pair_products, builder)
        with register_sized_code(context, builder, I32.width) as code:
            center_count, stride = code.shape(weights)
            # A center's index replaces the low bits of its score, so that one minimum finds both.
            # The lowest bit is in place already, so of two centers only the nearer needs the rest.
            unused_bits = builder.ctlz(builder.sub(center_count, I64(1)), cgutils.false_bit)
            label_bits = code.integer(builder.lshr(I64(-1), unused_bits))
            score_bits = builder.not_(label_bits)
            kept_bits = builder.or_(score_bits, code.integers(1))
            lowest = cgutils.alloca_once_value(builder, code.integers(INT32_MAX))
            second = cgutils.alloca_once_value(builder, code.integers(INT32_MAX))
            for group in code.scores(pairs, weights, add_products):
                for (center, even), (_, odd) in zip(group[::2], group[1::2], strict=True):
                    key = builder.and_(code.call("smin", even, odd), kept_bits)
                    key = builder.or_(key, code.integer(center))
                    higher = code.call("smax", key, builder.load(lowest))
                    higher = code.call("smin", higher, code.call("smax", even, odd))
                    builder.store(code.call("smin", higher, builder.load(second)), second)
                    builder.store(code.call("smin", key, builder.load(lowest)), lowest)
            code.store(builder.and_(builder.load(lowest), label_bits), labels, I64(0))

            # The sum for a distant row can wrap around, but only after it has been too high.
            norms = cgutils.alloca_once_value(builder, code.integers(None))
            peaks = cgutils.alloca_once_value(builder, code.integers(None))
            with cgutils.for_range(builder, builder.sub(stride, I64(1))) as loop:
                pair = code.load(pairs, loop.index)
                builder.store(add_products(builder.load(norms), pair, pair), norms)
                builder.store(code.call("umax", builder.load(peaks), builder.load(norms)), peaks)
            limit = code.integers(MAX_ROW_STEPS**2)
            is_inside = builder.icmp_unsigned("<", builder.load(peaks), limit)

            near = builder.add(builder.or_(builder.load(lowest), label_bits), builder.load(norms))
            far = builder.add(builder.and_(builder.load(second), score_bits), builder.load(norms))
            far = builder.select(is_inside, builder.sub(far, code.integers(1)), code.integers(None))
            for index, bound in enumerate([near, far]):
                code.store(builder.sitofp(bound, code.vector_type(squares)), squares, I64(index))
        return context.get_dummy_value()

    return types.void(pairs, weights, labels, squares), generate
