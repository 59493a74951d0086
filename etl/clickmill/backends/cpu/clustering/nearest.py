"""This module finds the nearest center for a tile's rows, from sums of squared differences.

These sums define a row's label. Every faster way must give the same one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.vectors import (
    CENTER_GROUP_SIZE,
    TileCode,
    register_sized_code,
)
from clickmill.backends.cpu.intrinsics import I64, intrinsic
from clickmill.backends.cpu.jit import cgutils, types


def padded_centers(centers: Array, dtype: Any) -> Array:
    """Returns the centers with a bias of 0 after each, padded to whole groups of centers.

    The padding rows have an infinite bias, so they are never the nearest.
    """
    center_count, columns = centers.shape
    padded = np.zeros((center_count + -center_count % CENTER_GROUP_SIZE, columns + 1), dtype)
    padded[:center_count, :-1] = centers
    padded[center_count:, -1] = np.inf
    return padded


def squared_differences(
    builder: Any, code: TileCode, tile: Any, centers: Any
) -> Iterator[tuple[Any, Any]]:
    """Emits a loop over padded centers, and yields each one's index and squared distances in it."""

    def add_term(total: Any, cells: Any, center: Any) -> Any:
        difference = builder.fsub(cells, center)
        return code.call("fmuladd", difference, difference, total)

    for group in code.scores(tile, centers, add_term):
        yield from group


def _min_distance_intrinsic(*, with_second: bool) -> Callable[..., Any]:
    """Builds an intrinsic that kernels call as `function(tile, centers, labels, squares)`.

    `centers` comes from `padded_centers`. The intrinsic stores each row's lowest squared distance
    in `squares`, and the first center at that distance in `labels`. If `with_second` is set, it
    also stores the second lowest, from flat index TILE_ROWS of `squares` on.
    """

    def define(_: Any, tile: Any, centers: Any, labels: Any, squares: Any) -> Any:
        return types.void(tile, centers, labels, squares), generate

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile, centers, labels, squares = zip(signature.args, args, strict=True)

        with register_sized_code(context, builder, tile[0].dtype.bitwidth) as code:
            largest = code.vector_type(tile)(float(np.finfo(tile[0].dtype.name).max))
            lowest = cgutils.alloca_once_value(builder, largest)
            second = cgutils.alloca_once_value(builder, largest)
            nearest = cgutils.alloca_once_value(builder, code.integers(None))
            for center, score in squared_differences(builder, code, tile, centers):
                label = code.integer(center)
                old_lowest = builder.load(lowest)
                is_lower = builder.fcmp_ordered("<", score, old_lowest)
                if with_second:
                    higher = builder.select(is_lower, old_lowest, score)
                    is_second = builder.fcmp_ordered("<", higher, builder.load(second))
                    builder.store(builder.select(is_second, higher, builder.load(second)), second)
                builder.store(builder.select(is_lower, score, old_lowest), lowest)
                builder.store(builder.select(is_lower, label, builder.load(nearest)), nearest)
            code.store(builder.load(nearest), labels, I64(0))
            code.store(builder.load(lowest), squares, I64(0))
            if with_second:
                code.store(builder.load(second), squares, I64(1))
        return context.get_dummy_value()

    return intrinsic(define)


min_distances = _min_distance_intrinsic(with_second=False)
two_min_distances = _min_distance_intrinsic(with_second=True)


@intrinsic
def add_square(_: Any, total: Any, difference: Any) -> Any:
    """Returns `total + difference**2`, rounded exactly as `min_distances` rounds it."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        scalar = args[0].type
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(scalar, [scalar] * 3), f"llvm.fmuladd.f{total.bitwidth}"
        )
        return builder.call(function, [args[1], args[1], args[0]])

    return total(total, total), generate
