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
    key_type: np.dtype[Any],
    *,
    fractional: bool,
) -> dict[str, Any]:
    """Returns those fields of a dense column's entry in stats.json.

    Integers go into bins that double in width: -3 to -2, -1, 0, 1, 2 to 3, 4 to 7, and so on.
    """
    if not non_null_rows:
        return {"zero_share": None, "negative_share": None, "histogram": []}
    # These two keys end the negative values and zero, for float32 as well as for integers.
    sign_keys: Array = dense_keys(np.array([-1, 0], np.int32))
    if key_type == np.float64:
        sign_keys = np.array([np.nextafter(0, -1), 0])
        lower_edges, upper_edges = _number_edges(days, minimum, maximum)
        upper_keys: Array = upper_edges.astype(np.float64)
    elif fractional:
        upper_edges = _float_edges(minimum, maximum)
        upper_keys = dense_keys(flip_negatives(upper_edges.view(np.int32)))
        lower_edges = [minimum, *upper_edges[:-1].tolist()]
    else:
        upper_edges = _integer_edges(minimum, maximum)
        upper_keys = dense_keys(upper_edges)
        lower_edges = [minimum, *(upper_edges[:-1] + 1).tolist()]
    bins = zip(lower_edges, upper_edges.tolist(), _rows_by_bin(days, upper_keys), strict=True)
    negative_rows, zero_rows = _rows_by_bin(days, sign_keys)
    return {
        "zero_share": zero_rows / non_null_rows,
        "negative_share": negative_rows / non_null_rows,
        "histogram": [{"from": lower, "to": upper, "rows": rows} for lower, upper, rows in bins],
    }


def _number_edges(
    days: Sequence[DayColumn], minimum: float, maximum: float
) -> tuple[list[float], Array]:
    """Returns the ends of the bins of a user's numeric column. Only small integers get doubling."""
    is_small = minimum >= -(1 << INTEGER_BITS - 1) and maximum < 1 << INTEGER_BITS - 1
    runs = (run for day in days for run in day.runs)
    is_wide = minimum < maximum / 2  # Years, for example, would otherwise all be in one bin.
    if is_small and is_wide and all((run.keys == np.floor(run.keys)).all() for run in runs):
        upper_edges = _integer_edges(minimum, maximum)
        return [minimum, *(upper_edges[:-1] + 1).tolist()], upper_edges
    upper_edges = sorted_distinct(np.linspace(float(minimum), float(maximum), FLOAT_BINS + 1)[1:])
    return [minimum, *upper_edges[:-1].tolist()], upper_edges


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
