"""The GPU's handles for KMeans, as backends/matrices.py describes them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.matrices import TiledMatrix
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.source import kmeans_source
from clickmill.backends.matrices import Matrix
from clickmill.backends.tiles import TILE_ROWS, Tiles

NULL = 0
ROWS_PER_THREAD = 4
INERTIA_RUN = 256
"""The device adds up this many squared distances in turn, and the host adds up those sums."""
DISTANCE_SUM_BITS = 62


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """Float32 `Tiles` on the device."""

    device: Device
    values: DeviceArray
    rows: int

    @property
    def columns(self) -> int:
        return int(self.values.shape[1])

    def launch(self, kernel: str, items: int, *arguments: DeviceArray | int) -> None:
        self.device.launch(kmeans_source(self.columns), kernel, items, *arguments)

    def take(self, indices: Array) -> Array:
        if not len(indices):
            return np.empty((0, self.columns), np.float32)
        taken = self.device.xp.empty((len(indices), self.columns), np.float32)
        wanted = self.device.upload(indices.astype(np.int64))
        self.launch("take_rows", taken.size, self.values, wanted, len(indices), taken)
        return self.device.download(taken)

    def nearest(self, centers: Array) -> "_Nearest":
        xp, near = self.device.xp, self.device.upload(centers.astype(np.float32))
        labels, squares = xp.empty(self.rows, np.int32), xp.empty(self.rows, np.float32)
        arguments = self.values, self.rows, near, len(centers), labels, squares
        self.launch("find_nearest", -(-self.rows // ROWS_PER_THREAD), *arguments)
        return _Nearest(self, len(centers), labels, squares)

    def seeding(self, weights: Array) -> "_Seeding":
        return _Seeding(self, weights)

    def sum_runs(self, values: DeviceArray, length: int) -> Array:
        """Returns the sum of each `length` consecutive float32 values, in float64."""
        sums = self.device.xp.empty(-(-values.size // length), np.float64)
        self.launch("sum_runs", len(sums), values, values.size, length, sums)
        return self.device.download(sums)

    def __reduce__(self) -> tuple[Any, ...]:
        """If Dask moves the rows to another worker, they arrive in that worker's host memory."""
        return TiledMatrix, (Tiles(self.device.download(self.values), self.rows),)


def as_table(matrices: Sequence[Matrix], load: Callable[[Matrix], Matrix]) -> DeviceArray:
    """Returns one C-ordered device array of all the rows, as cuML takes them."""
    table, row = None, 0
    for matrix in map(load, matrices):
        assert isinstance(matrix, DeviceMatrix)
        if table is None:
            shape = sum(each.rows for each in matrices), matrix.columns
            table = matrix.device.xp.empty(shape, np.float32)
        some = table[row : row + matrix.rows]
        matrix.launch("take_rows", some.size, matrix.values, NULL, matrix.rows, some)
        row += matrix.rows
    return table


@dataclass(frozen=True)
class _Assignment:
    """Each row's cluster in the last pass, and the sums that those labels give."""

    labels: DeviceArray
    sums: DeviceArray


class DeviceLloydPass:
    """Nothing waits for the device until the sums are asked for."""

    def __init__(self, device: Device, centers: Array, grid: Array) -> None:
        self._device, self._shape = device, (len(centers), centers.shape[1] + 1)
        self._centers = device.upload(centers.astype(np.float32))
        self._grid = device.upload(grid.astype(np.float64))
        self._sums = device.xp.zeros(self._shape, np.int64)

    def add(self, matrix: Matrix) -> None:
        self._launch(matrix, NULL, self._sums)

    def update(self, matrix: Matrix, state: Any) -> _Assignment:
        if state is None or state.sums.shape != self._shape:
            xp = self._device.xp
            state = _Assignment(xp.full(matrix.rows, -1, np.int32), xp.zeros(self._shape, np.int64))
        assert isinstance(state, _Assignment)
        self._launch(matrix, state.labels, state.sums)
        self._sums += state.sums
        return state

    def sums(self) -> Array:
        return self._device.download(self._sums)

    def _launch(self, matrix: Matrix, labels: DeviceArray, sums: DeviceArray) -> None:
        assert isinstance(matrix, DeviceMatrix)
        centers = self._centers, len(self._centers), self._grid
        items = -(-matrix.rows // ROWS_PER_THREAD)
        matrix.launch("lloyd_pass", items, matrix.values, matrix.rows, *centers, labels, sums)


@dataclass(frozen=True)
class _Nearest:
    matrix: DeviceMatrix
    clusters: int
    found: DeviceArray
    squares: DeviceArray

    def labels(self) -> Array:
        return self.matrix.device.download(self.found)

    def inertia(self) -> float:
        return float(self.matrix.sum_runs(self.squares, INERTIA_RUN).sum())

    def sizes(self, chosen: Array | None = None) -> Array:
        device, rows = self.matrix.device, self.matrix.rows
        counts = device.xp.zeros(self.clusters, np.int64)
        marks = NULL if chosen is None else device.upload(chosen)
        self.matrix.launch("count_labels", rows, self.found, rows, marks, counts)
        return device.download(counts)

    def distance_sums(self) -> Array:
        """The sums are integers, so that the order of the threads does not show."""
        device, rows = self.matrix.device, self.matrix.rows
        # No cluster's sum can exceed this bound (Cauchy and Schwarz).
        bits = DISTANCE_SUM_BITS - math.frexp(math.sqrt(rows * self.inertia()))[1]
        sums = device.xp.zeros(self.clusters, np.int64)
        self.matrix.launch("sum_distances", rows, self.found, self.squares, rows, bits, sums)
        return np.asarray(np.ldexp(device.download(sums).astype(np.float64), -bits))

    def farthest(self, count: int) -> tuple[Array, Array, Array]:
        device, size = self.matrix.device, self.matrix.rows
        keys = device.xp.empty(size, np.uint64)
        self.matrix.launch("make_distance_keys", size, self.squares.view(np.uint32), size, keys)
        rows = device.xp.argsort(keys)[:count]
        download = device.download
        return download(rows), download(self.squares[rows]), download(self.found[rows])


class _Seeding:
    def __init__(self, matrix: DeviceMatrix, weights: Array) -> None:
        padded = np.zeros(len(matrix.values) * TILE_ROWS, np.float32)
        padded[: matrix.rows] = weights
        self._matrix, self._has_center = matrix, False
        self._weights = self._costs = matrix.device.upload(padded)
        self._tile_costs = matrix.sum_runs(self._costs, TILE_ROWS)

    def tile_costs(self) -> Array:
        return self._tile_costs

    def costs_in(self, tiles: Array) -> Array:
        device = self._matrix.device
        return device.download(self._costs.reshape(-1, TILE_ROWS)[device.upload(tiles)])

    def add_best(self, candidates: Array) -> int:
        matrix, size, count = self._matrix, len(self._weights), len(candidates)
        costs = matrix.device.xp.empty((count, size), np.float32)
        state = matrix.values, size, self._weights, self._costs if self._has_center else NULL
        rows = matrix.device.upload(candidates.astype(np.int64))
        matrix.launch("try_candidates", costs.size, *state, rows, count, costs)
        tile_costs = matrix.sum_runs(costs, TILE_ROWS).reshape(count, -1)
        best = int(tile_costs.sum(axis=1).argmin())
        self._costs, self._tile_costs, self._has_center = costs[best], tile_costs[best], True
        return int(candidates[best])
