"""This module computes the scores that compare KMeans fits with different numbers of clusters."""

from collections.abc import Sequence

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host

BATCH_ROWS = 500
"""Pairwise distances are computed for this many rows at a time, which bounds their memory."""
SILHOUETTE_DECIMALS = 6
"""Scores are rounded to this, since matrix products round differently on each type of CPU."""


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


def silhouettes(sample_by_shard: list[list[Array]], fits: Sequence[Array]) -> list[float | None]:
    """Returns the sample's mean silhouette for each set of centers in `fits`. Higher is better.

    A score is None if all the sampled rows fall in one cluster.
    """
    sample = np.concatenate([rows for shard in sample_by_shard for rows in shard])
    tiles = host().tile(sample.T)
    labels_by_fit = {}
    for fit, centers in enumerate(fits):
        nearest, _ = host().nearest(tiles, centers)
        # Only the clusters that occur in the sample get a number.
        clusters, labels = np.unique(nearest, return_inverse=True)
        if len(clusters) > 1:
            labels_by_fit[fit] = labels

    rows = sample - sample.mean(axis=0, dtype=np.float64)
    squared_norms = (rows**2).sum(axis=1)
    scores = np.zeros((len(fits), len(rows)))
    for start in range(0, len(rows), BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        squares = squared_norms[batch, None] + squared_norms - 2 * rows[batch] @ rows.T
        distances = np.sqrt(np.maximum(squares, 0))
        for fit, labels in labels_by_fit.items():
            scores[fit, batch] = _batch_silhouettes(distances, labels, batch)
    return [
        round(mean, SILHOUETTE_DECIMALS) if fit in labels_by_fit else None
        for fit, mean in enumerate(scores.mean(axis=1).tolist())
    ]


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
