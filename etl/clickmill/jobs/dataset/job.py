"""`clickmill.dataset`: the prepared rows for a training loop of the user's own."""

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
from clickmill.jobs.prepared_rows import find_prepared
from clickmill.jobs.session import Session
from clickmill.jobs.train.row_order import count_clicks, shuffled_copy
from clickmill.jobs.train.rows import require_labels, rows_of
from clickmill.models.shape import ModelInputs
from clickmill.sources.discovery.names import select_days
from clickmill.training.loader import Share
from clickmill.workspace.layout import Layout
from clickmill.workspace.work_directory import WorkDirectory

if TYPE_CHECKING:
    from clickmill.training.dataset import ClickDataset


def execute(invocation: Invocation[DatasetOptions]) -> "ClickDataset":
    """Returns the prepared rows as a PyTorch dataset."""
    with open_session(invocation) as session:
        return open_dataset(session)


def open_dataset(session: Session[DatasetOptions]) -> "ClickDataset":
    require_extra("train", "torch")
    from clickmill.training.dataset import ClickDataset

    prepared, options = find_prepared(session), session.options
    require_labels(prepared)
    days = list(prepared.table.rows_by_day)
    if options.days is not None:
        days = select_days(options.days, days)
    else:
        days = [day for day in days if day not in days_for_testing(days)]
    share = None
    if options.rank is not None and options.world_size is not None:
        share = Share(options.rank, options.world_size)
    seed = options.seed if options.shuffle else None
    inputs, batch_size = ModelInputs.from_transform(prepared.fit), options.batch_size
    table = table_of_days(prepared.table, days)
    session.runtime.prefer_threads()
    if seed is None or not count_clicks(session, table, None).needs_shuffling:
        return ClickDataset(rows_of(table, days)[0], inputs, batch_size, seed, share)
    # The workspace is only read, so the copy lies in the temporary folder while the dataset lives.
    folder = Path(tempfile.mkdtemp(prefix="clickmill-"))
    try:
        work_dir = WorkDirectory("dataset", Layout(folder), None)
        rows = shuffled_copy(session, work_dir, "rows", table, prepared.columns, None, seed)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    dataset = ClickDataset(rows, inputs, batch_size, seed, share)
    weakref.finalize(dataset, _remove_copy, folder, os.getpid())
    return dataset


def _remove_copy(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A DataLoader's forked workers must leave it for the next epoch.
        shutil.rmtree(folder, ignore_errors=True)
