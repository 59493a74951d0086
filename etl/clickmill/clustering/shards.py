"""The rows of a fit, and the passes over them that run where the rows are.

A shard is one task's rows, as a list of pieces. Pieces follow from the data alone, and all that is
added up across them is exact or added in piece order. So the number of shards never shows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.backends.matrices import Matrix, Nearest
from clickmill.backends.tiles import TILE_ROWS, Tiles
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint

PROFILE_FIGURES = 4


class _Rows:
    """Consecutive rows. Their cache is only that: a piece that is rebuilt gives the same sums."""

    def __init__(self, first_row: int, size: int, profile: Array) -> None:
        self.first_row, self.size, self.profile = first_row, size, profile
        self.cache: dict[str, Any] = {}

    @property
    def matrix(self) -> Matrix:
        """The rows where they rest: on a GPU if that has room for them, and else on the host."""
        raise NotImplementedError

    def nearest(self, centers: Array) -> Nearest:
        return backend().load_matrix(self.matrix).nearest(centers)

    def __getstate__(self) -> dict[str, object]:
        """A copy made in the middle of a pass must not take half-updated labels along."""
        return vars(self) | {"cache": {}}


class Piece(_Rows):
    """Rows in memory. The host keeps no copy of those that a GPU holds."""

    def __init__(self, first_row: int, rows: Tiles | Array) -> None:
        on_host = host().matrix(rows)
        super().__init__(first_row, on_host.rows, on_host.profile)
        self._matrix = backend().hold_matrix(on_host) or on_host
        self.held_bytes = (rows.values if isinstance(rows, Tiles) else rows).nbytes

    @property
    def matrix(self) -> Matrix:
        return self._matrix

    @property
    def is_in_memory(self) -> bool:
        return True


class StoredPiece(_Rows):
    """Rows in a scratch file, mapped only while a pass is on them, unless a GPU holds them."""

    held_bytes = 0

    def __init__(self, path: Path) -> None:
        [[_, place, profile]] = map_arrays(path, ["piece"])["piece"]
        super().__init__(int(place[0]), int(place[1]), profile.reshape(PROFILE_FIGURES, -1).copy())
        self.path = path

    @classmethod
    def write(
        cls, first_row: int, tiles: Tiles, path: Path
    ) -> tuple["StoredPiece", FileFingerprint]:
        about = np.array([first_row, tiles.rows]), host().matrix(tiles).profile.reshape(-1)
        file_fingerprint = write_arrays(path, [("piece", [tiles.values.reshape(-1), *about])])
        return cls(path), file_fingerprint

    @property
    def matrix(self) -> Matrix:
        held: Matrix | None = self.cache.get("held")
        if held:
            return held
        [[values, *_]] = map_arrays(self.path, ["piece"])["piece"]
        tiles = Tiles(values.reshape(-1, self.profile.shape[1], TILE_ROWS), self.size)
        held = self.cache["held"] = backend().hold_matrix(on_host := host().matrix(tiles))
        return held or on_host

    @property
    def is_in_memory(self) -> bool:
        return self.cache.get("held") is not None


@dataclass(frozen=True)
class Shard:
    pieces: Sequence[Piece | StoredPiece]

    def __sizeof__(self) -> int:
        """Dask keeps large results where they are, and sends the tasks to them."""
        return sum(piece.held_bytes for piece in self.pieces)


@dataclass(frozen=True)
class FarRows:
    """Rows by falling distance to their center, ties by rising row number."""

    numbers: Array
    distances: Array
    labels: Array
    values: Array

    @classmethod
    def farthest(cls, found: Sequence["FarRows"], count: int) -> "FarRows":
        columns = [np.concatenate(arrays) for arrays in zip(*map(_fields, found), strict=True)]
        order = np.lexsort((columns[0], -columns[1]))[:count]
        return cls(*(column[order] for column in columns))


def _fields(rows: FarRows) -> tuple[Array, ...]:
    return rows.numbers, rows.distances, rows.labels, rows.values


def profiles(shard: Shard) -> list[tuple[int, Array]]:
    return [(piece.size, piece.profile) for piece in shard.pieces]


def sums(shard: Shard, fits: Sequence[Array], grid: Array) -> list[Array]:
    """For each set of centers. A piece is read once for all of them."""
    passes, states = [backend().lloyd_pass(centers, grid) for centers in fits], []
    for piece in shard.pieces:
        resting = piece.matrix
        matrix = backend().load_matrix(resting)
        # Labels are kept from pass to pass only beside rows that stay where the kernels run.
        if len(passes) == 1 and matrix is resting and piece.is_in_memory:
            # The state is taken out while in use. Should a pass run twice, the other starts afresh.
            states.append((piece, passes[0].update(matrix, piece.cache.pop("state", None))))
        else:
            for each in passes:
                each.add(matrix)
    totals = [each.sums() for each in passes]
    for piece, state in states:
        piece.cache["state"] = state
    return totals


def take(shard: Shard, numbers: Array) -> list[Array]:
    """Those of the rows with these rising numbers that the shard holds."""
    found = []
    for piece in shard.pieces:
        first, last = numbers.searchsorted([piece.first_row, piece.first_row + piece.size])
        found.append(piece.matrix.take(numbers[first:last] - piece.first_row))
    return found


@dataclass
class Measured:
    sizes: Array
    inertias: list[float] = field(default_factory=list)
    distances: list[Array] = field(default_factory=list)
    """Like `inertias` for each piece: the sum of each cluster's distances."""
    far: list[FarRows] = field(default_factory=list)


def measure(
    shard: Shard, fits: Sequence[Array], far_count: int, with_distances: bool
) -> list[Measured]:
    """For each set of centers."""
    totals = [Measured(np.zeros(len(centers), np.int64)) for centers in fits]
    for piece in shard.pieces:
        matrix = backend().load_matrix(piece.matrix)
        for total, centers in zip(totals, fits, strict=True):
            nearest = matrix.nearest(centers)
            total.inertias.append(nearest.inertia())
            total.sizes += nearest.sizes()
            if with_distances:
                total.distances.append(nearest.distance_sums())
            if far_count:
                rows, squares, labels = nearest.farthest(far_count)
                far = FarRows(rows + piece.first_row, squares, labels, matrix.take(rows))
                total.far = [FarRows.farthest([*total.far, far], far_count)]
    return totals
