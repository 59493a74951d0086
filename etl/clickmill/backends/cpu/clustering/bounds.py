"""This module runs a Lloyd pass that uses Hamerly bounds to skip rows whose label cannot change.

A row's margin is the distance to its second nearest center minus the distance to its nearest one.
By the triangle inequality, an update of the centers shrinks the margin by at most the distance that
the row's own center moved plus the longest distance that another center moved (Hamerly, 2010). The
running total of that amount is the cluster's drift. Each row stores the drift at which its margin
runs out, so a row that is skipped needs no update at all.

Margins allow for rounding, so every label is exactly the one that a full pass would give.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.kmeans import (
    FIXED_POINT_BUFFER_TYPES,
    move_row,
    score_weights,
    to_fixed_point,
)
from clickmill.backends.cpu.clustering.nearest import (
    differing_labels,
    min_distances,
    two_min_dot_products,
)
from clickmill.backends.cpu.clustering.tiling import FLOAT_DTYPES, TRANSPOSE_SIZE, transpose_tile
from clickmill.backends.cpu.intrinsics import (
    I64,
    intrinsic,
    pointer,
    prefetch,
    splat,
    trailing_zeros,
)
from clickmill.backends.cpu.jit import FLAG, cgutils, helper, kernel, reads, types, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.tiles import TILE_ROWS, Assignment

MASK_ROWS = 64
"""One 64-bit mask describes this many rows."""
PREFETCH_ROWS = 2 * TILE_ROWS
INDEX_PADDING = TILE_ROWS + PREFETCH_ROWS
"""This many zeros follow the row indices, since the kernel reads whole tiles and looks ahead."""
SAFETY_FACTOR = 1 - 2**-20
"""This factor covers the rounding of the square roots, and of storing a bound as float32."""


def reassign(
    table: Array, extent: Array, centers: Array, state: Assignment, scaling: Array
) -> None:
    """Assigns each row of `table` to its nearest center, and updates `state` in place.

    `extent[0]` and `extent[1]` are each column's minimum and maximum. `scaling` is the fixed-point
    scale of the sums, as `backends.matrices.LloydPass` describes it.
    """
    median, weights, by_differences = score_weights(centers, table.dtype)
    if by_differences:  # Margins come from dot products, so this pass must read every row.
        state.limits[:] = 0
    else:
        error = _max_rounding_error(weights[: len(centers)], extent, median)
        if error > state.rounding_error:
            # The stored bounds allow for a smaller error, so they no longer hold.
            state.rounding_error = 2 * error
            state.limits[:] = 0

    moves = np.linalg.norm(centers - state.centers, axis=1)
    second_longest, longest = np.sort([0, *moves])[-2:]
    state.drift += moves + np.where(moves == longest, second_longest, longest)
    state.centers = centers

    indices = scratch("row numbers", len(table) + INDEX_PADDING, np.uint32)
    count = _find_expired_rows(state.labels, state.limits, np.append(0, state.drift), indices)
    indices[count : count + INDEX_PADDING] = 0
    fixed = np.empty((table.shape[1], TILE_ROWS))
    _reassign(
        table,
        table.flags.c_contiguous and table.shape[1] >= TRANSPOSE_SIZE,
        indices[: count + INDEX_PADDING],
        weights,
        by_differences,
        np.append(median, state.rounding_error).astype(table.dtype),
        scaling,
        state.drift * SAFETY_FACTOR,
        state.labels,
        state.limits,
        state.sums,
        np.empty((2, TILE_ROWS), np.int32),
        np.empty(fixed.shape, table.dtype),
        np.empty(3 * TILE_ROWS, table.dtype),
        fixed,
        fixed.view(np.int64),
    )


def _max_rounding_error(weights: Array, extent: Array, median: Array) -> float:
    """Returns an upper bound on the error of a squared distance, for rows within `extent`."""
    terms = np.abs(weights.astype(np.float64)) @ np.append(np.abs(extent).max(axis=0), 1)
    spread = (np.abs(extent - median).max(axis=0) ** 2).sum()
    precision = np.finfo(weights.dtype)
    return float((len(median) + 3) * (precision.eps * (terms.max() + spread) + precision.tiny))


@kernel((reads("int32"), reads("float32"), reads("float64"), writes("uint32")))
def _find_expired_rows(labels: Array, limits: Array, drift: Array, indices: Array) -> int:
    """Lists in `indices` the rows whose bound has run out, and returns how many there are.

    `drift` starts with an extra entry for the label -1.
    """
    count = 0
    for start in range(0, len(labels), MASK_ROWS):
        # The outcomes are collected in a mask first. A store whose address depends on each row's
        # outcome would hold up the next row's loads.
        expired = uint64(0)
        next_labels = labels[start:]
        next_limits = limits[start:]
        for lane in range(min(MASK_ROWS, len(next_labels))):
            expired |= uint64(next_limits[lane] <= drift[uint64(next_labels[lane] + 1)]) << lane
        while expired:
            indices[uint64(count)] = start + trailing_zeros(expired)
            count += 1
            expired &= expired - uint64(1)  # This clears the lowest set bit.
    return count


@helper
def _gather_tile(table: Array, can_transpose: bool, indices: Array, cells: Array) -> None:
    """Copies the rows at the first TILE_ROWS of `indices` into the tile `cells`."""
    columns = len(cells)
    if can_transpose:
        # Only the two ends of a row are prefetched. The CPU fetches the rest of a long row itself.
        for lane in range(TILE_ROWS):
            start = np.int64(indices[lane + PREFETCH_ROWS]) * columns
            prefetch(table, start)
            prefetch(table, start + columns - 1)
        transpose_tile(table, indices, cells)
        return
    for column in range(columns):
        for lane in range(TILE_ROWS):
            cells[column, lane] = table[indices[lane], column]


@intrinsic
def _find_margins(_: Any, cells: Any, median_and_error: Any, scores: Any) -> Any:
    """Computes the margin of each row in a tile from its two lowest scores.

    `scores` has three sections of TILE_ROWS values: the lowest scores, the second lowest scores,
    and the margins that are written here. A score becomes a squared distance once the row's
    squared distance to the centers' median is added to it.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        scalar = context.get_value_type(cells.dtype)
        vector = ir.VectorType(scalar, TILE_ROWS)
        sqrt = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector, [vector]),
            f"llvm.sqrt.v{TILE_ROWS}f{cells.dtype.bitwidth}",
        )

        def broadcast(index: Any) -> Any:
            address = pointer(context, builder, median_and_error, args[1], index, scalar)
            return splat(builder, builder.load(address), TILE_ROWS)

        def section(index: int) -> Any:
            return pointer(context, builder, scores, args[2], I64(index * TILE_ROWS), vector)

        shape = context.make_array(cells)(context, builder, args[0]).shape
        columns = builder.extract_value(shape, 0)
        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        with cgutils.for_range(builder, columns) as column:
            start = builder.mul(column.index, I64(TILE_ROWS))
            cell = builder.load(pointer(context, builder, cells, args[0], start, vector), align=4)
            offset = builder.fsub(cell, broadcast(column.index))
            builder.store(builder.fadd(builder.load(total), builder.fmul(offset, offset)), total)
        nearest = builder.fadd(builder.load(section(0), align=4), builder.load(total))
        second = builder.fadd(builder.load(section(1), align=4), builder.load(total))

        # margin = SAFETY_FACTOR * sqrt(max(second, error) - error) - sqrt(nearest + 3 * error)
        error = broadcast(columns)
        nearest = builder.fadd(nearest, builder.fmul(error, splat(builder, scalar(3), TILE_ROWS)))
        second = builder.select(builder.fcmp_ordered(">", second, error), second, error)
        nearest = builder.call(sqrt, [nearest])
        second = builder.call(sqrt, [builder.fsub(second, error)])
        second = builder.fmul(second, splat(builder, scalar(SAFETY_FACTOR), TILE_ROWS))
        builder.store(builder.fsub(second, nearest), section(2), align=4)
        return context.get_dummy_value()

    return types.void(cells, median_and_error, scores), generate


