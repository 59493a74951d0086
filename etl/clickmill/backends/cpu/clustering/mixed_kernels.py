"""This module holds the KMeans kernels for mixed rows, which `backends/categories.py` describes.

A row's categories select rows of a table, so its vectors run across centers instead of across rows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import I32, I64, intrinsic, pointer, splat
from clickmill.backends.cpu.jit import INT, cgutils, helper, kernel, reads, types, writes

LANES = 8
"""A row is compared with this many centers at once."""
BOUND_MARGIN = 1e-4
"""A distance bound is lowered by this fraction, which exceeds the rounding errors of float32."""

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(I32, LANES)


def padded_table(table: Array, number_count: int) -> Array:
    """Pads a distance table to whole vectors, with centers that are infinitely far away."""
    center_count = table.shape[1]
    padded = np.pad(table, [(0, 0), (0, -center_count % LANES)])
    padded[number_count:, center_count:] = np.inf
    return padded


def _call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


@intrinsic
def _two_nearest(_: Any, row: Any, number_count: Any, table: Any) -> Any:
    """Returns a row's nearest center, and its squared distances to that and to the next nearest."""
    result_type = types.Tuple([types.int32, types.float32, types.float32])

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        cells, numbers, entries = args
        width = builder.extract_value(context.make_array(row)(context, builder, cells).shape, 0)
        shape = context.make_array(table)(context, builder, entries).shape
        center_count = builder.extract_value(shape, 1)

        def cell(column: Any) -> Any:
            return builder.load(pointer(context, builder, row, cells, column, ir.FloatType()))

        def table_row(index: Any, first: Any) -> Any:
            offset = builder.add(builder.mul(index, center_count), first)
            return builder.load(pointer(context, builder, table, entries, offset, _FLOATS), align=4)

        def lower(left: Any, right: Any) -> Any:
            return builder.select(builder.icmp_signed("<", left, right), left, right)

        def lowest_lane(values: Any) -> Any:
            return _call(builder, f"llvm.vector.reduce.smin.v{LANES}i32", I32, values)

        # Floats that are not negative sort as their bits do, so they are compared as integers.
        infinity = _INTEGERS(int(np.float32(np.inf).view(np.int32)))
        lowest = cgutils.alloca_once_value(builder, infinity)
        second = cgutils.alloca_once_value(builder, infinity)
        labels = cgutils.alloca_once_value(builder, _INTEGERS(list(range(LANES))))
        with cgutils.for_range_slice(builder, I64(0), center_count, I64(LANES)) as (first, _):
            total = cgutils.alloca_once_value(builder, _FLOATS(0.0))
            with cgutils.for_range_slice(builder, numbers, width, I64(1)) as (column, _):
                index = builder.add(builder.fptosi(cell(column), I64), numbers)
                builder.store(builder.fadd(builder.load(total), table_row(index, first)), total)
            with cgutils.for_range_slice(builder, I64(0), numbers, I64(1)) as (column, _):
                gap = builder.fsub(splat(builder, cell(column), LANES), table_row(column, first))
                name = f"llvm.fmuladd.v{LANES}f32"
                builder.store(_call(builder, name, _FLOATS, gap, gap, builder.load(total)), total)
            score, old = builder.bitcast(builder.load(total), _INTEGERS), builder.load(lowest)
            is_lower = builder.icmp_signed("<", score, old)
            builder.store(lower(builder.select(is_lower, old, score), builder.load(second)), second)
            builder.store(lower(score, old), lowest)
            centers = splat(builder, builder.trunc(first, I32), LANES)
            centers = builder.add(centers, _INTEGERS(list(range(LANES))))
            builder.store(builder.select(is_lower, centers, builder.load(labels)), labels)

        lowest, second, labels = map(builder.load, (lowest, second, labels))
        best = lowest_lane(lowest)
        is_best = builder.icmp_signed("==", lowest, splat(builder, best, LANES))
        label = lowest_lane(builder.select(is_best, labels, infinity))
        is_label = builder.icmp_signed("==", labels, splat(builder, label, LANES))
        next_best = lowest_lane(builder.select(is_label, second, lowest))
        squares = [builder.bitcast(bits, ir.FloatType()) for bits in (best, next_best)]
        return context.make_tuple(builder, result_type, [label, *squares])

    return result_type(row, types.int64, table), generate


