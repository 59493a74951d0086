"""The tasks of DBSCAN, which pass the sample and the fitted model on as scratch files."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.backends.tiles import TILE_ROWS, KdTree, Tiles, TreeGroups
from clickmill.clustering import dbscan
from clickmill.clustering.lloyd import check_usable
from clickmill.jobs.cluster.matching import Numbering
from clickmill.jobs.cluster.space_reader import SpaceReader
from clickmill.jobs.cluster.tallies import Tally, save_labels, saved_labels_path, tally_labels
from clickmill.prepared.table import TableFile
from clickmill.runtime.allocation import allocated_cores
from clickmill.runtime.tasks import report_progress
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint
from clickmill.transform.segments.model import write_cores
from clickmill.workspace.journal import TaskResult


@dataclass(frozen=True)
class StoredFit:
    """A DBSCAN fit whose model is in a scratch file, so that it is cheap to send."""

    path: Path
    summary: dbscan.DbscanSummary

    def open(self, column_count: int) -> dbscan.DbscanModel:
        """Memory-maps the model."""
        arrays = map_arrays(self.path, ["tree", "clusters", "sample"])
        [[rows, labels, slots]] = arrays["sample"]
        sample = dbscan.LabelledSample(rows.reshape(-1, column_count), labels, slots)
        if not arrays["tree"]:
            return dbscan.DbscanModel(self.summary, sample, None)
        [[lows, highs, first_children]] = arrays["tree"]
        shape = -1, column_count, TILE_ROWS
        tree = KdTree(lows.reshape(shape), highs.reshape(shape), first_children)
        cores = dbscan.CorePoints(tree, TreeGroups(*arrays["clusters"][0]))
        return dbscan.DbscanModel(self.summary, sample, cores)


@dataclass(frozen=True)
class FileSums:
    """What one file adds to the clusters' sizes and means, and to the columns' variances."""

    tally: Tally
    cluster_sums: list[list[float]]
    """For each cluster in the tally, the sum of each column."""
    square_sums: list[float]
    """For each column, the sum of its squared values."""

    def to_details(self) -> list[Any]:
        """Returns the sums as the task journal stores them."""
        return [self.tally.to_lists(), self.cluster_sums, self.square_sums]

    @classmethod
    def from_details(cls, details: list[Any]) -> Self:
        """Returns the sums that `to_details` stored."""
        tally, cluster_sums, square_sums = details
        return cls(Tally(*tally), cluster_sums, square_sums)


def sample_rows(
    files: Sequence[TableFile], reader: SpaceReader, indices: Array, path: Path
) -> TaskResult:
    """Writes the rows at these ascending indices of the table to `path`.

    It also checks that all the other rows of the files can be clustered.
    """
    columns = reader.space.coordinate_names
    samples = [np.empty((0, len(columns)), np.float32)]
    for file in files:
        for first_row, rows in reader.chunks(file):
            minima, maxima, means, _ = host().matrix(rows).profile
            check_usable(np.where(np.isnan(means), np.nan, np.maximum(-minima, maxima)), columns)
            start, stop = indices.searchsorted([first_row, first_row + len(rows)])
            samples.append(rows[indices[start:stop] - first_row])
    return TaskResult({path: write_arrays(path, [("rows", [np.concatenate(samples).ravel()])])})


def fit_sample(
    sample_paths: Sequence[Path],
    path: Path,
    *,
    column_count: int,
    eps: float | None,
    min_samples: int,
    use_cuml: bool,
    max_threads: int,
) -> TaskResult:
    """Runs DBSCAN on the sample, and writes the model to `path`.

    The details of the result are the fields of a `DbscanSummary`.
    """
    samples = [map_arrays(sample_path, ["rows"])["rows"][0][0] for sample_path in sample_paths]
    rows = np.concatenate(samples).reshape(-1, column_count)
    grouper = _cuml_grouper() if use_cuml else None
    model = dbscan.fit(rows, eps, min_samples, grouper, min(max_threads, allocated_cores()))
    # The tree comes first, so that its tiles start on cache lines when the file is mapped.
    parts: dict[str, object] = {}
    if model.cores:
        parts = {"tree": model.cores.tree, "clusters": model.cores.clusters}
    parts["sample"] = model.sample
    groups = [(name, map(np.ravel, vars(part).values())) for name, part in parts.items()]
    return TaskResult({path: write_arrays(path, groups)}, asdict(model.summary))


def label_file(
    fit: StoredFit,
    file: TableFile,
    reader: SpaceReader,
    numbering: Numbering,
    label_path: Path | None,
    scratch_folder: Path,
    max_threads: int,
) -> TaskResult:
    """Labels a file's rows into a scratch file, and as Parquet if there is a `label_path`.

    The details of the result are those of a `FileSums`.
    """
    columns = reader.space.coordinate_names
    model = fit.open(len(columns))
    threads = min(max_threads, allocated_cores())
    cluster_sums = np.zeros((fit.summary.clusters + 1, len(columns)))
    square_sums = np.zeros(len(columns))

    def label_chunks() -> Iterator[Array]:
        for first_row, rows in reader.chunks(file):
            labels = numbering.renumber(model.label(rows, threads))
            for index, column in enumerate(rows.T):
                # bincount takes no negative label, so noise is counted first and then moved last.
                sums = np.bincount(labels - dbscan.NOISE, column, len(cluster_sums))
                cluster_sums[:, index] += np.roll(sums, dbscan.NOISE)
                square_sums[index] += np.square(column, dtype=np.float64).sum()
            rows_done = first_row - file.first_row + len(labels)
            report_progress(rows_done, rows_done / file.rows)
            yield labels

    (tally, fingerprint), labels = tally_labels(file, label_chunks(), label_path)
    file_sums = FileSums(tally, cluster_sums[tally.clusters].tolist(), square_sums.tolist())
    files = {label_path: fingerprint} if label_path and fingerprint else {}
    files[saved_labels_path(scratch_folder, file)] = save_labels(scratch_folder, file, labels)
    return TaskResult(files, file_sums.to_details())


def save_cores(
    fit: StoredFit, column_count: int, numbering: Numbering, path: Path
) -> FileFingerprint:
    """Writes the core points, which are all that it takes to label further rows."""
    cores = fit.open(column_count).cores
    if cores is None:
        return write_cores(path, np.empty(0, np.float32), np.empty(0, np.int32))
    clusters = cores.clusters.of_rows
    rows = Tiles(cores.tree.lows, len(clusters)).take(np.arange(len(clusters)))
    return write_cores(path, rows, numbering.renumber(clusters))


def label_rows(fit: StoredFit, rows: Array) -> Array:
    """Returns the cluster of each row, or -1 for noise."""
    return fit.open(rows.shape[1]).label(rows)


def _cuml_grouper() -> dbscan.Grouper:
    from clickmill.backends.gpu import cuml_dbscan
    from clickmill.backends.gpu.backend import GpuBackend

    gpu = backend()
    assert isinstance(gpu, GpuBackend)
    return partial(cuml_dbscan.group, gpu.budget.limit)
