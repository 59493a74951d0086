"""This module runs exact DBSCAN on a sample, and labels any row from the sample's core points.

A core point is a row that has at least `min_samples` rows within the distance `eps`, itself
included. Core points within eps of each other form a cluster. Every other row joins the cluster of
its nearest core point within eps, or is noise if there is none.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.tiles import NO_ROW, KdTree, TreeGroups
from clickmill.clustering import searches
from clickmill.clustering.sampling import draw_rows
from clickmill.clustering.trees import build_tree, group_nodes
from clickmill.errors import ResourceError
from clickmill.runtime.executors.threads import ThreadPool

NOISE = searches.NO_GROUP
"""The label of a row that belongs to no cluster."""
CURVE_ROWS = 4096
"""The k-distance curve, from which eps is chosen, is measured on this many rows."""
CURVE_PERCENTILES = 101
"""The summary reports the curve at this many points, from 0% to 100%."""
KNEE_SEARCH_FRACTION = 0.99
"""The knee is sought in this fraction of the curve, since outliers would put it at the very end."""
MIN_EPS = 1e-6
"""An eps that is chosen from the curve is never smaller than this."""
CROSS_CHECK_ROWS = 2000
"""Before another solver is trusted, it must agree with the CPU on this many distinct rows."""

Grouper = Callable[[Array, Array, float, int], Array]
"""A function of (distinct rows, weights, eps, min_samples) that finds and groups the core points.

It returns a group number for each core point, and NOISE for every other row.
"""


@dataclass(frozen=True)
class DbscanSummary:
    """The outcome of a DBSCAN fit. The field names are keys in clusters/dbscan.json."""

    eps: float
    clusters: int
    """The number of clusters."""
    core_rows: int
    """The number of core points in the sample, duplicates included."""
    k_distances: list[float] | None
    """The percentiles of the k-distance curve. This is None if the caller gave eps."""


@dataclass(frozen=True)
class CorePoints:
    """The distinct core points and their clusters."""

    tree: KdTree
    clusters: TreeGroups


@dataclass(frozen=True)
class LabelledSample:
    """The rows of the sample with their labels, and a hash table that finds a row among them."""

    rows: Array
    labels: Array
    slots: Array


@dataclass(frozen=True)
class DbscanModel:
    """A fitted DBSCAN model."""

    summary: DbscanSummary
    sample: LabelledSample
    cores: CorePoints | None
    """This is None if there are no core points."""

    def label(self, rows: Array, threads: int = 1) -> Array:
        """Returns, for each row, the cluster of its nearest core point within eps, or NOISE."""
        if self.cores is None:
            return np.full(len(rows), NOISE, np.int32)
        rows = np.ascontiguousarray(rows, np.float32)
        matches = host().match_rows(self.sample.slots, self.sample.rows, rows)
        labels: Array = self.sample.labels.take(matches)
        others = np.flatnonzero(matches == NO_ROW)
        if len(others):
            with closing(ThreadPool(threads)) as pool:
                labels[others] = searches.nearest_groups(
                    self.cores.tree, self.cores.clusters, rows, others, self.summary.eps, pool
                )
        return labels


def fit(
    sample: Array,
    eps: float | None,
    min_samples: int,
    group: Grouper | None = None,
    threads: int = 1,
) -> DbscanModel:
    """Runs DBSCAN on the sample. The result is the same for any number of threads.

    If `eps` is None, it is chosen at the knee of the k-distance curve. Clusters are numbered in the
    order of their first core points, as in scikit-learn. If `group` is given, it finds and groups
    the core points, after it has been checked against the CPU on a few rows.
    """
    sample = np.ascontiguousarray(sample, np.float32)
    # Only the first of several equal rows is searched, and its weight is their number.
    slots, first_equals = host().index_rows(sample)
    weights = np.bincount(first_equals, minlength=len(sample))
    distinct = np.flatnonzero(weights)

    with closing(ThreadPool(threads)) as pool:
        tree, order = build_tree(sample, distinct, pool)
        k_distances = None
        if eps is None:
            queries = sample[draw_rows(len(sample), CURVE_ROWS)]
            k = min(min_samples, len(sample))
            distances = searches.kth_distances(tree, weights[order], queries, k, pool)
            eps, k_distances = _choose_eps(np.sort(distances))
        if group is None:
            grouping = _group_on_cpu(sample, weights, tree, order, eps, min_samples, pool)
        else:
            checked = distinct[draw_rows(len(distinct), CROSS_CHECK_ROWS)]
            _check_against_cpu(group, sample[checked], weights[checked], eps, min_samples, pool)
            groups = np.full(len(sample), NOISE)
            groups[distinct] = _group_with_float32_eps(
                group, sample[distinct], weights[distinct], eps, min_samples
            )
            grouping = _Grouping(groups, order[groups[order] == NOISE])
        cores, labels = _label_distinct_rows(sample, grouping, eps, pool)

    summary = DbscanSummary(
        eps=eps,
        clusters=int(labels.max()) + 1,
        core_rows=int(weights[grouping.groups != NOISE].sum()),
        k_distances=k_distances,
    )
    return DbscanModel(summary, LabelledSample(sample, labels.take(first_equals), slots), cores)


@dataclass(frozen=True)
class _Grouping:
    """The core points of a sample, and their groups. Only the first of equal rows takes part."""

    groups: Array
    """A group number for each core point, and NOISE for every other row."""
    maybe_border: Array
    """The indices of the other rows that may be within eps of a core point."""
    core_tree: tuple[KdTree, Array] | None = None
    """The result of `build_tree` for the core points, if it is at hand."""


def _group_on_cpu(
    rows: Array,
    weights: Array,
    tree: KdTree,
    order: Array,
    eps: float,
    min_samples: int,
    pool: ThreadPool,
) -> _Grouping:
    """Finds and groups the core points. `tree` and `order` are `build_tree`'s result."""
    is_core, is_alone = searches.count_neighbors(
        tree, rows, order, weights[order], eps, min_samples, pool
    )
    maybe_border = order[~is_core & ~is_alone]
    cores = np.sort(order[is_core])
    groups = np.full(len(rows), NOISE, np.int32)
    if not len(cores):
        return _Grouping(groups, maybe_border)
    if len(cores) < len(order):
        tree, order = build_tree(rows, cores, pool)
    groups[order] = searches.connected_components(tree, rows, order, eps, pool)
    return _Grouping(groups, maybe_border, (tree, order))


