"""Projects a sample of the rows onto a plane, for the report's scatter plot of the clusters."""

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.backends.categories import CategoryLayout
from clickmill.clustering.sampling import draw_rows
from clickmill.jobs.cluster.sample import Sample

MAP_ROWS = 2000
"""The map shows at most this many rows."""
COORDINATE_DIGITS = 3
VARIANCE_DIGITS = 4
SUBSPACE_AXES = 8
SUBSPACE_ITERATIONS = 10
"""With categories, the components are sought among that many axes, refined this many times."""


class ClusterMap(msgspec.Struct, frozen=True, kw_only=True):
    """The coordinates and the clusters of some rows. The field names are keys in the JSON."""

    variance_share: float
    """The fraction of these rows' variance that the two axes explain."""
    x: list[float]
    y: list[float]
    cluster: list[int]


def project_sample(sample: Sample, layout: CategoryLayout | None) -> ClusterMap:
    """Projects some of the sample's rows onto their first two principal components."""
    shown = draw_rows(len(sample.labels), MAP_ROWS)
    rows = sample.rows[shown].astype(np.float64)
    total_variance = None
    if layout:
        rows, total_variance = _reduce(rows, layout)
    # An extra column of zeros provides a second axis when only one column was clustered.
    centered = np.pad(rows - rows.mean(axis=0), [(0, 0), (0, 1)])
    variances, eigenvectors = np.linalg.eigh(centered.T @ centered)  # These are in ascending order.
    axes = eigenvectors[:, ::-1][:, :2]
    # The sign of an eigenvector is arbitrary, so make each one's largest component positive.
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    coordinates = (centered @ axes).round(COORDINATE_DIGITS) + 0  # Adding 0 turns -0.0 into 0.0.
    x, y = coordinates.T.tolist()
    variance_share = float(variances[-2:].sum() / (total_variance or variances.sum() or 1))
    return ClusterMap(
        variance_share=round(variance_share, VARIANCE_DIGITS),
        x=x,
        y=y,
        cluster=sample.labels[shown].tolist(),
    )


def _reduce(rows: Array, layout: CategoryLayout) -> tuple[Array, float]:
    """Returns mixed rows on a few axes of large variance, and their total sum of squares.

    This is subspace iteration, which needs only products with the rows' one-hot vectors.
    """
    width = layout.number_count + len(layout.weights)
    axes = np.random.default_rng(0).normal(size=(width, min(width, SUBSPACE_AXES)))
    for _ in range(SUBSPACE_ITERATIONS):
        projected = layout.project(rows, axes)
        axes, _ = np.linalg.qr(layout.weighted_sums(rows, projected - projected.mean(axis=0)))
    level_rows = np.bincount(layout.levels(rows).ravel(), minlength=len(layout.weights))
    *_, level_squares = layout.level_profile(level_rows, len(rows))
    number_squares = len(rows) * rows[:, : layout.number_count].var(axis=0)
    return layout.project(rows, axes), float(level_squares.sum() + number_squares.sum())