def _reassign_signature(dtype: str) -> tuple[Any, ...]:
    rows = reads(dtype, 2).copy(layout="A"), FLAG, reads("uint32")
    parameters = reads(dtype, 2), FLAG, reads(dtype), reads("float64", 2), reads("float64")
    state = writes("int32"), writes("float32"), writes("int64", 2)
    buffers = writes("int32", 2), writes(dtype, 2), writes(dtype), *FIXED_POINT_BUFFER_TYPES
    return *rows, *parameters, *state, *buffers


@kernel(*map(_reassign_signature, FLOAT_DTYPES))
def _reassign(
    table: Array,
    can_transpose: bool,
    indices: Array,
    weights: Array,
    by_differences: bool,
    median_and_error: Array,
    scaling: Array,
    drift: Array,
    labels: Array,
    limits: Array,
    sums: Array,
    tile_labels: Array,
    cells: Array,
    scores: Array,
    fixed: Array,
    fixed_bits: Array,
) -> None:
    """Relabels the rows at `indices`, a tile at a time, and updates their bounds and the sums.

    The arguments from `tile_labels` on are buffers for one tile, since kernels do not allocate.
    """
    old_labels = tile_labels[0]
    new_labels = tile_labels[1]
    margins = scores[2 * TILE_ROWS :]
    count = len(indices) - INDEX_PADDING
    for start in range(0, count, TILE_ROWS):
        rows = indices[start:]
        used_lanes = min(TILE_ROWS, count - start)
        _gather_tile(table, can_transpose, rows, cells)
        if by_differences:
            min_distances(cells, weights, new_labels, scores)
            margins[:] = 0
        else:
            two_min_dot_products(cells, weights, new_labels, scores)
            _find_margins(cells, median_and_error, scores)
        for lane in range(used_lanes):
            old_labels[lane] = labels[rows[lane]]
            margins[lane] += drift[uint64(new_labels[lane])]
        for lane in range(used_lanes):
            limits[rows[lane]] = margins[lane]
        changed = differing_labels(old_labels, new_labels) & ((uint64(1) << used_lanes) - uint64(1))
        if changed:
            to_fixed_point(cells, scaling, fixed)
        while changed:
            lane = trailing_zeros(changed)
            changed &= changed - uint64(1)
            labels[rows[lane]] = new_labels[lane]
            move_row(fixed_bits, lane, old_labels[lane], new_labels[lane], sums)
