"""Figures of a table of counts."""

import math
from typing import Any

import numpy as np

from clickmill.arrays import Array

Z_95 = 1.959963984540054
SMOOTHING = 0.5
"""Added to each count of a bin that has any rows, so that no logarithm is infinite."""


def click_rate(rows: int, clicks: int) -> dict[str, Any]:
    """With Wilson's 95% interval."""
    if not rows:
        return {"rows": 0, "clicks": 0, "rate": None, "low": None, "high": None}
    middle, width = clicks + Z_95**2 / 2, rows + Z_95**2
    reach = Z_95 * math.sqrt(clicks * (rows - clicks) / rows + Z_95**2 / 4)
    low, high = max(0, (middle - reach) / width), min(1, (middle + reach) / width)
    return {"rows": rows, "clicks": clicks, "rate": clicks / rows, "low": low, "high": high}


def stability_index(first: Array, second: Array) -> float:
    """The population stability index. Of clicks against the rest, it is the information value."""
    used = (first + second) > 0
    p, q = (_shares(counts[used] + SMOOTHING) for counts in (first, second))
    return math.fsum((a - b) * math.log(a / b) for a, b in zip(p, q, strict=True))


def jensen_shannon(first: Array, second: Array) -> float:
    """The divergence in bits: from 0 to 1."""
    p, q = _shares(first), _shares(second)
    middle = [(a + b) / 2 for a, b in zip(p, q, strict=True)]
    return max(0.0, _entropy(middle) - (_entropy(p) + _entropy(q)) / 2)


def mutual_information(rows: Array, clicks: Array) -> float:
    """Between the bin and the label, in bits."""
    joint = np.stack([clicks, rows - clicks])
    apart = _entropy(_shares(rows)) + _entropy(_shares(joint.sum(axis=1)))
    return max(0.0, apart - _entropy(_shares(joint.ravel())))


def _shares(counts: Array) -> list[float]:
    return (counts / counts.sum()).tolist()  # type: ignore[no-any-return]


def _entropy(shares: list[float]) -> float:
    return -math.fsum(share * math.log2(share) for share in shares if share)
