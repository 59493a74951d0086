"""This module predicts the size of the vocabularies and embedding tables for each --min-count."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.transform.rules import FIRST_ID

MIN_COUNTS = 1, 2, 3, 5, 10, 15, 20, 50, 100, 200, 500, 1000
"""stats.json has a plan for each of these values of --min-count."""
WEIGHT_BYTES = 4
"""Each weight of an embedding is a float32."""


def plan_vocabulary(
    frequencies: Sequence[Iterable[tuple[int, int]]], embedding_dim: int, budget_bytes: int
) -> dict[str, Any]:
    """Returns the "vocabulary" section of stats.json, with totals over all categorical columns.

    For each column, `frequencies` holds pairs of a count and the number of values that occur that
    often. Unless `budget_bytes` is 0, the result also has the plan of the smallest --min-count
    whose embeddings fit in the budget. That plan is None if not even the reserved ids fit.
    """
    values_by_count: Counter[int] = Counter()
    for column in frequencies:
        values_by_count.update(dict(column))
    counts = np.array(sorted(values_by_count), np.int64)
    values = np.array([values_by_count[count] for count in counts.tolist()], np.int64)
    # Entry i is for a --min-count of counts[i], and the last entry for one that keeps no value.
    reserved_ids = FIRST_ID * len(frequencies)
    ids = _suffix_sums(values) + reserved_ids
    cells = _suffix_sums(values * counts)
    bytes_per_id = embedding_dim * WEIGHT_BYTES

    def plan(min_count: int) -> dict[str, Any]:
        index = counts.searchsorted(min_count)
        return {
            "min_count": min_count,
            "ids": int(ids[index]),
            "covered_share": int(cells[index]) / int(cells[0]) if cells[0] else None,
            "embedding_bytes": int(ids[index]) * bytes_per_id,
        }

    section: dict[str, Any] = {"embedding_dim": embedding_dim, "plans": list(map(plan, MIN_COUNTS))}
    if budget_bytes:
        # The smallest --min-count that leads to an entry is one above the count before it.
        min_counts = np.append(0, counts) + 1
        affordable = min_counts[ids <= budget_bytes // bytes_per_id]
        best_plan = plan(int(affordable[0])) if len(affordable) else None
        section["budget"] = {"bytes": budget_bytes, "plan": best_plan}
    return section


def _suffix_sums(values: Array) -> Array:
    """Returns `values[i:].sum()` for each i up to and including `len(values)`."""
    return np.append(np.cumsum(values[::-1])[::-1], 0)
