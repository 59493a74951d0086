"""This module compares the contenders' outputs.

A speedup is only meaningful if both programs did the same work.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measure import inertia, usable_cores

DENSE = [f"I{n}" for n in range(1, 14)]
MAX_THREADS = 16
"""This limits memory use, because each thread holds a whole column from each of two outputs."""


def difference(
    found: Path, expected: Path, *, tolerance: float = 0, is_ordered: bool = True
) -> str | None:
    """Describes the first difference between two folders of Parquet files, or returns None.

    It does not matter how the rows are split into files. `tolerance` is absolute. If `is_ordered`
    is false, each column is sorted before it is compared.
    """
    ours, theirs = _files(found), _files(expected)
    if not ours or not theirs:
        return "there are no files to compare"
    names = pq.read_schema(theirs[0]).names
    if (other := pq.read_schema(ours[0]).names) != names:
        return f"the columns are {', '.join(other)}"

    def compare(name: str) -> str | None:
        first, second = _column(ours, name), _column(theirs, name)
        if len(first) != len(second):
            return f"there are {len(first):,} rows instead of {len(second):,}"
        if not is_ordered:
            first, second = np.sort(first), np.sort(second)
        if np.array_equal(first, second):
            return None
        wrong = np.flatnonzero(~(np.abs(first - second) <= tolerance))
        if not len(wrong):
            return None
        row = wrong[0]
        example = f"row {row:,} has {first[row]} instead of {second[row]}"
        return f"column {name} differs in {len(wrong):,} of its rows, and {example}"

    with ThreadPoolExecutor(min(MAX_THREADS, usable_cores())) as threads:
        return next(filter(None, threads.map(compare, names)), None)


def inertias(folder: Path, fits: Sequence[Sequence[Sequence[float]]]) -> list[float]:
    """Returns the inertia of each set of centers over all rows, computed the same way for each."""

    def of_file(path: Path) -> list[float]:
        rows = np.column_stack([_column([path], name) for name in DENSE])
        return [inertia(rows, np.array(centers)) for centers in fits]

    with ThreadPoolExecutor(min(MAX_THREADS, usable_cores())) as threads:
        return list(map(sum, zip(*threads.map(of_file, _files(folder)), strict=True)))


def _files(folder: Path) -> list[Path]:
    """Returns the Parquet files in numeric order, even if their numbers have no leading zeros."""
    return sorted(folder.glob("*.parquet"), key=lambda path: (len(path.name), path.name))


def _column(files: Sequence[Path], name: str) -> np.ndarray:
    pieces = []
    for path in files:
        with pq.ParquetFile(path) as file:
            pieces.append(file.read([name], use_threads=False)[name].to_numpy())
    return np.concatenate(pieces)
