"""Projects a sample of the rows onto a plane, for the report's scatter plot of the clusters."""

import msgspec
import numpy as np

from clickmill.clustering.sampling import draw_rows
from clickmill.jobs.cluster.profile_sample import Sample

MAP_ROWS = 2000
"""The map shows at most this many rows."""
COORDINATE_DIGITS = 3
VARIANCE_DIGITS = 4


class ClusterMap(msgspec.Struct, frozen=True, kw_only=True):
    """The coordinates and the clusters of some rows. The field names are keys in the JSON."""

    variance_share: float
    """The fraction of these rows' variance that the two axes explain."""
    x: list[float]
    y: list[float]
    cluster: list[int]


def project_sample(sample: Sample) -> ClusterMap:
    """Projects some of the sample's rows onto their first two principal components."""
    shown = draw_rows(len(sample.labels), MAP_ROWS)
    rows = sample.rows[shown].astype(np.float64)
    # An extra column of zeros provides a second axis when only one column was clustered.
    centered = np.pad(rows - rows.mean(axis=0), [(0, 0), (0, 1)])
    variances, eigenvectors = np.linalg.eigh(centered.T @ centered)  # These are in ascending order.
    axes = eigenvectors[:, ::-1][:, :2]
    # The sign of an eigenvector is arbitrary, so make each one's largest component positive.
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    coordinates = (centered @ axes).round(COORDINATE_DIGITS) + 0  # Adding 0 turns -0.0 into 0.0.
    x, y = coordinates.T.tolist()
    variance_share = float(variances[-2:].sum() / (variances.sum() or 1))
    return ClusterMap(
        variance_share=round(variance_share, VARIANCE_DIGITS),
        x=x,
        y=y,
        cluster=sample.labels[shown].tolist(),
    )
