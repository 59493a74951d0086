"""This module summarizes the rows' nearest centers on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering import kmeans


@dataclass(frozen=True)
class HostNearest:
    """A `Nearest` in host memory."""

    cluster_count: int
    row_labels: Array
    measure: Callable[[], Array]

    @cached_property
    def squared_distances(self) -> Array:
        """Returns the rows' squared distances, which not every caller needs."""
        return self.measure()

    def labels(self) -> Array:
        return self.row_labels

    def inertia(self) -> float:
        return float(self.squared_distances.sum(dtype=np.float64))

    def sizes(self, mask: Array | None = None) -> Array:
        return kmeans.cluster_sizes(self.row_labels, self.cluster_count, mask)

    def distance_sums(self) -> Array:
        return np.bincount(self.row_labels, np.sqrt(self.squared_distances), self.cluster_count)

    def farthest(self, count: int) -> tuple[Array, Array, Array]:
        squares = self.squared_distances
        count = min(count, len(squares))
        # Split the rows into `count` groups. At least `count` rows reach the smallest of the
        # groups' maxima, so that threshold rules out nearly all rows without sorting them.
        groups = squares[: len(squares) // count * count].reshape(count, -1)
        threshold = groups.max(axis=1).min()
        rows = np.flatnonzero(squares >= threshold)
        candidates = squares[rows]
        threshold = np.partition(candidates, -count)[-count]
        rows = np.concatenate([rows[candidates > threshold], rows[candidates == threshold][:count]])
        return rows, squares[rows], self.row_labels[rows]
