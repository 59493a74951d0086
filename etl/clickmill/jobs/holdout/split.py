"""What `train` and `export` share in keeping validation and test rows apart from training rows."""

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
from clickmill.prepared.splits import TEST, RandomSplit
from clickmill.prepared.table import Prepared, Table
from clickmill.storage.documents import digest
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.workspace.layout import PARQUET
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import Workspace


@dataclass(frozen=True)
class Division:
    """Which rows may be learned from, by a model or by its Transform."""

    days: list[str]
    """All days whose rows are needed, in the order in which they are used."""
    train_days: list[str]
    held_out_days: list[str]
    """The days that have validation or test rows. With a draw, the training days are among them."""
    draw: RandomSplit | None = None
    """If set, it divides the rows of the training days, and only its first split trains."""


class PreparedDays:
    """The counts of the prepared days, and which of those days are copies of each other."""

    def __init__(self, workspace: Workspace, prepared: Prepared) -> None:
        self._workspace = workspace
        # `stats` may have counted other rows under a day's name since it was prepared.
        self.counted = {
            day.name: day
            for day in workspace.manifest.counted
            if prepared.day_keys.get(day.name) == day_key(day, prepared.fit.fingerprint)
        }
        self._copies = self._find_copies()

    def count_files(self, days: Collection[str]) -> list[Path] | None:
        """Returns the files with these days' counts, or None if any is lost."""
        files = []
        for name in days:
            day = self.counted.get(name)
            if not day or len(self._workspace.intact_files(day.files)) < len(day.files):
                return None
            files += [self._workspace.root / file for file in day.files]
        return files

    def with_copies(self, days: Collection[str]) -> set[str]:
        """Returns these days, and all others that hold the same rows as one of them."""
        return {*days}.union(*(group for group in self._copies if not {*group}.isdisjoint(days)))

    def refuse_copies(self, division: Division) -> None:
        """Raises an error if a day with held-out rows is a copy of another day that trains."""
        for group in self._copies:
            for trained, held_out in itertools.permutations(group, 2):
                if trained in division.train_days and held_out in division.held_out_days:
                    raise DataError(
                        f"{trained} and {held_out} hold the same rows, so a model would be judged "
                        "on rows that it has learned from.\nValidate on another day, or drop the "
                        "copy with `clickmill prepare --replace` and the days to keep."
                    )

    def _find_copies(self) -> list[list[str]]:
        """Days with equal counts are copies, whatever their format and the order of their rows."""
        alike, groups = defaultdict(list), defaultdict(list)
        for day in self.counted.values():
            alike[day.rows, day.clicks, *day.nulls.values()].append(day)
        for days in (days for days in alike.values() if len(days) > 1):
            by_content = {day.key: day for day in days}
            are_identical = len(by_content) == 1
            checksums = {
                k: k if are_identical else self._checksum(d) for k, d in by_content.items()
            }
            for day in days:
                groups[checksums[day.key]].append(day.name)
        return [names for names in groups.values() if len(names) > 1]

    def _checksum(self, day: CountedDay) -> str:
        if (files := self.count_files([day.name])) is None:
            return day.key
        sums = [0, 0, 0]
        for column in self._workspace.manifest.schema.features:
            for counts in column_counts(files, column):
                arrays = (
                    each.astype(np.int64) for each in (counts.keys, counts.rows, counts.clicks)
                )
                sums = [crc32(each.data, sum_) for each, sum_ in zip(arrays, sums, strict=True)]
        return digest(day.rows, sums)


def day_key(day: CountedDay, fingerprint: str, folder: str = PARQUET) -> str:
    """Returns the key that `prepare` gives to this day's files under that Transform."""
    return digest(PARQUET_FORMAT, day.name, day.key, day.parts, fingerprint, folder)


def days_for_testing(names: Sequence[str]) -> list[str]:
    """Returns the days with the word "test" in their names. If all have it, it sets none apart."""
    found = [name for name in names if TEST in re.split("[^a-z]+", name.lower())]
    return found if len(found) < len(names) else []


def table_of_days(table: Table, days: Sequence[str]) -> Table:
    """Returns the files of these days in this order, with their rows numbered from 0."""
    ranks = {day: rank for rank, day in enumerate(days)}
    pairs = [pair for pair in zip(table.days, table.files, strict=True) if pair[0] in ranks]
    pairs.sort(key=lambda pair: ranks[pair[0]])
    firsts = itertools.accumulate((file.rows for _, file in pairs), initial=0)
    files = [replace(file, first_row=at) for (_, file), at in zip(pairs, firsts, strict=False)]
    return replace(table, files=files, days=[day for day, _ in pairs])
