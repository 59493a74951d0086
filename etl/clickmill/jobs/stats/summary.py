"""A dense column's moments and quantiles, from its counts."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Counts, dense_values, flip_negatives
from clickmill.counts.moments import FloatMoments, Moments

QUANTILES = "0.01", "0.25", "0.5", "0.75", "0.99"
DECILES = tuple(f"{tenths}/10" for tenths in range(1, 11))
TOP_VALUES = 20


def numbers_of(keys: Array, fractional: bool) -> Array:
    integers = dense_values(keys)
    return flip_negatives(integers).view(np.float32) if fractional else integers


def describe_dense(
    ranges: Iterable[Counts], filled_rows: int, *, fractional: bool
) -> tuple[dict[str, Any], Array]:
    """Its figures, and the distinct keys of its deciles."""
    # Fractions, because 0.01 * 700 is above 7 in floating point.
    ranks = {share: math.ceil(Fraction(share) * filled_rows) for share in (*QUANTILES, *DECILES)}
    ranks["min"] = 1
    keys: dict[str, Array] = {}
    moments, distinct = FloatMoments() if fractional else Moments(), 0
    for counts in ranges:
        rows_up_to = moments.rows + np.cumsum(counts.rows)
        for name, rank in ranks.items():
            if moments.rows < rank <= rows_up_to[-1]:
                keys[name] = counts.keys[rows_up_to.searchsorted([rank])]
        numbers = numbers_of(counts.keys, True) if fractional else counts.keys.astype(np.int64)
        moments.add(numbers, counts.rows)
        distinct += len(counts)
    values = {name: numbers_of(key, fractional).item() for name, key in keys.items()}
    figures = {
        "distinct": distinct,
        "min": values.get("min"),
        "max": values.get(DECILES[-1]),
        "mean": moments.mean(origin=0 if fractional else DENSE_ZERO_KEY),
        "std": moments.std(),
        "quantiles": {share: values.get(share) for share in QUANTILES},
    }
    return figures, np.unique(np.array([keys[n] for n in DECILES if n in keys], np.uint32))
