"""The CPU's handles for KMeans, as backends/matrices.py describes them."""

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
    """Rows that lie in tiles."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles, self.rows = tiles, tiles.rows

    @property
    def tiles(self) -> Tiles:
        return self._tiles

    @cached_property
    def profile(self) -> Array:
        return kmeans.profile(self.tiles)

    def take(self, indices: Array) -> Array:
        return self.tiles.take(indices)

    def nearest(self, centers: Array) -> "_Nearest":
        return _Nearest(len(centers), *kmeans.nearest(self.tiles, centers))

    def seeding(self, weights: Array) -> "_Seeding":
        return _Seeding(self.tiles, weights)

    def assign(self, centers: Array, state: Assignment | None, grid: Array) -> Assignment:
        state = state or Assignment.blank(self.tiles.room, centers)
        kmeans.assign(self.tiles, centers, state, grid)
        return state


class TableMatrix(TiledMatrix):
    """A user's array, which stays as it is: tiling what a pass needs costs less than a copy."""

    def __init__(self, table: Array) -> None:
        self._table, self.rows = table, len(table)

    @property
    def tiles(self) -> Tiles:
        return tile(self._table.T, keep=False)

    def assign(self, centers: Array, state: Assignment | None, grid: Array) -> Assignment:
        state = state or Assignment.blank(self.rows, centers)
        reassign(self._table, self.profile[:2], centers, state, grid)
        return state


def matrix(rows: Tiles | Array) -> TiledMatrix:
    return TiledMatrix(rows) if isinstance(rows, Tiles) else TableMatrix(rows)


def hold_matrix(matrix: Matrix) -> None:
    """The CPU has no device to copy the rows to."""


def load_matrix(matrix: Matrix) -> Matrix:
    return matrix


def lloyd_pass(centers: Array, grid: Array) -> "_LloydPass":
    return _LloydPass(centers, grid)


class _LloydPass:
    def __init__(self, centers: Array, grid: Array) -> None:
        self._centers, self._grid = centers, grid
        self._sums = Assignment.blank(0, centers).sums

    def add(self, matrix: Matrix) -> None:
        self.update(matrix, None)

    def update(self, matrix: Matrix, state: Any) -> Assignment:
        assert isinstance(matrix, TiledMatrix)
        suits = state and len(state.sums) == len(self._centers)
        assignment = matrix.assign(self._centers, state if suits else None, self._grid)
        self._sums += assignment.sums
        return assignment

    def sums(self) -> Array:
        return self._sums


@dataclass(frozen=True)
class _Nearest:
    clusters: int
    found: Array
    squares: Array

    def labels(self) -> Array:
        return self.found

    def inertia(self) -> float:
        return float(self.squares.sum(dtype=np.float64))

    def sizes(self, chosen: Array | None = None) -> Array:
        labels = self.found if chosen is None else self.found[chosen]
        return np.bincount(labels, minlength=self.clusters)

    def distance_sums(self) -> Array:
        return np.bincount(self.found, np.sqrt(self.squares), self.clusters)

    def farthest(self, count: int) -> tuple[Array, Array, Array]:
        # The least of `count` stretches' maxima rules out nearly all rows without sorting them.
        squares, count = self.squares, min(count, len(self.squares))
        bar = squares[: len(squares) // count * count].reshape(count, -1).max(axis=1).min()
        above, level = np.flatnonzero(squares > bar), np.flatnonzero(squares == bar)[:count]
        rows = np.concatenate([above[np.argsort(-squares[above], kind="stable")[:count]], level])
        return rows, squares[rows], self.found[rows]


class _Seeding:
    def __init__(self, tiles: Tiles, weights: Array) -> None:
        self._tiles, self._weights = tiles, weights
        self._least = np.full(tiles.rows, np.inf, weights.dtype)
        self._costs = np.zeros(tiles.room, weights.dtype)
        self._costs[: tiles.rows] = weights

    def tile_costs(self) -> Array:
        return np.asarray(np.einsum("ij->i", self._costs.reshape(-1, TILE_ROWS)))

    def costs_in(self, tiles: Array) -> Array:
        return np.asarray(self._costs.reshape(-1, TILE_ROWS)[tiles])

    def add_best(self, candidates: Array) -> int:
        costs = [
            np.minimum(self._least, kmeans.nearest(self._tiles, row[None])[1] * self._weights)
            for row in self._tiles.take(candidates)
        ]
        best = np.argmin([cost.sum() for cost in costs])
        self._costs[: self._tiles.rows] = self._least = costs[best]
        return int(candidates[best])
