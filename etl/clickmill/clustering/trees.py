"""This module builds the k-d trees that DBSCAN searches.

It orders the rows so that nearby rows share a tile, and then adds levels of bounding boxes above
the tiles, until one tile of boxes covers all rows.
"""

from functools import partial

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.tiles import TILE_ROWS, KdTree, TreeGroups
from clickmill.clustering.batches import run_in_batches
from clickmill.runtime.executors.threads import ThreadPool

SUBTREE_ROWS = 1 << 14
"""One thread orders a subtree of this many rows to the end. It is a power of two."""
ALIGNMENT = 64
"""The size of a cache line in bytes."""


def build_tree(rows: Array, indices: Array, pool: ThreadPool) -> tuple[KdTree, Array]:
    """Returns a k-d tree of the float32 rows at these indices, and the indices in its order."""
    order = _kd_order(rows, indices, pool)
    level_sizes = [-(-len(order) // TILE_ROWS)]
    while level_sizes[-1] > 1:
        level_sizes.append(-(-level_sizes[-1] // TILE_ROWS))
    leaf_count, node_count = level_sizes[0], sum(level_sizes)
    lows = _empty_tiles(node_count, rows.shape[1])
    highs = _empty_tiles(node_count - leaf_count, rows.shape[1])
    low_corners, high_corners = np.empty((2, leaf_count, rows.shape[1]), np.float32)

    def fill_leaves(leaves: slice) -> None:
        values = rows.take(order[leaves.start * TILE_ROWS : leaves.stop * TILE_ROWS], axis=0)
        _fill_tiles(lows[leaves.start :], values, np.inf)
        low_corners[leaves] = _reduce_tiles(np.minimum, values)
        high_corners[leaves] = _reduce_tiles(np.maximum, values)

    run_in_batches(fill_leaves, leaf_count, SUBTREE_ROWS // TILE_ROWS, pool)
    first_children = np.zeros(node_count, np.int64)
    start = leaf_count
    for size in level_sizes[1:]:
        first_children[start : start + size] = range(start - len(low_corners), start, TILE_ROWS)
        _fill_tiles(lows[start:], low_corners, np.inf)
        _fill_tiles(highs[start - leaf_count :], high_corners, -np.inf)
        low_corners = _reduce_tiles(np.minimum, low_corners)
        high_corners = _reduce_tiles(np.maximum, high_corners)
        start += size
    return KdTree(lows, highs, first_children), order


def group_nodes(row_groups: Array, is_sought: Array | bool = True) -> TreeGroups:
    """Returns the groups of a tree's rows, together with their range below each node.

    The ranges leave out the rows that are not sought, so a search may miss those.
    """
    limits = np.iinfo(np.int32)
    lowest = [_reduce_tiles(np.minimum, np.where(is_sought, row_groups, limits.max))]
    highest = [_reduce_tiles(np.maximum, np.where(is_sought, row_groups, limits.min))]
    while len(lowest[-1]) > 1:
        lowest.append(_reduce_tiles(np.minimum, lowest[-1]))
        highest.append(_reduce_tiles(np.maximum, highest[-1]))
    return TreeGroups(row_groups, np.concatenate(lowest), np.concatenate(highest))


def _kd_order(rows: Array, indices: Array, pool: ThreadPool) -> Array:
    """Returns the row order of a k-d tree that always splits the column of largest variance.

    The left side of each split has a power of two rows, so no tile of rows or boxes straddles one.
    All nodes of a level but the last therefore have the same size, and are sorted together.
    """
    order = indices.copy()

    def sort_levels(top_rows: int, bottom_rows: int, nodes: slice) -> None:
        node_rows = top_rows
        while node_rows > bottom_rows:
            _sort_level(rows, order[nodes], node_rows)
            node_rows //= 2

    node_rows = 1 << (len(order) - 1).bit_length()
    while node_rows > SUBTREE_ROWS:
        run_in_batches(partial(sort_levels, node_rows, node_rows // 2), len(order), node_rows, pool)
        node_rows //= 2
    run_in_batches(partial(sort_levels, node_rows, TILE_ROWS), len(order), node_rows, pool)
    return order


def _sort_level(rows: Array, indices: Array, node_rows: int) -> None:
    """Sorts each run of `node_rows` indices in place, so that its halves are its children."""
    rest = len(indices) % node_rows
    if len(indices) > rest:
        host().sort_nodes(rows, indices[: len(indices) - rest].reshape(-1, node_rows))
    if rest > node_rows // 2:  # A smaller rest has no right half, and waits for a lower level.
        host().sort_nodes(rows, indices[np.newaxis, -rest:])


def _reduce_tiles(function: np.ufunc, values: Array) -> Array:
    """Returns the minimum or the maximum of each run of TILE_ROWS values along the first axis."""
    return np.asarray(function.reduceat(values, np.arange(0, len(values), TILE_ROWS)))


def _fill_tiles(tiles: Array, rows: Array, padding: float) -> None:
    """Copies the rows into the first tiles, with `padding` in the unused lanes of the last one."""
    if unused := -len(rows) % TILE_ROWS:
        rows = np.pad(rows, [(0, unused), (0, 0)], constant_values=padding)
    tiles[: len(rows) // TILE_ROWS] = rows.reshape(-1, TILE_ROWS, rows.shape[1]).swapaxes(1, 2)


def _empty_tiles(count: int, column_count: int) -> Array:
    """Returns float32 tiles that start on a cache line, so that no vector load spans two."""
    size = count * column_count * TILE_ROWS * np.float32().nbytes
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + size].view(np.float32).reshape(count, column_count, TILE_ROWS)
