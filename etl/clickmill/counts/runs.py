"""This module stores sorted runs of counts in files, and merges them in bounded memory.

A *run* is a column's counts in ascending order of their keys, as in an external merge sort. Runs
are memory-mapped, and a merge reads one range of keys from all of them at a time.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.arrays import KEY_SPACE, Array, Counts, SeenCounts, sorted_distinct
from clickmill.backends import host
from clickmill.storage.array_file import map_arrays, write_arrays

FIRST_ROWS_SUFFIX = " first rows"
"""A file stores a column's first-row indices under the column's name plus this suffix."""
MAX_SMALL_COUNT = 255
"""A count up to this is stored in one byte."""
MERGE_ENTRIES = 1 << 17
"""The number of entries that are merged at a time. They are few enough to sort in the CPU cache."""
MIN_ENTRIES_PER_RUN = 1 << 10
"""With many runs, a batch grows to this many for each. Less costs more to slice than to merge."""
MAX_MERGE_ENTRIES = 1 << 20
"""A batch never aims at more entries than this, which bounds the memory of a merge."""


class StoredRun(NamedTuple):
    """A run as it is stored. The order of the fields is a stored format.

    Most values are rare, so each count takes one byte. The few entries with larger counts are
    listed separately, and their bytes are ignored.
    """

    keys: Array
    small_rows: Array
    small_clicks: Array
    large_indices: Array
    """The ascending indices of the entries that have more than `MAX_SMALL_COUNT` rows."""
    large_rows: Array
    large_clicks: Array

    @classmethod
    def from_counts(cls, counts: Counts) -> "StoredRun":
        """Returns the stored form of the counts."""
        large = np.flatnonzero(counts.rows > MAX_SMALL_COUNT)
        return cls(
            keys=counts.keys,
            small_rows=counts.rows.astype(np.uint8),
            small_clicks=counts.clicks.astype(np.uint8),
            large_indices=large,
            large_rows=counts.rows[large],
            large_clicks=counts.clicks[large],
        )

    def rows(self) -> Array:
        """Returns the rows of each key of a part's run. A part has fewer than 2^32 rows."""
        rows = self.small_rows.astype(np.uint32)
        rows[self.large_indices] = self.large_rows
        return rows

    def read(self, start: int, stop: int) -> Counts:
        """Returns the entries from `start` to `stop`. Their counts stay uint8 if all are small."""
        rows = self.small_rows[start:stop]
        clicks = self.small_clicks[start:stop]
        large_start, large_stop = self.large_indices.searchsorted((start, stop))
        if large_start < large_stop:
            rows = rows.astype(np.int64)
            clicks = clicks.astype(np.int64)
            indices = self.large_indices[large_start:large_stop] - start
            rows[indices] = self.large_rows[large_start:large_stop]
            clicks[indices] = self.large_clicks[large_start:large_stop]
        return Counts(self.keys[start:stop], rows, clicks)


class SeenRun(NamedTuple):
    """A stored run that also records the first row that has each key."""

    run: StoredRun
    first_rows: Array
    row_offset: int
    """This is added to `first_rows`, so that all runs of a merge count rows from the same one."""

    @property
    def keys(self) -> Array:
        """Returns the run's keys."""
        return self.run.keys

    def read(self, start: int, stop: int) -> SeenCounts:
        """Returns the entries from `start` to `stop`, with the offset added to their first rows."""
        counts = self.run.read(start, stop)
        first_rows = self.first_rows[start:stop].astype(np.int64) + self.row_offset
        return SeenCounts(counts.keys, counts.rows, counts.clicks, first_rows)


Run = StoredRun | SeenRun


def run_groups(column: str, counts: Counts) -> Iterator[tuple[str, Sequence[Array]]]:
    """Yields the named groups of arrays with which `write_arrays` stores the counts as one run."""
    yield column, StoredRun.from_counts(counts)
    if isinstance(counts, SeenCounts):
        smallest_dtype = np.min_scalar_type(int(counts.first_rows.max(initial=0)))
        yield column + FIRST_ROWS_SUFFIX, [counts.first_rows.astype(smallest_dtype)]


def map_runs(paths: Iterable[Path], columns: Sequence[str]) -> dict[str, list[StoredRun]]:
    """Memory-maps the files, and returns all runs that they hold for each of the columns."""
    runs: dict[str, list[StoredRun]] = {column: [] for column in columns}
    for path in paths:
        for column, groups in map_arrays(path, columns).items():
            runs[column] += [StoredRun(*arrays) for arrays in groups]
    return runs


