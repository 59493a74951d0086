"""Defines the train/validation split, and finds days that are exact copies of each other."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32

from clickmill.counts.runs import column_counts
from clickmill.errors import DataError
from clickmill.prepared.days import generation_of
from clickmill.prepared.splits import TEST, RandomSplit
from clickmill.prepared.table import ParquetTable, PreparedRows
from clickmill.storage.documents import digest
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import Workspace


@dataclass(frozen=True)
class TrainValidationSplit:
    """A train/validation split, which says what a model or its transform may learn from."""

    days: list[str]
    """All days whose rows are needed, in the order in which they are used."""
    train_days: list[str]
    held_out_days: list[str]
    """The days with validation or test rows. With a random split, the training days have some."""
    random_split: RandomSplit | None = None
    """If this is set, it divides the training days' rows, and only its first split trains."""


class PreparedDayCounts:
    """The stored counts of the prepared days, which show whether days are copies of each other."""

    def __init__(self, workspace: Workspace, prepared: PreparedRows) -> None:
        self._workspace = workspace
        self.counted = {
            day.name: day
            for day in workspace.manifest.counted
            if day.name in prepared.day_keys
            and generation_of(day, workspace.manifest.results, prepared.fit.lineage)
        }
        """Each prepared day's counts, by its name.

        A day is absent if `stats` has counted other rows under its name since it was prepared.
        """
        self._copy_groups = self._find_copies()

    def count_files(self, days: Collection[str]) -> list[Path] | None:
        """Returns the files with these days' counts, or None if any is missing or damaged."""
        files = []
        for name in days:
            day = self.counted.get(name)
            if not day or len(self._workspace.intact_files(day.files)) < len(day.files):
                return None
            files += [self._workspace.root / file for file in day.files]
        return files

    def with_copies(self, days: Collection[str]) -> set[str]:
        """Returns these days, and all others that hold the same rows as one of them."""
        names = set(days)
        for group in self._copy_groups:
            if any(name in days for name in group):
                names.update(group)
        return names

    def refuse_copies(self, split: TrainValidationSplit) -> None:
        """Raises an error if a day with held-out rows is a copy of another day that trains."""
        for group in self._copy_groups:
            for train_day, held_out_day in itertools.permutations(group, 2):
                if train_day in split.train_days and held_out_day in split.held_out_days:
                    raise DataError(
                        f"{train_day} and {held_out_day} hold the same rows, so a model would be "
                        "evaluated on rows that it has learned from.\nValidate on another day, or "
                        "drop the copy with `clickmill prepare --drop`."
                    )

    def _find_copies(self) -> list[list[str]]:
        """Returns the groups of days that have equal counts.

        Such days are copies, whatever their file format and the order of their rows. The counts
        are read only for days whose totals are equal and whose cache keys differ.
        """
        days_by_totals = defaultdict(list)
        for day in self.counted.values():
            days_by_totals[day.rows, day.clicks, *day.nulls.values()].append(day)

        names_by_checksum = defaultdict(list)
        for days in days_by_totals.values():
            days_by_key = {day.key: day for day in days}
            if len(days_by_key) == 1:
                checksums = {key: key for key in days_by_key}
            else:
                checksums = {key: self._checksum(day) for key, day in days_by_key.items()}
            for day in days:
                names_by_checksum[checksums[day.key]].append(day.name)
        return [names for names in names_by_checksum.values() if len(names) > 1]

    def _checksum(self, day: CountedDay) -> str:
        """Returns a digest of the day's counts, or its cache key if they cannot be read."""
        files = self.count_files([day.name])
        if files is None:
            return day.key
        # Each array has its own checksum, so it does not matter how the counts are batched.
        checksums = [0, 0, 0]
        for column in self._workspace.manifest.schema.features:
            for counts in column_counts(files, column):
                for index, array in enumerate((counts.keys, counts.rows, counts.clicks)):
                    words = array if array.dtype == np.float64 else array.astype(np.int64)
                    checksums[index] = crc32(words.data, checksums[index])
        return digest(day.rows, checksums)


def days_for_testing(names: Sequence[str]) -> list[str]:
    """Returns the days with the word "test" in their names, or none if every day has it."""
    test_days = [name for name in names if TEST in re.split("[^a-z]+", name.lower())]
    return test_days if len(test_days) < len(names) else []


def table_of_days(table: ParquetTable, days: Sequence[str]) -> ParquetTable:
    """Returns a table of only these days, in this order, with their rows numbered from 0."""
    files_by_day = defaultdict(list)
    for day, file in zip(table.file_days, table.files, strict=True):
        files_by_day[day].append(file)

    files = []
    file_days = []
    first_row = 0
    for day in days:
        for file in files_by_day.pop(day, []):
            files.append(replace(file, first_row=first_row))
            file_days.append(day)
            first_row += file.rows
    return replace(table, files=files, file_days=file_days)
