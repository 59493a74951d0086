"""Sorted runs on disk, and their merging in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.backends import backend
from clickmill.schema import KEY_SPACE, Array, Counts
from clickmill.storage.arrays import map_arrays

BYTE_LIMIT = 255
MERGE_ENTRIES = 1 << 18
"""Merged at a time: few enough to sort within the cache."""
LEAST_ENTRIES_PER_RUN = 1 << 10
"""With many runs, shorter slices of each would cost more to take than to merge."""
MOST_MERGE_ENTRIES = 1 << 20


class StoredRun(NamedTuple):
    """Most values are rare, so a count takes one byte, and the few larger ones are kept apart."""

    keys: Array
    small_rows: Array
    small_clicks: Array
    large_places: Array
    large_rows: Array
    large_clicks: Array

    @classmethod
    def of(cls, counts: Counts) -> "StoredRun":
        large = np.flatnonzero(counts.rows > BYTE_LIMIT)
        small = counts.rows.astype(np.uint8), counts.clicks.astype(np.uint8)
        return cls(counts.keys, *small, large, counts.rows[large], counts.clicks[large])

    def read(self, start: int, stop: int) -> Counts:
        rows, clicks = self.small_rows[start:stop], self.small_clicks[start:stop]
        first, last = self.large_places.searchsorted((start, stop))
        if first < last:
            rows, clicks = rows.astype(np.int64), clicks.astype(np.int64)
            places = self.large_places[first:last] - start
            rows[places], clicks[places] = (
                self.large_rows[first:last],
                self.large_clicks[first:last],
            )
        return Counts(self.keys[start:stop], rows, clicks)


def map_runs(paths: Iterable[Path], columns: Sequence[str]) -> dict[str, list[StoredRun]]:
    runs: dict[str, list[StoredRun]] = {column: [] for column in columns}
    for path in paths:
        for column, groups in map_arrays(path, columns).items():
            runs[column] += [StoredRun(*arrays) for arrays in groups]
    return runs


def column_counts(paths: Iterable[Path], column: str) -> Iterator[Counts]:
    return merge_runs(map_runs(paths, [column])[column])


def merge_runs(runs: Sequence[StoredRun], low: int = 0, high: int = KEY_SPACE) -> Iterator[Counts]:
    """The sum of the runs for keys from `low` to below `high`, one key range after another."""
    if not runs:
        return
    entries = min(max(MERGE_ENTRIES, LEAST_ENTRIES_PER_RUN * len(runs)), MOST_MERGE_ENTRIES)
    # Ranges come from a sample of the keys, so they are even however the keys are spread.
    # Between two of its samples, a run hides fewer than `stride` keys.
    stride = max(1, entries // (2 * len(runs)))
    spans = [(_place(run, low), _place(run, high)) for run in runs]
    samples = [run.keys[start:stop:stride] for run, (start, stop) in zip(runs, spans, strict=True)]
    step = entries // stride
    bounds = np.unique(np.sort(np.concatenate(samples))[step::step])
    slices: list[list[tuple[StoredRun, int, int]]] = [[] for _ in range(len(bounds) + 1)]
    for run, (start, stop) in zip(runs, spans, strict=True):
        cuts = [start, *run.keys.searchsorted(bounds).tolist(), stop]
        for index, (first, last) in enumerate(pairwise(cuts)):
            if first < last:
                slices[index].append((run, first, last))
    for pieces in filter(None, slices):
        yield backend().merge_counts([run.read(first, last) for run, first, last in pieces])


def _place(run: StoredRun, key: int) -> int:
    # With a key of any other type, NumPy would convert the whole run.
    return len(run.keys) if key == KEY_SPACE else int(run.keys.searchsorted(np.uint32(key)))
