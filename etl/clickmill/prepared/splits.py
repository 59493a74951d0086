"""Assigns each prepared row to the training, validation or test split.

Rows are numbered from 0 through all days in order. A split is identified by its index in
SPLIT_NAMES. The field names of the classes here go into cache keys, and must not change.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from clickmill.arrays import Array
from clickmill.prepared.permutation import Permutation

# These are the values that --split takes besides a list of fractions.
NONE = "none"
BY_DAY = "day"
HALVES = "halves"

TRAIN = "train"
VALID = "valid"
TEST = "test"
SPLIT_NAMES = TRAIN, VALID, TEST
_TRAIN_INDEX, _VALID_INDEX, _TEST_INDEX = range(len(SPLIT_NAMES))

_SPLIT_SEED_SALT = 1
"""Makes the permutation of a random split differ from that of a shuffle with the same seed."""


def parse_fractions(text: str) -> list[Fraction] | None:
    """Parses "0.8,0.1,0.1" or "8:1:1" into fractions that sum to 1, or returns None if invalid.

    There must be two or three positive numbers, which are all whole or else sum to 1.
    """
    items = [item.strip() for item in re.split("[,:]", text)]
    if not all(re.fullmatch(r"[0-9]{0,20}\.?[0-9]{1,20}", item) for item in items):
        return None
    weights = list(map(Fraction, items))
    if not 1 < len(weights) <= len(SPLIT_NAMES) or 0 in weights:
        return None
    total = sum(weights)
    if total != 1 and any(weight.denominator != 1 for weight in weights):
        return None
    return [weight / total for weight in weights]


@dataclass(frozen=True)
class RangeSplit:
    """A split that assigns whole ranges of consecutive rows, such as days."""

    spans: tuple[tuple[int, int, int], ...]
    """The ranges in row order, each as (split index, first row, end row)."""

    @property
    def sizes(self) -> list[int]:
        """Returns the total number of rows in each split."""
        _, _, row_count = self.spans[-1]
        return self.counts(0, row_count)

    def counts(self, first: int, rows: int) -> list[int]:
        """Returns how many of the `rows` rows that start at `first` are in each split."""
        counts = [0] * (1 + max(split for split, _, _ in self.spans))
        for split, start, end in self.spans:
            counts[split] += max(0, min(end, first + rows) - max(start, first))
        return counts

    def assign(self, first: int, rows: int) -> Array:
        """Returns the split index of each of the `rows` rows that start at `first`."""
        splits, _, ends = np.array(self.spans).T
        lengths = np.diff(np.clip(ends, first, first + rows), prepend=first)
        return np.repeat(splits.astype(np.uint8), lengths)


@dataclass(frozen=True)
class RandomSplit:
    """A seeded random split with exact sizes.

    A row's split depends on its row number, and not on how the rows are divided into parts.
    """

    sizes: list[int]
    """The total number of rows in each split."""
    seed: int

    @classmethod
    def from_fractions(cls, fractions: Sequence[Fraction], rows: int, seed: int) -> "RandomSplit":
        """Returns a split with these fractions. Training takes the rows left after rounding."""
        held_out_sizes = [round(fraction * rows) for fraction in fractions[1:]]
        return cls([rows - sum(held_out_sizes), *held_out_sizes], seed)

    def counts(self, first: int, rows: int) -> list[int]:
        """Returns how many of the `rows` rows that start at `first` are in each split."""
        return list(np.bincount(self.assign(first, rows), minlength=len(self.sizes)).tolist())

    def assign(self, first: int, rows: int) -> Array:
        """Returns the split index of each of the `rows` rows that start at `first`.

        The permuted rows are cut into training, test and validation, in that order. Validation
        comes last so that the same fraction selects the same rows with or without a test split.
        """
        positions = Permutation(sum(self.sizes), (self.seed, _SPLIT_SEED_SALT)).positions(
            first, rows
        )
        order = np.array([_TRAIN_INDEX, *reversed(range(1, len(self.sizes)))], np.uint8)
        ends = np.cumsum([self.sizes[split] for split in order])
        return np.asarray(order[ends.searchsorted(positions, "right")])


@dataclass(frozen=True)
class WithTestDays:
    """A split that divides the first rows by `split`, and tests on the `test_rows` that follow."""

    split: RangeSplit | RandomSplit
    test_rows: int

    @property
    def sizes(self) -> list[int]:
        """Returns the total number of rows in each of the three splits."""
        sizes = [0] * len(SPLIT_NAMES)
        for index, size in enumerate(self.split.sizes):
            sizes[index] = size
        sizes[_TEST_INDEX] += self.test_rows
        return sizes

    def counts(self, first: int, rows: int) -> list[int]:
        """Returns how many of the `rows` rows that start at `first` are in each split."""
        return list(np.bincount(self.assign(first, rows), minlength=len(SPLIT_NAMES)).tolist())

    def assign(self, first: int, rows: int) -> Array:
        """Returns the split index of each of the `rows` rows that start at `first`."""
        splits = np.full(rows, _TEST_INDEX, np.uint8)
        rows_before_test_days = min(rows, sum(self.split.sizes) - first)
        if rows_before_test_days > 0:
            splits[:rows_before_test_days] = self.split.assign(first, rows_before_test_days)
        return splits


Split = RangeSplit | RandomSplit | WithTestDays


def split_by_day(days: Mapping[str, int], valid: Sequence[str]) -> RangeSplit:
    """Validates on the days in `valid`, and trains on the others. `days` has each day's rows."""
    spans = []
    for name, start, end in _day_ranges(days):
        split = _VALID_INDEX if name in valid else _TRAIN_INDEX
        spans.append((split, start, end))
    return RangeSplit(tuple(spans))


def split_last_day(days: Mapping[str, int]) -> RangeSplit:
    """Validates on the first half of the last day, tests on its second, and trains on the rest.

    If the last day has an odd number of rows, validation gets the extra one.
    """
    _, start, end = list(_day_ranges(days))[-1]
    middle = start + (end - start + 1) // 2
    return RangeSplit(
        ((_TRAIN_INDEX, 0, start), (_VALID_INDEX, start, middle), (_TEST_INDEX, middle, end))
    )


def _day_ranges(days: Mapping[str, int]) -> Iterator[tuple[str, int, int]]:
    """Yields each day's name, first row and end row."""
    start = 0
    for name, rows in days.items():
        yield name, start, start + rows
        start += rows
