"""The searches that DBSCAN is made of, in a tree whose nodes are tiles.

A leaf holds 32 rows and any other node the boxes round its 32 children, so one vector loop measures
them all. Distances are summed in float64 and column by column, as scikit-learn sums them: a row at
exactly eps then falls on the same side. No search keeps a list of neighbours.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import I64, intrinsic, pointer, splat, trailing_zeros
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.tiles import TILE_ROWS, Tree

MAX_PENDING = 8 * TILE_ROWS
"""A level adds at most a tile of nodes, and eight levels hold 2^40 rows."""
FARTHEST = 1e300
"""Finite, so that the empty lanes of a tile stay out."""
ALL_LANES = uint64((1 << TILE_ROWS) - 1)


@intrinsic
def _measure(_: Any, lows: Any, highs: Any, point: Any, reach: Any, squares: Any) -> Any:
    """Stores the squared distance to each box. Bit i tells whether box i is within `reach`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        number = ir.DoubleType()
        numbers = ir.VectorType(number, TILE_ROWS)
        zeros = ir.Constant(numbers, None)
        total = cgutils.alloca_once_value(builder, zeros)
        columns = context.make_array(point)(context, builder, args[2]).nitems
        with cgutils.for_range(builder, columns) as column:
            at = builder.mul(column.index, I64(TILE_ROWS))
            low, high = (
                builder.load(pointer(context, builder, kind, array, at, numbers), align=8)
                for kind, array in ((lows, args[0]), (highs, args[1]))
            )
            place = pointer(context, builder, point, args[2], column.index, number)
            cell = closest = splat(builder, builder.load(place), TILE_ROWS)
            closest = builder.select(builder.fcmp_ordered("<", closest, high), closest, high)
            closest = builder.select(builder.fcmp_ordered(">", closest, low), closest, low)
            gap = builder.fsub(cell, closest)
            builder.store(builder.fadd(builder.load(total), builder.fmul(gap, gap)), total)
        found = builder.load(total)
        builder.store(found, pointer(context, builder, squares, args[4], I64(0), numbers), align=8)
        within = builder.fcmp_ordered("<=", found, splat(builder, args[3], TILE_ROWS))
        return builder.zext(builder.bitcast(within, ir.IntType(TILE_ROWS)), I64)

    return types.uint64(lows, highs, point, types.float64, squares), generate


@helper
def _begin(tree: Any, search: Any) -> int:
    search[0][0], search[1][0] = len(tree[2]) - 1, 0.0
    return 1


@helper
def _next_leaf(
    tree: Any, search: Any, size: int, point: Array, reach: float, open_lanes: Array
) -> tuple[int, int, Any]:
    """Go on with a search, nearer boxes first. Only the `open_lanes` of each node count.

    Returns the size of the stack, the first row of a leaf and its lanes within reach: none at the
    end. Their squared distances are in `search[2]`.
    """
    (lows, highs, first_children), (nodes, bounds, squares) = tree, search
    leaves = len(lows) - len(highs)
    while size:
        size -= 1
        node = nodes[size]
        if bounds[size] > reach or not open_lanes[node]:
            continue
        high = lows[node] if node < leaves else highs[node - leaves]
        lanes = _measure(lows[node], high, point, reach, squares) & open_lanes[node]
        if node < leaves and lanes:
            return size, node * TILE_ROWS, lanes
        bottom = size
        while lanes:
            lane, at = trailing_zeros(lanes), size
            lanes &= lanes - uint64(1)
            while at > bottom and bounds[at - 1] < squares[lane]:
                nodes[at], bounds[at] = nodes[at - 1], bounds[at - 1]
                at -= 1
            nodes[at], bounds[at] = first_children[node] + lane, squares[lane]
            size += 1
    return 0, 0, uint64(0)


def _arguments(tree: Tree, points: Array) -> tuple[Any, Any, Array, Array]:
    search = np.empty(MAX_PENDING, np.int64), np.empty(MAX_PENDING), np.empty(TILE_ROWS)
    open_lanes = np.full(len(tree.lows), ALL_LANES)
    # Dask may hand over arrays that are read-only, and a tuple's types must match exactly.
    nodes = tuple(array.view() for array in (tree.lows, tree.highs, tree.first_children))
    for array in nodes:
        array.flags.writeable = False
    return nodes, search, open_lanes, np.ascontiguousarray(points, np.float64)


_SEARCH = (
    types.Tuple([reads("float64", 3), reads("float64", 3), reads("int64")]),
    types.Tuple([writes("int64"), writes("float64"), writes("float64")]),
    writes("uint64"),
    reads("float64", 2),
)


def are_crowded(tree: Tree, weights: Array, eps: float, least: int) -> Array:
    crowded = np.zeros(len(tree.rows), np.bool_)
    _are_crowded(*_arguments(tree, tree.rows), weights, eps * eps, least, crowded)
    return crowded


