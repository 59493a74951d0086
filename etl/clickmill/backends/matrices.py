"""This module defines the interfaces through which KMeans works on rows.

Each backend implements all of them, so that the rows and the per-row state stay in that backend's
memory. Arguments and results are NumPy arrays on the host.
"""

from typing import Any, Protocol

from clickmill.arrays import Array


class Nearest(Protocol):
    """A result that holds each row's nearest center, and the squared distance to it.

    Distances are sums of squared differences, which are more accurate than dot products.
    """

    def labels(self) -> Array:
        """Returns the index of each row's nearest center."""

    def inertia(self) -> float:
        """Returns the sum of the rows' squared distances to their nearest centers."""

    def sizes(self, mask: Array | None = None) -> Array:
        """Returns the number of rows in each cluster. A boolean `mask` selects which rows count."""

    def distance_sums(self) -> Array:
        """Returns each cluster's sum of distances to its center. They are not squared."""

    def farthest(self, count: int) -> tuple[Array, Array, Array]:
        """Returns the indices, squared distances and labels of the `count` farthest rows.

        The result may hold further rows. Ties go to the row with the lower index.
        """


class Seeding(Protocol):
    """The state of k-means++ while it chooses centers.

    A row's cost is its weight times its squared distance to the nearest center so far. Before the
    first center is chosen, the cost is just the weight. The rows that pad the last tile cost 0.
    """

    def tile_costs(self) -> Array:
        """Returns the sum of the costs in each tile."""

    def costs_in(self, tiles: Array) -> Array:
        """Returns the rows' costs in the tiles at these indices, shaped (tiles, TILE_ROWS)."""

    def add_best(self, candidates: Array) -> int:
        """Adds as a center the candidate row that lowers the total cost most.

        `candidates` holds row indices, and the chosen one is returned.
        """


class Matrix(Protocol):
    """A handle to consecutive rows of floats, in host memory or on a device."""

    @property
    def rows(self) -> int:
        """Returns the number of rows."""

    def take(self, indices: Array) -> Array:
        """Returns the rows at these indices."""

    def nearest(self, centers: Array, state: Any = None) -> Nearest:
        """Finds each row's nearest center. Ties go to the center with the lower index.

        A `state` from `LloydPass.update` may save time, and never changes the result. It can be
        updated in place, and stays valid for the next pass.
        """

    def seeding(self, weights: Array) -> Seeding:
        """Starts k-means++ on the rows, with one weight for each row."""


class LloydPass(Protocol):
    """A pass that assigns rows to their nearest centers, and adds up the rows of each cluster.

    The sums are in fixed point. A pass is created with an array `scaling`, whose two rows hold each
    column's origin and its steps per unit. A row counts as the integers
    `rint((row - scaling[0]) * scaling[1])`, which must stay below 2^51, followed by a 1.
    """

    def add(self, matrix: Matrix) -> None:
        """Adds the rows to the sums, and keeps no state for them."""

    def update(self, matrix: Matrix, state: Any) -> Any:
        """Adds the rows to the sums, and returns a state that speeds up the next pass over them.

        `state` is None, or what the last pass with the same scaling returned for this matrix. It
        is changed in place, so it must not be passed twice.
        """

    def sums(self) -> Array:
        """Returns the sums, shaped (centers, columns + 1). The last column holds the row counts.

        The states that `update` returned are complete only after this call.
        """
