"""This module computes click rates, drift and information measures from counts in bins."""

import math
from typing import Any

import numpy as np

from clickmill.arrays import Array

Z_95 = 1.959963984540054
"""95% of a normal distribution lies within this many standard deviations of its mean."""
SMOOTHING = 0.5
"""This is added to both counts of a bin that has any rows, so that no logarithm is infinite."""


def click_rate(rows: int, clicks: int) -> dict[str, Any]:
    """Returns the click rate with its 95% Wilson score interval, as stats.json holds them."""
    if not rows:
        return {"rows": 0, "clicks": 0, "rate": None, "low": None, "high": None}
    adjusted_clicks = clicks + Z_95**2 / 2
    adjusted_rows = rows + Z_95**2
    margin = Z_95 * math.sqrt(clicks * (rows - clicks) / rows + Z_95**2 / 4)
    low = max(0, (adjusted_clicks - margin) / adjusted_rows)
    high = min(1, (adjusted_clicks + margin) / adjusted_rows)
    return {"rows": rows, "clicks": clicks, "rate": clicks / rows, "low": low, "high": high}


def stability_index(first: Array, second: Array) -> float:
    """Returns the population stability index (PSI) between two histograms with the same bins.

    Between the histograms of clicks and of non-clicks, it is called the information value.
    """
    has_rows = (first + second) > 0
    p = _probabilities(first[has_rows] + SMOOTHING)
    q = _probabilities(second[has_rows] + SMOOTHING)
    return math.fsum((a - b) * math.log(a / b) for a, b in zip(p, q, strict=True))


def jensen_shannon(first: Array, second: Array) -> float:
    """Returns the Jensen-Shannon divergence between two histograms, in bits, from 0 to 1."""
    p = _probabilities(first)
    q = _probabilities(second)
    mixture = [(a + b) / 2 for a, b in zip(p, q, strict=True)]
    return max(0.0, _entropy(mixture) - (_entropy(p) + _entropy(q)) / 2)


def mutual_information(rows: Array, clicks: Array) -> float:
    """Returns the mutual information between a row's bin and its label, in bits."""
    joint = np.stack([clicks, rows - clicks])
    bin_entropy = _entropy(_probabilities(rows))
    label_entropy = _entropy(_probabilities(joint.sum(axis=1)))
    joint_entropy = _entropy(_probabilities(joint.ravel()))
    return max(0.0, bin_entropy + label_entropy - joint_entropy)


def _probabilities(counts: Array) -> list[float]:
    probabilities: list[float] = (counts / counts.sum()).tolist()
    return probabilities


def _entropy(probabilities: list[float]) -> float:
    return -math.fsum(p * math.log2(p) for p in probabilities if p)
