"""Orders rows so that near ones share a tile, and puts boxes round the tiles."""

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.tiles import TILE_ROWS, Tree

PROBED_ROWS = 512
"""Enough to tell which column of a span is widest."""


def build_tree(rows: Array) -> tuple[Tree, Array]:
    """The tree, and which of the rows each of its own is."""
    order = _spatial_order(rows)
    rows = rows[order].astype(np.float64)
    lows, highs = [_tiled(rows, np.inf)], [_tiled(rows, -np.inf)]
    first_children, start = [np.zeros(len(lows[0]), np.int64)], 0
    while (size := len(lows[-1])) > 1:
        lows.append(_tiled(lows[-1].min(axis=2), np.inf))
        highs.append(_tiled(highs[-1].max(axis=2), -np.inf))
        first_children.append(np.arange(start, start + size, TILE_ROWS))
        start += size
    boxes = np.concatenate([highs[0][:0], *highs[1:]])
    return Tree(rows, np.concatenate(lows), boxes, np.concatenate(first_children)), order


def _spatial_order(rows: Array) -> Array:
    """That of a k-d tree, whose left halves hold a power of two: so no node straddles a cut."""
    order, spans = np.arange(len(rows)), [(0, len(rows))]
    while spans:
        start, stop = spans.pop()
        if stop - start > TILE_ROWS:
            span, left = order[start:stop], 1 << (stop - start - 1).bit_length() - 1
            some = rows[span[:: -(-len(span) // PROBED_ROWS)]]
            widest = rows[span, some.var(axis=0).argmax()]
            # Stable, so that the tree is the same on every type of CPU.
            order[start:stop] = span[np.argsort(widest, kind="stable")]
            spans += (start, start + left), (start + left, stop)
    return order


def _tiled(rows: Array, filler: float) -> Array:
    padded = np.pad(rows, [(0, -len(rows) % TILE_ROWS), (0, 0)], constant_values=filler)
    return np.ascontiguousarray(padded.reshape(-1, TILE_ROWS, rows.shape[1]).swapaxes(1, 2))
