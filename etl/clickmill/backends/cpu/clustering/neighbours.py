"""This module holds the neighbor searches of DBSCAN, in a k-d tree whose nodes are tiles.

A leaf holds 32 rows, and an inner node holds the bounding boxes of its 32 children, so one vector
loop measures a whole node. Distances are summed in float64 and column by column, as scikit-learn
sums them, so that a row at exactly eps falls on the same side. No search keeps a list of neighbors.

The kernels share three arguments:

- `tree` is the tuple (lows, highs, first_children) of a `KdTree`.
- `search` is a tuple of buffers: a stack of nodes to visit, the squared distance to each of those
  nodes' boxes, and the squared distances to the lanes of the node that was measured last.
- `active_lanes` has a bit mask for each node. A search ignores the lanes whose bit is clear.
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
from clickmill.backends.tiles import TILE_ROWS, KdTree

MAX_STACK_SIZE = 8 * TILE_ROWS
"""Each level of the tree pushes at most TILE_ROWS nodes, and eight levels hold 2^40 rows."""
MAX_SQUARED_RADIUS = 1e300
"""This radius takes in every row. It is finite, so that the unused lanes of a tile stay out."""
ALL_LANES = uint64((1 << TILE_ROWS) - 1)


@intrinsic
def _measure_boxes(
    _: Any, lows: Any, highs: Any, point: Any, squared_radius: Any, squares: Any
) -> Any:
    """Stores in `squares` the squared distance from the point to each box of one node.

    Returns a mask in which bit i is set if box i is within the radius.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        scalar = ir.DoubleType()
        vector = ir.VectorType(scalar, TILE_ROWS)
        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        columns = context.make_array(point)(context, builder, args[2]).nitems
        with cgutils.for_range(builder, columns) as column:
            offset = builder.mul(column.index, I64(TILE_ROWS))
            low = builder.load(pointer(context, builder, lows, args[0], offset, vector), align=8)
            high = builder.load(pointer(context, builder, highs, args[1], offset, vector), align=8)
            address = pointer(context, builder, point, args[2], column.index, scalar)
            cell = splat(builder, builder.load(address), TILE_ROWS)
            # Clamping the point to a box gives the box's closest point.
            closest = builder.select(builder.fcmp_ordered("<", cell, high), cell, high)
            closest = builder.select(builder.fcmp_ordered(">", closest, low), closest, low)
            gap = builder.fsub(cell, closest)
            builder.store(builder.fadd(builder.load(total), builder.fmul(gap, gap)), total)
        result = builder.load(total)
        builder.store(result, pointer(context, builder, squares, args[4], I64(0), vector), align=8)
        within = builder.fcmp_ordered("<=", result, splat(builder, args[3], TILE_ROWS))
        return builder.zext(builder.bitcast(within, ir.IntType(TILE_ROWS)), I64)

    return types.uint64(lows, highs, point, types.float64, squares), generate


@helper
def _start_search(tree: Any, search: Any) -> int:
    """Pushes the root onto the empty stack, and returns the size of the stack."""
    nodes, bounds, _ = search
    nodes[0] = len(tree[2]) - 1
    bounds[0] = 0.0
    return 1


@helper
def _next_leaf(
    tree: Any,
    search: Any,
    stack_size: int,
    point: Array,
    squared_radius: float,
    active_lanes: Array,
) -> tuple[int, int, Any]:
    """Continues a depth-first search, nearest box first, up to a leaf with rows within the radius.

    Returns the new size of the stack, the index of the leaf's first row, and a mask of the lanes
    within the radius. Their squared distances are in `search[2]`. The mask is 0 at the end.
    """
    lows, highs, first_children = tree
    nodes, bounds, squares = search
    leaf_count = len(lows) - len(highs)
    while stack_size:
        stack_size -= 1
        node = nodes[stack_size]
        if bounds[stack_size] > squared_radius or not active_lanes[node]:
            continue
        high = lows[node] if node < leaf_count else highs[node - leaf_count]
        lanes = _measure_boxes(lows[node], high, point, squared_radius, squares)
        lanes &= active_lanes[node]
        if node < leaf_count and lanes:
            return stack_size, node * TILE_ROWS, lanes
        # Push the children with an insertion sort, so that the nearest one ends up on top.
        bottom = stack_size
        while lanes:
            lane = trailing_zeros(lanes)
            lanes &= lanes - uint64(1)  # This clears the lowest set bit.
            slot = stack_size
            while slot > bottom and bounds[slot - 1] < squares[lane]:
                nodes[slot], bounds[slot] = nodes[slot - 1], bounds[slot - 1]
                slot -= 1
            nodes[slot], bounds[slot] = first_children[node] + lane, squares[lane]
            stack_size += 1
    return 0, 0, uint64(0)


