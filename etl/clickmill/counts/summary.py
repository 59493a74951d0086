"""A column's statistics, from its counts."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from clickmill.counts.moments import FloatMoments, Moments
from clickmill.schema import DENSE_ZERO_KEY, Counts, dense_values, flip_negatives

QUANTILES = "0.01", "0.25", "0.5", "0.75", "0.99"
TOP_VALUES = 20


def describe_dense(
    ranges: Iterable[Counts], filled_rows: int, *, fractional: bool = False
) -> dict[str, Any]:
    # Fractions, because 0.01 * 700 is above 7 in floating point.
    ranks = {share: math.ceil(Fraction(share) * filled_rows) for share in QUANTILES}
    ranks |= {"min": 1, "max": filled_rows}
    values: dict[str, float | None] = dict.fromkeys(ranks)
    moments, distinct = FloatMoments() if fractional else Moments(), 0
    for counts in ranges:
        numbers = dense_values(counts.keys)
        numbers = flip_negatives(numbers).view(np.float32) if fractional else numbers
        rows_up_to = moments.rows + np.cumsum(counts.rows)
        for name, rank in ranks.items():
            if moments.rows < rank <= rows_up_to[-1]:
                values[name] = numbers[rows_up_to.searchsorted(rank)].item()
        moments.add(numbers if fractional else counts.keys.astype(np.int64), counts.rows)
        distinct += len(counts)
    return {
        "distinct": distinct,
        "min": values["min"],
        "max": values["max"],
        "mean": moments.mean(origin=0 if fractional else DENSE_ZERO_KEY),
        "std": moments.std(),
        "quantiles": {share: values[share] for share in QUANTILES},
    }


def describe_categorical(ranges: Iterable[Counts], *, labelled: bool) -> dict[str, Any]:
    top: list[tuple[int, int, int]] = []
    distinct = 0
    for counts in ranges:
        distinct += len(counts)
        # Keys rise, so a later value must have more rows to displace an earlier one.
        contenders = counts[counts.rows > (top[-1][1] if len(top) == TOP_VALUES else 0)]
        best = contenders[np.argsort(-contenders.rows, kind="stable")[:TOP_VALUES]]
        top += zip(best.keys.tolist(), best.rows.tolist(), best.clicks.tolist(), strict=True)
        top = sorted(top, key=lambda entry: -entry[1])[:TOP_VALUES]
    return {
        "distinct": distinct,
        "top": [
            {"value": f"{key:08x}", "count": rows, "clicks": clicks if labelled else None}
            for key, rows, clicks in top
        ],
    }
