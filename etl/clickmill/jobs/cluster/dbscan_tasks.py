"""What workers run for DBSCAN. The sample and the core points travel as scratch files."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend
from clickmill.backends.tiles import TILE_ROWS, KdTree
from clickmill.clustering import dbscan
from clickmill.clustering.lloyd import check_usable
from clickmill.jobs.cluster.observations import note_file
from clickmill.jobs.cluster.parquet import read_columns
from clickmill.prepared.table import RowFile
from clickmill.runtime.tasks import report_progress
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.workspace.journal import TaskResult


def sample_rows(
    files: Sequence[RowFile], columns: Sequence[str], numbers: Array, path: Path
) -> TaskResult:
    """The rows with these rising numbers. All the others are checked on the way."""
    found = [np.empty((0, len(columns)), np.float32)]
    for file in files:
        for first_row, cells in read_columns(file, columns):
            check_usable(np.array([np.abs(each).max() for each in cells]), columns)
            edges = numbers.searchsorted([first_row, first_row + len(cells[0])])
            wanted = numbers[slice(*edges)] - first_row
            found.append(np.stack([each[wanted] for each in cells], axis=1))
    return TaskResult({path: write_arrays(path, [("rows", [np.concatenate(found).ravel()])])})


def fit_cores(
    samples: Sequence[Path],
    columns: int,
    eps: float | None,
    min_samples: int,
    path: Path,
    with_cuml: bool,
) -> TaskResult:
    rows = np.concatenate([map_arrays(each, ["rows"])["rows"][0][0] for each in samples])
    group: dbscan.Grouper = dbscan.group_on_cpu
    if with_cuml:
        from clickmill.backends.gpu import cuml_dbscan
        from clickmill.backends.gpu.backend import GpuBackend

        gpu = backend()
        assert isinstance(gpu, GpuBackend)
        group = partial(cuml_dbscan.group, gpu.budget.limit)
    cores = dbscan.fit(rows.reshape(-1, columns), eps, min_samples, group)
    tree = [("tree", [each.ravel() for each in vars(cores.tree).values()])] if cores.tree else []
    file_fingerprint = write_arrays(path, [("clusters", [cores.clusters]), *tree])
    return TaskResult({path: file_fingerprint}, asdict(cores.summary))


def label_file(
    fit: Path,
    summary: dbscan.DbscanSummary,
    file: RowFile,
    columns: Sequence[str],
    path: Path | None,
) -> TaskResult:
    """Its details are the file's tally, each cluster's column sums, and the columns' squares."""
    cores = _open_cores(fit, summary, len(columns))
    sums, squares = np.zeros((summary.clusters + 1, len(columns))), np.zeros(len(columns))

    def pieces() -> Iterator[Array]:
        for first_row, cells in read_columns(file, columns):
            labels = cores.label(np.stack(cells, axis=1))
            for at, column in enumerate(cells):
                sums[:, at] += np.roll(np.bincount(labels + 1, column, len(sums)), -1)
                squares[at] += np.square(column, dtype=np.float64).sum()
            done = first_row - file.first_row + len(labels)
            report_progress(done, done / file.rows)
            yield labels

    tally, file_fingerprint = note_file(file, pieces(), path)
    details = [tally, sums[tally[0]].tolist(), squares.tolist()]
    return TaskResult({path: file_fingerprint} if path and file_fingerprint else {}, details)


def label_rows(fit: Path, summary: dbscan.DbscanSummary, rows: Array) -> Array:
    return _open_cores(fit, summary, rows.shape[1]).label(rows)


def _open_cores(path: Path, summary: dbscan.DbscanSummary, columns: int) -> dbscan.CorePoints:
    stored, tree = map_arrays(path, ["clusters", "tree"]), None
    for rows, lows, highs, first_children in stored["tree"]:
        boxes = (each.reshape(-1, columns, TILE_ROWS) for each in (lows, highs))
        tree = KdTree(rows.reshape(-1, columns), next(boxes), next(boxes), first_children)
    return dbscan.CorePoints(summary, tree, stored["clusters"][0][0])
