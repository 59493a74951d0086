"""This module finds the axes along which the categories of mixed rows vary together.

k-means++ starts from single rows. If categories have many values, most rows share no value with any
of those, and the fit never finds the groups of values that occur together. On these few axes, such
groups are compact clusters.
"""

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.categories import CategoryLayout

MAX_ROWS = 1 << 15
"""The axes are computed from about this many of the rows at most."""
MAX_AXES = 32
EXTRA_AXES = 4
"""Subspace iteration converges faster if it carries this many more axes than are wanted."""
ITERATIONS = 12


def embed_categories(
    rows: Array, layout: CategoryLayout, axis_count: int, random: np.random.Generator
) -> Array:
    """Returns the rows' coordinates on the first principal components of their categories."""
    some_rows = np.ascontiguousarray(rows[:: max(1, len(rows) // MAX_ROWS)])
    weights = layout.weights[:, None]
    level_rows = np.bincount(layout.levels(some_rows).ravel(), minlength=len(weights))
    mean = weights * level_rows[:, None] / len(some_rows)

    def covariance_times(axes: Array) -> Array:
        product = host().level_products(some_rows, layout.number_count, weights * axes)
        return np.asarray(weights * product / len(some_rows) - mean @ (mean.T @ axes))

    axis_count = min(axis_count, MAX_AXES)
    axes = random.normal(size=(len(weights), min(len(weights), axis_count + EXTRA_AXES)))
    for _ in range(ITERATIONS):
        axes, _ = np.linalg.qr(covariance_times(axes))
    _, rotation = np.linalg.eigh(axes.T @ covariance_times(axes))  # The order is ascending.
    table = (weights * (axes @ rotation[:, -axis_count:])).astype(np.float32)
    embedded = np.zeros((len(rows), table.shape[1]), np.float32)
    for levels in layout.levels(rows).T:
        embedded += table.take(levels, axis=0)
    return embedded