def _search_arguments(tree: KdTree, points: Array) -> tuple[Any, Any, Array, Array]:
    """Returns the kernels' first four arguments: `tree`, `search`, `active_lanes` and `points`."""
    search = np.empty(MAX_STACK_SIZE, np.int64), np.empty(MAX_STACK_SIZE), np.empty(TILE_ROWS)
    active_lanes = np.full(len(tree.lows), ALL_LANES)
    # Dask may hand over read-only arrays, and Numba needs the types in a tuple to match exactly.
    tree_arrays = tuple(array.view() for array in (tree.lows, tree.highs, tree.first_children))
    for array in tree_arrays:
        array.flags.writeable = False
    return tree_arrays, search, active_lanes, np.ascontiguousarray(points, np.float64)


_SEARCH_TYPES = (
    types.Tuple([reads("float64", 3), reads("float64", 3), reads("int64")]),
    types.Tuple([writes("int64"), writes("float64"), writes("float64")]),
    writes("uint64"),
    reads("float64", 2),
)


def are_core_points(tree: KdTree, weights: Array, eps: float, min_samples: int) -> Array:
    """Returns whether each of the tree's rows is a core point.

    A row is one if the weights of the rows within eps of it, its own included, add up to at least
    `min_samples`. The search stops as soon as they do.
    """
    is_core = np.zeros(len(tree.rows), np.bool_)
    _mark_core_points(*_search_arguments(tree, tree.rows), weights, eps * eps, min_samples, is_core)
    return is_core


@kernel((*_SEARCH_TYPES, reads("int64"), types.float64, INT, writes("boolean")))
def _mark_core_points(
    tree: Any,
    search: Any,
    active_lanes: Array,
    points: Array,
    weights: Array,
    squared_eps: float,
    min_samples: int,
    is_core: Array,
) -> None:
    for row in range(len(points)):
        stack_size = _start_search(tree, search)
        total = 0
        lanes = ALL_LANES
        while lanes and total < min_samples:
            stack_size, first_row, lanes = _next_leaf(
                tree, search, stack_size, points[row], squared_eps, active_lanes
            )
            remaining = lanes
            while remaining:
                total += weights[first_row + trailing_zeros(remaining)]
                remaining &= remaining - uint64(1)
        is_core[row] = total >= min_samples


def connected_components(tree: KdTree, eps: float) -> Array:
    """Returns the connected component of each of the tree's rows. Rows within eps are connected."""
    tree_arrays, search, active_lanes, points = _search_arguments(tree, tree.rows)
    is_used = np.isfinite(tree.lows[:, 0])
    active_lanes[:] = np.packbits(is_used, axis=1, bitorder="little").view("<u4")[:, 0]
    leaf_count = len(tree.lows) - len(tree.highs)
    parents = np.full(len(tree.lows), -1)
    parents[:-1] = np.repeat(np.arange(leaf_count, len(parents)), is_used[leaf_count:].sum(axis=1))
    pending = np.empty(len(points), np.int64)
    components = np.full(len(tree.rows), -1, np.int32)
    _flood_fill(tree_arrays, search, active_lanes, points, parents, eps * eps, pending, components)
    return components


