"""This module chooses the fixed-point scale in which KMeans adds up rows.

Integers add up to the same total in any order, and subtracting a row exactly undoes adding it. The
centers therefore do not depend on the workers, on the parts, or on whether a run was resumed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array

SUM_BITS = 62
"""The sum of a column over all rows fits in this many bits, and so in an int64."""
MAX_VALUE_BITS = 50
"""One value fits in this many bits, since the CPU kernel can round only values below 2^51."""
MAX_SCALE_EXPONENT = 1000
"""This keeps the scale finite for a column whose range is tiny."""


@dataclass(frozen=True)
class FixedPointScale:
    """The fixed-point scale of a dataset, with the column statistics that are computed with it."""

    row_count: int
    scaling: Array
    """Two rows that hold each column's origin and its steps per unit, as fine as int64 allows."""
    mean_variance: float
    """The mean of the columns' variances. The tolerance for convergence is relative to it."""
    column_means: Array
    column_stds: Array

    @classmethod
    def from_profiles(cls, profiles: Sequence[tuple[int, Array]]) -> "FixedPointScale":
        """Builds the scale from each chunk's row count and column profile.

        A profile holds each column's minimum, maximum, mean and sum of squared deviations.
        """
        sizes = np.array([size for size, _ in profiles])[:, None]
        stacked = np.stack([profile for _, profile in profiles], axis=1)
        chunk_minima, chunk_maxima, chunk_means, squared_deviations = stacked
        row_count = int(sizes.sum())

        minima = chunk_minima.min(axis=0)
        maxima = chunk_maxima.max(axis=0)
        _, half_range_bits = np.frexp((maxima - minima) / 2)
        value_bits = min(MAX_VALUE_BITS, SUM_BITS - row_count.bit_length())
        steps = np.ldexp(1.0, np.minimum(value_bits - half_range_bits, MAX_SCALE_EXPONENT))

        means = (sizes * chunk_means).sum(axis=0) / row_count
        between_chunks = sizes * (chunk_means - means) ** 2
        variances = (squared_deviations + between_chunks).sum(axis=0) / row_count
        return cls(
            row_count=row_count,
            scaling=np.stack([(minima + maxima) / 2, steps]),
            mean_variance=float(variances.mean()),
            column_means=means,
            column_stds=np.sqrt(np.maximum(variances, 0)),
        )

    def encode(self, row: Array) -> Array:
        """Returns what one row adds to its cluster's sums: its fixed-point values, and then a 1."""
        origins, steps = self.scaling
        return np.append(np.rint((row - origins) * steps).astype(np.int64), 1)

    def centers_from(self, sums: Array, old_centers: Array) -> Array:
        """Returns the mean of each cluster's rows. An empty cluster keeps its old center."""
        origins, steps = self.scaling
        sizes = sums[:, -1:]
        means = sums[:, :-1] / np.maximum(sizes, 1) / steps + origins
        return np.where(sizes > 0, means, old_centers)