@kernel((*_SEARCH, reads("int64"), types.float64, INT, writes("boolean")))
def _are_crowded(
    tree: Any,
    search: Any,
    open_lanes: Array,
    points: Array,
    weights: Array,
    reach: float,
    least: int,
    crowded: Array,
) -> None:
    for row in range(len(points)):
        size, total, lanes = _begin(tree, search), 0, ALL_LANES
        while lanes and total < least:
            size, first, lanes = _next_leaf(tree, search, size, points[row], reach, open_lanes)
            left = lanes
            while left:
                total += weights[first + trailing_zeros(left)]
                left &= left - uint64(1)
        crowded[row] = total >= least


def connect(tree: Tree, eps: float) -> Array:
    groups, parents = np.full(len(tree.rows), -1, np.int32), np.full(len(tree.lows), -1)
    nodes, search, open_lanes, points = _arguments(tree, tree.rows)
    filled = np.isfinite(tree.lows[:, 0])
    open_lanes[:] = np.packbits(filled, axis=1, bitorder="little").view("<u4")[:, 0]
    leaves = len(tree.lows) - len(tree.highs)
    parents[:-1] = np.repeat(np.arange(leaves, len(parents)), filled[leaves:].sum(axis=1))
    waiting = np.empty(len(points), np.int64)
    _connect(nodes, search, open_lanes, points, parents, eps * eps, waiting, groups)
    return groups


@kernel((*_SEARCH, reads("int64"), types.float64, writes("int64"), writes("int32")))
def _connect(
    tree: Any,
    search: Any,
    open_lanes: Array,
    points: Array,
    parents: Array,
    reach: float,
    waiting: Array,
    groups: Array,
) -> None:
    """A row that is reached closes its lane, so a larger eps makes less work, not more."""
    group = 0
    for seed in range(len(points)):
        if groups[seed] >= 0:
            continue
        waiting[0], count = seed, 1
        while count:
            count -= 1
            point, size, lanes = points[waiting[count]], _begin(tree, search), ALL_LANES
            while lanes:
                size, first, lanes = _next_leaf(tree, search, size, point, reach, open_lanes)
                node, left = first // TILE_ROWS, lanes
                open_lanes[node] &= ~lanes
                while lanes and not open_lanes[node] and parents[node] >= 0:
                    lane, node = node - tree[2][parents[node]], parents[node]
                    open_lanes[node] &= ~(uint64(1) << uint64(lane))
                while left:
                    waiting[count] = first + trailing_zeros(left)
                    groups[waiting[count]] = group
                    count, left = count + 1, left & (left - uint64(1))
        group += 1


def nearest_within(tree: Tree, points: Array, eps: float) -> Array:
    found = np.full(len(points), -1, np.int64)
    _nearest_within(*_arguments(tree, points), eps * eps, found)
    return found


@kernel((*_SEARCH, types.float64, writes("int64")))
def _nearest_within(
    tree: Any, search: Any, open_lanes: Array, points: Array, farthest: float, found: Array
) -> None:
    for row in range(len(points)):
        size, reach, lanes = _begin(tree, search), farthest, ALL_LANES
        while lanes:
            size, first, lanes = _next_leaf(tree, search, size, points[row], reach, open_lanes)
            left = lanes
            while left:
                lane = trailing_zeros(left)
                left &= left - uint64(1)
                if search[2][lane] <= reach:
                    found[row], reach = first + lane, search[2][lane]


@helper
def _replace_largest(heap: Array, value: float) -> None:
    at, child = 0, 1
    while child < len(heap):
        child += child + 1 < len(heap) and heap[child + 1] > heap[child]
        if heap[child] <= value:
            break
        heap[at], at, child = heap[child], child, 2 * child + 1
    heap[at] = value


def kth_distances(tree: Tree, weights: Array, points: Array, k: int) -> Array:
    found = np.empty(len(points))
    _kth_distances(*_arguments(tree, points), weights, np.empty(k), found)
    return np.sqrt(found)


@kernel((*_SEARCH, reads("int64"), writes("float64"), writes("float64")))
def _kth_distances(
    tree: Any,
    search: Any,
    open_lanes: Array,
    points: Array,
    weights: Array,
    heap: Array,
    found: Array,
) -> None:
    for row in range(len(points)):
        heap[:] = FARTHEST
        size, lanes = _begin(tree, search), ALL_LANES
        while lanes:
            size, first, lanes = _next_leaf(tree, search, size, points[row], heap[0], open_lanes)
            left = lanes
            while left:
                lane = trailing_zeros(left)
                left &= left - uint64(1)
                copies = weights[first + lane]
                while copies and search[2][lane] < heap[0]:
                    _replace_largest(heap, search[2][lane])
                    copies -= 1
        found[row] = heap[0]
