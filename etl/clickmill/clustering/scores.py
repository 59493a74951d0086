"""This module computes the scores that compare KMeans fits with different numbers of clusters."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.categories import CategoryLayout

BATCH_ROWS = 500
"""Pairwise distances are computed for this many rows at a time, which bounds their memory."""
SCORE_DECIMALS = 6
"""Scores are rounded to this, since matrix products round differently on each type of CPU."""
Z_95 = 1.959964
"""95% of a normal distribution lies within this many standard deviations of its mean."""


class Estimate(NamedTuple):
    """A mean over a sample, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a rate, which stays honest for few trials."""
    center = (successes + Z_95**2 / 2) / (trials + Z_95**2)
    variance = successes * (trials - successes) / trials + Z_95**2 / 4
    margin = Z_95 * math.sqrt(variance) / (trials + Z_95**2)
    return center - margin if successes else 0, center + margin if successes < trials else 1


def davies_bouldin(centers: Array, sizes: Array, distance_sums: Array) -> float | None:
    """Returns the Davies-Bouldin index, for which lower is better.

    Empty clusters are left out, and the result is None if fewer than two clusters remain.
    """
    has_rows = sizes > 0
    centers = centers[has_rows].astype(float)
    if len(centers) < 2:
        return None
    spreads = distance_sums[has_rows] / sizes[has_rows]
    worst_ratios = []
    for center, spread in zip(centers, spreads, strict=True):
        gaps = np.linalg.norm(centers - center, axis=1)
        gaps[gaps == 0] = np.inf  # A cluster is not compared with itself.
        worst_ratios.append(((spreads + spread) / gaps).max())
    return float(np.mean(worst_ratios))


def nearest_centers(rows: Array, centers: Array, layout: CategoryLayout | None) -> Array:
    """Returns the index of each row's nearest center, computed on the CPU."""
    return host().matrix(rows, layout).nearest(centers).labels()


def adjusted_rand_index(left: Array, right: Array) -> float:
    """Returns how far two labellings of the same rows agree: 1 if fully, and 0 if by chance."""

    def pairs(labels: Array) -> int:
        _, sizes = np.unique(labels, return_counts=True)
        return int((sizes * (sizes - 1) // 2).sum())

    in_left, in_right = pairs(left), pairs(right)
    in_both = pairs(left.astype(np.int64) * (int(right.max()) + 1) + right)
    expected = in_left * in_right / max(1, len(left) * (len(left) - 1) // 2)
    most = (in_left + in_right) / 2
    return 1.0 if most == expected else (in_both - expected) / (most - expected)


def mean_agreement(sample: Array, fits: Sequence[Array], layout: CategoryLayout | None) -> float:
    """Returns the mean adjusted Rand index of all pairs of fits, on the rows of the sample."""
    labels = [nearest_centers(sample, centers, layout) for centers in fits]
    scores = [adjusted_rand_index(*pair) for pair in combinations(labels, 2)]
    return round(float(np.mean(scores)), SCORE_DECIMALS)


def silhouettes(
    sample: Array, fits: Sequence[Array], layout: CategoryLayout | None
) -> list[Estimate | None]:
    """Returns the sample's mean silhouette for each set of centers in `fits`. Higher is better.

    A score is None if all the sampled rows fall in one cluster.
    """
    labels_by_fit = {}
    for fit, centers in enumerate(fits):
        # Only the clusters that occur in the sample get a number.
        clusters, labels = np.unique(nearest_centers(sample, centers, layout), return_inverse=True)
        if len(clusters) > 1:
            labels_by_fit[fit] = labels

    numbers = sample[:, : layout.number_count] if layout else sample
    rows = numbers - numbers.mean(axis=0, dtype=np.float64)
    squared_norms = (rows**2).sum(axis=1)
    scores = np.zeros((len(fits), len(rows)))
    for start in range(0, len(rows), BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        squares = squared_norms[batch, None] + squared_norms - 2 * rows[batch] @ rows.T
        if layout:
            squares += layout.category_squares(sample[batch], sample)
        distances = np.sqrt(np.maximum(squares, 0))
        for fit, labels in labels_by_fit.items():
            scores[fit, batch] = _batch_silhouettes(distances, labels, batch)
    return [_estimate(each) if fit in labels_by_fit else None for fit, each in enumerate(scores)]


def _estimate(scores: Array) -> Estimate:
    mean = float(scores.mean())
    margin = Z_95 * float(scores.std(ddof=1)) / math.sqrt(len(scores))
    return Estimate(
        *(round(value, SCORE_DECIMALS) for value in (mean, mean - margin, mean + margin))
    )


def _batch_silhouettes(distances: Array, labels: Array, batch: slice) -> Array:
    """Returns the silhouette of each row in the batch, from its distances to all sampled rows.

    A row that is alone in its cluster scores 0.
    """
    sizes = np.bincount(labels)
    totals = distances @ np.eye(len(sizes))[labels]  # The shape is (batch rows, clusters).
    own_cluster = np.arange(len(distances)), labels[batch]
    other_members = sizes[labels[batch]] - 1
    within = totals[own_cluster] / np.maximum(other_members, 1)
    means = totals / sizes
    means[own_cluster] = np.inf
    between = means.min(axis=1)
    scores = (between - within) / np.maximum(np.maximum(between, within), np.finfo(float).tiny)
    return np.where(other_members > 0, scores, 0)
