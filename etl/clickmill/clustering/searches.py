"""This module answers DBSCAN's questions about the rows of a k-d tree, on several threads.

A search for all rows within eps is expensive, because a tree prunes little in many dimensions. So
each function here asks in such a way that most searches end at the first few rows that they find.

Rows are passed as an array and indices into it, which saves copying them. `order` has the indices
of the tree's own rows, as `build_tree` returns them.
"""

from functools import partial

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.tiles import NO_ROW, KdTree, NeighborSearch, TreeGroups
from clickmill.clustering.batches import run_in_batches
from clickmill.clustering.trees import group_nodes
from clickmill.runtime.executors.threads import ThreadPool

BATCH_POINTS = 1024
"""A thread takes this many points at a time. Their costs differ widely, so batches are small."""
EXACT_BATCH_POINTS = 128
"""The batches of the exact search are smaller still, since it is slow and has few points."""
SIZE_LIMIT_GROWTH = 4
"""The largest component that may search grows by at least this factor in each round."""
SAME_GROUP_FRACTION = 0.499
"""Rows within this fraction of eps of one point are within eps of each other, despite rounding."""
NO_GROUP = -1
"""No row is in this group, so a search that skips it sees every row."""


def count_neighbors(
    tree: KdTree,
    rows: Array,
    order: Array,
    weights: Array,
    eps: float,
    min_samples: int,
    pool: ThreadPool,
) -> tuple[Array, Array]:
    """Returns which of the tree's rows are core points, and which have no other row within eps.

    `weights` and the results are in the tree's order.
    """
    # Each row is a group of its own, and starts with its own weight.
    indices = np.arange(len(order), dtype=np.int32)
    search = NeighborSearch(
        groups=group_nodes(indices),
        weights=weights,
        point_rows=rows,
        points=order,
        skipped_groups=indices,
        counter_indices=indices,
        counters=min_samples - weights,
        squared_radii=np.full(len(order), eps * eps, np.float64),
    )
    _run(tree, search, pool)
    return search.counters <= 0, search.found == NO_ROW


def connected_components(
    tree: KdTree, rows: Array, order: Array, eps: float, pool: ThreadPool
) -> Array:
    """Returns the connected component of each of the tree's rows. Rows within eps are connected.

    This is Borůvka's algorithm. In each round, the rows of a component search until one of them
    finds a row of another component, and the two are then merged. Three things keep it cheap:

    - A row that finds nothing is finished. Its component only grows, so it never searches again,
      and no later search can find it.
    - The component with the most unfinished rows does not search. Any link to it is found from the
      other side.
    - Small components search first. Once they have merged or finished, most nodes hold a single
      large component, whose rows skip those nodes.

    Which links are found depends on the threads' timing, and so do the components' numbers. The
    components themselves do not.
    """
    components = np.arange(len(order), dtype=np.int32)
    component_count = len(order)
    weights = np.ones(len(order), np.int64)
    is_unfinished = np.ones(len(order), np.bool_)
    size_limit = 1
    while True:
        unfinished = np.flatnonzero(is_unfinished)
        own = components.take(unfinished)
        sizes = np.bincount(own, minlength=1)
        sizes[sizes.argmax()] = 0
        if not sizes.any():
            return components
        size_limit = max(size_limit, int(sizes[sizes > 0].min())) * SIZE_LIMIT_GROWTH
        searching = unfinished[((sizes > 0) & (sizes <= size_limit)).take(own)]
        own = components.take(searching)
        search = NeighborSearch(
            groups=group_nodes(components, is_unfinished),
            weights=weights,
            point_rows=rows,
            points=order.take(searching),
            skipped_groups=own,
            counter_indices=own,
            counters=np.ones(component_count, np.int64),
            squared_radii=np.full(len(own), eps * eps, np.float64),
        )
        _run(tree, search, pool)
        is_unfinished[searching[search.found == NO_ROW]] = False
        links = np.flatnonzero(search.found >= 0)
        merged = _merge(component_count, own[links], components[search.found[links]])
        components = merged.take(components)
        component_count = int(merged.max()) + 1


