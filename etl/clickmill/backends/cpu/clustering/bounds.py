"""A Lloyd pass over a table that reads only the rows whose cluster may have changed.

A row's margin is how much nearer its center is than the next one. By the triangle inequality, a
move of the centers uses up at most the step of its own center plus the longest other step (Hamerly,
2010). Margins leave room for rounding, so each label is the very one that a full pass would give.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.kmeans import STEPS, move_row, round_to_grid, score_weights
from clickmill.backends.cpu.clustering.nearest import (
    differing_labels,
    least_distances,
    two_least_dot_products,
)
from clickmill.backends.cpu.clustering.tiling import FLOATS, SQUARE, transpose_tile
from clickmill.backends.cpu.intrinsics import (
    I64,
    intrinsic,
    pointer,
    prefetch,
    splat,
    trailing_zeros,
)
from clickmill.backends.cpu.jit import FLAG, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.tiles import TILE_ROWS, Assignment

MASK_ROWS = 64
PREFETCH_ROWS = 2 * TILE_ROWS
SHRINK = 1 - 2**-20
"""Covers the rounding of the square roots, and of storing a limit as float32."""


def reassign(table: Array, extent: Array, centers: Array, state: Assignment, grid: Array) -> None:
    middle, weights, by_differences = score_weights(centers, table.dtype)
    if by_differences:  # Margins come from dot products, so this pass reads every row.
        state.limits[:] = 0
    elif (noise := _noise(weights[: len(centers)], extent, middle)) > state.noise:
        # The margins were cut for less.
        state.noise, state.limits[:] = 2 * noise, 0
    steps = np.linalg.norm(centers - state.centers, axis=1)
    second, longest = np.sort([0, *steps])[-2:]
    state.travel += steps + np.where(steps == longest, second, longest)
    state.centers = centers
    numbers = scratch("row numbers", len(table) + TILE_ROWS + PREFETCH_ROWS, np.uint32)
    count = _due_rows(state.labels, state.limits, np.append(0, state.travel), numbers)
    numbers[count:][: TILE_ROWS + PREFETCH_ROWS] = 0
    steps = np.empty((table.shape[1], TILE_ROWS))
    _reassign(
        table,
        table.flags.c_contiguous and table.shape[1] >= SQUARE,
        numbers[: count + TILE_ROWS + PREFETCH_ROWS],
        weights,
        by_differences,
        np.append(middle, state.noise).astype(table.dtype),
        grid,
        state.travel * SHRINK,
        state.labels,
        state.limits,
        state.sums,
        np.empty((2, TILE_ROWS), np.int32),
        np.empty(steps.shape, table.dtype),
        np.empty(3 * TILE_ROWS, table.dtype),
        steps,
        steps.view(np.int64),
    )


def _noise(weights: Array, extent: Array, middle: Array) -> float:
    """The most that rounding adds to a squared distance, for rows within `extent`."""
    terms = np.abs(weights.astype(np.float64)) @ np.append(np.abs(extent).max(axis=0), 1)
    spread = (np.abs(extent - middle).max(axis=0) ** 2).sum()
    precision = np.finfo(weights.dtype)
    return float((len(middle) + 3) * (precision.eps * (terms.max() + spread) + precision.tiny))


@kernel((reads("int32"), reads("float32"), reads("float64"), writes("uint32")))
def _due_rows(labels: Array, limits: Array, travel: Array, numbers: Array) -> int:
    """`travel` starts with an entry for label -1."""
    count = 0
    for first in range(0, len(labels), MASK_ROWS):
        # A store whose place depends on each row's outcome would hold up the next row's loads.
        due, some_labels, some_limits = uint64(0), labels[first:], limits[first:]
        for lane in range(min(MASK_ROWS, len(some_labels))):
            due |= uint64(some_limits[lane] <= travel[uint64(some_labels[lane] + 1)]) << lane
        while due:
            numbers[uint64(count)] = first + trailing_zeros(due)
            count, due = count + 1, due & (due - uint64(1))
    return count


@helper
def _gather_tile(table: Array, is_packed: bool, numbers: Array, cells: Array) -> None:
    columns = len(cells)
    if is_packed:
        for lane in range(TILE_ROWS):  # The CPU follows a longer row by itself.
            first = np.int64(numbers[lane + PREFETCH_ROWS]) * columns
            prefetch(table, first)
            prefetch(table, first + columns - 1)
        transpose_tile(table, numbers, cells)
        return
    for column in range(columns):
        for lane in range(TILE_ROWS):
            cells[column, lane] = table[numbers[lane], column]


@intrinsic
def _find_margins(_: Any, cells: Any, middle: Any, scores: Any) -> Any:
    """From a tile's two least scores, which lack the squared distance to the middle.

    `middle` ends in the noise. The margins follow the scores in their array.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        number = context.get_value_type(cells.dtype)
        numbers = ir.VectorType(number, TILE_ROWS)
        name, kind = (
            f"llvm.sqrt.v{TILE_ROWS}f{cells.dtype.bitwidth}",
            ir.FunctionType(numbers, [numbers]),
        )
        root = cgutils.get_or_insert_function(builder.module, kind, name)

        def given(at: Any) -> Any:
            return splat(
                builder,
                builder.load(pointer(context, builder, middle, args[1], at, number)),
                TILE_ROWS,
            )

        def score(tile: int) -> Any:
            return pointer(context, builder, scores, args[2], I64(tile * TILE_ROWS), numbers)

        columns = builder.extract_value(
            context.make_array(cells)(context, builder, args[0]).shape, 0
        )
        total = cgutils.alloca_once_value(builder, ir.Constant(numbers, None))
        with cgutils.for_range(builder, columns) as column:
            at = builder.mul(column.index, I64(TILE_ROWS))
            cell = builder.load(pointer(context, builder, cells, args[0], at, numbers), align=4)
            offset = builder.fsub(cell, given(column.index))
            builder.store(builder.fadd(builder.load(total), builder.fmul(offset, offset)), total)
        own, other = (
            builder.fadd(builder.load(score(n), align=4), builder.load(total)) for n in (0, 1)
        )
        noise = given(columns)
        own = builder.fadd(own, builder.fmul(noise, splat(builder, number(3), TILE_ROWS)))
        other = builder.select(builder.fcmp_ordered(">", other, noise), other, noise)
        own, other = builder.call(root, [own]), builder.call(root, [builder.fsub(other, noise)])
        other = builder.fmul(other, splat(builder, number(SHRINK), TILE_ROWS))
        builder.store(builder.fsub(other, own), score(2), align=4)
        return context.get_dummy_value()

    return types.void(cells, middle, scores), generate


