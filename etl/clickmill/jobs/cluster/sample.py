"""Draws a uniform sample of the rows.

It serves to choose the levels of categories, to match clusters with earlier ones, and for the
report's scatter plot. Rows are drawn by index, so it depends on neither the files nor the workers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.clustering.lloyd import ShardedRows
from clickmill.clustering.sampling import draw_rows
from clickmill.errors import DataError
from clickmill.jobs.cluster.groups import file_groups
from clickmill.jobs.cluster.parquet import take_cells
from clickmill.jobs.cluster.space_reader import SpaceReader
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable, TableFile

SAMPLE_ROWS = 100_000
"""The sample has at most this many rows."""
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
    """The rows in the clustering's space, as float32."""
    labels: Array
    """The cluster of each row."""


def sample_indices(table: ParquetTable) -> Array:
    """Returns the ascending indices of the sampled rows."""
    return draw_rows(table.rows, SAMPLE_ROWS)


def draw_sample(
    session: Session,
    table: ParquetTable,
    reader: SpaceReader,
    label_rows: Callable[[Array], Array],
    loaded_rows: ShardedRows | None = None,
) -> Sample:
    """Draws the sample, and has the workers label it with `label_rows`.

    The values come from `loaded_rows` if the workers hold them, and otherwise from the files.
    """
    indices = sample_indices(table)
    rows = loaded_rows.take(indices) if loaded_rows else read_rows(session, table, reader, indices)
    return Sample(indices, rows, label_on_workers(session, rows, label_rows))


def label_on_workers(session: Session, rows: Array, label_rows: Callable[[Array], Array]) -> Array:
    """Returns `label_rows(rows)`, of which each worker computes a part."""
    runtime = session.runtime
    batches = np.array_split(rows, min(len(rows), runtime.capacity().slots))
    return np.concatenate(runtime.gather([runtime.submit(label_rows, batch) for batch in batches]))


def read_rows(session: Session, table: ParquetTable, reader: SpaceReader, indices: Array) -> Array:
    """Has the workers read the rows at these ascending indices, in the reader's space."""
    return _take_on_workers(session, table, reader.take, indices)


def read_cells(
    session: Session, table: ParquetTable, columns: Sequence[str], indices: Array, dtype: DTypeLike
) -> Array:
    """Has the workers read some columns of the rows at these ascending indices, as they are."""
    return _take_on_workers(session, table, partial(_take_cells, tuple(columns), dtype), indices)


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
    exact_rows = read_cells(session, table, columns, sample.indices, np.float64)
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


_Take = Callable[[TableFile, Array], Array]


def _take_on_workers(session: Session, table: ParquetTable, take: _Take, indices: Array) -> Array:
    futures = []
    for files in file_groups(session.runtime, table):
        span = slice(_span(files[0], indices).start, _span(files[-1], indices).stop)
        if span.start < span.stop:
            futures.append(session.runtime.submit(_take_rows, files, take, indices[span]))
    return np.concatenate(session.runtime.gather(futures))


def _take_rows(files: Sequence[TableFile], take: _Take, indices: Array) -> Array:
    """Runs on a worker, and returns the rows at these indices of the table."""
    return np.concatenate([take(file, indices[span]) for file, span in _spans(files, indices)])


def _take_cells(columns: Sequence[str], dtype: DTypeLike, file: TableFile, indices: Array) -> Array:
    return take_cells(file, columns, indices, dtype)


def _spans(files: Sequence[TableFile], indices: Array) -> Iterator[tuple[TableFile, slice]]:
    """Yields each file and its slice of `indices`, unless that slice is empty."""
    for file in files:
        span = _span(file, indices)
        if span.start < span.stop:
            yield file, span


def _span(file: TableFile, indices: Array) -> slice:
    """Returns the slice of the ascending row indices that refers to rows of this file."""
    return slice(*indices.searchsorted([file.first_row, file.first_row + file.rows]))
