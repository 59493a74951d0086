"""Draws the uniform sample of rows behind the map and the profiles' categories."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.clustering.lloyd import ShardedRows
from clickmill.clustering.sampling import draw_rows
from clickmill.errors import DataError
from clickmill.jobs.cluster.observations import count_ids
from clickmill.jobs.cluster.parquet import take_cells
from clickmill.jobs.session import Session
from clickmill.prepared.table import RowFile, Table

SAMPLE_ROWS = 100_000
MAX_BLUR_SHARE = 0.01
"""Rounding to float32 may blur the rows by this share of the variance within their clusters."""
FLOAT64_NOISE = 1e-14
"""Values that differ by less than this share were meant to be equal."""


@dataclass(frozen=True)
class Sample:
    numbers: Array
    """The rows' numbers in the table, in rising order."""
    cells: Array
    labels: Array


def draw_sample(
    session: Session,
    table: Table,
    columns: Sequence[str],
    label: Callable[[Array], Array],
    loaded: ShardedRows | None,
) -> Sample:
    """Draws by row number, so neither the files nor the workers show in the result.

    The cells come from `loaded` if the workers hold the rows, and else from the files.
    """
    runtime, numbers = session.runtime, draw_rows(table.rows, SAMPLE_ROWS)
    if loaded:
        by_shard = runtime.gather(loaded.sample(numbers))
        cells = np.concatenate([rows for shard in by_shard for rows in shard])
    else:
        cells = _read_cells(session, table, columns, numbers, np.float32)
    shares = np.array_split(cells, min(len(cells), runtime.capacity().slots))
    labels = np.concatenate(runtime.gather([runtime.submit(label, each) for each in shares]))
    return Sample(numbers, cells, labels)


def count_sampled_ids(session: Session, table: Table, sample: Sample, clusters: Array) -> Array:
    """Counts the sample's rows by cluster, categorical column and id.

    `clusters` are those to count, in rising order. All other clusters come last, as one.
    """
    labels, runtime = sample.labels, session.runtime
    places = np.where(np.isin(labels, clusters), clusters.searchsorted(labels), len(clusters))
    futures = [
        runtime.submit(_count_ids, files, sample.numbers[rows], places[rows], len(clusters) + 1)
        for files, rows in _by_task(session, table, sample.numbers)
    ]
    return np.asarray(sum(runtime.gather(futures)))


def check_precision(session: Session, table: Table, columns: Sequence[str], sample: Sample) -> None:
    """Refuses another tool's column if float32 loses the differences within its clusters."""
    allowed = MAX_BLUR_SHARE * _squares_within(sample.cells, sample.labels).sum()
    if (np.spacing(sample.cells).astype(np.float64) ** 2).sum() <= allowed:
        return
    exact = _read_cells(session, table, columns, sample.numbers, np.float64)
    lost = _squares_within(exact - sample.cells, sample.labels)
    lost -= ((FLOAT64_NOISE * exact) ** 2).sum(axis=0)
    if lost.clip(0).sum() > allowed:
        column = int(lost.argmax())
        raise DataError(
            f"Column {columns[column]} has more digits than float32 holds: its values reach "
            f"{np.abs(exact[:, column]).max():.3g}, and rounding them would blur the clusters.\n"
            "Center or rescale the column, leave it out with --columns, or fit clickmill.KMeans "
            "to float64 rows."
        )


def _squares_within(cells: Array, labels: Array) -> Array:
    """Returns each column's sum of squared deviations from the means of the clusters."""
    _, firsts, places = np.unique(labels, return_index=True, return_inverse=True)
    # Measured from one of its own rows, a cluster of equal rows gives exactly 0.
    offsets, sizes = cells.astype(np.float64) - cells[firsts[places]], np.bincount(places)
    means = np.stack([np.bincount(places, column) / sizes for column in offsets.T], axis=1)
    return np.asarray(((offsets - means[places]) ** 2).sum(axis=0))


def _read_cells(
    session: Session, table: Table, columns: Sequence[str], numbers: Array, dtype: DTypeLike
) -> Array:
    futures = [
        session.runtime.submit(_take_cells, files, columns, numbers[rows], dtype)
        for files, rows in _by_task(session, table, numbers)
    ]
    return np.concatenate(session.runtime.gather(futures))


def _by_task(
    session: Session, table: Table, numbers: Array
) -> Iterator[tuple[list[RowFile], slice]]:
    """Yields each task's files and its share of the numbers, unless it has none."""
    for files in table.split(session.runtime.capacity().slots):
        start, stop = _span(files[0], numbers).start, _span(files[-1], numbers).stop
        if start < stop:
            yield files, slice(start, stop)


def _span(file: RowFile, numbers: Array) -> slice:
    return slice(*numbers.searchsorted([file.first_row, file.first_row + file.rows]))


def _by_file(files: Sequence[RowFile], numbers: Array) -> Iterator[tuple[RowFile, slice]]:
    for file in files:
        if len(numbers[rows := _span(file, numbers)]):
            yield file, rows


def _take_cells(
    files: Sequence[RowFile], columns: Sequence[str], numbers: Array, dtype: DTypeLike
) -> Array:
    return np.concatenate(
        [take_cells(file, columns, numbers[rows], dtype) for file, rows in _by_file(files, numbers)]
    )


def _count_ids(files: Sequence[RowFile], numbers: Array, places: Array, clusters: int) -> Array:
    counts = (
        count_ids(file, numbers[rows], places[rows], clusters)
        for file, rows in _by_file(files, numbers)
    )
    return np.asarray(sum(counts), np.int32)
