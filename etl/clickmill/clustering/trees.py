"""This module builds the k-d trees that DBSCAN searches.

It orders the rows so that nearby rows share a tile, and then adds levels of bounding boxes above
the tiles, until one tile of boxes covers all rows.
"""

import math

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.tiles import TILE_ROWS, KdTree

VARIANCE_SAMPLE_ROWS = 512
"""This many rows are enough to tell which column has the largest variance."""


def build_tree(rows: Array) -> tuple[KdTree, Array]:
    """Returns a k-d tree of the rows, and the index in `rows` of each of the tree's rows."""
    order = _kd_order(rows)
    rows = rows[order].astype(np.float64)
    # These lists have one array for each level, starting with the leaves.
    lows = [_tiled(rows, np.inf)]
    highs = [_tiled(rows, -np.inf)]
    first_children = [np.zeros(len(lows[0]), np.int64)]
    level_start = 0
    while (level_size := len(lows[-1])) > 1:
        lows.append(_tiled(lows[-1].min(axis=2), np.inf))
        highs.append(_tiled(highs[-1].max(axis=2), -np.inf))
        first_children.append(np.arange(level_start, level_start + level_size, TILE_ROWS))
        level_start += level_size
    # The leaves need no upper corners. Their empty slice gives the shape if the root is a leaf.
    inner_highs = np.concatenate([highs[0][:0], *highs[1:]])
    return KdTree(rows, np.concatenate(lows), inner_highs, np.concatenate(first_children)), order


def _kd_order(rows: Array) -> Array:
    """Returns the row order of a k-d tree that always splits the column of largest variance.

    The left side of each split has a power of two rows, so no tile of rows or boxes straddles one.
    """
    order = np.arange(len(rows))
    pending = [(0, len(rows))]
    while pending:
        start, stop = pending.pop()
        size = stop - start
        if size <= TILE_ROWS:
            continue
        indices = order[start:stop]
        sample = rows[indices[:: math.ceil(size / VARIANCE_SAMPLE_ROWS)]]
        split_values = rows[indices, sample.var(axis=0).argmax()]
        # The sort is stable, so that the tree is the same on every type of CPU.
        order[start:stop] = indices[np.argsort(split_values, kind="stable")]
        left_size = 1 << ((size - 1).bit_length() - 1)  # The largest power of two below `size`.
        pending.append((start, start + left_size))
        pending.append((start + left_size, stop))
    return order


def _tiled(rows: Array, padding: float) -> Array:
    """Returns the rows in the shape (tiles, columns, TILE_ROWS), with `padding` in unused lanes."""
    padded = np.pad(rows, [(0, -len(rows) % TILE_ROWS), (0, 0)], constant_values=padding)
    return np.ascontiguousarray(padded.reshape(-1, TILE_ROWS, rows.shape[1]).swapaxes(1, 2))
