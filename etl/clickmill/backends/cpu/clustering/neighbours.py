"""This module holds the neighbor searches of DBSCAN, in a k-d tree whose nodes are tiles.

A leaf holds 32 rows, and an inner node holds the bounding boxes of its 32 children, so one vector
loop measures a whole node. No search keeps a list of neighbors.

The exact distance is summed in float64 and column by column, as scikit-learn sums it, so that a row
at exactly eps falls on the same side. `find_neighbors` does nearly all of DBSCAN's work. It
measures in float32, and takes the exact distance only of a row that is too close to the radius to
tell. `nearest_rows` measures everything exactly.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy import float32, float64, uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import I64, intrinsic, pointer, splat, trailing_zeros
from clickmill.backends.cpu.jit import cgutils, helper, kernel, reads, types, writes
from clickmill.backends.tiles import NO_ROW, NOT_SEARCHED, TILE_ROWS, KdTree, NeighborSearch

MAX_STACK_SIZE = 8 * TILE_ROWS
"""Each level of the tree pushes at most TILE_ROWS nodes, and eight levels hold 2^40 rows."""
MAX_SQUARED_RADIUS = 1e38
"""This radius takes in every row. It is a finite float32, so that unused lanes stay out."""
BUCKETS = 16
"""The nodes that wait for a visit are sorted into this many ranges of squared distance."""
NO_NODE = -1
FLOAT32_ERROR = 2.0**-23
"""This is twice the relative error of one operation in float32."""
UNDERFLOW_ERROR = 1e-35
"""This bounds the absolute error from squares that are too small for float32."""

_TREE_TYPES = reads("float32", 3), reads("float32", 3), reads("int64")


@intrinsic
def _measure_node(
    _: Any, lows: Any, highs: Any, point: Any, squared_radius: Any, squares: Any
) -> Any:
    """Stores in `squares` the squared distance from the point to each lane of one node.

    `highs` is None for a leaf. The arithmetic has the precision of `squares`. Returns a mask in
    which bit i is set if lane i is within the radius.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        stored = ir.VectorType(ir.FloatType(), TILE_ROWS)
        vector = ir.VectorType(context.get_value_type(squares.dtype), TILE_ROWS)
        # A fused multiply-add is faster, but it would round differently from scikit-learn.
        flags = ["contract"] if vector == stored else []

        def load(array_type: Any, array: Any, offset: Any) -> Any:
            address = pointer(context, builder, array_type, array, offset, stored)
            return builder.fpext(builder.load(address, align=4), vector)

        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        columns = context.make_array(point)(context, builder, args[2]).nitems
        with cgutils.for_range(builder, columns) as column:
            address = pointer(context, builder, point, args[2], column.index, stored.element)
            cell = splat(builder, builder.fpext(builder.load(address), vector.element), TILE_ROWS)
            offset = builder.mul(column.index, I64(TILE_ROWS))
            closest = load(lows, args[0], offset)
            if highs != types.none:  # Clamping the point to a box gives the box's closest point.
                high = load(highs, args[1], offset)
                capped = builder.select(builder.fcmp_ordered("<", cell, high), cell, high)
                closest = builder.select(
                    builder.fcmp_ordered(">", capped, closest), capped, closest
                )
            gap = builder.fsub(cell, closest)
            square = builder.fmul(gap, gap, flags=flags)
            builder.store(builder.fadd(builder.load(total), square, flags=flags), total)
        result = builder.load(total)
        builder.store(result, pointer(context, builder, squares, args[4], I64(0), vector), align=4)
        within = builder.fcmp_ordered("<=", result, splat(builder, args[3], TILE_ROWS))
        return builder.zext(builder.bitcast(within, ir.IntType(TILE_ROWS)), I64)

    return types.uint64(lows, highs, point, squares.dtype, squares), generate