def _label_distinct_rows(
    rows: Array, grouping: _Grouping, eps: float, pool: ThreadPool
) -> tuple[CorePoints | None, Array]:
    """Numbers the clusters and adds their border points. Returns the core points and all labels."""
    labels = np.full(len(rows), NOISE, np.int32)
    cores = np.flatnonzero(grouping.groups != NOISE)
    if not len(cores):
        return None, labels
    labels[cores] = _renumber_by_first_appearance(grouping.groups[cores])
    tree, order = grouping.core_tree or build_tree(rows, cores, pool)
    clusters = group_nodes(labels[order])
    border = grouping.maybe_border
    labels[border] = searches.nearest_groups(tree, clusters, rows, border, eps, pool)
    return CorePoints(tree, clusters), labels


def _renumber_by_first_appearance(groups: Array) -> Array:
    """Returns the groups with consecutive numbers from 0. NOISE counts as one more group."""
    bins = groups.astype(np.int64) - NOISE
    first_indices = np.full(bins.max() + 1, len(groups))
    np.minimum.at(first_indices, bins, np.arange(len(groups)))
    ranks = np.argsort(np.argsort(first_indices)).astype(np.int32)
    return ranks.take(bins)


def _choose_eps(distances: Array) -> tuple[float, list[float]]:
    """Returns the distance at the knee of the k-distance curve, and the curve's percentiles.

    The curve is the rows' distances to their kth nearest neighbor, in ascending order. Its knee is
    the point that lies farthest below the straight line between its two ends.
    """
    curve = distances[: max(1, int(KNEE_SEARCH_FRACTION * len(distances)))]
    chord = np.linspace(curve[0], curve[-1], len(curve))
    knee = curve[np.argmax(chord - curve)]
    if knee == 0:  # Duplicate rows are neighbors under any eps, so a small one will do.
        knee = distances[distances > 0].min(initial=1) / 2
    fractions = np.linspace(0, 1, CURVE_PERCENTILES)
    percentiles = np.quantile(distances, fractions, method="inverted_cdf")
    return _round_up_to_float32(max(float(knee), MIN_EPS)), percentiles.tolist()


def _round_up_to_float32(distance: float) -> float:
    """Returns the smallest float32 that is not below the distance.

    A chosen eps is the distance between two of the rows, and they must be within it in cuML too.
    """
    rounded = np.float32(distance)
    if float(rounded) < distance:
        rounded = np.nextafter(rounded, np.float32(np.inf))
    return float(rounded)


def _group_with_float32_eps(
    group: Grouper, rows: Array, weights: Array, eps: float, min_samples: int
) -> Array:
    """Calls `group` with an eps that is exactly a float32, since cuML would round it to one.

    The rows are scaled by the same factor as eps, so the same pairs of rows stay within it.
    """
    # This changes no result, since no two rows are as far apart as the largest float32.
    eps = min(eps, float(np.finfo(np.float32).max))
    rounded = _round_up_to_float32(eps)
    return group(rows.astype(np.float64) * (rounded / eps), weights, rounded, min_samples)


def _check_against_cpu(
    group: Grouper, rows: Array, weights: Array, eps: float, min_samples: int, pool: ThreadPool
) -> None:
    tree, order = build_tree(rows, np.arange(len(rows)), pool)
    expected = _group_on_cpu(rows, weights, tree, order, eps, min_samples, pool).groups
    actual = _group_with_float32_eps(group, rows, weights, eps, min_samples)
    has_same_cores = np.array_equal(expected == NOISE, actual == NOISE)
    has_same_groups = np.array_equal(
        _renumber_by_first_appearance(expected), _renumber_by_first_appearance(actual)
    )
    if not (has_same_cores and has_same_groups):
        raise ResourceError(
            f"cuML's DBSCAN does not agree with the CPU's on a check of {len(rows):,} rows.\n"
            "Use --solver native."
        )
