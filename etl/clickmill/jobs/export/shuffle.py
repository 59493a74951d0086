"""Shuffles rows in bounded memory, with an external sort by their shuffled output positions.

Each prepared file becomes a sorted run. Runs are merged FAN_IN at a time, until so few remain that
one task can read its span of positions from all of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.prepared.row_matrix import Rows, concatenate_rows, with_memory_order
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.arrow import bytes_to_table, table_to_bytes
from clickmill.storage.files import FileFingerprint

FAN_IN = 128
"""A task reads from at most this many runs.

If every task read from all of the full data set's thousands of files, they would make 100 million
tiny reads.
"""
SPAN_ROWS = 200_000
"""A task merges or gathers about this many rows."""


@dataclass(frozen=True)
class RunChunk:
    """A file with those rows of a run whose positions are from `start` up to `stop`."""

    path: Path
    start: int
    stop: int


@dataclass(frozen=True)
class SortedRun:
    """Some of the rows, sorted by position, in chunks that together cover all positions."""

    chunks: list[RunChunk]
    rows: int


def write_chunk(path: Path, rows: Rows, positions: Array) -> FileFingerprint:
    """Sorts the rows by their positions, and writes both to a file."""
    order = np.argsort(positions)
    if isinstance(rows, pa.Table):
        sorted_table = rows.take(order).combine_chunks()
        return write_arrays(path, [("rows", [positions[order], table_to_bytes(sorted_table)])])
    sorted_rows = with_memory_order(rows, by_column=False).take(order, axis=0)
    return write_arrays(path, [("rows", [positions[order], sorted_rows.ravel()])])


def merge_chunk(input_paths: Sequence[Path], chunk: RunChunk, row_words: int) -> FileFingerprint:
    """Writes one chunk of a merged run, from the input files' rows in its range of positions."""
    slices = _read_slices(input_paths, chunk.start, chunk.stop, row_words)
    positions, rows = zip(*slices, strict=True)
    return write_chunk(chunk.path, concatenate_rows(rows), np.concatenate(positions))


def gather(paths: Sequence[Path], start: int, stop: int, row_words: int) -> Rows:
    """Returns the rows at the positions from `start` up to `stop`, in that order."""
    slices = list(_read_slices(paths, start, stop, row_words))
    if isinstance(slices[0][1], pa.Table):
        all_positions, tables = zip(*slices, strict=True)
        return concatenate_rows(tables).take(np.argsort(np.concatenate(all_positions)))
    gathered = np.empty((stop - start, row_words), np.uint32)
    for positions, rows in slices:
        gathered[positions - start] = rows
    return gathered


def overlapping_chunks(runs: Sequence[SortedRun], start: int, stop: int) -> list[Path]:
    """Returns the paths of the chunks that cover any position from `start` up to `stop`."""
    paths = []
    for run in runs:
        # A run's chunks cover equally many positions, give or take one, so only those near the
        # proportional index need to be tested.
        chunk_count = len(run.chunks)
        position_count = run.chunks[-1].stop
        first = max(0, start * chunk_count // position_count - 1)
        last = stop * chunk_count // position_count
        candidates = run.chunks[first : last + 1]
        paths += [chunk.path for chunk in candidates if chunk.start < stop and start < chunk.stop]
    return paths


def plan_merges(
    runs: Sequence[SortedRun], folder: Path
) -> list[tuple[SortedRun, Sequence[SortedRun]]]:
    """Returns each run of the next level, together with the runs that are merged into it."""
    position_count = runs[0].chunks[-1].stop
    merges = []
    for first in range(0, len(runs), FAN_IN):
        inputs = runs[first : first + FAN_IN]
        rows = sum(run.rows for run in inputs)
        chunk_count = math.ceil(rows / SPAN_ROWS)
        edges = [position_count * index // chunk_count for index in range(chunk_count + 1)]
        chunks = [
            RunChunk(folder / f"{first}-{start}.rows", start, stop)
            for start, stop in pairwise(edges)
        ]
        merges.append((SortedRun(chunks, rows), inputs))
    return merges


def _read_slices(
    paths: Sequence[Path], start: int, stop: int, row_words: int
) -> Iterator[tuple[Array, Rows]]:
    """Yields, for each file, its positions from `start` up to `stop` and their rows."""
    for path in paths:
        [(positions, words)] = map_arrays(path, ["rows"])["rows"]
        first, end = positions.searchsorted((start, stop))
        rows = bytes_to_table(words) if words.dtype == np.uint8 else words.reshape(-1, row_words)
        yield positions[first:end], rows[first:end]
