"""Sorted runs on disk, and their merging in bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.arrays import KEY_SPACE, Array, Counts, SeenCounts
from clickmill.backends import host
from clickmill.storage.array_file import map_arrays, write_arrays

FIRSTS = " first rows"
"""After a column's name, this names the arrays of its first rows."""
BYTE_LIMIT = 255
MERGE_ENTRIES = 1 << 18
"""Merged at a time: few enough to sort within the cache."""
MIN_ENTRIES_PER_RUN = 1 << 10
"""With many runs, shorter slices of each would cost more to take than to merge."""
MAX_MERGE_ENTRIES = 1 << 20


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


class SeenRun(NamedTuple):
    """A run that also tells where each key first stands."""

    run: StoredRun
    firsts: Array
    start: int
    """The row that `firsts` count from."""

    @property
    def keys(self) -> Array:
        return self.run.keys

    def read(self, start: int, stop: int) -> SeenCounts:
        firsts = self.firsts[start:stop].astype(np.int64) + self.start
        return SeenCounts(**vars(self.run.read(start, stop)), firsts=firsts)


Run = StoredRun | SeenRun


def run_groups(column: str, counts: Counts) -> Iterator[tuple[str, Sequence[Array]]]:
    """A run, as `write_arrays` takes it."""
    yield column, StoredRun.of(counts)
    if isinstance(counts, SeenCounts):
        narrow = np.min_scalar_type(int(counts.firsts.max(initial=0)))
        yield column + FIRSTS, [counts.firsts.astype(narrow)]


def map_seen_runs(
    paths: Sequence[Path], starts: Sequence[int], columns: Sequence[str]
) -> dict[str, list[SeenRun]]:
    """`starts` has the row that each file's first rows count from."""
    runs: dict[str, list[SeenRun]] = {column: [] for column in columns}
    for path, start in zip(paths, starts, strict=True):
        groups = map_arrays(path, [*columns, *(column + FIRSTS for column in columns)])
        for column in columns:
            for arrays, [firsts] in zip(groups[column], groups[column + FIRSTS], strict=True):
                runs[column].append(SeenRun(StoredRun(*arrays), firsts, start))
    return runs


def map_runs(paths: Iterable[Path], columns: Sequence[str]) -> dict[str, list[StoredRun]]:
    runs: dict[str, list[StoredRun]] = {column: [] for column in columns}
    for path in paths:
        for column, groups in map_arrays(path, columns).items():
            runs[column] += [StoredRun(*arrays) for arrays in groups]
    return runs


def column_counts(paths: Iterable[Path], column: str) -> Iterator[Counts]:
    return merge_runs(map_runs(paths, [column])[column])


def merge_runs(runs: Sequence[Run], low: int = 0, high: int = KEY_SPACE) -> Iterator[Counts]:
    """The sum of the runs for keys from `low` to below `high`, one key range after another."""
    if not runs:
        return
    entries = min(max(MERGE_ENTRIES, MIN_ENTRIES_PER_RUN * len(runs)), MAX_MERGE_ENTRIES)
    # Ranges come from a sample of the keys, so they are even however the keys are spread.
    # Between two of its samples, a run hides fewer than `stride` keys.
    stride = max(1, entries // (2 * len(runs)))
    spans = [(_place(run, low), _place(run, high)) for run in runs]
    samples = [run.keys[start:stop:stride] for run, (start, stop) in zip(runs, spans, strict=True)]
    step = entries // stride
    bounds = np.unique(np.sort(np.concatenate(samples))[step::step])
    slices: list[list[tuple[Run, int, int]]] = [[] for _ in range(len(bounds) + 1)]
    for run, (start, stop) in zip(runs, spans, strict=True):
        cuts = [start, *run.keys.searchsorted(bounds).tolist(), stop]
        for index, (first, last) in enumerate(pairwise(cuts)):
            if first < last:
                slices[index].append((run, first, last))
    for pieces in filter(None, slices):
        yield _merged([run.read(first, last) for run, first, last in pieces])


def regrouped(
    ranges: Iterable[Counts], scratch: Path, also: Sequence[Run] = ()
) -> Iterator[Counts]:
    """`merge_runs`, for ranges whose keys are in any order and may repeat."""
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path, name = Path(folder, "runs"), "column"
        write_arrays(
            path, (group for each in ranges for group in run_groups(name, _merged([each])))
        )
        are_seen = map_arrays(path, [name + FIRSTS])[name + FIRSTS]
        runs = map_seen_runs([path], [0], [name]) if are_seen else map_runs([path], [name])
        yield from merge_runs([*runs[name], *also])


def _merged(pieces: Sequence[Counts]) -> Counts:
    merged = host().merge_counts(pieces)
    if not (seen := [piece for piece in pieces if isinstance(piece, SeenCounts)]):
        return merged
    firsts = np.full(len(merged), np.iinfo(np.int64).max)
    for piece in seen:
        np.minimum.at(firsts, merged.keys.searchsorted(piece.keys), piece.firsts)
    return SeenCounts(**vars(merged), firsts=firsts)


def _place(run: Run, key: int) -> int:
    # With a key of any other type, NumPy would convert the whole run.
    return len(run.keys) if key == KEY_SPACE else int(run.keys.searchsorted(np.uint32(key)))
