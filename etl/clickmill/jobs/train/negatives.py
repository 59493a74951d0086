"""Applies --negative-rate, which keeps all clicks of the training rows and a share of the rest."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.errors import UsageError
from clickmill.jobs.holdout.split import PreparedDayCounts
from clickmill.jobs.session import Session
from clickmill.jobs.train.row_order import read_labels
from clickmill.jobs.train.rows import sample_rows
from clickmill.models.settings import MAX_HOLDOUT_ROWS
from clickmill.runtime.tasks import Task
from clickmill.training.row_selection import NegativeSampling, RowSelection


def expected_share(days: PreparedDayCounts, train_days: Collection[str], rate: float) -> float:
    """Returns about what share of the training rows is kept, without reading any."""
    counted = [day for name, day in days.counted.items() if name in train_days]
    click_rate = sum(day.clicks for day in counted) / max(1, sum(day.rows for day in counted))
    return click_rate + rate * (1 - click_rate)


def drop_negatives(
    session: Session, rows: RowSelection, label: str, sampling: NegativeSampling, holdout_rows: int
) -> tuple[RowSelection, RowSelection]:
    """Returns the rows that are kept and the others. `rows` must have no sample."""
    rule = RowSelection([], rows.draw, rows.split, sampling)
    tasks = [
        Task(
            partial(_count_kept, Path(file.path), file.first_row, label, rule), file.rows, file.rows
        )
        for file in rows.spans
    ]
    counts = dict(session.runtime.run("drop unclicked rows", tasks))
    files = [replace(file, rows=counts[index]) for index, file in enumerate(rows.spans)]
    kept = replace(rule, spans=[file for file in files if file.rows])
    if kept.row_count <= holdout_rows:
        raise UsageError(
            f"--negative-rate {sampling.rate} keeps only {kept.row_count:,} training rows, and "
            f"{holdout_rows:,} are to decide when to stop.\nRaise it, or lower --holdout-rows."
        )
    rest = [replace(file, rows=file.rows - counts[index]) for index, file in enumerate(rows.spans)]
    inverse = replace(sampling, is_inverted=True)
    return kept, replace(rule, spans=[file for file in rest if file.rows], negatives=inverse)


def calibration_rows(sample: RowSelection, dropped: RowSelection, seed: int) -> list[RowSelection]:
    """Returns the rows that set the final bias, given a sample of those that were kept.

    A small sample has too few unclicked rows, so dropped ones are added, at the cost of a pass.
    """
    if sample.row_count >= MAX_HOLDOUT_ROWS or not dropped.row_count:
        return [sample]
    return [sample, sample_rows(dropped, MAX_HOLDOUT_ROWS, seed)]


def _count_kept(path: Path, first_row: int, label: str, rule: RowSelection) -> int:
    is_kept = rule.keeps(first_row, read_labels(path, label))
    assert is_kept is not None
    return int(np.count_nonzero(is_kept))
