"""The rows of a fit, and the passes over them that run where the rows are.

A shard is one task's rows, as a list of pieces. Pieces follow from the data alone, and all that is
added up across them is exact or added in piece order. So the number of shards never shows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.backends import backend, host
from clickmill.schema import TILE_ROWS, Array, Assignment, Tiles
from clickmill.storage.arrays import map_arrays, write_arrays
from clickmill.storage.files import Stamp

PROFILE_FIGURES = 4


class _Rows:
    """Consecutive rows. Their cache is only that: a piece that is rebuilt gives the same sums."""

    def __init__(self, first_row: int, size: int, profile: Array) -> None:
        self.first_row, self.size, self.profile = first_row, size, profile
        self._cache: dict[str, Any] = {}

    @property
    def tiles(self) -> Tiles:
        raise NotImplementedError

    @property
    def held(self) -> Tiles:
        """The tiles, on the backend's device if that has room for them."""
        held: Tiles | None = self._cache.get("held")
        if held is None:
            tiles = self.tiles
            if (held := backend().hold(tiles)) is not tiles:
                self._cache["held"] = held
        return held

    def __getstate__(self) -> dict[str, object]:
        """A copy made in the middle of a pass must not take half-updated labels along."""
        return vars(self) | {"_cache": {}}


class Piece(_Rows):
    """Rows in memory. It remembers its last labels and their sums, for the next pass to amend."""

    def __init__(self, first_row: int, rows: Tiles | Array) -> None:
        """A table stays as it is: tiling what a pass needs costs less than memory for a copy."""
        self._rows = rows
        tiles = self.tiles
        super().__init__(first_row, tiles.rows, host().profile(tiles))
        self.held_bytes = tiles.values.nbytes

    @property
    def tiles(self) -> Tiles:
        rows = self._rows
        return rows if isinstance(rows, Tiles) else host().tile(rows.T, keep=False)

    def sums(self, centres: Array, grid: Array) -> Array:
        # Taken out while in use: should a pass run twice at once, the other starts afresh.
        last, rows = self._cache.pop("last", None), self._rows
        if isinstance(rows, Tiles):
            state = last or Assignment.blank(rows.room, centres)
            backend().assign(self.held, centres, state, grid)
        else:
            state = last or Assignment.blank(len(rows), centres)
            host().reassign(rows, self.profile[:2], centres, state, grid)
        result: Array = state.sums.copy()
        self._cache["last"] = state
        return result


class StoredPiece(_Rows):
    """Rows in a scratch file, mapped only while a pass is on them."""

    held_bytes = 0

    def __init__(self, path: Path) -> None:
        [[_, place, profile]] = map_arrays(path, ["piece"])["piece"]
        super().__init__(int(place[0]), int(place[1]), profile.reshape(PROFILE_FIGURES, -1).copy())
        self.path = path

    @classmethod
    def write(cls, piece: Piece, path: Path) -> tuple["StoredPiece", Stamp]:
        about = np.array([piece.first_row, piece.size]), piece.profile.reshape(-1)
        stamp = write_arrays(path, [("piece", [piece.tiles.values.reshape(-1), *about])])
        return cls(path), stamp

    @property
    def tiles(self) -> Tiles:
        [[values, *_]] = map_arrays(self.path, ["piece"])["piece"]
        return Tiles(values.reshape(-1, self.profile.shape[1], TILE_ROWS), self.size)

    def sums(self, centres: Array, grid: Array) -> Array:
        tiles = self.held
        state = Assignment.blank(tiles.room, centres)
        backend().assign(tiles, centres, state, grid)
        return state.sums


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
    nothing: Array = Assignment.blank(0, centres).sums
    return sum((piece.sums(centres, grid) for piece in shard.pieces), nothing)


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
        yield backend().nearest(piece.held, centres)[0]


def measure(
    shard: Shard, centres: Array, far_count: int
) -> tuple[list[float], Array, list[FarRows]]:
    """Each piece's inertia, the clusters' sizes, and the shard's farthest rows."""
    inertias, sizes = [], np.zeros(len(centres), np.int64)
    far: list[FarRows] = []
    for piece in shard.pieces:
        found, distances = backend().nearest(piece.held, centres)
        inertias.append(float(distances.sum(dtype=np.float64)))
        sizes += np.bincount(found, minlength=len(centres))
        if far_count:
            rows = _farthest(distances, far_count)
            values = piece.tiles.take(rows)
            far.append(FarRows(rows + piece.first_row, distances[rows], found[rows], values))
            far = [FarRows.farthest(far, far_count)]
    return inertias, sizes, far


def _farthest(distances: Array, count: int) -> Array:
    # The least of `count` stretches' maxima rules out nearly all rows without sorting them.
    count = min(count, len(distances))
    bar = distances[: len(distances) // count * count].reshape(count, -1).max(axis=1).min()
    above, level = np.flatnonzero(distances > bar), np.flatnonzero(distances == bar)[:count]
    return np.concatenate([above[np.argsort(-distances[above], kind="stable")[:count]], level])
