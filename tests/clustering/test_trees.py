"""The k-d trees, and the hash table that finds equal rows, agree with plain NumPy."""

import math
from contextlib import closing

import numpy as np
import pytest

from clickmill.backends import host
from clickmill.backends.tiles import NO_ROW, TILE_ROWS
from clickmill.clustering.trees import build_tree
from clickmill.runtime.executors.threads import ThreadPool


def plain_kd_order(rows, indices):
    """Splits the column of largest variance, with a power of two rows on the left."""
    if len(indices) <= TILE_ROWS:
        return indices
    column = rows[indices[:: math.ceil(len(indices) / 512)]].var(axis=0).argmax()
    indices = indices[np.argsort(rows[indices, column], kind="stable")]
    halves = np.split(indices, [2 ** (math.ceil(math.log2(len(indices))) - 1)])
    return np.concatenate([plain_kd_order(rows, half) for half in halves])


@pytest.mark.parametrize("size", [1, 32, 33, 1025, 1500, 36_000])
def test_tree_holds_the_rows_in_the_order_of_a_plain_k_d_tree(size):
    # Rounding gives equal values, equal variances, and zeros of both signs.
    rows = np.rint(np.random.default_rng(size).standard_t(3, (size, 4))).astype("f4")
    with closing(ThreadPool(3)) as pool:
        tree, order = build_tree(rows, np.arange(size), pool)
    np.testing.assert_array_equal(order, plain_kd_order(rows, np.arange(size)))
    np.testing.assert_array_equal(tree.lows.swapaxes(1, 2).reshape(-1, 4)[:size], rows[order])


def test_equal_rows_are_matched_with_the_first_of_them():
    points = np.random.default_rng(0).integers(0, 12, (3000, 3)).astype("f4")
    rows = points[:1000]
    first_indices = {}
    for index, row in enumerate(rows):
        first_indices.setdefault(row.tobytes(), index)
    expected = [first_indices.get(point.tobytes(), NO_ROW) for point in points]
    slots, first_equals = host().index_rows(rows)
    assert first_equals.tolist() == expected[:1000]
    assert host().match_rows(slots, rows, points).tolist() == expected
