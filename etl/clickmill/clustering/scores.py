"""Measures of how well a number of clusters suits the rows."""

from collections.abc import Sequence

import numpy as np

from clickmill.backends import host
from clickmill.schema import Array

STRIPE_ROWS = 500


def davies_bouldin(centres: Array, sizes: Array, distance_sums: Array) -> float | None:
    """Lower is better. Empty clusters are left out."""
    centres, spreads = centres[sizes > 0].astype(float), distance_sums[sizes > 0] / sizes[sizes > 0]
    if len(centres) < 2:
        return None
    worst = []
    for centre, spread in zip(centres, spreads, strict=True):
        gaps = np.linalg.norm(centres - centre, axis=1)
        worst.append(((spreads + spread) / np.where(gaps, gaps, np.inf)).max())
    return float(np.mean(worst))


def silhouettes(found: list[list[Array]], fits: Sequence[Array]) -> list[float | None]:
    """Of the sampled rows, for each set of centres. Higher is better."""
    sample = np.concatenate([rows for shard in found for rows in shard])
    tiles = host().tile(sample.T)
    labels = [np.unique(host().nearest(tiles, each)[0], return_inverse=True)[1] for each in fits]
    members = [np.eye(each.max() + 1)[each] for each in labels]
    rows = sample - sample.mean(axis=0, dtype=np.float64)
    norms, totals = (rows**2).sum(axis=1), [np.empty(each.shape) for each in members]
    for first in range(0, len(rows), STRIPE_ROWS):
        some = slice(first, first + STRIPE_ROWS)
        distances = np.sqrt(np.maximum(norms[some, None] + norms - 2 * rows[some] @ rows.T, 0))
        for total, member in zip(totals, members, strict=True):
            total[some] = distances @ member
    return list(map(_silhouette, totals, labels))


def _silhouette(totals: Array, labels: Array) -> float | None:
    """`totals` has each row's summed distances to the rows of each cluster."""
    sizes, own = np.bincount(labels), (np.arange(len(labels)), labels)
    if len(sizes) < 2:
        return None
    within, means = totals[own] / np.maximum(sizes[labels] - 1, 1), totals / sizes
    means[own] = np.inf
    between = means.min(axis=1)
    scores = (between - within) / np.maximum(np.maximum(between, within), np.finfo(float).tiny)
    # The matrix products round differently on each type of CPU.
    return round(float((scores * (sizes[labels] > 1)).mean()), 6)
