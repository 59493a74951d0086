"""Looks for training rows in days that the workspace does not know as training days.

Such a day may be a copy in another file or format, or the head of a training file. A sample of its
rows is encoded as the workspace's are, and searched for among those that a model has learned from.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.jobs.comparison.batches import LoadedTransform
from clickmill.jobs.comparison.day_rows import DayRows, WorkspaceDays
from clickmill.jobs.holdout.copied_rows import (
    SAMPLE_SIZE,
    RowHasher,
    copied_fraction,
    count_matches,
)
from clickmill.jobs.holdout.split import table_of_days
from clickmill.jobs.session import Session
from clickmill.runtime.tasks import Task
from clickmill.storage.arrow import arrow_values
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import SIDE_TABLES, TransformMetadata

MAX_SEARCHED_ROWS = 20_000_000
MAX_SEARCHED_FACTOR = 20
"""More training rows are searched only up to this many times the evaluated rows."""


@dataclass(frozen=True)
class CopySearch:
    """The way in which a task samples the rows of one day."""

    fit: TransformMetadata
    """The workspace's transform."""
    folder: Path
    hasher: RowHasher
    stride: int
    """One row in this many is sampled."""

    @classmethod
    def for_day(cls, workspace: WorkspaceDays, folder: Path, row_count: int) -> "CopySearch":
        """Returns the search for a day of about this many rows. `folder` holds the transform."""
        prepared = workspace.prepared
        return cls(prepared.fit, folder, RowHasher.of(prepared), 1 + row_count // SAMPLE_SIZE)

    def load_transform(self) -> LoadedTransform:
        """Opens the workspace's transform."""
        return LoadedTransform(Encoder(self.fit, self.folder), self.folder / SIDE_TABLES)

    def sample_hashes(self, labels: Array, encoded: Mapping[str, Any], start: int) -> list[int]:
        """Returns the hashes of the sampled rows of a batch, which begins at the row `start`."""
        sampled = slice(-start % self.stride, None, self.stride)
        words = []
        for column in self.hasher.columns:
            is_label = column.name == self.fit.schema.label
            values = labels.astype(np.int32) if is_label else encoded[column.name]
            if not isinstance(values, np.ndarray):
                values = arrow_values(values, column.dtype)
            words.append(values.view(np.uint32)[sampled])
        return list(self.hasher.hash_words(np.stack(words, axis=1)).tolist())


def can_search(workspace: WorkspaceDays, learned: Mapping[str, DayRows], row_count: int) -> bool:
    """Returns whether searching these days costs little beside evaluating `row_count` rows."""
    searched_rows = sum(workspace.days[name].rows for name in learned)
    if any(column.is_optional for column in workspace.prepared.columns):
        return False
    return 0 < searched_rows <= max(MAX_SEARCHED_ROWS, MAX_SEARCHED_FACTOR * row_count)


def learned_shares(
    session: Session,
    workspace: WorkspaceDays,
    learned: Mapping[str, DayRows],
    samples: Sequence[Sequence[int]],
) -> list[float]:
    """Returns the share of each sample that is among the learned rows, or 0 if that is chance."""
    distinct = [np.unique(np.array(sample, np.uint64)) for sample in samples]
    hashes = np.concatenate(distinct)
    hasher = RowHasher.of(workspace.prepared)
    tasks = []
    task_days = []
    for day_index, (name, rows) in enumerate(learned.items()):
        for file in table_of_days(workspace.prepared.table, [name]).files:
            call = partial(_count_learned, file.path, hasher, rows, file.first_row, hashes)
            tasks.append(Task(call, file.rows, file.rows))
            task_days.append(day_index)
    occurrences = np.zeros((len(learned), len(hashes)), np.int64)
    for index, matches in session.runtime.run("look for copies", tasks):
        occurrences[task_days[index]] += matches
    ends = np.cumsum([len(sample) for sample in distinct])
    return [
        copied_fraction(of_sample) if of_sample.size else 0
        for of_sample in np.split(occurrences, ends[:-1], axis=1)
    ]


def _count_learned(
    path: Path, hasher: RowHasher, learned: DayRows, first_row: int, sample: Array
) -> Array:
    hashes = hasher.hash_file(path)
    return count_matches(hashes[learned.mask(first_row, len(hashes))], sample)
