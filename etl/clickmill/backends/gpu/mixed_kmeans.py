"""This module implements the KMeans interfaces on the GPU, for rows with categories.

The kernels that it launches are in `kernels/mixed_kmeans.cu`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.cpu.clustering.mixed import MixedMatrix
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.kmeans import DeviceLloydPass, DeviceMatrix, DeviceNearest
from clickmill.backends.gpu.source import kmeans_source
from clickmill.backends.matrices import Matrix, Seeding

COMPILED_COLUMNS = 13
"""Mixed rows take their width at run time, so they share the build that the parity check uses."""


@dataclass(frozen=True, eq=False)
class DeviceMixedMatrix(DeviceMatrix):
    """A `Matrix` of mixed rows on the device. Its values are row-major, and not in tiles."""

    layout: CategoryLayout

    @property
    def row_arguments(self) -> tuple[DeviceArray, int, int, int]:
        """Returns the first arguments of both kernels."""
        return self.values, self.rows, self.columns, self.layout.number_count

    def launch(self, kernel: str, items: int, *arguments: DeviceArray | int) -> None:
        self.device.launch(kmeans_source(COMPILED_COLUMNS), kernel, items, *arguments)

    def take(self, indices: Array) -> Array:
        if not len(indices):
            return np.empty((0, self.columns), np.float32)
        return self.device.download(self.values[self.device.upload(indices.astype(np.int64))])

    def nearest(self, centers: Array, state: Any = None) -> DeviceNearest:
        table = self.device.upload(self.layout.distance_table(centers))
        labels = self.device.xp.empty(self.rows, np.int32)
        squares = self.device.xp.empty(self.rows, np.float32)
        arguments = *self.row_arguments, table, len(centers), labels, squares
        self.launch("find_nearest_mixed", self.rows, *arguments)
        return DeviceNearest(self, len(centers), labels, squares)

    def seeding(self, weights: Array) -> Seeding:
        """Runs k-means++ on the host, since it works only on a sample."""
        return MixedMatrix(self.device.download(self.values), self.layout).seeding(weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedMatrix, (self.device.download(self.values), self.layout)


class DeviceMixedLloydPass(DeviceLloydPass):
    """A `LloydPass` over mixed rows on the device."""

    def __init__(
        self, device: Device, centers: Array, scaling: Array, layout: CategoryLayout
    ) -> None:
        super().__init__(device, centers, scaling)
        self._layout = layout
        self._host_scaling = scaling
        self._table = device.upload(layout.distance_table(centers))

    def sums(self) -> Array:
        return self._layout.fixed_point_sums(super().sums(), self._host_scaling)

    def _launch(self, matrix: Matrix, labels: DeviceArray, sums: DeviceArray) -> None:
        assert isinstance(matrix, DeviceMixedMatrix)
        center_count, columns = self._centers.shape
        arguments = *matrix.row_arguments, self._table, center_count, self._scaling, columns
        matrix.launch("lloyd_pass_mixed", matrix.rows, *arguments, labels, sums)
