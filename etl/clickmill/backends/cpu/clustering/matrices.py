"""This module implements the KMeans interfaces of `backends/matrices.py` on the CPU."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.cpu.clustering import kmeans
from clickmill.backends.cpu.clustering.mixed import MixedLloydPass, MixedMatrix
from clickmill.backends.cpu.clustering.passes import Reassigner
from clickmill.backends.cpu.clustering.results import HostNearest
from clickmill.backends.cpu.clustering.seeding import HostSeeding
from clickmill.backends.cpu.clustering.tiling import tile
from clickmill.backends.matrices import LloydPass, Matrix
from clickmill.backends.tiles import Assignment, Tiles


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
        rows = self.stored_rows
        is_contiguous = isinstance(rows, Tiles) or rows.flags.c_contiguous
        return kmeans.profile(rows if is_contiguous else self.tiles)

    def take(self, indices: Array) -> Array:
        return self.tiles.take(indices)

    @property
    def stored_rows(self) -> Tiles | Array:
        """Returns the rows as they are stored."""
        return self._tiles

    def nearest(self, centers: Array, state: Any = None) -> HostNearest:
        labels, squared_distances = kmeans.nearest(self.tiles, centers)
        return HostNearest(len(centers), labels, lambda: squared_distances)

    def seeding(self, weights: Array) -> HostSeeding:
        return HostSeeding(self.tiles, weights)


class ArrayMatrix(TiledMatrix):
    """A `Matrix` that reads a NumPy array in place, without a tiled copy.

    A Lloyd pass is fastest if the array is row-major, because it reads only some of the rows.
    """

    def __init__(self, table: Array) -> None:
        self._table = table
        self.rows = len(table)

    @property
    def tiles(self) -> Tiles:
        """Returns temporary tiles, which are valid until this thread next asks for some."""
        return tile(self._table.T, keep=False)

    @property
    def stored_rows(self) -> Array:
        return self._table

    def take(self, indices: Array) -> Array:
        return np.asarray(self._table[indices])

    def nearest(self, centers: Array, state: Any = None) -> HostNearest:
        if state is None or len(state.centers) != len(centers):
            return super().nearest(centers)
        Reassigner(centers, state.scaling, self._table.dtype).reassign(self._table, state)
        labels = state.labels.copy()
        measure = partial(kmeans.squared_distances, self._table, centers, labels)
        return HostNearest(len(centers), labels, measure)


def matrix(rows: Tiles | Array, layout: CategoryLayout | None = None) -> TiledMatrix | MixedMatrix:
    """Wraps tiles or a two-dimensional array as a `Matrix`, without copying them."""
    if isinstance(rows, Tiles):
        return TiledMatrix(rows)
    return MixedMatrix(rows, layout) if layout else ArrayMatrix(rows)


def cache_matrix(matrix: Matrix) -> None:
    """Returns None, since the CPU backend has no device to cache the rows on."""


def load_matrix(matrix: Matrix) -> Matrix:
    """Returns the matrix itself, since its rows are already in host memory."""
    return matrix


def lloyd_pass(centers: Array, scaling: Array, layout: CategoryLayout | None = None) -> LloydPass:
    """Starts a `LloydPass` with these centers and this fixed-point scale."""
    return MixedLloydPass(centers, scaling, layout) if layout else _HostLloydPass(centers, scaling)


class _HostLloydPass:
    def __init__(self, centers: Array, scaling: Array) -> None:
        self._centers = centers
        self._scaling = scaling
        self._sums = np.zeros((len(centers), centers.shape[1] + 1), np.int64)
        self._reassigner: Reassigner | None = None

    def add(self, matrix: Matrix) -> None:
        self.update(matrix, None)

    def update(self, matrix: Matrix, state: Any) -> Assignment:
        assert isinstance(matrix, TiledMatrix)
        rows = matrix.stored_rows
        if self._reassigner is None:
            dtype = rows.values.dtype if isinstance(rows, Tiles) else rows.dtype
            self._reassigner = Reassigner(self._centers, self._scaling, dtype)
        # A fit with another number of clusters may have left the state.
        is_usable = state is not None and len(state.centers) == len(self._centers)
        assignment: Assignment = state if is_usable else self._reassigner.initial_state(rows)
        self._reassigner.reassign(rows, assignment)
        self._sums += assignment.sums
        return assignment

    def sums(self) -> Array:
        return self._sums