def map_seen_runs(
    paths: Sequence[Path], row_offsets: Sequence[int], columns: Sequence[str]
) -> dict[str, list[SeenRun]]:
    """Returns the runs as `map_runs` does, with their first rows, which the files must record.

    `row_offsets` holds, for each file, the number of rows that come before those that it counts.
    """
    runs: dict[str, list[SeenRun]] = {column: [] for column in columns}
    for path, row_offset in zip(paths, row_offsets, strict=True):
        groups = map_arrays(path, [*columns, *(column + FIRST_ROWS_SUFFIX for column in columns)])
        for column in columns:
            for arrays, [first_rows] in zip(
                groups[column], groups[column + FIRST_ROWS_SUFFIX], strict=True
            ):
                runs[column].append(SeenRun(StoredRun(*arrays), first_rows, row_offset))
    return runs


def column_counts(paths: Iterable[Path], column: str) -> Iterator[Counts]:
    """Returns one column's total counts over these files, in batches of ascending keys."""
    return merge_runs(map_runs(paths, [column])[column])


def merge_runs(runs: Sequence[Run], low: int = 0, high: int = KEY_SPACE) -> Iterator[Counts]:
    """Yields the total counts of the keys from `low` to below `high`, in ascending batches.

    No batch is empty, and no key is in two batches.
    """
    if not runs:
        return
    spans = [(_index_of(run, low), _index_of(run, high)) for run in runs]
    boundaries = _batch_boundaries(runs, spans)
    batches: list[list[tuple[Run, int, int]]] = [[] for _ in range(len(boundaries) + 1)]
    for run, (span_start, span_stop) in zip(runs, spans, strict=True):
        cuts = [span_start, *run.keys.searchsorted(boundaries).tolist(), span_stop]
        for batch, (start, stop) in zip(batches, pairwise(cuts), strict=True):
            if start < stop:
                batch.append((run, start, stop))
    for batch in batches:
        tables = [run.read(start, stop) for run, start, stop in batch]
        if len(tables) > 1:
            yield host().merge_counts(tables)
        elif tables:  # A single run has nothing to merge.
            [table] = tables
            yield replace(
                table, rows=table.rows.astype(np.int64), clicks=table.clicks.astype(np.int64)
            )


def merge_unsorted(
    batches: Iterable[Counts], scratch: Path, extra_runs: Sequence[Run] = ()
) -> Iterator[Counts]:
    """Yields total counts as `merge_runs` does, from batches whose keys may be unsorted or repeat.

    Each batch is sorted into a run in a temporary file under `scratch`. Those runs are then merged
    with `extra_runs`.
    """
    name = "column"

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        for batch in batches:
            yield from run_groups(name, host().merge_counts([batch]))

    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "runs")
        write_arrays(path, groups())
        has_first_rows = bool(
            map_arrays(path, [name + FIRST_ROWS_SUFFIX])[name + FIRST_ROWS_SUFFIX]
        )
        runs = map_seen_runs([path], [0], [name]) if has_first_rows else map_runs([path], [name])
        yield from merge_runs([*runs[name], *extra_runs])


def _batch_boundaries(runs: Sequence[Run], spans: Sequence[tuple[int, int]]) -> Array:
    """Returns the keys at which to cut these spans of the runs into batches of similar size.

    The cuts come from a sample of the keys, so the batches are even however the keys are spread.
    """
    batch_entries = min(max(MERGE_ENTRIES, MIN_ENTRIES_PER_RUN * len(runs)), MAX_MERGE_ENTRIES)
    if sum(stop - start for start, stop in spans) <= batch_entries:
        return np.empty(0, np.uint32)
    # A run has fewer than `stride` keys between two of its samples. So all runs together can make
    # a batch at most half as large again.
    stride = max(1, batch_entries // (2 * len(runs)))
    samples = [run.keys[start:stop:stride] for run, (start, stop) in zip(runs, spans, strict=True)]
    samples_per_batch = batch_entries // stride
    return sorted_distinct(np.sort(np.concatenate(samples))[samples_per_batch::samples_per_batch])


def _index_of(run: Run, key: int) -> int:
    """Returns the index of the run's first key that is not below `key`."""
    if key == KEY_SPACE:
        return len(run.keys)
    # With a key of any other type than uint32, NumPy would convert the whole run.
    return int(run.keys.searchsorted(np.uint32(key)))
