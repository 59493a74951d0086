"""Computes a dense column's histogram, and its shares of zeros and of negative values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clickmill.arrays import Array, dense_keys, flip_negatives, sorted_distinct
from clickmill.jobs.stats.days import DayColumn

FLOAT_BINS = 20
"""A column of floats has this many bins of equal width."""
INTEGER_BITS = 32


def describe_distribution(
    days: Sequence[DayColumn],
    minimum: float,
    maximum: float,
    non_null_rows: int,
    *,
    fractional: bool,
) -> dict[str, Any]:
    """Returns those fields of a dense column's entry in stats.json.

    Integers go into bins that double in width: -3 to -2, -1, 0, 1, 2 to 3, 4 to 7, and so on.
    """
    if not non_null_rows:
        return {"zero_share": None, "negative_share": None, "histogram": []}
    if fractional:
        upper_edges = _float_edges(minimum, maximum)
        upper_keys = dense_keys(flip_negatives(upper_edges.view(np.int32)))
        lower_edges = [minimum, *upper_edges[:-1].tolist()]
    else:
        upper_edges = _integer_edges(minimum, maximum)
        upper_keys = dense_keys(upper_edges)
        lower_edges = [minimum, *(upper_edges[:-1] + 1).tolist()]
    bins = zip(lower_edges, upper_edges.tolist(), _rows_by_bin(days, upper_keys), strict=True)
    # These two keys end the negative values and zero, for floats as well as for integers.
    negative_rows, zero_rows = _rows_by_bin(days, dense_keys(np.array([-1, 0], np.int32)))
    return {
        "zero_share": zero_rows / non_null_rows,
        "negative_share": negative_rows / non_null_rows,
        "histogram": [{"from": lower, "to": upper, "rows": rows} for lower, upper, rows in bins],
    }


def _float_edges(minimum: float, maximum: float) -> Array:
    """Returns the largest value of each bin, as float32."""
    edges = np.linspace(minimum, maximum, FLOAT_BINS + 1)[1:].astype(np.float32)
    return sorted_distinct(edges + 0)  # Adding 0 turns -0.0 into 0.0.


def _integer_edges(minimum: float, maximum: float) -> Array:
    """Returns the largest value of each bin, as int32."""
    negative = [-(1 << bit) for bit in reversed(range(INTEGER_BITS))]
    non_negative = [(1 << bit) - 1 for bit in range(INTEGER_BITS)]
    inner_edges = [edge for edge in negative + non_negative if minimum <= edge < maximum]
    return np.array([*inner_edges, maximum], np.int32)


def _rows_by_bin(days: Sequence[DayColumn], upper_keys: Array) -> list[int]:
    """Returns the number of rows of all days in each of the bins that end at these keys."""
    by_day = [day.totals_by_bin(upper_keys)[0, :-1] for day in days]
    rows: list[int] = np.sum(by_day, axis=0).tolist()
    return rows
