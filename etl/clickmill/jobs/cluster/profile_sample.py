"""Draws a uniform sample of the clustered rows.

It is used for the report's scatter plot, and to find each cluster's typical categorical values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.clustering.lloyd import ShardedRows
from clickmill.clustering.sampling import draw_rows
from clickmill.errors import DataError
from clickmill.jobs.cluster.groups import file_groups
from clickmill.jobs.cluster.parquet import take_cells
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable, TableFile

SAMPLE_ROWS = 100_000
"""The sample has at most this many rows."""
COMMON_IDS = 64
"""Each id below this has its own count. If ids follow frequency, these are the commonest values."""
MAX_ROUNDING_FRACTION = 0.01
"""Rounding errors of float32 may amount to this fraction of the variance within the clusters."""
FLOAT64_NOISE = 1e-14
"""Values whose relative difference is less than this are taken to be equal."""


@dataclass(frozen=True)
class Sample:
    """Some rows of the table, with their clusters."""

    indices: Array
    """The rows' indices in the table, in ascending order."""
    rows: Array
    """The rows' values in the clustered columns, as float32."""
    labels: Array
    """The cluster of each row."""


def draw_sample(
    session: Session,
    table: ParquetTable,
    columns: Sequence[str],
    label_rows: Callable[[Array], Array],
    loaded_rows: ShardedRows | None,
) -> Sample:
    """Draws rows by their index, so the sample depends on neither the files nor the workers.

    The values come from `loaded_rows` if the workers hold them, and otherwise from the files.
    """
    runtime = session.runtime
    indices = draw_rows(table.rows, SAMPLE_ROWS)
    if loaded_rows:
        by_shard = runtime.gather(loaded_rows.sample(indices))
        rows = np.concatenate([chunk for chunks in by_shard for chunk in chunks])
    else:
        rows = _read_rows(session, table, columns, indices, np.float32)
    batches = np.array_split(rows, min(len(rows), runtime.capacity().slots))
    futures = [runtime.submit(label_rows, batch) for batch in batches]
    return Sample(indices, rows, np.concatenate(runtime.gather(futures)))


def submit_id_counts(
    session: Session, table: ParquetTable, sample: Sample, clusters: Array
) -> list[Any]:
    """Returns futures that add up to the number of sampled rows by cluster, column and id.

    The shape is (len(clusters) + 1, categorical columns, COMMON_IDS + 1). `clusters` must be
    ascending. The last entry of the first axis counts the rows of all other clusters together, and
    the last entry of the third axis counts all ids from COMMON_IDS on.
    """
    runtime = session.runtime
    is_listed = np.isin(sample.labels, clusters)
    groups = np.where(is_listed, clusters.searchsorted(sample.labels), len(clusters))
    return [
        runtime.submit(_count_ids, files, sample.indices[span], groups[span], len(clusters) + 1)
        for files, span in _spans_by_task(session, table, sample.indices)
    ]


def check_precision(
    session: Session, table: ParquetTable, columns: Sequence[str], sample: Sample
) -> None:
    """Raises a DataError if rounding to float32 blurs the differences within the clusters.

    This can happen only to another tool's columns, which may be stored with more precision.
    """
    max_error = MAX_ROUNDING_FRACTION * _within_cluster_squares(sample.rows, sample.labels).sum()
    worst_case_error = (np.spacing(sample.rows).astype(np.float64) ** 2).sum()
    if worst_case_error <= max_error:
        return
    exact_rows = _read_rows(session, table, columns, sample.indices, np.float64)
    errors = _within_cluster_squares(exact_rows - sample.rows, sample.labels)
    errors -= ((FLOAT64_NOISE * exact_rows) ** 2).sum(axis=0)
    if errors.clip(0).sum() > max_error:
        worst = int(errors.argmax())
        raise DataError(
            f"Column {columns[worst]} has more digits than float32 holds: its values reach "
            f"{np.abs(exact_rows[:, worst]).max():.3g}, and rounding them would blur the "
            "clusters.\nCenter or rescale the column, leave it out with --columns, or fit "
            "clickmill.KMeans to float64 rows."
        )


def _within_cluster_squares(rows: Array, labels: Array) -> Array:
    """Returns each column's sum of squared deviations from the means of the clusters."""
    _, first_indices, groups = np.unique(labels, return_index=True, return_inverse=True)
    # Each cluster's first row is subtracted, so that a cluster of equal rows gives exactly 0.
    offsets = rows.astype(np.float64) - rows[first_indices[groups]]
    sizes = np.bincount(groups)
    means = np.stack([np.bincount(groups, column) / sizes for column in offsets.T], axis=1)
    return np.asarray(((offsets - means[groups]) ** 2).sum(axis=0))


def _read_rows(
    session: Session, table: ParquetTable, columns: Sequence[str], indices: Array, dtype: DTypeLike
) -> Array:
    """Has the workers read the rows at these ascending indices from the files."""
    futures = [
        session.runtime.submit(_take_rows, files, columns, indices[span], dtype)
        for files, span in _spans_by_task(session, table, indices)
    ]
    return np.concatenate(session.runtime.gather(futures))


def _spans_by_task(
    session: Session, table: ParquetTable, indices: Array
) -> Iterator[tuple[list[TableFile], slice]]:
    """Yields each task's files and their slice of `indices`, unless that slice is empty."""
    for files in file_groups(session.runtime, table):
        start = _span(files[0], indices).start
        stop = _span(files[-1], indices).stop
        if start < stop:
            yield files, slice(start, stop)


def _spans_by_file(files: Sequence[TableFile], indices: Array) -> Iterator[tuple[TableFile, slice]]:
    """Yields each file and its slice of `indices`, unless that slice is empty."""
    for file in files:
        span = _span(file, indices)
        if span.start < span.stop:
            yield file, span


def _span(file: TableFile, indices: Array) -> slice:
    """Returns the slice of the ascending row indices that refers to rows of this file."""
    return slice(*indices.searchsorted([file.first_row, file.first_row + file.rows]))


def _take_rows(
    files: Sequence[TableFile], columns: Sequence[str], indices: Array, dtype: DTypeLike
) -> Array:
    """Runs on a worker, and returns the rows at these indices of the table."""
    by_file = [
        take_cells(file, columns, indices[span], dtype)
        for file, span in _spans_by_file(files, indices)
    ]
    return np.concatenate(by_file)


def _count_ids(
    files: Sequence[TableFile], indices: Array, groups: Array, group_count: int
) -> Array:
    """Runs on a worker, and counts the rows at these indices by group, column and id."""
    columns = files[0].schema.scalar_categorical
    counts = np.zeros((group_count, len(columns), COMMON_IDS + 1), np.int64)
    for file, span in _spans_by_file(files, indices):
        ids = take_cells(file, columns, indices[span], np.uint32)
        for index, column_ids in enumerate(np.minimum(ids, COMMON_IDS).T):
            bins = groups[span] * (COMMON_IDS + 1) + column_ids
            column_counts = np.bincount(bins, minlength=group_count * (COMMON_IDS + 1))
            counts[:, index] += column_counts.reshape(group_count, -1)
    return counts.astype(np.int32)
