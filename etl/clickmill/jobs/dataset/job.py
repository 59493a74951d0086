"""`clickmill.dataset` selects prepared rows, and returns them as a PyTorch dataset."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from clickmill.errors import require_extra
from clickmill.jobs.command import Invocation
from clickmill.jobs.dataset.options import DatasetOptions
from clickmill.jobs.holdout.split import days_for_testing, table_of_days
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.prepared_rows import find_prepared_rows
from clickmill.jobs.session import Session
from clickmill.jobs.train.row_order import count_clicks, write_shuffled_copy
from clickmill.jobs.train.rows import require_labels, select_rows
from clickmill.models.shape import ModelInputs
from clickmill.prepared.table import ParquetTable, PreparedRows
from clickmill.sources.discovery.names import select_days
from clickmill.training.loader import EpochPartition
from clickmill.training.row_selection import RowSelection
from clickmill.workspace.layout import Layout
from clickmill.workspace.work_directory import WorkDirectory

if TYPE_CHECKING:
    from clickmill.training.dataset import ClickDataset


def execute(invocation: Invocation[DatasetOptions]) -> "ClickDataset":
    """Returns the rows of the chosen days as a dataset. Sorted rows are first shuffled on disk."""
    with open_session(invocation) as session:
        require_extra("train", "torch")
        options = session.options
        prepared = find_prepared_rows(session)
        require_labels(prepared)
        days = _choose_days(prepared.table, options)
        inputs = ModelInputs.from_transform(prepared.fit)
        table = table_of_days(prepared.table, days)
        if options.shuffle and count_clicks(session, table, None, inputs).needs_shuffling:
            return _dataset_of_shuffled_copy(session, prepared, table, inputs)
        [rows] = select_rows(table, days)
        return _make_dataset(rows, inputs, options)


def _choose_days(table: ParquetTable, options: DatasetOptions) -> list[str]:
    """Returns the days that the caller named, or else all but those kept for testing."""
    days = list(table.rows_by_day)
    if options.days is not None:
        return select_days(options.days, days)
    test_days = days_for_testing(days)
    return [day for day in days if day not in test_days]


def _make_dataset(
    rows: RowSelection, inputs: ModelInputs, options: DatasetOptions
) -> "ClickDataset":
    from clickmill.training.dataset import ClickDataset

    partition = None
    if options.rank is not None and options.world_size is not None:
        partition = EpochPartition(options.rank, options.world_size)
    seed = options.seed if options.shuffle else None
    return ClickDataset(rows, inputs, options.batch_size, seed, partition)


def _dataset_of_shuffled_copy(
    session: Session[DatasetOptions],
    prepared: PreparedRows,
    table: ParquetTable,
    inputs: ModelInputs,
) -> "ClickDataset":
    """Returns a dataset that reads a shuffled copy of `table`.

    The workspace is only read, so the copy is in a temporary folder for as long as the dataset is.
    """
    folder = Path(tempfile.mkdtemp(prefix="clickmill-"))
    try:
        work_dir = WorkDirectory("dataset", Layout(folder), None)
        rows = write_shuffled_copy(
            session, work_dir, "rows", table, prepared.columns, None, session.options.seed
        )
        dataset = _make_dataset(rows, inputs, session.options)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(dataset, _delete_copy, folder, os.getpid())
    return dataset


def _delete_copy(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A DataLoader's forked workers must leave it for the next epoch.
        shutil.rmtree(folder, ignore_errors=True)
