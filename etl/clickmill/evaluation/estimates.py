"""This module gives 95% intervals for a metric, for its differences, and for its mean over seeds.

The models have scored the same rows, so their errors are correlated. With the covariances, the
interval of a difference is far narrower than those of the two values suggest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from clickmill.arrays import Array

TAIL = 0.025
"""The probability on each side of an interval."""
NORMAL_QUANTILE = NormalDist().inv_cdf(1 - TAIL)
_STUDENT_QUANTILES = 12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365
"""The same quantile of Student's t, for 1 to 7 degrees of freedom."""
MAX_LOG_MARGIN = 50
"""A margin on a logarithmic scale is cut off here, where it already admits any value."""

Interval = tuple[float, float]


class Figure(NamedTuple):
    """A value with its interval. Either is None where the rows do not define it."""

    value: float | None
    interval: Interval | None


@dataclass(frozen=True)
class Estimate:
    """One metric for each of several models. NaN stands for what is undefined."""

    values: Array
    covariance: Array
    """The covariances of `values` between samples of rows like these."""
    scale: Literal["linear", "log", "logit"] = "linear"
    """The scale on which a single value's error is closest to normal."""
    independent_pairs: int = 0
    """For an AUC, the number of pairs of a click and another row that share no row."""

    def of_model(self, model: int) -> Figure:
        """Returns one model's value."""
        value = float(self.values[model])
        margin = NORMAL_QUANTILE * math.sqrt(max(self.covariance[model, model], 0))
        if math.isnan(value) or math.isnan(margin):
            return _figure(value, margin)
        if self.scale == "logit":
            return Figure(value, self._share_interval(value, margin))
        if self.scale == "log" and value > 0:
            factor = math.exp(min(margin / value, MAX_LOG_MARGIN))
            return Figure(value, (value / factor, value * factor))
        return _figure(value, margin)

    def difference(self, model: int, baseline: int) -> Figure:
        """Returns one model's value minus another's."""
        return self.difference_of_means([model], [baseline])

    def mean_and_deviation(self, models: Sequence[int]) -> tuple[float | None, float | None]:
        """Returns the mean of these models' values, and their standard deviation with ddof 1."""
        values = self.values[list(models)]
        if np.isnan(values).any():
            return None, None
        return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None

    def difference_of_means(self, models: Sequence[int], baselines: Sequence[int]) -> Figure:
        """Returns the mean over one run's seeds minus the mean over another's.

        The interval covers the choice of the rows, and also that of the seeds on each side that has
        several. Each source adds its squared margin, as in Banerjee's interval.
        """
        weights = np.zeros(len(self.values))
        squared_margin = 0.0
        for sign, indices in (1, list(models)), (-1, list(baselines)):
            weights[indices] = sign / len(indices)
            if len(indices) > 1:
                variance = self.values[indices].var(ddof=1) / len(indices)
                squared_margin += student_quantile(len(indices) - 1) ** 2 * variance
        variance = float(weights @ self.covariance @ weights)
        squared_margin += NORMAL_QUANTILE**2 * max(variance, 0)
        difference = self.values[list(models)].mean() - self.values[list(baselines)].mean()
        return _figure(float(difference), math.sqrt(squared_margin))

    def _share_interval(self, share: float, margin: float) -> Interval:
        if not 0 < share < 1:
            # The rows then show no variance. But if the true AUC is a, n independent pairs are all
            # in the right order with a probability of only a to the power of n.
            bound = TAIL ** (1 / max(1, self.independent_pairs))
            return (bound, 1.0) if share >= 1 else (0.0, 1 - bound)
        odds = share / (1 - share)
        factor = math.exp(min(margin / (share * (1 - share)), MAX_LOG_MARGIN))
        return odds / (odds + factor), odds * factor / (odds * factor + 1)


def student_quantile(degrees: int) -> float:
    """Returns the quantile of Student's t for a 95% interval, to within 0.01."""
    if degrees <= len(_STUDENT_QUANTILES):
        return _STUDENT_QUANTILES[degrees - 1]
    z = NORMAL_QUANTILE  # This is the start of the Cornish-Fisher expansion.
    return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)


def _figure(value: float, margin: float) -> Figure:
    if math.isnan(value):
        return Figure(None, None)
    return Figure(value, None if math.isnan(margin) else (value - margin, value + margin))
