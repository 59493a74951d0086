"""The inner loop of KMeans, written with explicit vectors: one lane for each row of a tile.

Left to itself, LLVM vectorizes across the 13 columns, and reaches a quarter of this speed.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from clickmill.backends.cpu.intrinsics import I32, I64, intrinsic, pointer, splat
from clickmill.backends.tiles import TILE_ROWS

CENTER_GROUP = 4
"""The number of centers must be a multiple of this."""


def _centers_at_once(bits: int) -> int:
    """As many running scores as the vector registers hold. The result does not depend on it."""
    wide = binding.get_host_cpu_features().get("avx512f", False)
    return (CENTER_GROUP if wide else CENTER_GROUP // 2) * 32 // bits


def _least_scores(
    factors: Callable[[Any, Any, Any], list[Any]], *, with_second: bool = False
) -> Callable[..., Any]:
    """Stores each row's least score in `scores`, and the first center that has it in `labels`.

    `weights` is shaped (centers, columns + 1). A score starts as the center's last weight, and each
    column adds the product of the two `factors` of its cell and its weight. `with_second` stores
    each row's second least score too, a tile further on in `scores`.
    """

    def define(_: Any, tile: Any, weights: Any, labels: Any, scores: Any) -> Any:
        return types.void(tile, weights, labels, scores), generate

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile, weights, labels, scores = zip(signature.args, args, strict=True)
        number, bits = context.get_value_type(tile[0].dtype), tile[0].dtype.bitwidth
        numbers, integers = ir.VectorType(number, TILE_ROWS), ir.VectorType(I32, TILE_ROWS)
        multiply_add = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(numbers, [numbers] * 3),
            f"llvm.fmuladd.v{TILE_ROWS}f{bits}",
        )
        shape = context.make_array(weights[0])(context, builder, weights[1]).shape
        centers, stride = cgutils.unpack_tuple(builder, shape)
        columns = builder.sub(stride, I64(1))

        def weight(center: Any, column: Any) -> Any:
            at = builder.add(builder.mul(center, stride), column)
            value = builder.load(pointer(context, builder, *weights, at, number))
            return splat(builder, value, TILE_ROWS)

        infinity = splat(builder, number(float("inf")), TILE_ROWS)
        least, second = (cgutils.alloca_once_value(builder, infinity) for _ in range(2))
        best = cgutils.alloca_once_value(builder, ir.Constant(integers, None))
        step = _centers_at_once(bits)
        with cgutils.for_range_slice(builder, I64(0), centers, I64(step)) as (first, _):
            group = [builder.add(first, I64(index)) for index in range(step)]
            totals = [cgutils.alloca_once_value(builder, weight(each, columns)) for each in group]
            with cgutils.for_range(builder, columns) as column:
                at = builder.mul(column.index, I64(TILE_ROWS))
                cells = builder.load(pointer(context, builder, *tile, at, numbers), align=4)
                for center, total in zip(group, totals, strict=True):
                    terms = factors(builder, cells, weight(center, column.index))
                    builder.store(builder.call(multiply_add, [*terms, builder.load(total)]), total)
            for center, total in zip(group, totals, strict=True):
                value, so_far = builder.load(total), builder.load(least)
                closer = builder.fcmp_ordered("<", value, so_far)
                if with_second:
                    loser, next_best = builder.select(closer, so_far, value), builder.load(second)
                    is_next = builder.fcmp_ordered("<", loser, next_best)
                    builder.store(builder.select(is_next, loser, next_best), second)
                label = splat(builder, builder.trunc(center, I32), TILE_ROWS)
                builder.store(builder.select(closer, value, so_far), least)
                builder.store(builder.select(closer, label, builder.load(best)), best)

        outputs = [(best, labels, 0, integers), (least, scores, 0, numbers)]
        outputs += [(second, scores, TILE_ROWS, numbers)] * with_second
        for found, array, start, kind in outputs:
            place = pointer(context, builder, *array, I64(start), kind)
            builder.store(builder.load(found), place, align=4)
        return context.get_dummy_value()

    return intrinsic(define)


least_dot_products = _least_scores(lambda _, cell, weight: [cell, weight])
two_least_dot_products = _least_scores(lambda _, cell, weight: [cell, weight], with_second=True)
least_distances = _least_scores(lambda builder, cell, center: [builder.fsub(cell, center)] * 2)


@intrinsic
def differing_labels(_: Any, first: Any, second: Any) -> Any:
    """Bit i tells whether `first[i]` differs from `second[i]`, for the rows of one tile."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = ir.VectorType(I32, TILE_ROWS)
        vectors = [
            builder.load(pointer(context, builder, *array, I64(0), integers), align=4)
            for array in zip(signature.args, args, strict=True)
        ]
        flags = builder.icmp_signed("!=", *vectors)
        return builder.zext(builder.bitcast(flags, ir.IntType(TILE_ROWS)), I64)

    return types.uint64(first, second), generate
