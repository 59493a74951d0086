"""This module moves a row between the fixed-point sums of two clusters."""

from typing import Any

import numpy as np
from llvmlite import ir

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import I64, intrinsic, pointer
from clickmill.backends.cpu.jit import cgutils, types

SUM_GROUP_SIZE = 4
"""This many columns are added at once, so their number is padded to a multiple of it."""
ROUNDING_OFFSET = 1.5 * 2**52
"""Adding this to a float64 below 2^51 rounds it to an integer, which is left in the low bits.

Unlike a conversion to int64, the addition is a vector operation on every CPU.
"""
ROUNDING_OFFSET_BITS = int(np.float64(ROUNDING_OFFSET).view(np.int64))


def padded_scaling(scaling: Array) -> Array:
    """Returns each column's origin, steps per unit and rounding offset, for `move_row`.

    The padding has no steps, so whatever follows a row in memory counts as 0. The first column of
    the padding has an offset that is higher by 1, and so counts the rows.
    """
    columns = scaling.shape[1]
    padded = np.zeros((3, columns + 1 + -(columns + 1) % SUM_GROUP_SIZE))
    padded[:2, :columns] = scaling
    padded[2] = ROUNDING_OFFSET
    padded[2, columns] += 1
    return padded


@intrinsic
def move_row(_: Any, rows: Any, row: Any, scaling: Any, old: Any, new: Any, sums: Any) -> Any:
    """Adds `rows[row]` to `sums[new]`, and subtracts it from `sums[old]` unless `old` is -1.

    `rows` is C-contiguous, and is read past the end of the row as far as `sums` is wide.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, (_, row), scaling, (_, old), (_, new), sums = zip(signature.args, args, strict=True)
        cells = ir.VectorType(context.get_value_type(rows[0].dtype), SUM_GROUP_SIZE)
        floats = ir.VectorType(ir.DoubleType(), SUM_GROUP_SIZE)
        integers = ir.VectorType(I64, SUM_GROUP_SIZE)

        def width(array: Any) -> Any:
            view = context.make_array(array[0])(context, builder, array[1])
            return builder.extract_value(view.shape, 1)

        groups = I64(0), width(sums), I64(SUM_GROUP_SIZE)
        with cgutils.for_range_slice(builder, *groups) as (column, _):

            def address(array: Any, index: Any, vector: Any) -> Any:
                offset = builder.add(builder.mul(index, width(array)), column)
                return pointer(context, builder, array[0], array[1], offset, vector)

            values = builder.fpext(builder.load(address(rows, row, cells), align=4), floats)
            origins, steps, offsets = (
                builder.load(address(scaling, I64(index), floats), align=8) for index in range(3)
            )
            rounded = builder.fadd(builder.fmul(builder.fsub(values, origins), steps), offsets)
            fixed = builder.sub(builder.bitcast(rounded, integers), integers(ROUNDING_OFFSET_BITS))

            total = address(sums, new, integers)
            builder.store(builder.add(builder.load(total, align=8), fixed), total, align=8)
            with builder.if_then(builder.icmp_signed(">=", old, I64(0))):
                total = address(sums, old, integers)
                builder.store(builder.sub(builder.load(total, align=8), fixed), total, align=8)
        return context.get_dummy_value()

    return types.void(rows, types.int64, scaling, types.int64, types.int64, sums), generate
