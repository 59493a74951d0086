"""Rewrites rows for the loader, where their order in the files would spoil or slow down training.

The loader shuffles only within windows of rows. That is enough if all chunks of the input are
similar. If their click rates differ, as in a sorted file, a model follows each window in turn and
ends up calibrated to the last one. Such rows are first shuffled as a whole, on disk.

A small sample that is scattered over all files is copied to one file, since it is read many times.
"""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.jobs.export.encodings import ParquetEncoding
from clickmill.jobs.export.placement import (
    SHUFFLE_TASK_ROWS,
    Shuffle,
    assign_positions,
    shuffle_bytes,
)
from clickmill.jobs.export.tasks import ShuffledRows
from clickmill.jobs.requirements import PARQUET_BYTES_PER_CELL, bytes_in, check_disks
from clickmill.jobs.session import Session, Step
from clickmill.models.shape import ModelInputs
from clickmill.prepared.row_matrix import Rows, concatenate_rows, read_rows, take_rows
from clickmill.prepared.splits import RandomSplit, RangeSplit
from clickmill.prepared.table import ParquetTable
from clickmill.runtime.tasks import Task
from clickmill.schema import Column
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.arrow import arrow_values
from clickmill.training import loader
from clickmill.training.row_selection import FileSelection, RowSelection, size_and_mtime
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

MAX_CLICK_RATE_SPREAD = 0.15
"""The largest standard deviation of the chunks' click rates, beyond chance, that needs no shuffle.

It is relative to the overall rate of the rarer label.
"""
_PARQUET_METADATA = {"clickmill.format": str(PARQUET_FORMAT)}


@dataclass(frozen=True)
class ClickCounts:
    """The numbers of rows and of clicks in each chunk of the training rows.

    A chunk has at most `loader.CHUNK_ROWS` consecutive rows of one file.
    """

    rows: Array
    clicks: Array
    window_rows: int
    """The number of rows that the loader shuffles together."""

    @property
    def smoothed_click_rate(self) -> float:
        """Returns the overall click rate, with Laplace smoothing so that it is never 0 or 1."""
        return (int(self.clicks.sum()) + 1) / (int(self.rows.sum()) + 2)

    @property
    def needs_shuffling(self) -> bool:
        """Returns whether the click rate varies too much for the loader's own shuffle."""
        total_rows = self.rows.sum()
        chunk_count = len(self.rows)
        if total_rows <= self.window_rows and chunk_count <= loader.MAX_OPEN_FILES:
            return False  # The loader shuffles all of the rows in one window.
        rate = self.clicks.sum() / total_rows
        variance = (self.rows * (self.clicks / self.rows - rate) ** 2).sum() / total_rows
        variance_by_chance = rate * (1 - rate) * (chunk_count - 1) / total_rows
        max_deviation = MAX_CLICK_RATE_SPREAD * min(rate, 1 - rate)
        return bool(variance - variance_by_chance > max_deviation**2)


class _ChunkCount(NamedTuple):
    rows: int
    clicks: int


