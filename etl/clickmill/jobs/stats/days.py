"""One column's counts in one day, and what can be read off them without merging."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Counts
from clickmill.counts.runs import StoredRun, map_runs


@dataclass(frozen=True)
class DayFacts:
    files: Sequence[Path]
    rows: int
    clicks: int | None
    nulls: int


class DayColumn:
    """Its runs are for different ranges of keys."""

    def __init__(self, facts: DayFacts, column: str) -> None:
        self.facts, self.runs = facts, map_runs(facts.files, [column])[column]

    def between(self, least: Array, most: Array) -> Iterator[Counts]:
        for run in self.runs:
            start, stop = run.keys.searchsorted(least), run.keys.searchsorted(most, "right")
            if start < stop:
                yield run.read(int(start), int(stop))

    def in_bins(self, tops: Array) -> Array:
        """The rows and the clicks of each bin, and last of the missing cells.

        A bin takes the keys up to its top, and the last top is the greatest key.
        """
        totals = np.zeros((2, len(tops) + 1), np.int64)
        for run in self.runs:
            counts, edges = run.read(0, len(run.keys)), run.keys.searchsorted(tops, "right")
            for total, figures in zip(totals, (counts.rows, counts.clicks), strict=True):
                sums = np.concatenate([[0], np.cumsum(figures, dtype=np.int64)])
                total[:-1] += np.diff(sums[edges], prepend=0)
        totals[:, -1] = self._totals() - totals.sum(axis=1)
        return totals

    def of_values(self, keys: Array) -> Array:
        """The rows and clicks of each key, then of all others, and last of the missing cells."""
        totals = np.zeros((2, len(keys) + 2), np.int64)
        for run in self.runs:
            places = np.minimum(run.keys.searchsorted(keys), len(run.keys) - 1)
            found = np.flatnonzero(run.keys[places] == keys)
            totals[:, found] += _figures_at(run, places[found])
            totals[:, -2] += _run_totals(run)
        totals[:, -1] = self._totals() - totals[:, -2]
        totals[:, -2] -= totals[:, :-2].sum(axis=1)
        return totals

    def _totals(self) -> Array:
        return np.array([self.facts.rows, self.facts.clicks or 0])


def _figures_at(run: StoredRun, places: Array) -> Array:
    figures = np.stack([run.small_rows[places], run.small_clicks[places]]).astype(np.int64)
    is_large = np.isin(places, run.large_places)
    large = run.large_places.searchsorted(places[is_large])
    figures[:, is_large] = run.large_rows[large], run.large_clicks[large]
    return figures


def _run_totals(run: StoredRun) -> list[int]:
    pairs = (run.small_rows, run.large_rows), (run.small_clicks, run.large_clicks)
    return [
        int(small.sum(dtype=np.int64) - small[run.large_places].sum(dtype=np.int64) + large.sum())
        for small, large in pairs
    ]


class Novelty:
    """For each day, the rows and the values that no earlier day has."""

    def __init__(self, days: Sequence[DayColumn]) -> None:
        self._days = days
        self.new_rows, self.new_values = [0] * len(days), [0] * len(days)

    def watch(self, ranges: Iterable[Counts]) -> Iterator[Counts]:
        for counts in ranges:
            unseen = np.ones(len(counts), np.bool_)
            for index, day in enumerate(self._days if len(self._days) > 1 else []):
                for own in day.between(counts.keys[0], counts.keys[-1]):
                    places = counts.keys.searchsorted(own.keys)
                    is_new = unseen[places]
                    self.new_rows[index] += int(own.rows[is_new].sum(dtype=np.int64))
                    self.new_values[index] += int(np.count_nonzero(is_new))
                    unseen[places] = False
            yield counts