@kernel((*_SEARCH_TYPES, reads("int64"), types.float64, writes("int64"), writes("int32")))
def _flood_fill(
    tree: Any,
    search: Any,
    active_lanes: Array,
    points: Array,
    parents: Array,
    squared_eps: float,
    pending: Array,
    components: Array,
) -> None:
    """Labels the components one by one. `pending` is a stack of the rows to search around.

    A row that has been reached leaves the search, so a larger eps makes less work, not more.
    """
    component = 0
    for seed in range(len(points)):
        if components[seed] >= 0:
            continue
        pending[0] = seed
        pending_count = 1
        while pending_count:
            pending_count -= 1
            point = points[pending[pending_count]]
            stack_size = _start_search(tree, search)
            lanes = ALL_LANES
            while lanes:
                stack_size, first_row, lanes = _next_leaf(
                    tree, search, stack_size, point, squared_eps, active_lanes
                )
                node = first_row // TILE_ROWS
                active_lanes[node] &= ~lanes
                # A node that has no active lanes left is removed from its parent too.
                while lanes and not active_lanes[node] and parents[node] >= 0:
                    lane = node - tree[2][parents[node]]
                    node = parents[node]
                    active_lanes[node] &= ~(uint64(1) << uint64(lane))
                remaining = lanes
                while remaining:
                    pending[pending_count] = first_row + trailing_zeros(remaining)
                    components[pending[pending_count]] = component
                    pending_count += 1
                    remaining &= remaining - uint64(1)
        component += 1


def nearest_within(tree: KdTree, points: Array, eps: float) -> Array:
    """Returns the index of the tree's nearest row to each point, or -1 if none is within eps."""
    nearest = np.full(len(points), -1, np.int64)
    _nearest_within(*_search_arguments(tree, points), eps * eps, nearest)
    return nearest


@kernel((*_SEARCH_TYPES, types.float64, writes("int64")))
def _nearest_within(
    tree: Any, search: Any, active_lanes: Array, points: Array, squared_eps: float, nearest: Array
) -> None:
    squares = search[2]
    for row in range(len(points)):
        stack_size = _start_search(tree, search)
        squared_radius = squared_eps  # It shrinks to the nearest row so far.
        lanes = ALL_LANES
        while lanes:
            stack_size, first_row, lanes = _next_leaf(
                tree, search, stack_size, points[row], squared_radius, active_lanes
            )
            remaining = lanes
            while remaining:
                lane = trailing_zeros(remaining)
                remaining &= remaining - uint64(1)
                if squares[lane] <= squared_radius:
                    squared_radius = squares[lane]
                    nearest[row] = first_row + lane


@helper
def _replace_largest(heap: Array, value: float) -> None:
    """Replaces the root of a max-heap with `value`, and sifts it down."""
    parent = 0
    child = 1
    while child < len(heap):
        # Adding the condition steps to the right child if that is the larger, without a branch.
        child += child + 1 < len(heap) and heap[child + 1] > heap[child]
        if heap[child] <= value:
            break
        heap[parent] = heap[child]
        parent = child
        child = 2 * child + 1
    heap[parent] = value


def kth_distances(tree: KdTree, weights: Array, points: Array, k: int) -> Array:
    """Returns each point's distance to its kth nearest row. A row of weight w counts w times."""
    kth_squares = np.empty(len(points))
    _kth_distances(*_search_arguments(tree, points), weights, np.empty(k), kth_squares)
    return np.sqrt(kth_squares)


@kernel((*_SEARCH_TYPES, reads("int64"), writes("float64"), writes("float64")))
def _kth_distances(
    tree: Any,
    search: Any,
    active_lanes: Array,
    points: Array,
    weights: Array,
    heap: Array,
    kth_squares: Array,
) -> None:
    """Keeps the k smallest squared distances in a max-heap, whose root bounds the search."""
    squares = search[2]
    for row in range(len(points)):
        heap[:] = MAX_SQUARED_RADIUS
        stack_size = _start_search(tree, search)
        lanes = ALL_LANES
        while lanes:
            stack_size, first_row, lanes = _next_leaf(
                tree, search, stack_size, points[row], heap[0], active_lanes
            )
            remaining = lanes
            while remaining:
                lane = trailing_zeros(remaining)
                remaining &= remaining - uint64(1)
                copies = weights[first_row + lane]
                while copies and squares[lane] < heap[0]:
                    _replace_largest(heap, squares[lane])
                    copies -= 1
        kth_squares[row] = heap[0]
