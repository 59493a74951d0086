"""The layouts in which the clustering kernels hold rows and their state."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clickmill.arrays import Array

TILE_ROWS = 32


@dataclass(frozen=True)
class Tiles:
    """Rows of numbers for clustering, TILE_ROWS at a time, each tile stored column by column."""

    values: Array
    """Shaped (tiles, columns, TILE_ROWS). Copies of the last row fill the last tile."""
    rows: int

    @property
    def room(self) -> int:
        return len(self.values) * TILE_ROWS

    def take(self, rows: Array) -> Array:
        return self.values[rows // TILE_ROWS, :, rows % TILE_ROWS]


@dataclass(frozen=True)
class Tree:
    """Rows in tiles, and above them tiles of the boxes round 32 tiles each. The root is last."""

    rows: NDArray[np.float64]
    lows: NDArray[np.float64]
    """Shaped (nodes, columns, TILE_ROWS): first the rows, then the boxes' least values."""
    highs: NDArray[np.float64]
    """For the boxes alone. An empty lane reaches from infinity down to minus infinity."""
    first_children: NDArray[np.int64]


@dataclass
class Assignment:
    """What one Lloyd pass over a table leaves for the next."""

    centers: Array
    labels: NDArray[np.int32]
    sums: NDArray[np.int64]
    travel: Array
    """For each cluster, how much of a margin all moves of the centers so far may have used up."""
    limits: NDArray[np.float32]
    """For each row, the travel at which it has to be looked at again."""
    noise: float = 0
    """The rounding error that the limits allow for."""

    @classmethod
    def blank(cls, rows: int, centers: Array) -> "Assignment":
        sums = np.zeros((len(centers), centers.shape[1] + 1), np.int64)
        labels, limits = np.full(rows, -1, np.int32), np.zeros(rows, np.float32)
        return cls(centers, labels, sums, np.zeros(len(centers)), limits)
