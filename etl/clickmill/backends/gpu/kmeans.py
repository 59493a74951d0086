"""This module implements the KMeans interfaces of `backends/matrices.py` on the GPU.

The kernels that it launches are in `kernels/kmeans.cu`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.matrices import TiledMatrix
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.source import kmeans_source
from clickmill.backends.matrices import Matrix, Seeding
from clickmill.backends.tiles import TILE_ROWS, Tiles

NULL = 0
"""A kernel receives this as a null pointer."""
ROWS_PER_THREAD = 4
"""A thread of `lloyd_pass` or `find_nearest` works on this many rows, which is one float4."""
INERTIA_RUN_LENGTH = 256
"""The device adds up runs of this many squared distances, and the host adds up the runs' sums."""
DISTANCE_SUM_BITS = 62
"""A cluster's fixed-point sum of distances fits in this many bits, and so in an int64."""


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """A `Matrix` whose rows are stored as float32 tiles on the device."""

    device: Device
    values: DeviceArray
    """The shape is (tiles, columns, TILE_ROWS), as in `Tiles`."""
    rows: int

    @property
    def columns(self) -> int:
        """Returns the number of columns."""
        return int(self.values.shape[1])

    @property
    def thread_count(self) -> int:
        """Returns how many threads cover the matrix if each takes ROWS_PER_THREAD rows."""
        return math.ceil(self.rows / ROWS_PER_THREAD)

    def launch(self, kernel: str, items: int, *arguments: DeviceArray | int) -> None:
        """Launches a kernel of kmeans.cu, compiled for this matrix's number of columns."""
        self.device.launch(kmeans_source(self.columns), kernel, items, *arguments)

    def take(self, indices: Array) -> Array:
        if not len(indices):
            return np.empty((0, self.columns), np.float32)
        output = self.device.xp.empty((len(indices), self.columns), np.float32)
        device_indices = self.device.upload(indices.astype(np.int64))
        self.launch("take_rows", output.size, self.values, device_indices, len(indices), output)
        return self.device.download(output)

    def nearest(self, centers: Array, state: Any = None) -> "DeviceNearest":
        device_centers = self.device.upload(centers.astype(np.float32))
        labels = self.device.xp.empty(self.rows, np.int32)
        squared_distances = self.device.xp.empty(self.rows, np.float32)
        arguments = self.values, self.rows, device_centers, len(centers), labels, squared_distances
        self.launch("find_nearest", self.thread_count, *arguments)
        return DeviceNearest(self, len(centers), labels, squared_distances)

    def seeding(self, weights: Array) -> Seeding:
        return _DeviceSeeding(self, weights)

    def sum_runs(self, values: DeviceArray, length: int) -> Array:
        """Returns the float64 sum of each run of `length` consecutive float32 values."""
        sums = self.device.xp.empty(math.ceil(values.size / length), np.float64)
        self.launch("sum_runs", len(sums), values, values.size, length, sums)
        return self.device.download(sums)

    def __reduce__(self) -> tuple[Any, ...]:
        """Downloads the rows, so that if Dask moves them, they arrive in a worker's host memory."""
        return TiledMatrix, (Tiles(self.device.download(self.values), self.rows),)


def as_table(matrices: Sequence[Matrix], load: Callable[[Matrix], Matrix]) -> DeviceArray:
    """Concatenates the matrices into one C-contiguous device array, which is what cuML takes.

    `load` brings each matrix to the device in turn, so they need not all be there at once.
    """
    row_count = sum(matrix.rows for matrix in matrices)
    table = None
    start = 0
    for matrix in map(load, matrices):
        assert isinstance(matrix, DeviceMatrix)
        if table is None:
            table = matrix.device.xp.empty((row_count, matrix.columns), np.float32)
        output = table[start : start + matrix.rows]
        matrix.launch("take_rows", output.size, matrix.values, NULL, matrix.rows, output)
        start += matrix.rows
    return table


@dataclass(frozen=True)
class _DeviceAssignment:
    """The state after a Lloyd pass: each row's cluster, and the sums that those labels give."""

    labels: DeviceArray
    sums: DeviceArray


