"""A global shuffle in bounded memory: an external sort of the rows by where they go.

Each prepared file becomes a run, sorted by place. Runs are merged FAN_IN at a time until one task
can read its stretch of places from all that remain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.prepared.row_matrix import with_memory_order
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint

FAN_IN = 128
"""Reading from all of the full set's thousands of files would take 100 million tiny reads."""
SPAN_ROWS = 200_000


@dataclass(frozen=True)
class Chunk:
    """Holds those rows of a run whose places are from `low` to below `high`."""

    path: Path
    low: int
    high: int


@dataclass(frozen=True)
class Run:
    chunks: list[Chunk]
    rows: int


def write_chunk(path: Path, rows: Array, places: Array) -> FileFingerprint:
    order = np.argsort(places)
    ordered = with_memory_order(rows, by_column=False).take(order, axis=0)
    return write_arrays(path, [("rows", [places[order], ordered.ravel()])])


def merge_chunk(sources: Sequence[Path], chunk: Chunk, width: int) -> FileFingerprint:
    places, rows = zip(*_between(sources, chunk.low, chunk.high, width), strict=True)
    return write_chunk(chunk.path, np.concatenate(rows), np.concatenate(places))


def gather(sources: Sequence[Path], low: int, high: int, width: int) -> Array:
    """The rows of these places, in order."""
    gathered = np.empty((high - low, width), np.uint32)
    for places, rows in _between(sources, low, high, width):
        gathered[places - low] = rows
    return gathered


def sources_of(runs: Sequence[Run], low: int, high: int) -> list[Path]:
    found = []
    for run in runs:
        # Chunks are of equal width, give or take one.
        count, total = len(run.chunks), run.chunks[-1].high
        near = run.chunks[max(0, low * count // total - 1) : high * count // total + 1]
        found += [chunk.path for chunk in near if chunk.low < high and low < chunk.high]
    return found


def plan_merges(runs: Sequence[Run], folder: Path) -> list[tuple[Run, Sequence[Run]]]:
    """The next level's runs, each with those that it is made of."""
    total, merges = runs[0].chunks[-1].high, []
    for first in range(0, len(runs), FAN_IN):
        group = runs[first : first + FAN_IN]
        rows = sum(run.rows for run in group)
        count = -(-rows // SPAN_ROWS)
        edges = pairwise(total * index // count for index in range(count + 1))
        chunks = [Chunk(folder / f"{first}-{low}.rows", low, high) for low, high in edges]
        merges.append((Run(chunks, rows), group))
    return merges


def _between(
    sources: Sequence[Path], low: int, high: int, width: int
) -> Iterator[tuple[Array, Array]]:
    for path in sources:
        [(places, words)] = map_arrays(path, ["rows"])["rows"]
        start, stop = places.searchsorted((low, high))
        yield places[start:stop], words.reshape(-1, width)[start:stop]
