"""This module defines the memory layouts that the clustering kernels work on.

A tile is a group of TILE_ROWS rows that is stored column by column, so that one vector instruction
works on the same column of many rows. A row's position within its tile is called its lane.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clickmill.arrays import Array

TILE_ROWS = 32


@dataclass(frozen=True)
class Tiles:
    """A float matrix that is stored as consecutive tiles."""

    values: Array
    """The shape is (tiles, columns, TILE_ROWS). Copies of the last row pad the last tile."""
    rows: int
    """The number of rows, without the padding."""

    @property
    def padded_rows(self) -> int:
        """Returns the number of rows, with the padding."""
        return len(self.values) * TILE_ROWS

    def take(self, indices: Array) -> Array:
        """Returns the rows at these indices, as an array of shape (len(indices), columns)."""
        return self.values[indices // TILE_ROWS, :, indices % TILE_ROWS]


@dataclass(frozen=True)
class KdTree:
    """A k-d tree in which every node is one tile.

    A leaf holds up to TILE_ROWS rows, and an inner node holds the bounding boxes of up to TILE_ROWS
    children. Nodes are numbered level by level: the leaves come first, and the root is last. An
    unused lane has a low of infinity and a high of minus infinity, so it is near no point.

    DBSCAN writes the fields to a scratch file, and reads them back, in this order.
    """

    rows: NDArray[np.float64]
    """The rows, in the order of the leaves."""
    lows: NDArray[np.float64]
    """The leaves' rows, and then the boxes' lower corners, shaped (nodes, columns, TILE_ROWS)."""
    highs: NDArray[np.float64]
    """The boxes' upper corners. Leaves have no entry here, since a row is its own box."""
    first_children: NDArray[np.int64]
    """The index of each inner node's first child, which the other children follow. A leaf has 0."""


@dataclass
class Assignment:
    """The state that one Lloyd pass over a matrix leaves for the next pass."""

    centers: Array
    """The centers that `drift` was last measured at."""
    labels: NDArray[np.int32]
    """Each row's cluster, or -1 before the first pass."""
    sums: NDArray[np.int64]
    """Each cluster's fixed-point column sums, followed by its number of rows."""
    drift: Array
    """Each cluster's cumulative center drift.

    Every pass adds the distance that the cluster's own center moved, and the longest distance that
    any other center moved.
    """
    limits: NDArray[np.float32]
    """Each row's Hamerly bound: its label cannot change until its cluster's drift reaches this."""
    rounding_error: float = 0
    """The error in a squared distance that the bounds allow for."""

    @classmethod
    def initial(cls, row_count: int, centers: Array) -> "Assignment":
        """Returns the state before the first pass, in which no row belongs to a cluster."""
        return cls(
            centers=centers,
            labels=np.full(row_count, -1, np.int32),
            sums=np.zeros((len(centers), centers.shape[1] + 1), np.int64),
            drift=np.zeros(len(centers)),
            limits=np.zeros(row_count, np.float32),
        )
