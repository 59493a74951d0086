"""This module defines the memory layouts that the clustering kernels work on.

A tile is a group of TILE_ROWS rows that is stored column by column, so that one vector instruction
works on the same column of many rows. A row's position within its tile is called its lane.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from clickmill.arrays import Array

TILE_ROWS = 32
NO_ROW = -1
"""The result of a search that found no row."""
NOT_SEARCHED = -2
"""The result for a point whose search was not needed."""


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
    """

    lows: NDArray[np.float32]
    """The leaves' rows, and then the boxes' lower corners, shaped (nodes, columns, TILE_ROWS)."""
    highs: NDArray[np.float32]
    """The boxes' upper corners. Leaves have no entry here, since a row is its own box."""
    first_children: NDArray[np.int64]
    """The index of each inner node's first child, which the other children follow. A leaf has 0."""


@dataclass(frozen=True)
class TreeGroups:
    """A division of a k-d tree's rows into groups, which are numbered from 0."""

    of_rows: NDArray[np.int32]
    """The group of each row, in the order of the leaves."""
    lowest: NDArray[np.int32]
    """The lowest group below each node. With `highest`, it lets a search skip a whole node."""
    highest: NDArray[np.int32]
    """The highest group below each node. It is less than `lowest` if no row there is sought."""


@dataclass(kw_only=True)
class NeighborSearch:
    """A search around each of many points, which ends once it has found enough rows of a tree."""

    groups: TreeGroups
    weights: NDArray[np.int64]
    """The number of times that each of the tree's rows counts."""
    point_rows: NDArray[np.float32]
    points: NDArray[np.int64]
    """The index of each point in `point_rows`. Each thread gathers only those of its own batch."""
    skipped_groups: NDArray[np.int32]
    """For each point, the group whose rows do not count."""
    counter_indices: NDArray[np.int32]
    """For each point, the index of its counter."""
    counters: NDArray[np.int64]
    """The weight that a point must find. One that does sets its counter to 0.

    Other points with that counter are then not searched. A thread that sees the 0 late only does
    a search that was not needed, so the counters need no lock.
    """
    squared_radii: NDArray[np.float64]
    """Each point's squared radius. If the point finds enough, it shrinks to reach `found`."""
    found: NDArray[np.int64] = field(init=False)
    """For each point, the last row that it found, or NO_ROW, or NOT_SEARCHED."""

    def __post_init__(self) -> None:
        self.found = np.empty(len(self.points), np.int64)


@dataclass
class Assignment:
    """The state that one Lloyd pass over a matrix leaves for the next pass."""

    centers: Array
    """The centers that `drift` was last measured at."""
    scaling: Array
    """The fixed-point scale of the sums, as `backends.matrices.LloydPass` describes it."""
    labels: NDArray[np.int32]
    """Each row's cluster, or -1 before the first pass."""
    padded_sums: NDArray[np.int64]
    """The `sums`, with columns of zeros that fill the kernel's last vector."""
    drift: Array
    """Each cluster's cumulative center drift.

    Every pass adds the distance that the cluster's own center moved, and the longest distance that
    any other center moved.
    """
    limits: NDArray[np.float32]
    """Each row's Hamerly bound: its label cannot change until its cluster's drift reaches this."""
    grid: Array
    """The origin and the steps per unit of the grid to which the CPU rounds rows and centers."""
    radius: float
    """The distance from that origin within which nearly all rows lie."""

    @property
    def sums(self) -> Array:
        """Returns each cluster's fixed-point column sums, followed by its number of rows."""
        return self.padded_sums[:, : self.centers.shape[1] + 1]
