"""Dense columns: missing and negative values become 0, then ln(1 + x), then a z-score."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from clickmill.counts.moments import Moments
from clickmill.schema import Array, Counts, dense_values

LOG_FRACTION_BITS = 53
"""A logarithm here is 0 or at least ln 2, so as a float64 it is a whole multiple of 2^-53."""


@dataclass(frozen=True)
class Scale:
    mean: float
    std: float | None
    """None for a single row."""

    def apply(self, keys: Array) -> Array:
        return ((_logarithms(keys) - self.mean) / (self.std or 1)).astype(np.float32)


def fit_scale(ranges: Iterable[Counts], nulls: int) -> Scale:
    moments = Moments(unit=Fraction(1, 1 << LOG_FRACTION_BITS), rows=nulls)
    for counts in ranges:
        multiples = np.ldexp(_logarithms(counts.keys), LOG_FRACTION_BITS).astype(np.int64)
        moments.add(multiples, counts.rows)
    return Scale(moments.mean() or 0.0, moments.std())


def _logarithms(keys: Array) -> Array:
    return np.log1p(np.maximum(dense_values(keys), 0), dtype=np.float64)
