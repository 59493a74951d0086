"""Measures of how well a number of clusters suits the rows."""

from collections.abc import Sequence

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host

STRIPE_ROWS = 500


def davies_bouldin(centers: Array, sizes: Array, distance_sums: Array) -> float | None:
    """Lower is better. Empty clusters are left out."""
    centers, spreads = centers[sizes > 0].astype(float), distance_sums[sizes > 0] / sizes[sizes > 0]
    if len(centers) < 2:
        return None
    worst = []
    for center, spread in zip(centers, spreads, strict=True):
        gaps = np.linalg.norm(centers - center, axis=1)
        worst.append(((spreads + spread) / np.where(gaps, gaps, np.inf)).max())
    return float(np.mean(worst))


def silhouettes(found: list[list[Array]], fits: Sequence[Array]) -> list[float | None]:
    """Of the sampled rows, for each set of centers. Higher is better."""
    sample = np.concatenate([rows for shard in found for rows in shard])
    tiles = host().tile(sample.T)
    labels = [np.unique(host().nearest(tiles, each)[0], return_inverse=True)[1] for each in fits]
    rows = sample - sample.mean(axis=0, dtype=np.float64)
    norms, scores = (rows**2).sum(axis=1), np.zeros((len(fits), len(rows)))
    for first in range(0, len(rows), STRIPE_ROWS):
        some = slice(first, first + STRIPE_ROWS)
        distances = np.sqrt(np.maximum(norms[some, None] + norms - 2 * rows[some] @ rows.T, 0))
        for score, own in zip(scores, labels, strict=True):
            if own.any():
                score[some] = _silhouettes(distances, own, some)
    # The matrix products round differently on each type of CPU.
    means = zip(scores.mean(axis=1).tolist(), labels, strict=True)
    return [round(mean, 6) if own.any() else None for mean, own in means]


def _silhouettes(distances: Array, labels: Array, some: slice) -> Array:
    """Of some rows, from their distances to all."""
    sizes, own = np.bincount(labels), (np.arange(len(distances)), labels[some])
    totals, fellows = distances @ np.eye(len(sizes))[labels], sizes[labels[some]] - 1
    within, means = totals[own] / np.maximum(fellows, 1), totals / sizes
    means[own] = np.inf
    between = means.min(axis=1)
    scores = (between - within) / np.maximum(np.maximum(between, within), np.finfo(float).tiny)
    return np.where(fellows, scores, 0)
