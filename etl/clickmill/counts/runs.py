"""This module stores sorted runs of counts in files, and merges them in bounded memory.

A *run* is a column's counts in ascending order of their keys, as in an external merge sort. Runs
are memory-mapped, and a merge reads one range of keys from all of them at a time.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickmill.arrays import KEY_SPACE, Array, ArrowArray, Counts, SeenCounts, sorted_distinct
from clickmill.backends import host
from clickmill.schema import CROSS_PRODUCTS_GROUP
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.arrow import buffers_to_arrow, compact_buffers, take_texts, text_buffers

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
    text_offsets: Array | None = None
    """With `text_bytes`, this holds the text of each key. Other runs store neither."""
    text_bytes: Array | None = None

    @classmethod
    def from_counts(cls, counts: Counts) -> "StoredRun":
        """Returns the stored form of the counts."""
        large = np.flatnonzero(counts.rows > MAX_SMALL_COUNT)
        text_offsets, text_bytes = None, None
        if counts.texts is not None:
            text_offsets, text_bytes = compact_buffers(counts.texts)
        return cls(
            keys=counts.keys,
            small_rows=counts.rows.astype(np.uint8),
            small_clicks=counts.clicks.astype(np.uint8),
            large_indices=large,
            large_rows=counts.rows[large],
            large_clicks=counts.clicks[large],
            text_offsets=text_offsets,
            text_bytes=text_bytes,
        )

    @property
    def texts(self) -> ArrowArray | None:
        """Returns the text of each key, or None if the keys are the values themselves."""
        if self.text_offsets is None or self.text_bytes is None:
            return None
        return buffers_to_arrow(self.text_offsets, self.text_bytes)

    def counts_at(self, positions: Array) -> Array:
        """Returns the rows and the clicks at these positions, without reading the whole run."""
        counts = np.stack([self.small_rows[positions], self.small_clicks[positions]])
        counts = counts.astype(np.int64)
        if len(self.large_indices):
            large = self.large_indices.searchsorted(positions)
            is_large = self.large_indices.take(large, mode="clip") == positions
            large = large[is_large]
            counts[:, is_large] = self.large_rows[large], self.large_clicks[large]
        return counts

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
        texts = self.texts
        if texts is not None:
            texts = texts[start:stop]
        return Counts(self.keys[start:stop], rows, clicks, texts=texts)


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


def group_name(column: str) -> str:
    """Returns the name under which files store a column. No suffix can make it another's name."""
    if column.isidentifier() and column != CROSS_PRODUCTS_GROUP:
        return column
    return json.dumps(column)


def run_groups(column: str, counts: Counts) -> Iterator[tuple[str, Sequence[Array]]]:
    """Yields the named groups of arrays with which `write_arrays` stores the counts as one run."""
    column = group_name(column)
    yield column, [array for array in StoredRun.from_counts(counts) if array is not None]
    if isinstance(counts, SeenCounts):
        smallest_dtype = np.min_scalar_type(int(counts.first_rows.max(initial=0)))
        yield column + FIRST_ROWS_SUFFIX, [counts.first_rows.astype(smallest_dtype)]


def map_runs(paths: Iterable[Path], columns: Sequence[str]) -> dict[str, list[StoredRun]]:
    """Memory-maps the files, and returns all runs that they hold for each of the columns."""
    runs: dict[str, list[StoredRun]] = {column: [] for column in columns}
    column_of = {group_name(column): column for column in columns}
    for path in paths:
        for name, groups in map_arrays(path, column_of).items():
            runs[column_of[name]] += [StoredRun(*arrays) for arrays in groups]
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
            yield _merge(tables)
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


def _merge(tables: Sequence[Counts]) -> Counts:
    """Merges sorted counts, whichever kind of key they have."""
    if tables[0].texts is None and tables[0].keys.dtype == np.uint32:
        return host().merge_counts(tables)
    joined = concatenate_counts(tables)
    if joined.texts is None:
        order = joined.keys.argsort(kind="stable")  # This sort gains from the sorted stretches.
        starts = np.flatnonzero(np.diff(joined.keys[order], prepend=-np.inf))
        rows, clicks = (
            np.add.reduceat(sums[order], starts) for sums in (joined.rows, joined.clicks)
        )
        return Counts(joined.keys[order[starts]], rows, clicks)
    order, ranks = host().sort_texts(joined.keys, text_buffers(joined.texts))
    rows, clicks = (
        host().sum_by_rank(ranks, sums, len(order)) for sums in (joined.rows, joined.clicks)
    )
    return Counts(
        host().take_indices(joined.keys, order), rows, clicks, texts=take_texts(joined.texts, order)
    )


def concatenate_counts(tables: Sequence[Counts]) -> Counts:
    """Returns the entries of all tables one after another, with their counts as int64."""
    has_texts = tables[0].texts is not None
    return Counts(
        np.concatenate([table.keys for table in tables]),
        np.concatenate([table.rows for table in tables], dtype=np.int64),
        np.concatenate([table.clicks for table in tables], dtype=np.int64),
        texts=pa.concat_arrays([table.texts for table in tables]) if has_texts else None,
    )


def select_counts(counts: Counts, is_selected: Array) -> Counts:
    """Returns `counts[is_selected]` for counts with texts, and is faster."""
    rows = np.flatnonzero(is_selected)
    if len(rows) == len(counts):
        return counts
    texts = take_texts(counts.texts, rows)
    return Counts(counts.keys[rows], counts.rows[rows], counts.clicks[rows], texts=texts)


def with_batch_size(batches: Iterable[Counts], size: int) -> Iterator[Counts]:
    """Yields the same entries in batches of `size`, so that a file of them is always the same."""
    pending: list[Counts] = []
    for counts in batches:
        pending.append(counts)
        if sum(map(len, pending)) >= size:
            joined = concatenate_counts(pending)
            whole = len(joined) // size * size
            yield from (joined[start : start + size] for start in range(0, whole, size))
            pending = [joined[whole:]]
    if sum(map(len, pending)):
        yield concatenate_counts(pending)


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
    if key == 0:  # The whole range of keys also stands for all floats, including negative ones.
        return 0
    if key == KEY_SPACE:
        return len(run.keys)
    # With a key of any other type than uint32, NumPy would convert the whole run.
    return int(run.keys.searchsorted(np.uint32(key)))
