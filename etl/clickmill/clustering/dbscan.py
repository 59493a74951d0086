"""Exact DBSCAN on some rows, whose core points then label any row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.tiles import Tree
from clickmill.clustering.sampling import draw_rows
from clickmill.clustering.trees import build_tree
from clickmill.errors import ResourceError

NOISE = -1
CURVE_ROWS, CURVE_POINTS = 4096, 101
CURVE_SHARE = 0.99
"""A few outliers would put the knee at the very end of the curve."""
MIN_EPS = 1e-6
COMPARED_ROWS = 2000

Grouper = Callable[[Array, Array, float, int], Array]
"""From distinct rows, their weights, eps and min_samples: each core point's group, or NOISE."""


@dataclass(frozen=True)
class Summary:
    eps: float
    clusters: int
    core_rows: int
    k_distances: list[float] | None
    """Their percentiles, if eps was chosen from them."""


@dataclass(frozen=True)
class Cores:
    summary: Summary
    tree: Tree | None
    """None where no row is a core point."""
    clusters: Array

    def label(self, rows: Array) -> Array:
        """The cluster of the nearest core point within eps."""
        if self.tree is None:
            return np.full(len(rows), NOISE, np.int32)
        # A core point finds itself several times as fast with no radius.
        nearest = host().nearest_within(self.tree, rows, 0.0)
        others = nearest < 0
        nearest[others] = host().nearest_within(self.tree, rows[others], self.summary.eps)
        return np.where(nearest < 0, np.int32(NOISE), self.clusters[nearest])


def group_on_cpu(rows: Array, weights: Array, eps: float, min_samples: int) -> Array:
    return _group_in_tree(rows, weights, eps, min_samples)[0]


def _group_in_tree(
    rows: Array, weights: Array, eps: float, min_samples: int
) -> tuple[Array, tuple[Tree, Array] | None]:
    """Also gives the tree of the core points, which labelling needs again."""
    tree, order = build_tree(rows)
    cores = np.sort(order[host().are_crowded(tree, weights[order], eps, min_samples)])
    groups = np.full(len(rows), NOISE, np.int32)
    if not len(cores):
        return groups, None
    tree, order = build_tree(rows[cores])
    groups[cores[order]] = host().connect(tree, eps)
    return groups, (tree, order)


def fit(sample: Array, eps: float | None, min_samples: int, group: Grouper = group_on_cpu) -> Cores:
    """Clusters are numbered in the order of their first core rows, as scikit-learn's are."""
    rows, weights = _distinct(sample)
    curve = None
    if eps is None:
        eps, curve = _eps_at_knee(rows, weights, sample, min(min_samples, len(sample)))
    if group is group_on_cpu:
        groups, built = _group_in_tree(rows, weights, eps, min_samples)
    else:
        some = draw_rows(len(rows), COMPARED_ROWS)
        _compare(group, rows[some], weights[some], eps, min_samples)
        groups, built = _with_float32_eps(group, rows, weights, eps, min_samples), None
    cores = np.flatnonzero(groups != NOISE)
    clusters = _by_appearance(groups[cores])
    summary = Summary(eps, int(clusters.max(initial=-1)) + 1, int(weights[cores].sum()), curve)
    if not len(cores):
        return Cores(summary, None, clusters)
    tree, order = built or build_tree(rows[cores])
    return Cores(summary, tree, clusters[order])


def _distinct(sample: Array) -> tuple[Array, Array]:
    """In order of appearance, with how often each occurs."""
    whole_rows = np.ascontiguousarray(sample).view(f"V{sample[0].nbytes}").ravel()
    _, firsts, counts = np.unique(whole_rows, return_index=True, return_counts=True)
    order = np.argsort(firsts)
    return sample[firsts[order]], counts[order]


def _by_appearance(groups: Array) -> Array:
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts)).astype(np.int32)[places]


def _eps_at_knee(rows: Array, weights: Array, sample: Array, k: int) -> tuple[float, list[float]]:
    """Where the sorted distances to each row's kth neighbour sag most below their chord."""
    tree, order = build_tree(rows)
    probes = sample[draw_rows(len(sample), CURVE_ROWS)]
    distances = np.sort(host().kth_distances(tree, weights[order], probes, k))
    curve = distances[: max(1, int(CURVE_SHARE * len(distances)))]
    knee = curve[np.argmax(np.linspace(curve[0], curve[-1], len(curve)) - curve)]
    if not knee:  # Rows that repeat are neighbours under any eps.
        knee = distances[distances > 0].min(initial=1) / 2
    percentiles = np.quantile(distances, np.linspace(0, 1, CURVE_POINTS), method="inverted_cdf")
    return _rounded_up(max(float(knee), MIN_EPS)), percentiles.tolist()


def _rounded_up(distance: float) -> float:
    """Returns the least float32 that is not below the distance.

    A chosen eps is the distance between two of the rows, and they must be within it in cuML too.
    """
    rounded = np.float32(distance)
    return float(
        np.nextafter(rounded, np.float32(np.inf)) if float(rounded) < distance else rounded
    )


def _with_float32_eps(
    group: Grouper, rows: Array, weights: Array, eps: float, min_samples: int
) -> Array:
    """cuML rounds eps to float32. Scaling the rows by as much keeps the same pairs within it."""
    # No two rows are as far apart as the largest float32.
    eps = min(eps, float(np.finfo(np.float32).max))
    rounded = _rounded_up(eps)
    return group(rows.astype(np.float64) * (rounded / eps), weights, rounded, min_samples)


def _compare(group: Grouper, rows: Array, weights: Array, eps: float, min_samples: int) -> None:
    given = rows, weights, eps, min_samples
    ours, theirs = group_on_cpu(*given), _with_float32_eps(group, *given)
    same_cores = np.array_equal(ours == NOISE, theirs == NOISE)
    if not same_cores or not np.array_equal(_by_appearance(ours), _by_appearance(theirs)):
        raise ResourceError(
            f"cuML's DBSCAN does not agree with the CPU's on {len(rows):,} rows.\n"
            "Use --solver native."
        )
