"""The tasks that count the raw values in each cluster, over all rows.

They count by *group*: each cluster with a profile is a group, the noise is the next one, and all
other clusters together are the last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.jobs.cluster.profile_bins import NumberBins
from clickmill.jobs.cluster.tallies import read_saved_labels
from clickmill.prepared.columns import ColumnReader, open_columns
from clickmill.prepared.table import TableFile
from clickmill.transform.residuals import NumberDecoder
from clickmill.transform.segments.space import find_positions

NULL_ID = -1
"""A null in a category column counts as this id."""


@dataclass(frozen=True)
class Grouping:
    """Where the rows' labels are, and which group each label belongs to."""

    label_folder: Path
    groups: Array
    """The group of each cluster as uint8, and then that of the noise, which -1 indexes."""
    count: int

    def open_files(self, files: Sequence[TableFile]) -> Iterator[tuple[ColumnReader, Array]]:
        """Yields a reader for each file that has rows, and the group of each of those rows."""
        for file in files:
            if file.rows:
                with open_columns(file) as reader:
                    yield reader, self.groups.take(read_saved_labels(self.label_folder, file))


@dataclass(frozen=True)
class NumberColumn:
    """A numeric column to count."""

    name: str
    decode: NumberDecoder | None
    bins: NumberBins

    def read(self, reader: ColumnReader) -> tuple[Array, Array, int]:
        """Returns each row's code, each code's bin, and the number of bins."""
        numbers, codes = reader.raw(self.name, self.decode)
        return codes, self.bins.find(numbers), len(self.bins.values) + 1


@dataclass(frozen=True)
class CategoryColumn:
    """A category to count. It has a bin for each of some values, and a last one for all others."""

    name: str
    values: dict[int, str | None]
    """The raw value of each id that has a bin. None stands for a missing cell."""

    def read(self, reader: ColumnReader) -> tuple[Array, Array, int]:
        """Returns each row's code, each code's bin, and the number of bins."""
        ids, codes = reader.prepared(self.name)
        ids = np.nan_to_num(ids, nan=NULL_ID)
        bins = find_positions(np.array(list(self.values)), ids, len(self.values))
        return codes, bins, len(self.values) + 1


class ValueCounts(NamedTuple):
    """The number of rows for each of some pairs of a group and a number, sorted by both."""

    groups: Array
    numbers: Array
    rows: Array

    @classmethod
    def add_up(cls, parts: Sequence["ValueCounts"]) -> "ValueCounts":
        """Returns the totals of counts whose pairs may repeat and be in any order."""
        groups, numbers, rows = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((numbers, groups))
        groups, numbers = groups[order], numbers[order]
        is_first = np.ones(len(order), np.bool_)
        is_first[1:] = (groups[1:] != groups[:-1]) | (numbers[1:] != numbers[:-1])
        totals = np.bincount(is_first.cumsum() - 1, rows[order]).astype(np.int64)
        return cls(groups[is_first], numbers[is_first], totals)


def count_bins(
    files: Sequence[TableFile], grouping: Grouping, columns: Sequence[NumberColumn | CategoryColumn]
) -> dict[str, Array]:
    """Returns each column's number of rows by group and bin."""
    totals: dict[str, Array] = {}
    for reader, groups in grouping.open_files(files):
        for column in columns:
            codes, bins, bin_count = column.read(reader)
            counts = host().count_bins(codes, bins, groups, (grouping.count, bin_count))
            totals[column.name] = totals.get(column.name, 0) + counts
    return totals


def collect_numbers(
    files: Sequence[TableFile], grouping: Grouping, wanted: Sequence[tuple[NumberColumn, Array]]
) -> dict[str, ValueCounts]:
    """Returns each column's counts of the numbers in some bins, which a mask by group selects."""
    totals: dict[str, ValueCounts] = {}
    for reader, groups in grouping.open_files(files):
        for column, is_wanted in wanted:
            numbers, codes = reader.raw(column.name, column.decode)
            bins = column.bins.find(numbers)
            rows = np.flatnonzero(np.logical_or.reduce(is_wanted)[bins].take(codes))
            rows = rows[is_wanted[groups[rows], bins[codes[rows]]]]
            pairs = codes[rows].astype(np.int64) * grouping.count + groups[rows]
            pairs, counts = np.unique(pairs, return_counts=True)
            found = [ValueCounts(pairs % grouping.count, numbers[pairs // grouping.count], counts)]
            if column.name in totals:
                found.append(totals[column.name])
            totals[column.name] = ValueCounts.add_up(found)
    return totals
