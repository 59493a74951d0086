"""This module counts how many of a column's values occur once, twice, and so on.

That small table is enough to compute the column's entropy and coverage, and the size of its
vocabulary for any --min-count.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from clickmill.arrays import Counts

COVERAGE_FRACTIONS = "0.5", "0.9", "0.99"
"""These are strings because they are keys in stats.json, and so that they convert exactly."""


class Frequencies:
    """A table of the frequencies of frequencies in one column. Missing cells are not in it."""

    values_by_count: Counter[int]
    """For each count, the number of distinct values that occur exactly that often."""

    def __init__(self) -> None:
        self.values_by_count = Counter()

    def watch(self, ranges: Iterable[Counts]) -> Iterator[Counts]:
        """Yields each key range of the column's counts unchanged, and adds it to the table."""
        for counts in ranges:
            distinct, values = np.unique(counts.rows, return_counts=True)
            self.values_by_count.update(dict(zip(distinct.tolist(), values.tolist(), strict=True)))
            yield counts

    def describe(self) -> dict[str, Any]:
        """Returns the column's entropy, singletons and coverage, as stats.json holds them.

        The entropy is in bits. Singletons are the values that occur once. The coverage is the
        smallest number of values that account for each of COVERAGE_FRACTIONS of the rows.
        """
        descending = sorted(self.values_by_count.items(), reverse=True)
        rows = sum(count * values for count, values in descending)
        entropy = math.fsum(
            values * count / rows * math.log2(rows / count) for count, values in descending
        )
        return {
            "entropy": entropy if rows else None,
            "singletons": self.values_by_count[1],
            "coverage": {
                fraction: _values_to_cover(descending, math.ceil(Fraction(fraction) * rows))
                for fraction in COVERAGE_FRACTIONS
            },
        }

    def histogram(self) -> list[dict[str, int]]:
        """Returns the values and rows in bins of values that occur 1, 2-3, 4-7, ... times."""
        values_by_bin: Counter[int] = Counter()
        rows_by_bin: Counter[int] = Counter()
        for count, values in self.values_by_count.items():
            values_by_bin[count.bit_length()] += values
            rows_by_bin[count.bit_length()] += values * count
        return [
            {
                "from": 2 ** (bits - 1),
                "to": 2**bits - 1,
                "values": values_by_bin[bits],
                "rows": rows_by_bin[bits],
            }
            for bits in range(1, max(values_by_bin, default=0) + 1)
        ]


def _values_to_cover(descending: list[tuple[int, int]], rows: int) -> int | None:
    """Returns how many of the most frequent values cover `rows` rows, or None if there are none.

    `descending` holds pairs of a count and its number of values, with the largest count first.
    """
    values_used = 0
    rows_left = rows
    for count, values in descending:
        if count * values >= rows_left:
            return values_used + (rows_left + count - 1) // count
        values_used += values
        rows_left -= count * values
    return None
