"""This module keeps the Hamerly bounds by which a Lloyd pass skips rows whose label cannot change.

A row's margin is the distance to its second nearest center minus the distance to its nearest one.
By the triangle inequality, an update of the centers shrinks the margin by at most the distance that
the row's own center moved plus the longest distance that another center moved (Hamerly, 2010). The
running total of that amount is the cluster's drift. Each row stores the drift at which its margin
runs out, which is its limit, so a row that is skipped needs no update at all.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.vectors import TileCode
from clickmill.backends.cpu.intrinsics import I32, I64, intrinsic, pointer, trailing_zeros
from clickmill.backends.cpu.jit import helper, types
from clickmill.backends.tiles import TILE_ROWS

MASK_ROWS = 64
"""One 64-bit mask describes this many rows."""
SAFETY_FACTOR = 1 + 2**-21
"""A drift is multiplied by this before it is compared, to cover the rounding of float32 limits."""
SMALLEST_LIMIT = float(np.finfo(np.float32).tiny)
"""A float32 limit below this is not precise enough to skip a row."""


@helper
def add_drift(
    centers: Array, old_centers: Array, error: float, drift: Array, rounded: Array
) -> None:
    """Adds the moves from `old_centers` to each cluster's drift, and updates `old_centers`.

    `error` is the relative error of a distance. `rounded[0]` receives the drifts as float32, and
    `rounded[1]` the thresholds for `list_expired_rows`.
    """
    longest = second_longest = 0.0
    farthest_moved = 0
    for cluster in range(len(drift)):
        square = 0.0
        for column in range(old_centers.shape[1]):
            difference = centers[cluster, column] - old_centers[cluster, column]
            square += difference * difference
            old_centers[cluster, column] = centers[cluster, column]
        move = math.sqrt(square) * (1 + 2 * error)
        drift[cluster] += move
        if move > longest:
            longest, second_longest, farthest_moved = move, longest, cluster
        elif move > second_longest:
            second_longest = move
    for cluster in range(len(drift)):
        drift[cluster] += second_longest if cluster == farthest_moved else longest
        rounded[0, cluster] = drift[cluster]
        rounded[1, cluster + 1] = drift[cluster] * SAFETY_FACTOR + SMALLEST_LIMIT
    rounded[1, 0] = 0


@helper
def list_expired_rows(
    labels: Array, limits: Array, thresholds: Array, start: int, indices: Array, enough: int
) -> tuple[int, int]:
    """Lists the rows from `start` on whose limit is reached, until `indices` holds `enough`.

    It may list up to MASK_ROWS more. It returns their number, and the row at which to go on.
    """
    count = 0
    while count < enough and start < len(labels):
        if start + MASK_ROWS <= len(labels):
            expired = _expired_rows(labels, limits, start, thresholds)
        else:
            expired = (uint64(1) << uint64(len(labels) - start)) - uint64(1)
        while expired:
            indices[uint64(count)] = start + trailing_zeros(expired)
            count += 1
            expired &= expired - uint64(1)  # This clears the lowest set bit.
        start += MASK_ROWS
    return count, start


@intrinsic
def _expired_rows(_: Any, labels: Any, limits: Any, start: Any, thresholds: Any) -> Any:
    """Returns a mask of the MASK_ROWS rows from `start` on whose limit is at most their threshold.

    A row's threshold is `thresholds[label + 1]`.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), MASK_ROWS)
        gathered = vector(ir.Undefined)
        for lane in range(MASK_ROWS):
            row = builder.add(args[2], I64(lane))
            label = builder.load(pointer(context, builder, labels, args[0], row, I32))
            index = builder.add(builder.sext(label, I64), I64(1))
            address = pointer(context, builder, thresholds, args[3], index, vector.element)
            gathered = builder.insert_element(gathered, builder.load(address), I32(lane))
        loaded = builder.load(pointer(context, builder, limits, args[1], args[2], vector), align=4)
        return builder.bitcast(builder.fcmp_unordered("<=", loaded, gathered), I64)

    return types.uint64(labels, limits, types.int64, thresholds), generate


@intrinsic
def differing_labels(_: Any, labels: Any) -> Any:
    """Returns a mask of the lanes in which the two rows of `labels` differ."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(I32, TILE_ROWS)
        old, new = (
            builder.load(pointer(context, builder, labels, args[0], I64(start), vector), align=4)
            for start in (0, TILE_ROWS)
        )
        flags = builder.icmp_signed("!=", old, new)
        return builder.zext(builder.bitcast(flags, ir.IntType(TILE_ROWS)), I64)

    return types.uint64(labels), generate


@intrinsic
def find_margins(_: Any, squares: Any, relative_error: Any, absolute_error: Any, unit: Any) -> Any:
    """Replaces the first row of `squares` with the margins, and returns a mask of those that are 0.

    The two rows hold the lowest squared distances and the second lowest. The errors are those of a
    margin, and `unit` converts it to the units of the rows.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = TileCode(context, builder)
        array = squares, args[0]
        zeros = code.vector_type(array)(None)
        relative, absolute, factor = (code.splat(value) for value in args[1:])
        near, far = (code.call("sqrt", code.load(array, I64(index))) for index in range(2))
        errors = code.call("fmuladd", far, relative, absolute)
        margins = builder.fmul(builder.fsub(builder.fsub(far, near), errors), factor)
        is_zero = builder.fcmp_unordered("<=", margins, zeros)
        code.store(builder.select(is_zero, zeros, margins), array, I64(0))
        return builder.zext(builder.bitcast(is_zero, ir.IntType(TILE_ROWS)), I64)

    return types.uint64(squares, *[squares.dtype] * 3), generate


@intrinsic
def scatter(_: Any, values: Any, indices: Any, limits: Any) -> Any:
    """Stores TILE_ROWS values in `limits`, at the first TILE_ROWS of `indices`.

    All loads come first. In a plain loop, each might have to wait for the address of a store.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        code = TileCode(context, builder)
        floats = ir.VectorType(ir.FloatType(), TILE_ROWS)
        rounded = builder.fptrunc(code.load((values, args[0]), I64(0)), floats)
        address = pointer(context, builder, indices, args[1], I64(0), code.integers)
        rows = builder.load(address, align=4)
        for lane in map(I32, range(TILE_ROWS)):
            row = builder.zext(builder.extract_element(rows, lane), I64)
            address = pointer(context, builder, limits, args[2], row, floats.element)
            builder.store(builder.extract_element(rounded, lane), address)
        return context.get_dummy_value()

    return types.void(values, indices, limits), generate
