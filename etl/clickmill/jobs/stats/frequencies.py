"""How many values occur how often. That decides entropy, coverage and every vocabulary's size."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from clickmill.arrays import Counts

COVERED_SHARES = "0.5", "0.9", "0.99"


class Frequencies:
    def __init__(self) -> None:
        self.values_by_count: Counter[int] = Counter()

    def watch(self, ranges: Iterable[Counts]) -> Iterator[Counts]:
        for counts in ranges:
            distinct, values = np.unique(counts.rows, return_counts=True)
            self.values_by_count.update(dict(zip(distinct.tolist(), values.tolist(), strict=True)))
            yield counts

    def describe(self) -> dict[str, Any]:
        pairs = sorted(self.values_by_count.items(), reverse=True)
        rows = sum(count * values for count, values in pairs)
        bits = math.fsum(n * count / rows * math.log2(rows / count) for count, n in pairs)
        return {
            "entropy": bits if rows else None,
            "singletons": self.values_by_count[1],
            "coverage": {
                share: _fewest_values(pairs, math.ceil(Fraction(share) * rows))
                for share in COVERED_SHARES
            },
        }

    def histogram(self) -> list[dict[str, int]]:
        """The values that occur 1, 2-3, 4-7... times."""
        values, rows = Counter[int](), Counter[int]()
        for count, number in self.values_by_count.items():
            values[count.bit_length()] += number
            rows[count.bit_length()] += number * count
        return [
            {
                "from": 1 << bits - 1,
                "to": (1 << bits) - 1,
                "values": values[bits],
                "rows": rows[bits],
            }
            for bits in range(1, max(values, default=0) + 1)
        ]


def _fewest_values(falling: list[tuple[int, int]], rows: int) -> int | None:
    taken = 0
    for count, values in falling:
        if count * values >= rows:
            return taken - (-rows // count)
        taken, rows = taken + values, rows - count * values
    return None
