"""This module generates the inner loop of KMeans, which finds the nearest center for a tile's rows.

The loop is written in LLVM IR with explicit vectors, one lane for each row of the tile. LLVM's
auto-vectorizer works across the columns instead, which with 13 columns runs at a quarter of this
speed.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir

from clickmill.backends.cpu.intrinsics import I32, I64, intrinsic, pointer, splat
from clickmill.backends.cpu.jit import cgutils, types
from clickmill.backends.tiles import TILE_ROWS

CENTER_GROUP_SIZE = 4
"""Callers must pad the number of centers to a multiple of this."""


def _centers_per_step(float_bits: int) -> int:
    """Returns how many centers' running scores fit in the vector registers.

    The number affects only the speed, and never the result.
    """
    has_avx512 = binding.get_host_cpu_features().get("avx512f", False)
    float32_centers = CENTER_GROUP_SIZE if has_avx512 else CENTER_GROUP_SIZE // 2
    return float32_centers * 32 // float_bits


def _min_score_intrinsic(
    factors: Callable[[Any, Any, Any], list[Any]], *, with_second: bool = False
) -> Callable[..., Any]:
    """Builds an intrinsic that kernels call as `function(tile, weights, labels, scores)`.

    The intrinsic scores each row of the tile against each center. `weights` has the shape (centers,
    columns + 1), and a center's last weight is a bias. For each column, `factors(builder, cell,
    weight)` gives two values. The score is the bias plus the sum of their products.

    It stores each row's lowest score in `scores`, and the first center with that score in `labels`.
    If `with_second` is set, it also stores the second lowest scores, from `scores[TILE_ROWS]` on.
    """

    def define(_: Any, tile: Any, weights: Any, labels: Any, scores: Any) -> Any:
        return types.void(tile, weights, labels, scores), generate

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Each of these four is a pair of a Numba type and an LLVM value.
        tile, weights, labels, scores = zip(signature.args, args, strict=True)
        scalar = context.get_value_type(tile[0].dtype)
        float_bits = tile[0].dtype.bitwidth
        vector = ir.VectorType(scalar, TILE_ROWS)
        label_vector = ir.VectorType(I32, TILE_ROWS)
        multiply_add = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector, [vector] * 3),
            f"llvm.fmuladd.v{TILE_ROWS}f{float_bits}",
        )
        shape = context.make_array(weights[0])(context, builder, weights[1]).shape
        center_count, stride = cgutils.unpack_tuple(builder, shape)
        column_count = builder.sub(stride, I64(1))

        def weight(center: Any, column: Any) -> Any:
            offset = builder.add(builder.mul(center, stride), column)
            value = builder.load(pointer(context, builder, *weights, offset, scalar))
            return splat(builder, value, TILE_ROWS)

        infinity = splat(builder, scalar(float("inf")), TILE_ROWS)
        lowest = cgutils.alloca_once_value(builder, infinity)
        second_lowest = cgutils.alloca_once_value(builder, infinity)
        best_labels = cgutils.alloca_once_value(builder, ir.Constant(label_vector, None))
        step = _centers_per_step(float_bits)
        with cgutils.for_range_slice(builder, I64(0), center_count, I64(step)) as (first, _):
            # Score a few centers together, so that each column is loaded once for all of them.
            group = [builder.add(first, I64(index)) for index in range(step)]
            totals = [
                cgutils.alloca_once_value(builder, weight(center, column_count)) for center in group
            ]
            with cgutils.for_range(builder, column_count) as column:
                offset = builder.mul(column.index, I64(TILE_ROWS))
                cells = builder.load(pointer(context, builder, *tile, offset, vector), align=4)
                for center, total in zip(group, totals, strict=True):
                    terms = factors(builder, cells, weight(center, column.index))
                    builder.store(builder.call(multiply_add, [*terms, builder.load(total)]), total)
            # Keep the lowest score of each lane.
            for center, total in zip(group, totals, strict=True):
                score = builder.load(total)
                old_lowest = builder.load(lowest)
                is_lower = builder.fcmp_ordered("<", score, old_lowest)
                if with_second:
                    higher = builder.select(is_lower, old_lowest, score)
                    old_second = builder.load(second_lowest)
                    is_second = builder.fcmp_ordered("<", higher, old_second)
                    builder.store(builder.select(is_second, higher, old_second), second_lowest)
                label = splat(builder, builder.trunc(center, I32), TILE_ROWS)
                builder.store(builder.select(is_lower, score, old_lowest), lowest)
                new_labels = builder.select(is_lower, label, builder.load(best_labels))
                builder.store(new_labels, best_labels)

        outputs = [(best_labels, labels, 0, label_vector), (lowest, scores, 0, vector)]
        if with_second:
            outputs.append((second_lowest, scores, TILE_ROWS, vector))
        for variable, array, start, vector_type in outputs:
            address = pointer(context, builder, *array, I64(start), vector_type)
            builder.store(builder.load(variable), address, align=4)
        return context.get_dummy_value()

    return intrinsic(define)


def _product_factors(builder: Any, cell: Any, weight: Any) -> list[Any]:
    return [cell, weight]


def _squared_difference_factors(builder: Any, cell: Any, center: Any) -> list[Any]:
    difference = builder.fsub(cell, center)
    return [difference, difference]


min_dot_products = _min_score_intrinsic(_product_factors)
two_min_dot_products = _min_score_intrinsic(_product_factors, with_second=True)
min_distances = _min_score_intrinsic(_squared_difference_factors)


@intrinsic
def differing_labels(_: Any, first: Any, second: Any) -> Any:
    """Returns a mask for one tile, in which bit i is set if `first[i]` differs from `second[i]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        label_vector = ir.VectorType(I32, TILE_ROWS)
        vectors = [
            builder.load(pointer(context, builder, *array, I64(0), label_vector), align=4)
            for array in zip(signature.args, args, strict=True)
        ]
        flags = builder.icmp_signed("!=", *vectors)
        return builder.zext(builder.bitcast(flags, ir.IntType(TILE_ROWS)), I64)

    return types.uint64(first, second), generate