@helper
def _exact_square(lows: Array, row: int, point: Array) -> float:
    """Returns the exact squared distance from the point to one of the tree's rows."""
    total = 0.0
    for column in range(len(point)):
        gap = float64(point[column]) - lows[row // TILE_ROWS, column, row % TILE_ROWS]
        total += gap * gap
    return total


def find_neighbors(tree: KdTree, search: NeighborSearch, batch: slice) -> None:
    """Runs the search for a batch of its points, and stores the results in it."""
    _find_neighbors(
        tree.lows,
        tree.highs,
        tree.first_children,
        search.groups.lowest,
        search.groups.highest,
        search.groups.of_rows,
        search.weights,
        search.point_rows.take(search.points[batch], axis=0),
        search.skipped_groups[batch],
        search.counter_indices[batch],
        search.counters,
        search.squared_radii[batch],
        search.found[batch],
        np.empty(BUCKETS, np.int64),
        np.empty(len(tree.lows), np.int64),
        np.empty(TILE_ROWS, np.float32),
    )


@kernel(
    (
        *_TREE_TYPES,
        *(reads("int32"), reads("int32"), reads("int32"), reads("int64")),
        *(reads("float32", 2), reads("int32"), reads("int32")),
        *(writes("int64"), writes("float64"), writes("int64")),
        *(writes("int64"), writes("int64"), writes("float32")),
    )
)
def _find_neighbors(
    lows: Array,
    highs: Array,
    first_children: Array,
    lowest_groups: Array,
    highest_groups: Array,
    row_groups: Array,
    weights: Array,
    points: Array,
    skipped_groups: Array,
    counter_indices: Array,
    counters: Array,
    squared_radii: Array,
    found: Array,
    heads: Array,
    next_nodes: Array,
    squares: Array,
) -> None:
    """Visits the nearest nodes first, since the search most likely ends in one of those.

    The nodes wait in a bucket queue. Each bucket is a linked list that starts at `heads[bucket]`
    and continues through `next_nodes`. A child is never nearer than its parent, so one pass over
    the buckets visits all of them.
    """
    leaf_count = len(lows) - len(highs)
    # Rounding a gap counts twice in its square, and then each column rounds the sum once more.
    error = (points.shape[1] + 4) * FLOAT32_ERROR
    # Consecutive points are often close, so each starts in the leaf where the last one succeeded.
    first_leaf = 0
    for index in range(len(points)):
        missing = counters[counter_indices[index]]
        if missing <= 0:
            found[index] = NOT_SEARCHED
            continue
        point = points[index]
        skipped = skipped_groups[index]
        squared_radius = squared_radii[index]
        maybe_within = float32(
            min(squared_radius * (1 + error) + UNDERFLOW_ERROR, MAX_SQUARED_RADIUS)
        )
        surely_within = squared_radius * (1 - error) - UNDERFLOW_ERROR
        neighbor = NO_ROW
        scale = float32(BUCKETS - 1) / maybe_within
        for bucket in range(BUCKETS):
            heads[bucket] = NO_NODE
        heads[0] = first_leaf
        next_nodes[first_leaf] = len(lows) - 1
        next_nodes[len(lows) - 1] = NO_NODE
        bucket = 0
        while bucket < BUCKETS and missing > 0:
            node = heads[bucket]
            if node == NO_NODE:
                bucket += 1
                continue
            heads[bucket] = next_nodes[node]
            if node < leaf_count:
                lanes = _measure_node(lows[node], None, point, maybe_within, squares)
                while lanes and missing > 0:
                    lane = trailing_zeros(lanes)
                    lanes &= lanes - uint64(1)  # This clears the lowest set bit.
                    row = node * TILE_ROWS + lane
                    if row_groups[row] != skipped and (
                        squares[lane] <= surely_within
                        or _exact_square(lows, row, point) <= squared_radius
                    ):
                        neighbor = row
                        missing -= weights[row]
                continue
            lanes = _measure_node(
                lows[node], highs[node - leaf_count], point, maybe_within, squares
            )
            while lanes:
                lane = trailing_zeros(lanes)
                lanes &= lanes - uint64(1)
                child = first_children[node] + lane
                has_others = (lowest_groups[child] < skipped) | (highest_groups[child] > skipped)
                if has_others and child != first_leaf:
                    target = int(squares[lane] * scale)
                    next_nodes[child] = heads[target]
                    heads[target] = child
        found[index] = neighbor
        if missing <= 0:
            first_leaf = neighbor // TILE_ROWS
            counters[counter_indices[index]] = 0
            squared_radii[index] = _exact_square(lows, neighbor, point)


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


def nearest_rows(
    tree: KdTree, weights: Array, points: Array, k: int, radius: float
) -> tuple[Array, Array]:
    """Returns each point's distance to its kth nearest row, and for k = 1 that row's index."""
    kth_squares = np.full(len(points), min(radius * radius, MAX_SQUARED_RADIUS), np.float64)
    nearest = np.full(len(points), NO_ROW)
    _nearest_rows(
        tree.lows,
        tree.highs,
        tree.first_children,
        weights,
        points,
        kth_squares,
        nearest,
        np.empty(k),
        np.empty(MAX_STACK_SIZE, np.int64),
        np.empty(MAX_STACK_SIZE),
        np.empty(TILE_ROWS),
    )
    return np.sqrt(kth_squares), nearest


@kernel(
    (
        *_TREE_TYPES,
        *(reads("int64"), reads("float32", 2), writes("float64"), writes("int64")),
        *(writes("float64"), writes("int64"), writes("float64"), writes("float64")),
    )
)
def _nearest_rows(
    lows: Array,
    highs: Array,
    first_children: Array,
    weights: Array,
    points: Array,
    kth_squares: Array,
    nearest: Array,
    heap: Array,
    stack: Array,
    bounds: Array,
    squares: Array,
) -> None:
    """Keeps the k smallest squared distances in a max-heap, whose root bounds the search.

    `bounds` has the squared distance to each node on the stack. Of several equally near rows, the
    last one visited wins, so the order of the visits is part of DBSCAN's result.
    """
    leaf_count = len(lows) - len(highs)
    for index in range(len(points)):
        point = points[index]
        for slot in range(len(heap)):
            heap[slot] = kth_squares[index]
        stack[0], bounds[0] = len(lows) - 1, 0.0
        size = 1
        while size:
            size -= 1
            node = stack[size]
            if bounds[size] > heap[0]:
                continue
            if node < leaf_count:
                lanes = _measure_node(lows[node], None, point, heap[0], squares)
                while lanes:
                    lane = trailing_zeros(lanes)
                    lanes &= lanes - uint64(1)
                    copies = min(weights[node * TILE_ROWS + lane], len(heap))
                    while copies and squares[lane] <= heap[0]:
                        _replace_largest(heap, squares[lane])
                        nearest[index] = node * TILE_ROWS + lane
                        copies -= 1
                continue
            lanes = _measure_node(lows[node], highs[node - leaf_count], point, heap[0], squares)
            # Push the children with an insertion sort, so that the nearest one ends up on top.
            bottom = size
            while lanes:
                lane = trailing_zeros(lanes)
                lanes &= lanes - uint64(1)
                slot = size
                while slot > bottom and bounds[slot - 1] < squares[lane]:
                    stack[slot], bounds[slot] = stack[slot - 1], bounds[slot - 1]
                    slot -= 1
                stack[slot], bounds[slot] = first_children[node] + lane, squares[lane]
                size += 1
        kth_squares[index] = heap[0]
