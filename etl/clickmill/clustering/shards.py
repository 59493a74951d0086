"""The rows of a fit, and the passes over them that run where the rows are.

A shard is one task's rows, as a list of pieces. Pieces follow from the data alone, and all that is
added up across them is exact or added in piece order. So the number of shards never shows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.backends import backend
from clickmill.schema import TILE_ROWS, Array, Assignment, Tiles
from clickmill.storage.arrays import map_arrays, write_arrays
from clickmill.storage.files import Stamp

PROFILE_FIGURES = 4


def blank_labels(tiles: Tiles) -> Array:
    return np.full(len(tiles.values) * TILE_ROWS, -1, np.int32)


def blank_sums(centres: Array) -> Array:
    return np.zeros((len(centres), centres.shape[1] + 1), np.int64)


class Piece:
    """Consecutive rows in memory.

    It remembers its last labels and their sums, so a pass adds up only the rows that changed
    cluster. That is only a cache: a piece rebuilt after a lost worker gives the same sums.
    """

    def __init__(self, first_row: int, rows: Tiles | Array) -> None:
        """A table stays as it is: tiling what a pass needs costs less than memory for a copy."""
        self.first_row, self._rows = first_row, rows
        tiles = self.tiles
        self.size, self.held_bytes = tiles.rows, tiles.values.nbytes
        self.profile = backend().profile(tiles)
        self._cache: dict[str, Assignment] = {}

    @property
    def tiles(self) -> Tiles:
        rows = self._rows
        return rows if isinstance(rows, Tiles) else backend().tile(rows.T, keep=False)

    def sums(self, centres: Array, grid: Array) -> Array:
        # Taken out while in use: should a pass run twice at once, the other starts afresh.
        last, rows = self._cache.pop("last", None), self._rows
        if isinstance(rows, Tiles):
            state = last or Assignment.blank(len(rows.values) * TILE_ROWS, centres)
            backend().assign(rows, centres, state.labels, state.sums, grid)
        else:
            state = last or Assignment.blank(len(rows), centres)
            backend().reassign(rows, self.profile[:2], centres, state, grid)
        result = state.sums.copy()
        self._cache["last"] = state
        return result

    def __getstate__(self) -> dict[str, object]:
        """A copy made in the middle of a pass must not take half-updated labels along."""
        return vars(self) | {"_cache": {}}


@dataclass(frozen=True)
class StoredPiece:
    """Consecutive rows in a scratch file, mapped only while a pass is on them."""

    path: Path
    first_row: int
    size: int
    profile: Array
    held_bytes = 0

    @classmethod
    def write(cls, piece: Piece, path: Path) -> tuple["StoredPiece", Stamp]:
        about = np.array([piece.first_row, piece.size]), piece.profile.reshape(-1)
        stamp = write_arrays(path, [("piece", [piece.tiles.values.reshape(-1), *about])])
        return cls.open(path), stamp

    @classmethod
    def open(cls, path: Path) -> "StoredPiece":
        [[_, place, profile]] = map_arrays(path, ["piece"])["piece"]
        return cls(path, int(place[0]), int(place[1]), profile.reshape(PROFILE_FIGURES, -1).copy())

    @property
    def tiles(self) -> Tiles:
        [[values, *_]] = map_arrays(self.path, ["piece"])["piece"]
        return Tiles(values.reshape(-1, self.profile.shape[1], TILE_ROWS), self.size)

    def sums(self, centres: Array, grid: Array) -> Array:
        tiles, sums = self.tiles, blank_sums(centres)
        backend().assign(tiles, centres, blank_labels(tiles), sums, grid)
        return sums


@dataclass(frozen=True)
class Shard:
    pieces: Sequence[Piece | StoredPiece]

    def __sizeof__(self) -> int:
        """Dask keeps large results where they are, and sends the tasks to them."""
        return sum(piece.held_bytes for piece in self.pieces)


@dataclass(frozen=True)
class FarRows:
    """Rows by falling distance to their centre, ties by rising row number."""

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


def sums(shard: Shard, centres: Array, grid: Array) -> Array:
    return sum((piece.sums(centres, grid) for piece in shard.pieces), blank_sums(centres))


def take(shard: Shard, numbers: Array) -> list[Array]:
    """Those of the rows with these rising numbers that the shard holds."""
    found = []
    for piece in shard.pieces:
        tiles = piece.tiles
        first, last = numbers.searchsorted([piece.first_row, piece.first_row + tiles.rows])
        found.append(tiles.take(numbers[first:last] - piece.first_row))
    return found


def labels(shard: Shard, centres: Array) -> Iterator[Array]:
    for piece in shard.pieces:
        yield backend().nearest(piece.tiles, centres)[0]


def measure(
    shard: Shard, centres: Array, far_count: int
) -> tuple[list[float], Array, list[FarRows]]:
    """Each piece's inertia, the clusters' sizes, and the shard's farthest rows."""
    inertias, sizes = [], np.zeros(len(centres), np.int64)
    far: list[FarRows] = []
    for piece in shard.pieces:
        tiles = piece.tiles
        found, distances = backend().nearest(tiles, centres)
        inertias.append(float(distances.sum(dtype=np.float64)))
        sizes += np.bincount(found, minlength=len(centres))
        if far_count:
            rows = _farthest(distances, far_count)
            far.append(
                FarRows(rows + piece.first_row, distances[rows], found[rows], tiles.take(rows))
            )
            far = [FarRows.farthest(far, far_count)]
    return inertias, sizes, far


def _farthest(distances: Array, count: int) -> Array:
    # The least of `count` stretches' maxima rules out nearly all rows without sorting them.
    count = min(count, len(distances))
    bar = distances[: len(distances) // count * count].reshape(count, -1).max(axis=1).min()
    above, level = np.flatnonzero(distances > bar), np.flatnonzero(distances == bar)[:count]
    return np.concatenate([above[np.argsort(-distances[above], kind="stable")[:count]], level])