class DeviceLloydPass:
    """A `LloydPass` on the device. It only queues kernels, and waits for them in `sums`."""

    def __init__(self, device: Device, centers: Array, scaling: Array) -> None:
        self._device = device
        self._sums_shape = (len(centers), centers.shape[1] + 1)
        self._centers = device.upload(centers.astype(np.float32))
        self._scaling = device.upload(scaling.astype(np.float64))
        self._sums = device.xp.zeros(self._sums_shape, np.int64)

    def add(self, matrix: Matrix) -> None:
        self._launch(matrix, NULL, self._sums)

    def update(self, matrix: Matrix, state: Any) -> _DeviceAssignment:
        if state is None or state.sums.shape != self._sums_shape:
            state = _DeviceAssignment(
                labels=self._device.xp.full(matrix.rows, -1, np.int32),
                sums=self._device.xp.zeros(self._sums_shape, np.int64),
            )
        assert isinstance(state, _DeviceAssignment)
        self._launch(matrix, state.labels, state.sums)
        self._sums += state.sums
        return state

    def sums(self) -> Array:
        return self._device.download(self._sums)

    def _launch(self, matrix: Matrix, labels: DeviceArray, sums: DeviceArray) -> None:
        assert isinstance(matrix, DeviceMatrix)
        matrix.launch(
            "lloyd_pass",
            matrix.thread_count,
            matrix.values,
            matrix.rows,
            self._centers,
            len(self._centers),
            self._scaling,
            labels,
            sums,
        )


@dataclass(frozen=True)
class DeviceNearest:
    """A `Nearest` on the device."""

    matrix: DeviceMatrix
    cluster_count: int
    row_labels: DeviceArray
    squared_distances: DeviceArray

    def labels(self) -> Array:
        return self.matrix.device.download(self.row_labels)

    def inertia(self) -> float:
        return float(self.matrix.sum_runs(self.squared_distances, INERTIA_RUN_LENGTH).sum())

    def sizes(self, mask: Array | None = None) -> Array:
        device = self.matrix.device
        rows = self.matrix.rows
        counts = device.xp.zeros(self.cluster_count, np.int64)
        device_mask = NULL if mask is None else device.upload(mask)
        self.matrix.launch("count_labels", rows, self.row_labels, rows, device_mask, counts)
        return device.download(counts)

    def distance_sums(self) -> Array:
        """Adds the distances in fixed point, so that the order of the threads has no effect."""
        device = self.matrix.device
        rows = self.matrix.rows
        # By the Cauchy-Schwarz inequality, no cluster's sum exceeds sqrt(rows * inertia).
        _, integer_bits = math.frexp(math.sqrt(rows * self.inertia()))
        fraction_bits = DISTANCE_SUM_BITS - integer_bits
        sums = device.xp.zeros(self.cluster_count, np.int64)
        arguments = self.row_labels, self.squared_distances, rows, fraction_bits, sums
        self.matrix.launch("sum_distances", rows, *arguments)
        return np.asarray(np.ldexp(device.download(sums).astype(np.float64), -fraction_bits))

    def farthest(self, count: int) -> tuple[Array, Array, Array]:
        device = self.matrix.device
        rows = self.matrix.rows
        keys = device.xp.empty(rows, np.uint64)
        distance_bits = self.squared_distances.view(np.uint32)
        self.matrix.launch("make_distance_keys", rows, distance_bits, rows, keys)
        indices = device.xp.argsort(keys)[:count]
        return (
            device.download(indices),
            device.download(self.squared_distances[indices]),
            device.download(self.row_labels[indices]),
        )


class _DeviceSeeding:
    def __init__(self, matrix: DeviceMatrix, weights: Array) -> None:
        padded_weights = np.zeros(len(matrix.values) * TILE_ROWS, np.float32)
        padded_weights[: matrix.rows] = weights
        self._matrix = matrix
        self._has_center = False
        self._weights = matrix.device.upload(padded_weights)
        self._costs = self._weights
        self._tile_costs = matrix.sum_runs(self._costs, TILE_ROWS)

    def tile_costs(self) -> Array:
        return self._tile_costs

    def costs_in(self, tiles: Array) -> Array:
        device = self._matrix.device
        return device.download(self._costs.reshape(-1, TILE_ROWS)[device.upload(tiles)])

    def add_best(self, candidates: Array) -> int:
        matrix = self._matrix
        padded_rows = len(self._weights)
        costs = matrix.device.xp.empty((len(candidates), padded_rows), np.float32)
        device_candidates = matrix.device.upload(candidates.astype(np.int64))
        matrix.launch(
            "try_candidates",
            costs.size,
            matrix.values,
            padded_rows,
            self._weights,
            self._costs if self._has_center else NULL,
            device_candidates,
            len(candidates),
            costs,
        )
        tile_costs = matrix.sum_runs(costs, TILE_ROWS).reshape(len(candidates), -1)
        best = int(tile_costs.sum(axis=1).argmin())
        self._costs = costs[best]
        self._tile_costs = tile_costs[best]
        self._has_center = True
        return int(candidates[best])
