"""This module reads one column's counts for one day, without merging them with other days."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Counts
from clickmill.counts.finding import RunIndex, counts_of, find
from clickmill.counts.runs import StoredRun, map_runs


@dataclass(frozen=True)
class DayColumnInfo:
    """What a task needs to know about one column in one day."""

    files: Sequence[Path]
    """The files that hold the day's counts."""
    rows: int
    clicks: int | None
    """The day's number of clicks, or None if it has no labels."""
    nulls: int
    """The number of missing cells in the column."""


class DayColumn:
    """One column's counts for one day, as memory-mapped sorted runs whose keys do not overlap."""

    def __init__(self, facts: DayColumnInfo, column: str) -> None:
        self.info = facts
        self.runs = map_runs(facts.files, [column])[column]

    def counts_between(self, min_key: Array, max_key: Array) -> Iterator[Counts]:
        """Yields, run by run, the counts of the keys from `min_key` to `max_key` inclusive."""
        for run in self.runs:
            start = run.keys.searchsorted(min_key)
            stop = run.keys.searchsorted(max_key, "right")
            if start < stop:
                yield run.read(int(start), int(stop))

    def totals_by_bin(self, upper_keys: Array) -> Array:
        """Returns the rows and the clicks in each bin, as an array of shape (2, bins + 1).

        `upper_keys` holds each bin's largest key, in ascending order. The extra last entry is for
        the rows in no bin. If the bins reach the column's largest key, those are the missing cells.
        """
        totals = np.zeros((2, len(upper_keys) + 1), np.int64)
        for run in self.runs:
            counts = run.read(0, len(run.keys))
            edges = run.keys.searchsorted(upper_keys, "right")
            for total, by_key in zip(totals, (counts.rows, counts.clicks), strict=True):
                cumulative = np.concatenate([[0], np.cumsum(by_key, dtype=np.int64)])
                total[:-1] += np.diff(cumulative[edges], prepend=0)
        totals[:, -1] = self._day_totals() - totals.sum(axis=1)
        return totals

    def totals_by_value(self, values: Counts) -> Array:
        """Returns the rows and the clicks of each value, as an array of shape (2, values + 2).

        The two extra entries are for all other values together, and then for the missing cells.
        """
        by_key = counts_of(RunIndex(self.runs), values.keys, values.texts)
        non_null = np.zeros(2, np.int64)
        for run in self.runs:
            non_null += _run_totals(run)
        others = non_null - by_key.sum(axis=1)
        missing = self._day_totals() - non_null
        return np.column_stack([by_key, others, missing])

    def _day_totals(self) -> Array:
        """Returns the day's rows and clicks. A day without labels has 0 clicks."""
        return np.array([self.info.rows, self.info.clicks or 0])


def _run_totals(run: StoredRun) -> list[int]:
    """Returns the total rows and the total clicks of a run."""
    totals = []
    for small, large in (run.small_rows, run.large_rows), (run.small_clicks, run.large_clicks):
        truncated = small[run.large_indices].sum(dtype=np.int64)  # `large` replaces these bytes.
        totals.append(int(small.sum(dtype=np.int64) - truncated + large.sum()))
    return totals


class NewValueCounter:
    """A counter of the values that are new in each day, which means that no earlier day has them.

    With only one day there is nothing to compare, and the counts stay 0.
    """

    new_values: list[int]
    """For each day, the number of distinct new values."""
    new_rows: list[int]
    """For each day, the number of rows that hold a new value."""

    def __init__(self, days: Sequence[DayColumn]) -> None:
        self._days = days
        self.new_values = [0] * len(days)
        self.new_rows = [0] * len(days)

    def watch(self, ranges: Iterable[Counts]) -> Iterator[Counts]:
        """Yields each key range of all days' merged counts unchanged, and counts its new values."""
        for merged in ranges:
            if len(self._days) > 1:
                self._count_new(merged)
            yield merged

    def _count_new(self, merged: Counts) -> None:
        keys = merged.keys
        is_unseen = np.ones(len(keys), np.bool_)
        for index, day in enumerate(self._days):
            for counts in day.counts_between(keys[0], keys[-1]):
                if counts.texts is None:
                    positions = keys.searchsorted(counts.keys)
                else:
                    positions = find(merged, counts.keys, counts.texts)
                is_new = is_unseen[positions]
                self.new_rows[index] += int(counts.rows[is_new].sum(dtype=np.int64))
                self.new_values[index] += int(np.count_nonzero(is_new))
                is_unseen[positions] = False
