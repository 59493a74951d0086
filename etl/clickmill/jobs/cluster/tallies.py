"""Counts the rows and the clicks in each cluster: on the workers by file, and then in total."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.clustering.dbscan import NOISE
from clickmill.clustering.shards import Shard
from clickmill.jobs.cluster.parquet import label_writer, read_clicks
from clickmill.prepared.table import ParquetTable, TableFile
from clickmill.storage.files import FileFingerprint, fingerprint_file


@dataclass(frozen=True)
class Tally:
    """The number of rows and of clicks in each of the clusters that occur in one file."""

    clusters: list[int]
    """The clusters in ascending order. Noise is -1."""
    rows: list[int]
    clicks: list[int] | None = None
    """This is None if the file does not say which rows were clicked."""

    def to_lists(self) -> list[list[int]]:
        """Returns the tally as the task journal stores it. `Tally(*lists)` restores it."""
        if self.clicks is None:
            return [self.clusters, self.rows]
        return [self.clusters, self.rows, self.clicks]


class FileTally(NamedTuple):
    """The outcome of assigning one file's rows to their clusters."""

    tally: Tally
    label_file: FileFingerprint | None
    """The fingerprint of the file with the rows' clusters, or None if none was written."""


@dataclass(frozen=True)
class ClusterTotals:
    """The tallies of all files. Each array has an entry for each cluster, and a last for noise."""

    sizes: Array
    sizes_by_day: dict[str, Array]
    clicks: Array | None
    """This is None unless every file that has rows says which of them were clicked."""


def add_tallies(table: ParquetTable, tallies: Sequence[Tally], cluster_count: int) -> ClusterTotals:
    """Adds up the tallies of the table's files, which must be in file order."""
    sizes_by_day = {day: np.zeros(cluster_count + 1, np.int64) for day in table.file_days}
    clicks = np.zeros(cluster_count + 1, np.int64)
    has_all_clicks = True
    for day, tally in zip(table.file_days, tallies, strict=True):
        if not tally.clusters:
            continue
        sizes_by_day[day][tally.clusters] += tally.rows
        if tally.clicks is None:
            has_all_clicks = False
        else:
            clicks[tally.clusters] += tally.clicks
    sizes = np.sum(list(sizes_by_day.values()), axis=0)
    return ClusterTotals(sizes, sizes_by_day, clicks if has_all_clicks else None)


def tally_labels(
    file: TableFile, label_chunks: Iterable[Array], label_path: Path | None
) -> FileTally:
    """Tallies the clusters of a file's rows, and writes them if there is a `label_path`."""
    chunks = [np.empty(0, np.int32)]
    with label_writer(label_path) if label_path else nullcontext() as write:
        for labels in label_chunks:
            chunks.append(labels)
            if write:
                write(labels)
    bins = np.concatenate(chunks) - NOISE  # bincount takes no negative label.
    rows = np.bincount(bins)
    is_clicked = read_clicks(file)
    clicks = None if is_clicked is None else np.bincount(bins[is_clicked], minlength=len(rows))
    fingerprint = fingerprint_file(label_path) if label_path else None
    return FileTally(_make_tally(rows, clicks, first_cluster=NOISE), fingerprint)


def tally_shard(
    shard: Shard, files: Sequence[TableFile], centers: Array, label_folder: Path | None
) -> list[FileTally]:
    """Assigns a shard's rows to their nearest centers, and returns a tally for each of its files.

    The backend does the counting, so the labels leave a GPU only if they are to be written.
    """
    file_tallies = []
    for file in files:
        label_path = label_folder / file.name if label_folder else None
        file_tallies.append(_tally_nearest(shard, file, centers, label_path))
    return file_tallies


def nearest_centers(centers: Array, rows: Array) -> Array:
    """Returns the index of each row's nearest center, computed as `tally_shard` does."""
    matrix = host().matrix(host().tile(rows.T))
    return backend().load_matrix(matrix).nearest(centers).labels()


def _tally_nearest(
    shard: Shard, file: TableFile, centers: Array, label_path: Path | None
) -> FileTally:
    is_clicked = read_clicks(file)
    rows = np.zeros(len(centers), np.int64)
    clicks = np.zeros(len(centers), np.int64)
    with label_writer(label_path) if label_path else nullcontext() as write:
        for chunk in shard.chunks:
            offset = chunk.first_row - file.first_row
            if not 0 <= offset < file.rows:  # The chunk belongs to another file.
                continue
            nearest = chunk.nearest(centers)
            rows += nearest.sizes()
            if is_clicked is not None:
                clicks += nearest.sizes(is_clicked[offset : offset + chunk.size])
            if write:
                write(nearest.labels())
    tally = _make_tally(rows, None if is_clicked is None else clicks)
    return FileTally(tally, fingerprint_file(label_path) if label_path else None)


def _make_tally(rows: Array, clicks: Array | None, first_cluster: int = 0) -> Tally:
    """Returns the tally of counts that have an entry for every cluster from `first_cluster` on."""
    present = np.flatnonzero(rows)
    return Tally(
        clusters=(present + first_cluster).tolist(),
        rows=rows[present].tolist(),
        clicks=None if clicks is None else clicks[present].tolist(),
    )
