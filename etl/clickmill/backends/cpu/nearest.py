"""The inner loop of KMeans, written with explicit vectors: one lane for each row of a tile.

Left to itself, LLVM vectorizes across the 13 columns, and reaches a quarter of this speed.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from clickmill.backends.cpu.intrinsics import I32, I64, intrinsic, pointer, splat
from clickmill.schema import TILE_ROWS

CENTRE_GROUP = 4
"""The number of centres must be a multiple of this."""


def _centres_at_once(bits: int) -> int:
    """As many running scores as the vector registers hold. The result does not depend on it."""
    wide = binding.get_host_cpu_features().get("avx512f", False)
    return (CENTRE_GROUP if wide else CENTRE_GROUP // 2) * 32 // bits


@intrinsic
def nearest_centres(_: Any, tile: Any, weights: Any, before: Any, after: Any) -> Any:
    """Store in `after` the centre with each row's least score. Bit i tells if `before[i]` differs.

    `weights` is shaped (centres, columns + 1). A score is the last weight plus the dot product of
    the others with the row. Of equal scores, the first wins.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        number = context.get_value_type(tile.dtype)
        numbers, labels = ir.VectorType(number, TILE_ROWS), ir.VectorType(I32, TILE_ROWS)
        multiply_add = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(numbers, [numbers] * 3),
            f"llvm.fmuladd.v{TILE_ROWS}f{tile.dtype.bitwidth}",
        )
        shape = context.make_array(weights)(context, builder, args[1]).shape
        centres, stride = cgutils.unpack_tuple(builder, shape)
        columns = builder.sub(stride, I64(1))

        def weight(centre: Any, column: Any) -> Any:
            at = builder.add(builder.mul(centre, stride), column)
            value = builder.load(pointer(context, builder, weights, args[1], at, number))
            return splat(builder, value, TILE_ROWS)

        least = cgutils.alloca_once_value(builder, splat(builder, number(float("inf")), TILE_ROWS))
        best = cgutils.alloca_once_value(builder, ir.Constant(labels, None))
        step = _centres_at_once(tile.dtype.bitwidth)
        with cgutils.for_range_slice(builder, I64(0), centres, I64(step)) as (first, _):
            group = [builder.add(first, I64(index)) for index in range(step)]
            scores = [cgutils.alloca_once_value(builder, weight(each, columns)) for each in group]
            with cgutils.for_range(builder, columns) as column:
                at = builder.mul(column.index, I64(TILE_ROWS))
                cells = builder.load(pointer(context, builder, tile, args[0], at, numbers), align=4)
                for centre, score in zip(group, scores, strict=True):
                    terms = [cells, weight(centre, column.index), builder.load(score)]
                    builder.store(builder.call(multiply_add, terms), score)
            for centre, score in zip(group, scores, strict=True):
                value, so_far = builder.load(score), builder.load(least)
                closer = builder.fcmp_ordered("<", value, so_far)
                label = splat(builder, builder.trunc(centre, I32), TILE_ROWS)
                builder.store(builder.select(closer, value, so_far), least)
                builder.store(builder.select(closer, label, builder.load(best)), best)

        new = builder.load(best)
        old = builder.load(pointer(context, builder, before, args[2], I64(0), labels), align=4)
        builder.store(new, pointer(context, builder, after, args[3], I64(0), labels), align=4)
        changed = builder.bitcast(builder.icmp_signed("!=", new, old), ir.IntType(TILE_ROWS))
        return builder.zext(changed, I64)

    return types.uint64(tile, weights, before, after), generate
