"""This module describes which rows of which prepared Parquet files the loader should read.

A file's rows are narrowed in four steps: by the random train/validation split, by dropping
unclicked rows, by a sample, and then to a range. No step lists the rows that it keeps, so a
selection is small enough to store in the training plan. The dataclasses' field names are therefore
a stored format.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.splits import RandomSplit

_NEGATIVES_STREAM = 3
"""This is part of the seed of `NegativeSampling`, and makes it independent of other draws."""


@dataclass(frozen=True)
class NegativeSampling:
    """A seeded choice of the unclicked rows to keep. It keeps every click."""

    rate: float
    """The probability that an unclicked row is kept."""
    seed: int
    is_inverted: bool = False
    """Whether to keep exactly the rows that would be dropped."""

    def keeps(self, first_row: int, is_click: Array) -> Array:
        """Returns a mask of the rows to keep, among those that start at `first_row`."""
        # Each number takes one step of the generator, so a row's fate depends only on its index.
        generator = np.random.PCG64([self.seed, _NEGATIVES_STREAM]).advance(first_row)
        draws = np.random.Generator(generator).random(len(is_click))
        return np.asarray((is_click | (draws < self.rate)) != self.is_inverted)


@dataclass(frozen=True)
class RowSample:
    """A uniform random sample of the rows that one file contributes to a split."""

    population: int
    """The number of rows that the sample is drawn from."""
    size: int
    """The number of rows in the sample."""
    seed: tuple[int, ...]
    is_left_out: bool = False
    """Whether the selection is inverted, so that it holds every row except the sampled ones."""

    def indices(self) -> Array:
        """Returns the indices of the sampled rows within the population, in ascending order.

        With the same seed, a smaller sample is a subset of a larger one.
        """
        return np.sort(Permutation(self.population, self.seed).positions(0, self.size))


@dataclass(frozen=True)
class FileSelection:
    """The rows that are selected from one Parquet file.

    `skip` and `rows` count only the rows that remain after the three earlier steps.
    """

    path: str
    first_row: int
    """The index of the file's first row among the rows of all files.

    The random split uses these indices to assign each row to a split.
    """
    skip: int
    """The number of rows before the first selected one."""
    rows: int
    """The number of selected rows."""
    identity: tuple[int, int] | None = None
    """The file's `size_and_mtime` when its transform was checked, or None to accept any file."""
    sample: RowSample | None = None


@dataclass(frozen=True)
class RowSelection:
    """An ordered selection of rows from several files, such as the training rows."""

    spans: list[FileSelection]
    """The selection from each file, in order."""
    draw: RandomSplit | None = None
    """The random train/validation split, if there is one."""
    split: int = 0
    """The index of the split of `draw` whose rows are selected. Split 0 is the training split."""
    negatives: NegativeSampling | None = None

    @property
    def negative_rate(self) -> float:
        """Returns the share of the unclicked rows that is kept."""
        return self.negatives.rate if self.negatives else 1

    def keeps(self, first_row: int, labels: Array) -> Array | None:
        """Returns a mask of the rows that the first two steps keep, or None if they keep all."""
        mask = None
        if self.draw:
            mask = self.draw.assign(first_row, len(labels)) == self.split
        if self.negatives:
            is_kept = self.negatives.keeps(first_row, labels != 0)
            mask = is_kept if mask is None else mask & is_kept
        return mask

    @property
    def row_count(self) -> int:
        """Returns the number of selected rows."""
        return sum(file.rows for file in self.spans)

    def between(self, start: int, stop: int) -> "RowSelection":
        """Returns the selected rows from index `start` up to, but not including, `stop`."""
        files = []
        rows_before = 0
        for file in self.spans:
            file_start = max(0, start - rows_before)
            file_stop = min(file.rows, stop - rows_before)
            if file_start < file_stop:
                row_count = file_stop - file_start
                files.append(replace(file, skip=file.skip + file_start, rows=row_count))
            rows_before += file.rows
        return replace(self, spans=files)

    def step_count(self, batch_rows: int, partition_count: int) -> int:
        """Returns the number of steps in an epoch, if each partition yields one batch per step."""
        rows_per_step = partition_count * batch_rows
        return (self.row_count + rows_per_step - 1) // rows_per_step


def size_and_mtime(path: Path) -> tuple[int, int]:
    """Returns a file's size and its modification time in nanoseconds."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns
