"""What each --min-count would keep, and what its embedding tables would take."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from clickmill.transform.rules import FIRST_ID

MIN_COUNTS = 1, 2, 3, 5, 10, 15, 20, 50, 100, 200, 500, 1000
WEIGHT_BYTES = 4


def plan_vocabulary(
    frequencies: Sequence[Iterable[tuple[int, int]]], width: int, budget: int
) -> dict[str, Any]:
    """`frequencies` has, for each column, pairs of a count and the values that have it."""
    values: Counter[int] = Counter()
    for column in frequencies:
        values.update(dict(column))
    counts = np.array(sorted(values), np.int64)
    numbers = np.array([values[count] for count in counts.tolist()], np.int64)
    # From each count upwards, and then for a threshold that keeps nothing.
    ids = np.append(np.cumsum(numbers[::-1])[::-1], 0) + FIRST_ID * len(frequencies)
    cells = np.append(np.cumsum((numbers * counts)[::-1])[::-1], 0)

    def plan(min_count: int) -> dict[str, Any]:
        at = counts.searchsorted(min_count)
        return {
            "min_count": min_count,
            "ids": int(ids[at]),
            "covered_share": int(cells[at]) / int(cells[0]) if cells[0] else None,
            "embedding_bytes": int(ids[at]) * width * WEIGHT_BYTES,
        }

    found: dict[str, Any] = {"embedding_dim": width, "plans": list(map(plan, MIN_COUNTS))}
    if budget:
        fitting = np.flatnonzero(ids <= budget // (width * WEIGHT_BYTES))
        least = np.append(0, counts)[fitting] + 1
        found["budget"] = {"bytes": budget, "plan": plan(int(least[0])) if len(least) else None}
    return found
