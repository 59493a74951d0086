"""This module runs exact DBSCAN on a sample, and labels any row from the sample's core points.

A core point is a row that has at least `min_samples` rows within the distance `eps`, itself
included. Core points within eps of each other form a cluster. Every other row joins the cluster of
its nearest core point within eps, or is noise if there is none.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.tiles import KdTree
from clickmill.clustering.sampling import draw_rows
from clickmill.clustering.trees import build_tree
from clickmill.errors import ResourceError

NOISE = -1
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
    """A fitted DBSCAN model, which consists of the distinct core points and their clusters."""

    summary: DbscanSummary
    tree: KdTree | None
    """The k-d tree of the core points, or None if there are none."""
    clusters: Array
    """The cluster of each core point, in the order of the tree's rows."""

    def label(self, rows: Array) -> Array:
        """Returns, for each row, the cluster of its nearest core point within eps, or NOISE."""
        if self.tree is None:
            return np.full(len(rows), NOISE, np.int32)
        # A row that is itself a core point is found several times faster with a radius of 0.
        nearest = host().nearest_within(self.tree, rows, 0.0)
        is_unmatched = nearest < 0
        eps = self.summary.eps
        nearest[is_unmatched] = host().nearest_within(self.tree, rows[is_unmatched], eps)
        return np.where(nearest < 0, np.int32(NOISE), self.clusters[nearest])


def group_on_cpu(rows: Array, weights: Array, eps: float, min_samples: int) -> Array:
    """Returns each core point's group, and NOISE for other rows. It is the default `Grouper`."""
    groups, _ = _group_and_build_tree(rows, weights, eps, min_samples)
    return groups


def _group_and_build_tree(
    rows: Array, weights: Array, eps: float, min_samples: int
) -> tuple[Array, tuple[KdTree, Array] | None]:
    """Returns the groups, and `build_tree`'s result for the core points, which `fit` reuses."""
    tree, order = build_tree(rows)
    is_core = host().are_core_points(tree, weights[order], eps, min_samples)
    cores = np.sort(order[is_core])
    groups = np.full(len(rows), NOISE, np.int32)
    if not len(cores):
        return groups, None
    core_tree, core_order = build_tree(rows[cores])
    groups[cores[core_order]] = host().connected_components(core_tree, eps)
    return groups, (core_tree, core_order)


def fit(
    sample: Array, eps: float | None, min_samples: int, group: Grouper = group_on_cpu
) -> CorePoints:
    """Runs DBSCAN on the sample, and returns its core points.

    If `eps` is None, it is chosen at the knee of the k-distance curve. Clusters are numbered in the
    order of their first core points, as in scikit-learn. If `group` is not the CPU's own, it is
    checked against the CPU on a few rows first.
    """
    rows, weights = _distinct_rows(sample)
    k_distances = None
    if eps is None:
        eps, k_distances = _choose_eps(rows, weights, sample, min(min_samples, len(sample)))

    tree_and_order = None
    if group is group_on_cpu:
        groups, tree_and_order = _group_and_build_tree(rows, weights, eps, min_samples)
    else:
        checked = draw_rows(len(rows), CROSS_CHECK_ROWS)
        _check_against_cpu(group, rows[checked], weights[checked], eps, min_samples)
        groups = _group_with_float32_eps(group, rows, weights, eps, min_samples)

    cores = np.flatnonzero(groups != NOISE)
    clusters = _renumber_by_first_appearance(groups[cores])
    summary = DbscanSummary(
        eps=eps,
        clusters=int(clusters.max(initial=-1)) + 1,
        core_rows=int(weights[cores].sum()),
        k_distances=k_distances,
    )
    if not len(cores):
        return CorePoints(summary, None, clusters)
    if tree_and_order is None:
        tree_and_order = build_tree(rows[cores])
    tree, order = tree_and_order
    return CorePoints(summary, tree, clusters[order])


def _distinct_rows(sample: Array) -> tuple[Array, Array]:
    """Returns the distinct rows in order of first appearance, and how often each one occurs."""
    row_bytes = np.ascontiguousarray(sample).view(f"V{sample[0].nbytes}").ravel()
    _, first_indices, counts = np.unique(row_bytes, return_index=True, return_counts=True)
    order = np.argsort(first_indices)
    return sample[first_indices[order]], counts[order]


def _renumber_by_first_appearance(groups: Array) -> Array:
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(first_indices)).astype(np.int32)
    return ranks[inverse]


def _choose_eps(rows: Array, weights: Array, sample: Array, k: int) -> tuple[float, list[float]]:
    """Returns the distance at the knee of the k-distance curve, and the curve's percentiles.

    The curve is the rows' distances to their kth nearest neighbor, in ascending order. Its knee is
    the point that lies farthest below the straight line between its two ends.
    """
    tree, order = build_tree(rows)
    queries = sample[draw_rows(len(sample), CURVE_ROWS)]
    distances = np.sort(host().kth_distances(tree, weights[order], queries, k))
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
    group: Grouper, rows: Array, weights: Array, eps: float, min_samples: int
) -> None:
    expected = group_on_cpu(rows, weights, eps, min_samples)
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
