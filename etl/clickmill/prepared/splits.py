"""Which rows train, which validate and which test."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from clickmill.arrays import Array
from clickmill.prepared.permutation import Permutation

NONE, BY_DAY, HALVES = "none", "day", "halves"
TRAIN, VALID, TEST = NAMES = "train", "valid", "test"
_DRAWING = 1
"""Sets the permutation of a draw apart from that of a shuffle with the same seed."""


def parse_fractions(text: str) -> list[Fraction] | None:
    """Of "0.8,0.1,0.1" or "8:1:1"."""
    items = [item.strip() for item in re.split("[,:]", text)]
    if not all(re.fullmatch(r"[0-9]{0,20}\.?[0-9]{1,20}", item) for item in items):
        return None
    shares = list(map(Fraction, items))
    are_parts = all(share.denominator == 1 for share in shares)
    if not 1 < len(shares) <= len(NAMES) or not all(shares) or not (are_parts or sum(shares) == 1):
        return None
    return [share / sum(shares) for share in shares]


@dataclass(frozen=True)
class Spans:
    """Each split is some stretches of the rows, as (split, first row, end)."""

    spans: tuple[tuple[int, int, int], ...]

    @property
    def sizes(self) -> list[int]:
        return self.counts(0, self.spans[-1][2])

    def counts(self, first: int, rows: int) -> list[int]:
        """Of these rows, how many each split has."""
        counts = [0] * (1 + max(split for split, *_ in self.spans))
        for split, start, end in self.spans:
            counts[split] += max(0, min(end, first + rows) - max(start, first))
        return counts

    def of(self, first: int, rows: int) -> Array:
        """Each row's split."""
        splits, _, ends = np.array(self.spans).T
        lengths = np.diff(np.clip(ends, first, first + rows), prepend=first)
        return np.repeat(splits.astype(np.uint8), lengths)


@dataclass(frozen=True)
class Draw:
    """Rows are drawn by their numbers alone, so the sizes are exact and parts do not show."""

    sizes: list[int]
    seed: int

    @classmethod
    def by(cls, shares: Sequence[Fraction], rows: int, seed: int) -> "Draw":
        others = [round(share * rows) for share in shares[1:]]
        return cls([rows - sum(others), *others], seed)

    def counts(self, first: int, rows: int) -> list[int]:
        return list(np.bincount(self.of(first, rows), minlength=len(self.sizes)).tolist())

    def of(self, first: int, rows: int) -> Array:
        """Returns each row's split.

        Validation takes the last places, so that the same share of the same rows validates
        whether or not there is a test split.
        """
        places = Permutation(sum(self.sizes), (self.seed, _DRAWING)).of(first, rows)
        order = np.array([0, *range(len(self.sizes) - 1, 0, -1)], np.uint8)
        ends = np.cumsum([self.sizes[split] for split in order])
        return np.asarray(order[ends.searchsorted(places, "right")])


@dataclass(frozen=True)
class WithTestDays:
    """A split of the first rows. The `test_rows` rows that follow them all join the test split."""

    split: Spans | Draw
    test_rows: int

    @property
    def sizes(self) -> list[int]:
        train, valid, test = [*self.split.sizes, 0, 0][: len(NAMES)]
        return [train, valid, test + self.test_rows]

    def counts(self, first: int, rows: int) -> list[int]:
        return list(np.bincount(self.of(first, rows), minlength=len(NAMES)).tolist())

    def of(self, first: int, rows: int) -> Array:
        splits = np.full(rows, NAMES.index(TEST), np.uint8)
        if (divided := min(rows, sum(self.split.sizes) - first)) > 0:
            splits[:divided] = self.split.of(first, divided)
        return splits


Split = Spans | Draw | WithTestDays


def by_day(days: Mapping[str, int], valid: Sequence[str]) -> Spans:
    return Spans(tuple((int(name in valid), start, end) for name, start, end in _spans(days)))


def by_halves(days: Mapping[str, int]) -> Spans:
    """The first half of the last day validates, and takes an odd row."""
    *_, (_, start, end) = _spans(days)
    middle = start + -(-(end - start) // 2)
    return Spans(((0, 0, start), (1, start, middle), (2, middle, end)))


def _spans(days: Mapping[str, int]) -> Iterator[tuple[str, int, int]]:
    ends = itertools.accumulate(days.values())
    return ((name, end - rows, end) for (name, rows), end in zip(days.items(), ends, strict=True))
