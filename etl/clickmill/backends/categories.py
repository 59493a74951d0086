"""This module lets KMeans treat categories as scaled one-hot columns, without building those.

A *mixed* row holds its numbers, and then one *level* for each category column. Levels are numbered
through all the category columns, and are stored as floats. A center holds the numbers, and then one
value for each level. The row stands for the vector that has `weights[level]` at each of its levels,
and 0 at all others.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clickmill.arrays import Array


@dataclass(frozen=True)
class CategoryLayout:
    """The columns of mixed rows, and the arithmetic that connects those rows to their centers."""

    number_count: int
    level_counts: tuple[int, ...]
    """The number of levels in each category column."""
    level_weights: tuple[float, ...]

    @cached_property
    def weights(self) -> Array:
        """Returns the weight of each level."""
        return np.array(self.level_weights)

    @property
    def row_width(self) -> int:
        """Returns the number of floats in a row."""
        return self.number_count + len(self.level_counts)

    def levels(self, rows: Array) -> Array:
        """Returns the rows' levels as integers, shaped (rows, category columns)."""
        return rows[:, self.number_count :].astype(np.intp)

    def as_centers(self, rows: Array) -> Array:
        """Returns a center at each of a few rows."""
        centers = np.zeros((len(rows), self.number_count + len(self.weights)))
        centers[:, : self.number_count] = rows[:, : self.number_count]
        levels = self.levels(rows)
        np.put_along_axis(centers[:, self.number_count :], levels, self.weights[levels], axis=1)
        return centers

    def cluster_means(self, rows: Array, labels: Array, cluster_count: int) -> Array:
        """Returns the mean of each cluster's rows as a center. An empty cluster gets zeros."""
        level_count = len(self.weights)
        cells = labels[:, None].astype(np.intp) * level_count + self.levels(rows)
        counts = np.bincount(cells.ravel(), minlength=cluster_count * level_count)
        numbers = [np.bincount(labels, each, cluster_count) for each in rows.T[: self.number_count]]
        sums = np.column_stack([*numbers, counts.reshape(cluster_count, -1) * self.weights])
        return np.asarray(sums / np.bincount(labels, minlength=cluster_count).clip(1)[:, None])

    def distance_table(self, centers: Array) -> Array:
        """Returns the centers as the kernels take them, with one column for each center.

        The first rows hold the centers' numbers. Each later row belongs to a level, and holds what
        that level's category column adds to the squared distance from each center.
        """
        centers = centers.astype(np.float32).astype(np.float64)
        shares = centers[:, self.number_count :]
        starts = np.cumsum((0, *self.level_counts[:-1]))
        norms = np.repeat(np.add.reduceat(shares**2, starts, axis=1), self.level_counts, axis=1)
        squares = np.maximum(norms - shares**2, 0) + (self.weights - shares) ** 2
        table = np.concatenate([centers[:, : self.number_count], squares], axis=1)
        return np.ascontiguousarray(table.T, np.float32)

    def level_profile(self, level_rows: Array, row_count: int) -> Array:
        """Returns the minimum, maximum, mean and sum of squared deviations of each level."""
        shares = level_rows / row_count
        deviations = self.weights**2 * level_rows * (1 - shares)
        return np.stack([0 * self.weights, self.weights, self.weights * shares, deviations])

    def fixed_point_sums(self, counted: Array, scaling: Array) -> Array:
        """Returns the sums of a `LloydPass`, given sums that only count the rows of each level."""
        origins, steps = scaling[:, self.number_count :]
        absent = np.rint(-origins * steps).astype(np.int64)
        present = np.rint((self.weights - origins) * steps).astype(np.int64)
        counts = counted[:, self.number_count : -1]
        sums = counted.copy()
        sums[:, self.number_count : -1] = counts * present + (counted[:, -1:] - counts) * absent
        return sums

    def category_squares(self, left: Array, right: Array) -> Array:
        """Returns what the categories add to the squared distance between each pair of rows."""
        squares = np.zeros((len(left), len(right)))
        for mine, theirs in zip(self.levels(left).T, self.levels(right).T, strict=True):
            lengths = self.weights[mine, None] ** 2 + self.weights[theirs] ** 2
            squares += lengths * (mine[:, None] != theirs)
        return squares

    def project(self, rows: Array, axes: Array) -> Array:
        """Returns the product of the rows' vectors with `axes`, whose columns are axes."""
        level_axes = axes[self.number_count :] * self.weights[:, None]
        numbers = rows[:, : self.number_count] @ axes[: self.number_count]
        return np.asarray(numbers + level_axes[self.levels(rows)].sum(axis=1))

    def weighted_sums(self, rows: Array, factors: Array) -> Array:
        """Returns the transpose of the rows' vectors times `factors`, the adjoint of `project`."""
        sums = np.zeros((len(self.weights), factors.shape[1]))
        np.add.at(sums, self.levels(rows), factors[:, None])
        numbers = rows[:, : self.number_count].T @ factors
        return np.concatenate([numbers, sums * self.weights[:, None]])