@kernel((reads("float32", 2), INT, reads("float32", 2), writes("int32"), writes("float32")))
def find_nearest(
    rows: Array, number_count: int, table: Array, labels: Array, squares: Array
) -> None:
    """Writes each row's nearest center, and the squared distance to it."""
    for row in range(len(rows)):
        labels[row], squares[row], _ = _two_nearest(rows[row], number_count, table)


@helper
def _add_row(row: Array, number_count: int, scaling: Array, sign: int, sums: Array) -> None:
    for column in range(number_count):
        steps = (np.float64(row[column]) - scaling[0, column]) * scaling[1, column]
        sums[column] += sign * np.int64(np.rint(steps))
    for column in range(number_count, len(row)):
        sums[uint64(number_count + np.int64(row[uint64(column)]))] += sign
    sums[len(sums) - 1] += sign


@kernel(
    (
        *(reads("float32", 2), INT, reads("float32", 2), reads("float64", 2), reads("float64")),
        *(writes("int32"), writes("float32"), writes("int64", 2)),
    )
)
def reassign(
    rows: Array,
    number_count: int,
    table: Array,
    scaling: Array,
    drift: Array,
    labels: Array,
    limits: Array,
    sums: Array,
) -> None:
    """Relabels the rows whose Hamerly bound has been reached, and moves them between the sums."""
    for row in range(len(rows)):
        old = labels[row]
        if old >= 0 and drift[uint64(old)] < limits[row]:
            continue
        new, nearest, second = _two_nearest(rows[row], number_count, table)
        limits[row] = (drift[uint64(new)] + np.sqrt(second)) * (1 - BOUND_MARGIN) - np.sqrt(nearest)
        if new != old:
            labels[row] = new
            _add_row(rows[row], number_count, scaling, 1, sums[uint64(new)])
            if old >= 0:
                _add_row(rows[row], number_count, scaling, -1, sums[uint64(old)])


@kernel((reads("float32", 2), INT, writes("int64")))
def count_levels(rows: Array, number_count: int, counts: Array) -> None:
    """Adds the number of rows that have each level to `counts`."""
    for row in range(len(rows)):
        for column in range(number_count, rows.shape[1]):
            counts[uint64(np.int64(rows[row, uint64(column)]))] += 1


@kernel((reads("float32", 2), INT, reads("float32", 2), writes("float32", 2)))
def all_distances(rows: Array, number_count: int, table: Array, squares: Array) -> None:
    """Writes each row's squared distance to each center, shaped (centers, rows)."""
    for center in range(len(squares)):
        entries = table[center]
        for row in range(len(rows)):
            total = np.float32(0)
            for column in range(number_count):
                total += (rows[row, column] - entries[column]) ** 2
            for column in range(number_count, rows.shape[1]):
                total += entries[uint64(number_count + np.int64(rows[row, uint64(column)]))]
            squares[center, row] = total


def level_products(rows: Array, number_count: int, axes: Array) -> Array:
    """Returns `one_hot.T @ one_hot @ axes`, where `one_hot` has a 1 at each level of each row."""
    axes = np.ascontiguousarray(axes, np.float64)
    products = np.zeros_like(axes)
    _level_products(rows, number_count, axes, np.empty(axes.shape[1]), products)
    return products


@kernel((reads("float32", 2), INT, reads("float64", 2), writes("float64"), writes("float64", 2)))
def _level_products(
    rows: Array, number_count: int, axes: Array, point: Array, products: Array
) -> None:
    for row in range(len(rows)):
        for axis in range(len(point)):
            point[axis] = 0
        for column in range(number_count, rows.shape[1]):
            level = uint64(np.int64(rows[row, uint64(column)]))
            for axis in range(len(point)):
                point[axis] += axes[level, axis]
        for column in range(number_count, rows.shape[1]):
            level = uint64(np.int64(rows[row, uint64(column)]))
            for axis in range(len(point)):
                products[level, axis] += point[axis]
