"""This module stores the vectors of `--init-embeddings` in a run's folder, table by table."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.graphs.lists import array_writer, map_array

CHUNK_ROWS = 1 << 16


def write_given_rows(
    run_folder: Path, table: int, rows: Array, width: int, batches: Iterable[Array]
) -> None:
    """Stores the vectors that rows of a table are to start from. Those of the row -1 are dropped.

    If a row has several vectors, it gets the first.
    """
    rows_file, vectors_file = _files(run_folder, table)
    with array_writer(vectors_file, np.float32, width) as append:
        start = 0
        for batch in batches:
            append(batch[rows[start : start + len(batch)] >= 0])
            start += len(batch)
    np.save(rows_file, np.unique(rows[rows >= 0], return_index=True))


def given_rows(
    run_folder: Path, table: int, start: int, stop: int
) -> Iterator[tuple[Array, Array]]:
    """Yields the given rows from `start` up to `stop`, counted from `start`, with their vectors.

    The vectors may be shorter than the rows.
    """
    rows_file, vectors_file = _files(run_folder, table)
    if rows_file.exists():
        (rows, positions), vectors = map_array(rows_file), map_array(vectors_file)
        first, last = rows.searchsorted([start, stop]).tolist()
        for position in range(first, last, CHUNK_ROWS):
            chunk = slice(position, min(position + CHUNK_ROWS, last))
            yield rows[chunk] - start, vectors[positions[chunk]]


def _files(run_folder: Path, table: int) -> tuple[Path, Path]:
    return run_folder / f"given-{table}-rows.npy", run_folder / f"given-{table}-vectors.npy"