def _merge(count: int, firsts: Array, seconds: Array) -> Array:
    """Returns new, consecutive numbers for `count` components, in which linked ones are equal."""
    roots = np.arange(count, dtype=np.int32)
    while len(firsts):
        # A root only ever points to a lower one, so no cycle can form.
        np.minimum.at(roots, np.maximum(firsts, seconds), np.minimum(firsts, seconds))
        while not np.array_equal(grandparents := roots.take(roots), roots):
            roots = grandparents
        firsts, seconds = roots.take(firsts), roots.take(seconds)
        is_apart = firsts != seconds
        firsts, seconds = firsts[is_apart], seconds[is_apart]
    numbers = np.cumsum(roots == np.arange(count), dtype=np.int32) - 1
    return numbers.take(roots)


def nearest_groups(
    tree: KdTree, groups: TreeGroups, rows: Array, points: Array, eps: float, pool: ThreadPool
) -> Array:
    """Returns the group of each point's nearest row within eps, or NO_GROUP if there is none.

    `points` has indices into `rows`. Two of the tree's rows that are within eps of each other must
    be in the same group. The nearest row itself is then rarely needed, and each of these steps
    takes only the points that the one before left open:

    1. Any row within half of eps gives the answer, because a nearer row is within eps of that one.
    2. A point that has no row within eps has no group.
    3. The row that step 2 found gives the answer, unless one of another group is at least as near.
    4. The exact search finds the nearest row.
    """
    weights = np.ones(len(groups.of_rows), np.int64)

    def find_any(points: Array, skipped_groups: Array, squared_radii: Array) -> Array:
        search = NeighborSearch(
            groups=groups,
            weights=weights,
            point_rows=rows,
            points=points,
            skipped_groups=skipped_groups,
            counter_indices=np.arange(len(points), dtype=np.int32),
            counters=np.ones(len(points), np.int64),
            squared_radii=squared_radii,
        )
        _run(tree, search, pool)
        return search.found

    result = np.full(len(points), NO_GROUP, np.int32)
    found = find_any(points, result, np.full(len(points), (SAME_GROUP_FRACTION * eps) ** 2))
    result[found != NO_ROW] = groups.of_rows[found[found != NO_ROW]]

    others = np.flatnonzero(found == NO_ROW)
    squares = np.full(len(others), eps * eps, np.float64)
    found = find_any(points[others], result[others], squares)
    is_near = found != NO_ROW
    near = others[is_near]
    result[near] = groups.of_rows[found[is_near]]

    rivals = find_any(points[near], result[near], squares[is_near])
    contested = near[rivals != NO_ROW]
    _, nearest = _nearest_rows(tree, weights, rows[points[contested]], 1, eps, pool)
    result[contested] = groups.of_rows[nearest]
    return result


def kth_distances(tree: KdTree, weights: Array, points: Array, k: int, pool: ThreadPool) -> Array:
    """Returns each point's distance to its kth nearest row. A row of weight w counts w times."""
    distances, _ = _nearest_rows(tree, weights, points, k, np.inf, pool)
    return distances


def _nearest_rows(
    tree: KdTree, weights: Array, points: Array, k: int, radius: float, pool: ThreadPool
) -> tuple[Array, Array]:
    distances = np.empty(len(points))
    nearest = np.empty(len(points), np.int64)

    def search(batch: slice) -> None:
        distances[batch], nearest[batch] = host().nearest_rows(
            tree, weights, points[batch], k, radius
        )

    run_in_batches(search, len(points), EXACT_BATCH_POINTS, pool)
    return distances, nearest


def _run(tree: KdTree, search: NeighborSearch, pool: ThreadPool) -> None:
    find = partial(host().find_neighbors, tree, search)
    run_in_batches(find, len(search.points), BATCH_POINTS, pool)
