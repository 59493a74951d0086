"""Counts the rows and the clicks in each cluster: on the workers by file, and then in total."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.backends.categories import CategoryLayout
from clickmill.clustering.dbscan import NOISE
from clickmill.clustering.shards import Shard
from clickmill.jobs.cluster.parquet import label_writer, read_clicks
from clickmill.prepared.table import ParquetTable, TableFile
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint, fingerprint_file

_LABELS_GROUP = "labels"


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


def saved_labels_path(scratch_folder: Path, file: TableFile) -> Path:
    """Returns the scratch file in which a file's labels wait for the profiles."""
    return scratch_folder / f"{file.first_row}-{file.rows}.labels"


def save_labels(scratch_folder: Path, file: TableFile, labels: Array) -> FileFingerprint:
    """Writes a file's labels to its scratch file, in the smallest type that holds them."""
    dtype = np.min_scalar_type(NOISE - int(labels.max(initial=0)))
    path = saved_labels_path(scratch_folder, file)
    return write_arrays(path, [(_LABELS_GROUP, [labels.astype(dtype)])])


def read_saved_labels(scratch_folder: Path, file: TableFile) -> Array:
    """Returns the labels that `save_labels` wrote."""
    [[labels]] = map_arrays(saved_labels_path(scratch_folder, file), [_LABELS_GROUP])[_LABELS_GROUP]
    return labels


def tally_labels(
    file: TableFile, label_chunks: Iterable[Array], label_path: Path | None
) -> tuple[FileTally, Array]:
    """Returns a file's tally and its labels, and writes those if there is a `label_path`."""
    chunks = [np.empty(0, np.int32)]
    with label_writer(label_path) if label_path else nullcontext() as write:
        for labels in label_chunks:
            chunks.append(labels)
            if write:
                write(labels)
    labels = np.concatenate(chunks)
    bins = labels - NOISE  # bincount takes no negative label.
    rows = np.bincount(bins)
    is_clicked = read_clicks(file)
    clicks = None if is_clicked is None else np.bincount(bins[is_clicked], minlength=len(rows))
    fingerprint = fingerprint_file(label_path) if label_path else None
    return FileTally(_make_tally(rows, clicks, first_cluster=NOISE), fingerprint), labels


def tally_shard(
    shard: Shard,
    files: Sequence[TableFile],
    centers: Array,
    label_folder: Path | None,
    scratch_folder: Path | None,
) -> list[FileTally]:
    """Assigns a shard's rows to their nearest centers, and returns a tally for each of its files.

    The labels go to `label_folder` as Parquet, and to `scratch_folder` for the profiles. The
    backend does the counting, so with neither folder, they do not leave a GPU.
    """
    file_tallies = []
    for file in files:
        label_path = label_folder / file.name if label_folder else None
        file_tallies.append(_tally_nearest(shard, file, centers, label_path, scratch_folder))
    return file_tallies


def nearest_centers(centers: Array, layout: CategoryLayout | None, rows: Array) -> Array:
    """Returns the index of each row's nearest center, computed as `tally_shard` does."""
    matrix = host().matrix(rows if layout else host().tile(rows.T), layout)
    return backend().load_matrix(matrix).nearest(centers).labels()


def _tally_nearest(
    shard: Shard,
    file: TableFile,
    centers: Array,
    label_path: Path | None,
    scratch_folder: Path | None,
) -> FileTally:
    is_clicked = read_clicks(file)
    rows = np.zeros(len(centers), np.int64)
    clicks = np.zeros(len(centers), np.int64)
    labels = [np.empty(0, np.int32)]
    with label_writer(label_path) if label_path else nullcontext() as write:
        for chunk in shard.chunks:
            offset = chunk.first_row - file.first_row
            if not 0 <= offset < file.rows:  # The chunk belongs to another file.
                continue
            nearest = chunk.nearest(centers)
            rows += nearest.sizes()
            if is_clicked is not None:
                clicks += nearest.sizes(is_clicked[offset : offset + chunk.size])
            if write or scratch_folder:
                labels.append(nearest.labels())
            if write:
                write(labels[-1])
    if scratch_folder:
        save_labels(scratch_folder, file, np.concatenate(labels))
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
