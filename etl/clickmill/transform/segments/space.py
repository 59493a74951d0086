"""This module defines the space in which rows are clustered.

A space is defined on raw values alone, so it outlives the transform that it was derived from. A row
of it has the numbers, then their flags for missing cells, and then a level for each category, as
`backends/categories.py` describes. The field names are a stored format.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from clickmill.arrays import Array, ArrowArray, dense_values
from clickmill.backends.categories import CategoryLayout
from clickmill.transform.numbers import NumberEncoder
from clickmill.transform.rules import Dense

FLAG_VALUE = 2.0
"""A missing cell's flag has this value. A flag that is set in half the rows has a variance of 1."""


class RawColumn(NamedTuple):
    """A column of raw cells, as keys and each row's index among them."""

    keys: Array
    texts: ArrowArray | None
    codes: Array
    """A missing cell has the code -1 or `len(keys)`."""


class NumberAxis(msgspec.Struct, frozen=True, kw_only=True):
    """A numeric column of a space."""

    name: str
    rules: Dense | None
    """The recipe's rules for the column, or None if another tool prepared the rows."""
    learned: dict[str, Any] = {}
    present: tuple[float, float] | None = None
    """The mean and the deviation of the prepared values of present cells, with --missing flag."""
    has_flag: bool = False

    def from_prepared(self, prepared: Array, is_missing: Array) -> Array:
        """Returns the coordinates of prepared values, in which NaN stands for a null."""
        if self.present:
            mean, std = self.present
            prepared = np.where(is_missing, 0, (prepared.astype(np.float64) - mean) / std)
        return np.where(np.isnan(prepared), 0, prepared).astype(np.float32)

    def from_raw(self, numbers: Array) -> Array:
        """Returns the coordinates of raw numbers, in which NaN stands for a missing cell."""
        prepared = numbers
        if self.rules:
            prepared = NumberEncoder(self.rules, self.learned).encode_numbers(numbers)
        return self.from_prepared(prepared, np.isnan(numbers))

    def to_prepared(self, coordinate: float) -> float:
        """Returns the prepared value at a coordinate."""
        mean, std = self.present or (0, 1)
        return coordinate * std + mean


class CategoryAxis(msgspec.Struct, frozen=True, kw_only=True):
    """A category column of a space.

    Its levels are `values`, then the missing cell, and then all other values. That last level has a
    weight of 0, because rare values say nothing about which rows are alike.
    """

    name: str
    values: list[str]
    weight: float
    """The length of a one-hot vector, at which the column has a total variance of about 1."""

    @property
    def missing_level(self) -> int:
        """Returns the level of a missing cell."""
        return len(self.values)

    @property
    def other_level(self) -> int:
        """Returns the level of every value that is not listed."""
        return len(self.values) + 1

    def levels_of(self, keys: Array, texts: ArrowArray | None) -> Array:
        """Returns the level of each present value. Without texts, the values are hex hashes."""
        if texts is None:
            listed = np.array([int(value, 16) for value in self.values], np.uint32)
            return find_positions(listed, keys, self.other_level)
        import pyarrow.compute as pc

        positions = pc.index_in(texts, pa.array(self.values, texts.type))
        return np.asarray(pc.fill_null(positions, self.other_level).to_numpy())


class ClusterSpace(msgspec.Struct, frozen=True, kw_only=True):
    """The columns by which rows are clustered, and how each is normalized."""

    numbers: list[NumberAxis]
    categories: list[CategoryAxis] = []

    @property
    def columns(self) -> list[str]:
        """Returns the names of the columns."""
        return [axis.name for axis in self.numbers] + [axis.name for axis in self.categories]

    @property
    def flagged(self) -> list[str]:
        """Returns the names of the numeric columns that have a flag."""
        return [axis.name for axis in self.numbers if axis.has_flag]

    @property
    def coordinate_names(self) -> list[str]:
        """Returns the column behind each value of a row."""
        names = [axis.name for axis in self.numbers]
        return names + self.flagged + [axis.name for axis in self.categories]

    @property
    def layout(self) -> CategoryLayout | None:
        """Returns the layout of the rows, or None if they have no categories."""
        if not self.categories:
            return None
        weights: list[float] = []
        for axis in self.categories:
            weights += [axis.weight] * axis.other_level + [0]
        level_counts = tuple(axis.other_level + 1 for axis in self.categories)
        return CategoryLayout(len(self.numbers) + len(self.flagged), level_counts, tuple(weights))

    @property
    def center_width(self) -> int:
        """Returns the number of values in a center."""
        level_count = sum(axis.other_level + 1 for axis in self.categories)
        return len(self.numbers) + len(self.flagged) + level_count

    def is_valid(self, *, has_texts: bool) -> bool:
        """Returns whether it gives finite rows. A stored space may have been edited."""
        try:
            with np.errstate(all="ignore"):
                numbers = [axis.from_raw(np.array([1.0, np.nan])) for axis in self.numbers]
            if not has_texts:
                for category in self.categories:
                    category.levels_of(np.zeros(1, np.uint32), None)
        except (KeyError, TypeError, ValueError, OverflowError):
            return False
        has_deviations = all(axis.present[1] > 0 for axis in self.numbers if axis.present)
        return bool(self.columns and has_deviations and np.isfinite(numbers).all())

    def rows(self, columns: Mapping[str, RawColumn], row_count: int) -> Array:
        """Returns raw rows in this space, as a row-major float32 array."""
        coordinates = np.empty((len(self.coordinate_names), row_count), np.float32)
        flags = iter(coordinates[len(self.numbers) :])
        for axis, output in zip(self.numbers, coordinates, strict=False):
            keys, _, codes = columns[axis.name]
            numbers = np.append(dense_values(keys).astype(np.float64), np.nan)
            output[:] = axis.from_raw(numbers)[codes]
            if axis.has_flag:
                next(flags)[:] = FLAG_VALUE * np.isnan(numbers)[codes]
        first_level = 0
        for category, output in zip(self.categories, flags, strict=True):
            keys, texts, codes = columns[category.name]
            levels = np.append(category.levels_of(keys, texts), category.missing_level)
            output[:] = first_level + levels[codes]
            first_level += category.other_level + 1
        return np.ascontiguousarray(coordinates.T)


def find_positions(listed: Array, values: Array, default: int) -> Array:
    """Returns each value's position in `listed`, or `default` if it is not there."""
    if not len(listed):
        return np.full(len(values), default)
    order = listed.argsort()
    positions = order.take(listed[order].searchsorted(values), mode="clip")
    return np.where(listed[positions] == values, positions, default)
