"""The handles that KMeans works on. Each backend has its own kind of each."""

from typing import Any, Protocol

from clickmill.arrays import Array


class Nearest(Protocol):
    """Each row's nearest center, and its squared distance from plain differences."""

    def labels(self) -> Array: ...

    def inertia(self) -> float: ...

    def sizes(self, chosen: Array | None = None) -> Array:
        """Counts the rows of each cluster: all of them, or those that `chosen` marks."""

    def distance_sums(self) -> Array:
        """Adds up the distances within each cluster. They are not squared."""

    def farthest(self, count: int) -> tuple[Array, Array, Array]:
        """Returns the indices, squared distances and labels of at least the farthest `count` rows.

        Of rows that are equally far, the first ones count as farther.
        """


class Seeding(Protocol):
    """The state of k-means++: each row's cost, which is its weighted squared distance.

    Until there is a center, a row's cost is its weight. Rows that only fill a tile cost 0.
    """

    def tile_costs(self) -> Array:
        """Returns the sum of the costs in each tile."""

    def costs_in(self, tiles: Array) -> Array:
        """Returns the costs in these tiles, shaped (tiles, TILE_ROWS)."""

    def add_best(self, candidates: Array) -> int:
        """Makes a center of the one of these rows that lowers the costs most, and returns it."""


class Matrix(Protocol):
    """Consecutive rows of numbers."""

    @property
    def rows(self) -> int: ...

    def take(self, indices: Array) -> Array:
        """Returns these rows, on the host."""

    def nearest(self, centers: Array) -> Nearest: ...

    def seeding(self, weights: Array) -> Seeding: ...


class LloydPass(Protocol):
    """Gives each row its nearest center, and adds up the rows of each cluster.

    A row counts in the sums as the integers `rint((row - grid[0]) * grid[1])`, which must stay
    below 2^51, followed by a 1.
    """

    def add(self, matrix: Matrix) -> None:
        """Adds the rows, and keeps nothing of them."""

    def update(self, matrix: Matrix, state: Any) -> Any:
        """Adds the rows, and returns a state that makes the next pass over them faster.

        `state` is None, or what the last pass with the same grid returned. It is used up.
        """

    def sums(self) -> Array:
        """Returns the sums, shaped (centers, columns + 1). The states are valid from then on."""
