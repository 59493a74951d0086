"""Says which rows of the workspace's days belong to a part of a model's split."""

import itertools
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import DataError, UsageError
from clickmill.jobs.holdout.learned_days import describe_days, trained_days
from clickmill.jobs.holdout.split import PreparedDayCounts
from clickmill.jobs.prepared_rows import find_prepared_rows
from clickmill.jobs.session import Session
from clickmill.models.stored import Model, SplitDay, StoredSplit, read_metrics
from clickmill.models.versions import version_name
from clickmill.prepared.splits import SPLIT_NAMES, TRAIN, VALID, RandomSplit
from clickmill.prepared.table import PreparedRows


@dataclass(frozen=True)
class DayRows:
    """Some rows of one day: all of them, or those in one part of a random split."""

    split: RandomSplit | None = None
    part: int = 0
    """The index of that part in `SPLIT_NAMES`."""
    offset: int = 0
    """The number of the day's first row among the rows that `split` divides."""

    def mask(self, first_row: int, row_count: int) -> Array:
        """Returns which rows are among these, of those that start at `first_row` of the day."""
        if self.split is None:
            return np.ones(row_count, np.bool_)
        return np.asarray(self.split.assign(self.offset + first_row, row_count) == self.part)


ALL_ROWS = DayRows()


class WorkspaceDays:
    """The prepared days, in which a model's own days are found by content and not by name."""

    def __init__(self, prepared: PreparedRows, counts: PreparedDayCounts) -> None:
        self.prepared = prepared
        self.counts = counts
        self.days = describe_days(prepared, counts)

    @classmethod
    def open(cls, session: Session) -> "WorkspaceDays":
        """Returns the days in crit_parquet/, or raises an error if there are none."""
        prepared = find_prepared_rows(session)
        return cls(prepared, PreparedDayCounts(session.workspace, prepared))

    def learned_rows(self, model: Model) -> dict[str, DayRows]:
        """Returns the rows that a model or its ancestors have learned from, by day.

        The rows that decided when to stop count as learned. So do all rows of a day that only an
        ancestor trained on, since a version does not record its ancestors' splits.
        """
        learned = dict.fromkeys(sorted(self.trained_days(model)), ALL_ROWS)
        split = self.split_of(model)
        if split and not read_metrics(model.folder).model_saw_validation:
            for day, rows in _random_part(split, TRAIN):
                learned |= dict.fromkeys(self._names_of(day), rows)
        return learned

    def trained_days(self, model: Model) -> set[str]:
        """Returns the days of which a model or its ancestors have learned any rows."""
        return trained_days(model, self.prepared, self.counts)

    def has_all_trained_days(self, model: Model) -> bool:
        """Returns whether every day that a model has learned from is still prepared here."""
        return len(
            {self.days[name].key for name in self.trained_days(model) & self.days.keys()}
        ) >= len(model.metadata.days)

    def part_rows(self, model: Model, part: str) -> dict[str, DayRows]:
        """Returns a model's validation or test rows by day, or raises if they are not all here."""
        split = self.split_of(model)
        if split is None:
            raise _missing_day_error(model, part, "one of its days")
        whole_days = split.valid_days if part == VALID else split.test_days
        wanted = [*_random_part(split, part), *((day, ALL_ROWS) for day in whole_days)]
        if not wanted:
            raise UsageError(
                f"{version_name(model)} has no test part.\n"
                "Train it with --split 8:1:1, or name other rows with --days or --input."
            )
        rows_by_name = {}
        for day, rows in wanted:
            names = self._names_of(day)
            if not names:
                raise _missing_day_error(model, part, day.name)
            rows_by_name[day.name if day.name in names else names[0]] = rows
        return rows_by_name

    def _names_of(self, day: SplitDay) -> list[str]:
        return [name for name, each in self.days.items() if each.has_same_rows(day)]

    def split_of(self, model: Model) -> StoredSplit | None:
        """Returns a version's split. For an early version, that needs all of its days here."""
        metrics = read_metrics(model.folder)
        if metrics.split:
            return metrics.split
        keys = {name: key for key, name in model.metadata.days.items()}
        by_key = {day.key: day for day in self.days.values()}
        valid_names = [] if metrics.valid_fraction else metrics.valid_days
        try:
            train_days = [by_key[keys[name]] for name in metrics.train_days]
            valid_days = [self.days[name] for name in valid_names]
        except KeyError:
            return None
        seed = model.metadata.settings.seed
        sizes = []
        if metrics.valid_fraction:
            fraction = Fraction(str(metrics.valid_fraction))
            row_count = sum(day.rows for day in train_days)
            sizes = RandomSplit.from_fractions([1 - fraction, fraction], row_count, seed).sizes
        return StoredSplit(train_days, valid_days, [], sizes, seed)


def _random_part(split: StoredSplit, part: str) -> list[tuple[SplitDay, DayRows]]:
    """Returns each day's rows in one part of a random split, if the split has that part."""
    index = SPLIT_NAMES.index(part)
    if index >= len(split.sizes):
        return []
    sizes = split.sizes
    # The validation rows are the same with and without a test part, so they must compare equal.
    if part == VALID:
        sizes = [sum(sizes) - sizes[index], sizes[index]]
    offsets = itertools.accumulate((day.rows for day in split.train_days), initial=0)
    return [
        (day, DayRows(RandomSplit(sizes, split.seed), index, offset))
        for day, offset in zip(split.train_days, offsets, strict=False)
    ]


def _missing_day_error(model: Model, part: str, day: str) -> DataError:
    return DataError(
        f"--part {part} of {version_name(model)} needs {day}, which is no longer prepared here "
        "with the same rows.\nPrepare it again, or name other rows with --days or --input."
    )
