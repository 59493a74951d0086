"""This module implements the KMeans interfaces of `backends/matrices.py` on the CPU."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering import kmeans
from clickmill.backends.cpu.clustering.bounds import reassign
from clickmill.backends.cpu.clustering.tiling import tile
from clickmill.backends.matrices import Matrix
from clickmill.backends.tiles import TILE_ROWS, Assignment, Tiles


class TiledMatrix:
    """A `Matrix` whose rows are stored as tiles in host memory."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles
        self.rows = tiles.rows

    @property
    def tiles(self) -> Tiles:
        """Returns the rows in the layout that the kernels read."""
        return self._tiles

    @cached_property
    def profile(self) -> Array:
        """Returns each column's minimum, maximum, mean and sum of squared deviations."""
        return kmeans.profile(self.tiles)

    def take(self, indices: Array) -> Array:
        return self.tiles.take(indices)

    def nearest(self, centers: Array) -> "_HostNearest":
        labels, squared_distances = kmeans.nearest(self.tiles, centers)
        return _HostNearest(len(centers), labels, squared_distances)

    def seeding(self, weights: Array) -> "_HostSeeding":
        return _HostSeeding(self.tiles, weights)

    def assign(self, centers: Array, state: Assignment | None, scaling: Array) -> Assignment:
        """Runs a Lloyd pass, and returns the updated `state`, or a new one if that is None."""
        if state is None:
            state = Assignment.initial(self.tiles.padded_rows, centers)
        kmeans.assign(self.tiles, centers, state, scaling)
        return state


class ArrayMatrix(TiledMatrix):
    """A `Matrix` that reads a user's NumPy array in place, and skips rows by Hamerly bounds.

    Tiling the rows that each pass needs costs less than making a tiled copy of the array.
    """

    def __init__(self, table: Array) -> None:
        self._table = table
        self.rows = len(table)

    @property
    def tiles(self) -> Tiles:
        """Returns temporary tiles, which are valid until this thread next asks for some."""
        return tile(self._table.T, keep=False)

    def assign(self, centers: Array, state: Assignment | None, scaling: Array) -> Assignment:
        if state is None:
            state = Assignment.initial(self.rows, centers)
        extent = self.profile[:2]
        reassign(self._table, extent, centers, state, scaling)
        return state


def matrix(rows: Tiles | Array) -> TiledMatrix:
    """Wraps tiles or a two-dimensional array as a `Matrix`, without copying them."""
    return TiledMatrix(rows) if isinstance(rows, Tiles) else ArrayMatrix(rows)


def cache_matrix(matrix: Matrix) -> None:
    """Returns None, since the CPU backend has no device to cache the rows on."""


def load_matrix(matrix: Matrix) -> Matrix:
    """Returns the matrix itself, since its rows are already in host memory."""
    return matrix


def lloyd_pass(centers: Array, scaling: Array) -> "_HostLloydPass":
    """Starts a `LloydPass` with these centers and this fixed-point scale."""
    return _HostLloydPass(centers, scaling)


class _HostLloydPass:
    def __init__(self, centers: Array, scaling: Array) -> None:
        self._centers = centers
        self._scaling = scaling
        self._sums = Assignment.initial(0, centers).sums

    def add(self, matrix: Matrix) -> None:
        self.update(matrix, None)

    def update(self, matrix: Matrix, state: Any) -> Assignment:
        assert isinstance(matrix, TiledMatrix)
        if state is not None and len(state.sums) != len(self._centers):
            state = None  # It was left by a fit with another number of clusters.
        assignment = matrix.assign(self._centers, state, self._scaling)
        self._sums += assignment.sums
        return assignment

    def sums(self) -> Array:
        return self._sums


@dataclass(frozen=True)
class _HostNearest:
    cluster_count: int
    row_labels: Array
    squared_distances: Array

    def labels(self) -> Array:
        return self.row_labels

    def inertia(self) -> float:
        return float(self.squared_distances.sum(dtype=np.float64))

    def sizes(self, mask: Array | None = None) -> Array:
        labels = self.row_labels if mask is None else self.row_labels[mask]
        return np.bincount(labels, minlength=self.cluster_count)

    def distance_sums(self) -> Array:
        return np.bincount(self.row_labels, np.sqrt(self.squared_distances), self.cluster_count)

    def farthest(self, count: int) -> tuple[Array, Array, Array]:
        squares = self.squared_distances
        count = min(count, len(squares))
        # Split the rows into `count` groups. At least `count` rows reach the smallest of the
        # groups' maxima, so that threshold rules out nearly all rows without sorting them.
        groups = squares[: len(squares) // count * count].reshape(count, -1)
        threshold = groups.max(axis=1).min()
        above = np.flatnonzero(squares > threshold)
        tied = np.flatnonzero(squares == threshold)[:count]
        rows = np.concatenate([above[np.argsort(-squares[above], kind="stable")[:count]], tied])
        return rows, squares[rows], self.row_labels[rows]


class _HostSeeding:
    def __init__(self, tiles: Tiles, weights: Array) -> None:
        self._tiles = tiles
        self._weights = weights
        self._min_costs = np.full(tiles.rows, np.inf, weights.dtype)
        self._padded_costs = np.zeros(tiles.padded_rows, weights.dtype)
        self._padded_costs[: tiles.rows] = weights

    def tile_costs(self) -> Array:
        return np.asarray(np.einsum("ij->i", self._padded_costs.reshape(-1, TILE_ROWS)))

    def costs_in(self, tiles: Array) -> Array:
        return np.asarray(self._padded_costs.reshape(-1, TILE_ROWS)[tiles])

    def add_best(self, candidates: Array) -> int:
        costs_by_candidate = []
        for row in self._tiles.take(candidates):
            _, squared_distances = kmeans.nearest(self._tiles, row[None])
            costs = np.minimum(self._min_costs, squared_distances * self._weights)
            costs_by_candidate.append(costs)
        best = np.argmin([costs.sum() for costs in costs_by_candidate])
        self._min_costs = costs_by_candidate[best]
        self._padded_costs[: self._tiles.rows] = self._min_costs
        return int(candidates[best])
