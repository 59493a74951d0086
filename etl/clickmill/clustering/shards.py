"""The rows of a fit, and the passes over them that run where the rows are.

A shard is one task's rows, as a list of pieces. Pieces follow from the data alone, and all that is
added up across them is exact or added in piece order. So the number of shards never shows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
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

    def fresh_sums(self, centres: Array, grid: Array) -> Array:
        tiles = self.held
        state = Assignment.blank(tiles.room, centres)
        backend().assign(tiles, centres, state, grid)
        return state.sums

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
        last = last if last and len(last.sums) == len(centres) else None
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

    sums = _Rows.fresh_sums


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


def sums(shard: Shard, fits: Sequence[Array], grid: Array) -> list[Array]:
    """For each set of centres. A piece is read once for all of them."""
    totals: list[Array] = [Assignment.blank(0, centres).sums for centres in fits]
    for piece in shard.pieces:
        for total, centres in zip(totals, fits, strict=True):
            total += (
                piece.sums(centres, grid) if len(fits) == 1 else piece.fresh_sums(centres, grid)
            )
    return totals


def take(shard: Shard, numbers: Array) -> list[Array]:
    """Those of the rows with these rising numbers that the shard holds."""
    found = []
    for piece in shard.pieces:
        tiles = piece.tiles
        first, last = numbers.searchsorted([piece.first_row, piece.first_row + tiles.rows])
        found.append(tiles.take(numbers[first:last] - piece.first_row))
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
    """For each set of centres."""
    totals = [Measured(np.zeros(len(centres), np.int64)) for centres in fits]
    for piece in shard.pieces:
        for total, centres in zip(totals, fits, strict=True):
            found, squares = backend().nearest(piece.held, centres)
            total.inertias.append(float(squares.sum(dtype=np.float64)))
            total.sizes += np.bincount(found, minlength=len(centres))
            if with_distances:
                total.distances.append(np.bincount(found, np.sqrt(squares), len(centres)))
            if far_count:
                rows = _farthest(squares, far_count)
                far = FarRows(
                    rows + piece.first_row, squares[rows], found[rows], piece.tiles.take(rows)
                )
                total.far = [FarRows.farthest([*total.far, far], far_count)]
    return totals


def _farthest(distances: Array, count: int) -> Array:
    # The least of `count` stretches' maxima rules out nearly all rows without sorting them.
    count = min(count, len(distances))
    bar = distances[: len(distances) // count * count].reshape(count, -1).max(axis=1).min()
    above, level = np.flatnonzero(distances > bar), np.flatnonzero(distances == bar)[:count]
    return np.concatenate([above[np.argsort(-distances[above], kind="stable")[:count]], level])
