"""This module computes a dense column's exact moments and quantiles from its counts."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from clickmill.arrays import (
    DENSE_ZERO_KEY,
    Array,
    Counts,
    dense_values,
    flip_negatives,
    sorted_distinct,
)
from clickmill.counts.moments import DoubleMoments, FloatMoments, Moments

QUANTILES = "0.01", "0.25", "0.5", "0.75", "0.99"
"""stats.json reports these quantiles, with these strings as their keys."""
DECILES = tuple(f"{tenths}/10" for tenths in range(1, 11))
"""These quantiles are the upper edges of the bins for click rates and drift."""
MAX_EXACT = 2**53
"""A float64 holds every whole number up to this one."""
TOP_VALUES = 20
"""stats.json lists this many of a column's most frequent values."""


def values_of_keys(keys: Array, fractional: bool) -> Array:
    """Returns the values of a dense column's keys: float32 if `fractional`, or else as they are."""
    integers = dense_values(keys)
    return flip_negatives(integers).view(np.float32) if fractional else integers


def numbers_of_keys(keys: Array, fractional: bool) -> list[float]:
    """Returns the keys' values for stats.json. A whole number in a user's log is an integer."""
    numbers: list[float] = values_of_keys(keys, fractional).tolist()
    if keys.dtype != np.float64:
        return numbers
    return [int(each) if each.is_integer() and abs(each) <= MAX_EXACT else each for each in numbers]


def describe_dense(
    ranges: Iterable[Counts], non_null_rows: int, *, fractional: bool
) -> tuple[dict[str, Any], Array]:
    """Returns a dense column's summary for stats.json, and the distinct keys of its deciles.

    `ranges` yields the column's counts in batches, in ascending order of key. `fractional` says
    that the column holds floats. The quantile q is the value at position ceil(q * non_null_rows) in
    the sorted column, where the first position is 1.
    """
    # Ranks are computed with exact fractions, because floating point can round a product up past a
    # whole number, and `ceil` would then be one too high.
    ranks = {name: math.ceil(Fraction(name) * non_null_rows) for name in (*QUANTILES, *DECILES)}
    ranks["min"] = 1
    keys: dict[str, Array] = {}
    moments = FloatMoments() if fractional else Moments()
    origin = 0 if fractional else DENSE_ZERO_KEY
    key_type: np.dtype[Any] = np.dtype(np.uint32)
    distinct = 0
    for counts in ranges:
        if counts.keys.dtype != key_type:  # The keys of a user's log are the numbers themselves.
            key_type, moments, origin = counts.keys.dtype, DoubleMoments(), 0
        cumulative_rows = moments.rows + np.cumsum(counts.rows)
        for name, rank in ranks.items():
            if moments.rows < rank <= cumulative_rows[-1]:
                keys[name] = counts.keys[cumulative_rows.searchsorted([rank])]
        # An integer column's keys are its values plus DENSE_ZERO_KEY, which `mean` subtracts below.
        numbers = values_of_keys(counts.keys, True) if fractional else counts.keys
        if numbers.dtype == np.uint32:
            numbers = numbers.astype(np.int64)
        moments.add(numbers, counts.rows)
        distinct += len(counts)
    values = {name: numbers_of_keys(key, fractional)[0] for name, key in keys.items()}
    summary = {
        "distinct": distinct,
        "min": values.get("min"),
        "max": values.get(DECILES[-1]),
        "mean": moments.mean(origin),
        "std": moments.std(),
        "quantiles": {name: values.get(name) for name in QUANTILES},
    }
    decile_keys = np.array([keys[name] for name in DECILES if name in keys], key_type)
    return summary, sorted_distinct(decile_keys)