def count_clicks(
    session: Session, table: ParquetTable, random_split: RandomSplit | None, inputs: ModelInputs
) -> ClickCounts:
    """Counts the clicks in the training split's rows, or in all rows if there is no split."""
    divisor = loader.window_divisor(inputs)
    tasks = []
    for file in table.files:
        call = partial(
            _count_file, file.path, table.schema.label, file.first_row, random_split, divisor
        )
        tasks.append(Task(call, weight=file.rows, rows=file.rows))
    counts_by_file = dict(session.runtime.run("check the order", tasks))
    chunks = [chunk for index in sorted(counts_by_file) for chunk in counts_by_file[index]]
    rows, clicks = np.array(chunks).T
    return ClickCounts(rows, clicks, loader.WINDOW_ROWS // divisor)


def write_shuffled_copy(
    session: Session,
    work_dir: WorkDirectory,
    key: str,
    table: ParquetTable,
    columns: Sequence[Column],
    random_split: RandomSplit | None,
    seed: int,
) -> RowSelection:
    """Writes the training rows in a random order, and returns the selection of the new files.

    The files are staged outputs of `work_dir`, in a folder named `key`. A copy with the same key is
    reused or completed, and copies with other keys are deleted.
    """
    session.progress.info("The click rate changes along the input, so the rows are shuffled first.")
    output_folder = work_dir.staging_dir / key
    scratch_folder = work_dir.scratch / key
    _delete_other_copies(work_dir, key)
    split = random_split or RangeSplit(((0, 0, table.rows),))
    largest_file_rows = max(file.rows for file in table.files)
    session.runtime.capacity(max(min(table.rows, SHUFFLE_TASK_ROWS), largest_file_rows))
    shuffle = Shuffle(assign_positions(session, table, columns, split), seed, scratch_folder)

    buckets = [origin for origin in shuffle.sources if isinstance(origin, ShuffledRows)]
    row_ranges = {}
    steps = []
    for index, bucket in enumerate(buckets):
        path = output_folder / f"{index}.parquet"
        row_range = bucket.spans[0]
        row_ranges[path] = row_range
        call = partial(_write_bucket, bucket, columns, path)
        task = Task(call, weight=row_range.rows, rows=row_range.rows)
        steps.append(Step(f"{key} {path.name}", task))

    if len(work_dir.journal.finished_results(step.key for step in steps)) < len(steps):
        output_bytes = split.sizes[0] * table.schema.row_bytes(PARQUET_BYTES_PER_CELL)
        needed_bytes = {
            output_folder: output_bytes - bytes_in(output_folder),
            scratch_folder: shuffle_bytes(table, columns, split) - bytes_in(scratch_folder),
        }
        check_disks("The shuffle", needed_bytes, "Make room, or prepare rows that are not sorted.")
        shuffle.run(session, work_dir)
        session.perform(work_dir.journal, "write", steps)
    shutil.rmtree(scratch_folder, ignore_errors=True)
    return RowSelection(
        [
            FileSelection(str(path), row_range.start, 0, row_range.rows, size_and_mtime(path))
            for path, row_range in row_ranges.items()
        ]
    )


def write_sample(
    session: Session, sample: RowSelection, columns: Sequence[Column], label: str, path: Path
) -> RowSelection:
    """Copies a sample's rows to one file, and returns the selection of that whole file."""
    tasks = [
        Task(partial(_read_selected_rows, file, sample, columns, label), file.rows, file.rows)
        for file in sample.spans
    ]
    rows_by_file = dict(session.runtime.run("sample", tasks))
    words = concatenate_rows([rows_by_file[index] for index in sorted(rows_by_file)])
    ParquetEncoding(columns, columns, _PARQUET_METADATA).write(path, words)
    return RowSelection([FileSelection(str(path), first_row=0, skip=0, rows=sample.row_count)])


def read_labels(path: Path, label_column: str) -> Array:
    """Returns the labels of a prepared file."""
    with open_parquet(path) as file:
        arrays = file.read([label_column], use_threads=False)[label_column].chunks
        return np.concatenate([arrow_values(array, np.int32) for array in arrays])


def _delete_other_copies(work_dir: WorkDirectory, key: str) -> None:
    for folder in [*work_dir.staging_dir.glob("*/"), *work_dir.scratch.glob("*/")]:
        if folder.name != key:
            shutil.rmtree(folder, ignore_errors=True)


def _count_file(
    path: Path, label_column: str, first_row: int, random_split: RandomSplit | None, divisor: int
) -> list[_ChunkCount]:
    labels = read_labels(path, label_column)
    if random_split:
        is_training = random_split.assign(first_row, len(labels)) == 0
        labels = labels[is_training]
    if not len(labels):
        return []
    chunks = np.array_split(labels, math.ceil(len(labels) * divisor / loader.CHUNK_ROWS))
    return [_ChunkCount(len(chunk), int(chunk.sum())) for chunk in chunks]


def _write_bucket(bucket: ShuffledRows, columns: Sequence[Column], path: Path) -> TaskResult:
    """Writes one bucket of the shuffle as a Parquet file."""
    read_range = bucket.load()
    words = read_range(bucket.spans[0])
    return TaskResult(
        {path: ParquetEncoding(columns, columns, _PARQUET_METADATA).write(path, words)}
    )


def _read_selected_rows(
    file: FileSelection, selection: RowSelection, columns: Sequence[Column], label: str
) -> Rows:
    words = read_rows(Path(file.path), columns)
    is_kept = selection.keeps(file.first_row, read_labels(Path(file.path), label))
    indices = np.arange(len(words)) if is_kept is None else np.flatnonzero(is_kept)
    if file.sample:
        indices = indices[file.sample.indices()]
    return take_rows(words, indices[file.skip : file.skip + file.rows])
