"""This module helps to write LLVM IR whose vectors have one lane for each row of a tile.

The inner loops of KMeans use such explicit vectors. LLVM's auto-vectorizer works across the columns
instead, which with 13 columns runs at a quarter of the speed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from clickmill.backends.cpu.intrinsics import I32, I64, pointer, splat
from clickmill.backends.cpu.jit import cgutils
from clickmill.backends.tiles import TILE_ROWS

CENTER_GROUP_SIZE = 4
"""This many centers are scored together, so their number must be padded to a multiple of it."""
ROW_GROUP_SIZE = 8
"""This many rows are transposed together."""


class TileCode:
    """A writer of vector instructions. It takes an array as a pair of Numba type and LLVM value."""

    def __init__(
        self, context: Any, builder: Any, lanes: int = TILE_ROWS, first_lane: Any = None
    ) -> None:
        """Makes a writer for `lanes` rows of each tile, from `first_lane` or else from lane 0."""
        self.integers = ir.VectorType(I32, lanes)
        self._lanes = lanes
        self._first_lane = I64(0) if first_lane is None else first_lane
        self._context = context
        self._builder = builder

    def vector_type(self, array: Any) -> Any:
        """Returns the type of a vector of the array's values."""
        return ir.VectorType(self._context.get_value_type(array[0].dtype), self._lanes)

    def shape(self, array: Any) -> Any:
        """Emits the array's length along each axis."""
        view = self._context.make_array(array[0])(self._context, self._builder, array[1])
        return cgutils.unpack_tuple(self._builder, view.shape)

    def load(self, array: Any, index: Any) -> Any:
        """Emits a load of the array's vector at `index`, which in a tile is a column."""
        return self._builder.load(self._address(array, index), align=4)

    def store(self, vector: Any, array: Any, index: Any) -> None:
        """Emits a store to the array's vector at `index`."""
        self._builder.store(vector, self._address(array, index), align=4)

    def broadcast(self, array: Any, index: Any) -> Any:
        """Emits a vector that has the value at this flat index of the array in every lane."""
        scalar = self.vector_type(array).element
        address = pointer(self._context, self._builder, array[0], array[1], index, scalar)
        return self.splat(self._builder.load(address))

    def splat(self, value: Any) -> Any:
        """Emits a vector that has the value in every lane."""
        return splat(self._builder, value, self._lanes)

    def integer(self, value: Any) -> Any:
        """Emits a vector of int32 that has this int64 value in every lane."""
        return self.splat(self._builder.trunc(value, I32))

    def call(self, name: str, *vectors: Any) -> Any:
        """Emits a call of the LLVM intrinsic `name`, whose result has the type of its arguments."""
        vector = vectors[0].type
        function = cgutils.get_or_insert_function(
            self._builder.module,
            ir.FunctionType(vector, [vector] * len(vectors)),
            f"llvm.{name}.v{self._lanes}{vector.element.intrinsic_name}",
        )
        return self._builder.call(function, vectors)

    def scores(
        self, tile: Any, weights: Any, add_term: Callable[[Any, Any, Any], Any]
    ) -> Iterator[list[tuple[Any, Any]]]:
        """Emits a loop over groups of centers, and in it yields each center's index and scores.

        `weights` has a row for each center, with a weight for each column and then a bias. A score
        starts as the bias, and becomes `add_term(score, cells, weight)` with each column.
        """
        builder = self._builder
        center_count, stride = self.shape(weights)
        column_count = builder.sub(stride, I64(1))

        def weight(center: Any, column: Any) -> Any:
            return self.broadcast(weights, builder.add(builder.mul(center, stride), column))

        step = CENTER_GROUP_SIZE
        with cgutils.for_range_slice(builder, I64(0), center_count, I64(step)) as (first, _):
            # Score a few centers together, so that each column is loaded once for all of them.
            group = [builder.add(first, I64(index)) for index in range(step)]
            biases = [weight(center, column_count) for center in group]
            totals = [cgutils.alloca_once_value(builder, bias) for bias in biases]
            with cgutils.for_range(builder, column_count) as column:
                cells = self.load(tile, column.index)
                for center, total in zip(group, totals, strict=True):
                    score = add_term(builder.load(total), cells, weight(center, column.index))
                    builder.store(score, total)
            yield list(zip(group, map(builder.load, totals), strict=True))

    def _address(self, array: Any, index: Any) -> Any:
        offset = self._builder.add(self._builder.mul(index, I64(TILE_ROWS)), self._first_lane)
        return pointer(
            self._context, self._builder, array[0], array[1], offset, self.vector_type(array)
        )


@contextmanager
def register_sized_code(context: Any, builder: Any, score_bits: int) -> Iterator[TileCode]:
    """Emits a loop over parts of a tile, for which a group of centers' scores fits in registers.

    The size of a part affects only the speed, and never the result.
    """
    has_avx512 = "+avx512f" in context.codegen().magic_tuple()[2].split(",")
    lanes = 2 * (512 if has_avx512 else 256) // score_bits
    with cgutils.for_range_slice(builder, I64(0), I64(TILE_ROWS), I64(lanes)) as (first_lane, _):
        yield TileCode(context, builder, lanes, first_lane)


def row_groups(
    context: Any, builder: Any, indices: Any, columns: Any
) -> Iterator[tuple[Any, list[Any]]]:
    """Emits a loop over the first TILE_ROWS of `indices`, in groups of ROW_GROUP_SIZE.

    Inside it, this yields the group's first lane, and the flat index at which each row starts.
    """
    with cgutils.for_range_slice(builder, I64(0), I64(TILE_ROWS), I64(ROW_GROUP_SIZE)) as (lane, _):
        slots = [builder.add(lane, I64(step)) for step in range(ROW_GROUP_SIZE)]
        rows = [
            builder.load(pointer(context, builder, indices[0], indices[1], slot, I32))
            for slot in slots
        ]
        yield lane, [builder.mul(builder.zext(row, I64), columns) for row in rows]


def shuffle(builder: Any, left: Any, right: Any, positions: Iterable[int]) -> Any:
    """Emits a vector of the values at these positions of `left` and `right` together."""
    mask = list(positions)
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(mask))(mask))


def transpose_halves(builder: Any, vectors: Sequence[Any]) -> list[Any]:
    """Emits the transposes of the two squares that the halves of four vectors of 8 values form.

    No value moves from one half to the other, which would be slower.
    """
    a, b, c, d = vectors
    return [
        shuffle(builder, shuffle(builder, a, b, pairs), shuffle(builder, c, d, pairs), quads)
        for pairs in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
        for quads in ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])
    ]
