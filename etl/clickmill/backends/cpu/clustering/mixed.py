"""This module implements the KMeans interfaces on the CPU, for rows with categories."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.cpu.clustering import kmeans, mixed_kernels
from clickmill.backends.cpu.clustering.results import HostNearest
from clickmill.backends.matrices import Matrix
from clickmill.backends.tiles import TILE_ROWS


class MixedMatrix:
    """A `Matrix` of mixed rows, which are a row-major float32 array in host memory."""

    def __init__(self, values: Array, layout: CategoryLayout) -> None:
        self.values = np.ascontiguousarray(values, np.float32)
        self.layout = layout
        self.rows = len(values)

    @cached_property
    def profile(self) -> Array:
        """Returns the minimum, maximum, mean and squared deviations of each column of a center."""
        layout = self.layout
        level_rows = np.zeros(len(layout.weights), np.int64)
        mixed_kernels.count_levels(self.values, layout.number_count, level_rows)
        numbers = kmeans.profile(self.values)[:, : layout.number_count]
        return np.concatenate([numbers, layout.level_profile(level_rows, self.rows)], axis=1)

    def take(self, indices: Array) -> Array:
        return np.asarray(self.values[indices])

    def nearest(self, centers: Array, state: Any = None) -> HostNearest:
        labels = np.empty(self.rows, np.int32)
        squares = np.empty(self.rows, np.float32)
        table = _table(self.layout, centers)
        mixed_kernels.find_nearest(self.values, self.layout.number_count, table, labels, squares)
        return HostNearest(len(centers), labels, lambda: squares)

    def seeding(self, weights: Array) -> "_MixedSeeding":
        return _MixedSeeding(self, weights)


@dataclass
class _MixedAssignment:
    """The state after a Lloyd pass. `backends.tiles.Assignment` explains the fields."""

    centers: Array
    labels: Array
    limits: Array
    drift: Array
    sums: Array

    def move_centers(self, centers: Array) -> None:
        """Adds each center's own move, and the longest move of any other, to its drift."""
        moves = np.linalg.norm(centers - self.centers, axis=1)
        *_, second_longest, longest = np.sort([0, *moves])
        self.drift += moves + np.where(moves == longest, second_longest, longest)
        self.centers = centers


class MixedLloydPass:
    """A `LloydPass` over mixed rows, which skips the rows whose cluster cannot have changed."""

    def __init__(self, centers: Array, scaling: Array, layout: CategoryLayout) -> None:
        self._centers = centers.astype(np.float32).astype(np.float64)
        self._scaling = np.ascontiguousarray(scaling, np.float64)
        self._layout = layout
        self._table = _table(layout, centers)
        self._sums = np.zeros((len(centers), centers.shape[1] + 1), np.int64)

    def add(self, matrix: Matrix) -> None:
        self.update(matrix, None)

    def update(self, matrix: Matrix, state: Any) -> _MixedAssignment:
        assert isinstance(matrix, MixedMatrix)
        if state is None or len(state.centers) != len(self._centers):
            state = _MixedAssignment(
                self._centers,
                labels=np.full(matrix.rows, -1, np.int32),
                limits=np.empty(matrix.rows, np.float32),
                drift=np.zeros(len(self._centers)),
                sums=np.zeros_like(self._sums),
            )
        assert isinstance(state, _MixedAssignment)
        state.move_centers(self._centers)
        mixed_kernels.reassign(
            matrix.values,
            self._layout.number_count,
            self._table,
            self._scaling,
            state.drift,
            state.labels,
            state.limits,
            state.sums,
        )
        self._sums += state.sums
        return state

    def sums(self) -> Array:
        return self._layout.fixed_point_sums(self._sums, self._scaling)


class _MixedSeeding:
    def __init__(self, matrix: MixedMatrix, weights: Array) -> None:
        self._matrix = matrix
        self._weights = weights
        self._min_costs = np.full(matrix.rows, np.inf, np.float32)
        self._costs = self._as_tiles(weights)

    def tile_costs(self) -> Array:
        return np.asarray(self._costs.sum(axis=1))

    def costs_in(self, tiles: Array) -> Array:
        return np.asarray(self._costs[tiles])

    def add_best(self, candidates: Array) -> int:
        matrix, layout = self._matrix, self._matrix.layout
        table = layout.distance_table(layout.as_centers(matrix.take(candidates)))
        costs = np.empty((len(candidates), matrix.rows), np.float32)
        mixed_kernels.all_distances(matrix.values, layout.number_count, table.T.copy(), costs)
        costs = np.minimum(costs * self._weights, self._min_costs)
        best = int(costs.sum(axis=1, dtype=np.float64).argmin())
        self._min_costs = costs[best]
        self._costs = self._as_tiles(self._min_costs)
        return int(candidates[best])

    @staticmethod
    def _as_tiles(costs: Array) -> Array:
        return np.pad(costs, (0, -len(costs) % TILE_ROWS)).reshape(-1, TILE_ROWS)


def _table(layout: CategoryLayout, centers: Array) -> Array:
    return mixed_kernels.padded_table(layout.distance_table(centers), layout.number_count)
