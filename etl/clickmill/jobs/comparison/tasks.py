"""Holds the task that scores one source with every model, and writes one file of scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.evaluation.scored_rows import GROUP, LABEL, score_column
from clickmill.jobs.comparison.batches import Batch, BatchReader, LoadedTransform, Source
from clickmill.jobs.comparison.columns import ColumnReader, RowColumn, hash_texts
from clickmill.jobs.comparison.copies import CopySearch
from clickmill.jobs.comparison.day_rows import DayRows
from clickmill.jobs.predict.tasks import VerifiedModel
from clickmill.jobs.row_output.chunks import write_chunk
from clickmill.models.scoring import Scorer
from clickmill.runtime.tasks import report_progress
from clickmill.schema import Schema
from clickmill.storage.arrow import numbers_to_arrow
from clickmill.storage.files import fingerprint_file
from clickmill.workspace.details import Details
from clickmill.workspace.journal import TaskResult

_SAMPLING_STREAM = 4
"""This is the seed of `RowChoice.share`, and makes it independent of other draws."""


@dataclass(frozen=True, kw_only=True)
class RowChoice:
    """The choice of the rows of one day that are scored."""

    selected: DayRows
    learned: Sequence[DayRows | None]
    """For each model, the rows that it has learned from, if any."""
    only_new: bool = False
    """Whether to leave out the rows that any model has learned from."""
    share: float = 1
    """The share of the selected rows to keep, at random."""


@dataclass(frozen=True, kw_only=True)
class ScoringTask:
    """Everything that a worker needs in order to score one source."""

    models: tuple[VerifiedModel, ...]
    schema: Schema
    source: Source
    first_row: int
    """The number of the source's first row within its day, where `choice` depends on that."""
    expected_rows: int
    choice: RowChoice
    columns: Mapping[str, RowColumn] = field(default_factory=dict)
    """The columns to write as `GROUP` and `SLICE`, if any."""
    copy_search: CopySearch | None = None


class ScoredDetails(Details, frozen=True, kw_only=True):
    """What a task records in the task journal."""

    rows: int
    rejected: int
    learned: list[int]
    """For each model, the number of the rows that it has learned from."""
    left_out: int
    """The number of rows that `RowChoice.only_new` has left out."""
    sample: list[int]
    """The hashes of some rows, for `CopySearch`."""


def score_source(task: ScoringTask, path: Path) -> TaskResult:
    """Writes the chosen rows' labels and scores to `path`. It fails if a model changes."""
    scorers = load_scorers(task.models)
    try:
        scoring = _SourceScoring(task, scorers)
        row_count = write_chunk(path, scoring.tables())
    finally:  # After an error too, since a change of a model would be that error's cause.
        for scorer in scorers:
            scorer.model.check_unchanged()
    details = ScoredDetails(
        rows=row_count,
        rejected=scoring.reader.rejected,
        learned=scoring.learned,
        left_out=scoring.left_out,
        sample=scoring.sample,
    )
    return TaskResult({path: fingerprint_file(path)}, details.to_dict())


@lru_cache(maxsize=1)
def load_scorers(models: tuple[VerifiedModel, ...]) -> list[Scorer]:
    """Loads the models once in each worker."""
    return [Scorer(model.open(), for_threads=True) for model in models]


class _SourceScoring:
    """One task's pass over its source."""

    def __init__(self, task: ScoringTask, scorers: Sequence[Scorer]) -> None:
        self._task = task
        self._scorers = scorers
        transforms = {
            each.model.metadata.transform: LoadedTransform(
                each.model.encoder, each.model.side_tables
            )
            for each in scorers
        }
        search = task.copy_search
        if search and search.fit.fingerprint not in transforms:
            transforms[search.fit.fingerprint] = search.load_transform()
        self._transform_indices = {key: index for index, key in enumerate(transforms)}
        columns = [ColumnReader(column, task.schema) for column in task.columns.values()]
        self.reader = BatchReader(list(transforms.values()), columns)
        self.learned = [0] * len(scorers)
        self.left_out = 0
        self.sample: list[int] = []

    def tables(self) -> Iterator[pa.Table]:
        """Yields the columns that `ScoredRows` reads, for the chosen rows of each batch."""
        task = self._task
        rows_read = 0
        for batch in self.reader.read(task.source):
            if search := task.copy_search:
                encoded = batch.encoded[self._transform_indices[search.fit.fingerprint]]
                self.sample += search.sample_hashes(batch.labels, encoded, rows_read)
            rows = self._choose(task.first_row + rows_read, len(batch.labels))
            if len(rows):
                yield self._score(batch, rows)
            rows_read += len(batch.labels)
            report_progress(rows_read, min(1, rows_read / max(1, task.expected_rows)))

    def _choose(self, first_row: int, row_count: int) -> Array:
        """Returns the indices of the rows to score, and counts those that were learned from."""
        choice = self._task.choice
        is_chosen = choice.selected.mask(first_row, row_count)
        if choice.share < 1:
            generator = np.random.PCG64(_SAMPLING_STREAM).advance(first_row)
            is_chosen &= np.random.Generator(generator).random(row_count) < choice.share
        masks: dict[str, Array] = {}  # The models of an experiment all share one split.
        for index, learned in enumerate(choice.learned):
            if learned is None:
                continue
            if repr(learned) not in masks:
                masks[repr(learned)] = learned.mask(first_row, row_count)
            if choice.only_new:
                self.left_out += int(np.count_nonzero(masks[repr(learned)] & is_chosen))
                is_chosen &= ~masks[repr(learned)]
            else:
                self.learned[index] += int(np.count_nonzero(masks[repr(learned)] & is_chosen))
        return np.flatnonzero(is_chosen)

    def _score(self, batch: Batch, rows: Array) -> pa.Table:
        is_whole = len(rows) == len(batch.labels)

        def chosen(column: Any) -> Any:
            return column if is_whole else column.take(rows)

        table = {LABEL: numbers_to_arrow(chosen(batch.labels).astype(np.uint8))}
        for role, texts in zip(self._task.columns, batch.texts, strict=True):
            table[role] = hash_texts(chosen(texts)) if role == GROUP else chosen(texts)
        encoded = [{name: chosen(each[name]) for name in each} for each in batch.encoded]
        for index, scorer in enumerate(self._scorers):
            columns = encoded[self._transform_indices[scorer.model.metadata.transform]]
            table[score_column(index)] = numbers_to_arrow(scorer.score_columns(columns, len(rows)))
        return pa.Table.from_arrays(list(table.values()), list(table))