def _signature(kind: str) -> tuple[Any, ...]:
    rows = reads(kind, 2).copy(layout="A"), FLAG, reads("uint32")
    given = reads(kind, 2), FLAG, reads(kind), reads("float64", 2), reads("float64")
    state = writes("int32"), writes("float32"), writes("int64", 2)
    return *rows, *given, *state, writes("int32", 2), writes(kind, 2), writes(kind), *STEPS


@kernel(*map(_signature, FLOATS))
def _reassign(
    table: Array,
    is_packed: bool,
    numbers: Array,
    weights: Array,
    by_differences: bool,
    middle: Array,
    grid: Array,
    travel: Array,
    labels: Array,
    limits: Array,
    sums: Array,
    tile_labels: Array,
    cells: Array,
    scores: Array,
    steps: Array,
    step_bits: Array,
) -> None:
    old, new, margins = tile_labels[0], tile_labels[1], scores[2 * TILE_ROWS :]
    count = len(numbers) - TILE_ROWS - PREFETCH_ROWS
    for first in range(0, count, TILE_ROWS):
        rows, filled = numbers[first:], min(TILE_ROWS, count - first)
        _gather_tile(table, is_packed, rows, cells)
        if by_differences:
            least_distances(cells, weights, new, scores)
            margins[:] = 0
        else:
            two_least_dot_products(cells, weights, new, scores)
            _find_margins(cells, middle, scores)
        for lane in range(filled):
            old[lane] = labels[rows[lane]]
            margins[lane] += travel[uint64(new[lane])]
        for lane in range(filled):
            limits[rows[lane]] = margins[lane]
        changed = differing_labels(old, new) & ((uint64(1) << filled) - uint64(1))
        if changed:
            round_to_grid(cells, grid, steps)
        while changed:
            lane = trailing_zeros(changed)
            changed &= changed - uint64(1)
            labels[rows[lane]] = new[lane]
            move_row(step_bits, lane, old[lane], new[lane], sums)
