"""This module holds the rows of a KMeans fit, and the tasks that run where those rows are.

A chunk is a run of consecutive rows, and a shard is the list of chunks that one task works on. The
chunks depend only on the data, and every total across chunks is either exact or added in chunk
order. The number of shards therefore never affects a result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.matrices import Matrix, Nearest
from clickmill.backends.tiles import TILE_ROWS, Tiles
from clickmill.clustering.sampling import draw_from_strata
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint

PROFILE_ROWS = 4
"""A profile has a row each for the columns' minima, maxima, means and squared deviations."""
SAMPLE_CHUNK_ROWS = 1 << 16
"""`thin_out` joins the rows that it draws into chunks of at least this many."""
STORED_NAME = "piece"
"""A scratch file keeps a chunk's arrays under this name."""
# The suffix of a scratch file tells how its rows are laid out.
TILES = ".tiles"
ROW_MAJOR = ".rows"


class _BaseChunk:
    """A run of `size` consecutive rows, which starts at the index `first_row` of the whole fit."""

    has_bounds = False
    """Whether a pass leaves distance bounds, with which `nearest` skips most rows."""

    def __init__(
        self, first_row: int, size: int, profile: Array, layout: CategoryLayout | None
    ) -> None:
        self.layout = layout
        self.first_row = first_row
        self.size = size
        self.profile = profile
        # The cache only saves time. A chunk that is rebuilt without it gives the same sums.
        self.cache: dict[str, Any] = {}

    @property
    def matrix(self) -> Matrix:
        """Returns the rows, which are on the GPU if it has room, and otherwise on the host."""
        raise NotImplementedError

    def nearest(self, centers: Array) -> Nearest:
        """Finds each row's nearest center, with the current backend and the last pass's bounds."""
        state = self.cache.pop("state", None)  # No other task may use it meanwhile.
        nearest = backend().load_matrix(self.matrix).nearest(centers, state)
        if state is not None:
            self.cache["state"] = state
        return nearest

    def __getstate__(self) -> dict[str, object]:
        """Drops the cache, since a copy made during a pass would have half-updated labels."""
        return vars(self) | {"cache": {}}


class Chunk(_BaseChunk):
    """A chunk that stays in memory. If a GPU holds its rows, the host keeps no copy."""

    def __init__(
        self, first_row: int, rows: Tiles | Array, layout: CategoryLayout | None = None
    ) -> None:
        host_matrix = host().matrix(rows, layout)
        super().__init__(first_row, host_matrix.rows, host_matrix.profile, layout)
        device_matrix = backend().cache_matrix(host_matrix)
        self._matrix = host_matrix if device_matrix is None else device_matrix
        self.has_bounds = device_matrix is None and not isinstance(rows, Tiles) and not layout
        values = rows.values if isinstance(rows, Tiles) else rows
        self.memory_bytes = values.nbytes

    @property
    def matrix(self) -> Matrix:
        return self._matrix

    @property
    def is_in_memory(self) -> bool:
        """Returns whether the rows stay in memory between passes, which they always do."""
        return True


class StoredChunk(_BaseChunk):
    """A chunk in a scratch file. It is mapped only during a pass, unless a GPU can cache it."""

    memory_bytes = 0

    def __init__(self, path: Path, layout: CategoryLayout | None = None) -> None:
        [[_, extent, profile]] = map_arrays(path, [STORED_NAME])[STORED_NAME]
        first_row, size = extent.tolist()
        super().__init__(first_row, size, profile.reshape(PROFILE_ROWS, -1).copy(), layout)
        self.path = path

    @classmethod
    def write(
        cls, first_row: int, rows: Tiles | Array, folder: Path, layout: CategoryLayout | None = None
    ) -> tuple["StoredChunk", FileFingerprint]:
        """Writes the rows to a scratch file, and returns the chunk and the file's fingerprint."""
        matrix = host().matrix(rows, layout)
        values, suffix = (rows.values, TILES) if isinstance(rows, Tiles) else (rows, ROW_MAJOR)
        path = folder / f"{first_row}{suffix}"
        arrays = [
            values.reshape(-1),
            np.array([first_row, matrix.rows]),
            matrix.profile.reshape(-1),
        ]
        fingerprint = write_arrays(path, [(STORED_NAME, arrays)])
        return cls(path, layout), fingerprint

    @property
    def matrix(self) -> Matrix:
        device_matrix: Matrix | None = self.cache.get("device_matrix")
        if device_matrix is not None:
            return device_matrix
        [[values, *_]] = map_arrays(self.path, [STORED_NAME])[STORED_NAME]
        if self.path.suffix == TILES:
            tiles = Tiles(values.reshape(-1, self.profile.shape[1], TILE_ROWS), self.size)
            host_matrix = host().matrix(tiles)
        else:
            host_matrix = host().matrix(values.reshape(self.size, -1), self.layout)
        device_matrix = backend().cache_matrix(host_matrix)
        self.cache["device_matrix"] = device_matrix
        return host_matrix if device_matrix is None else device_matrix

    @property
    def is_in_memory(self) -> bool:
        """Returns whether the rows stay in memory between passes, which they do only on a GPU."""
        return self.cache.get("device_matrix") is not None


@dataclass(frozen=True)
class Shard:
    """The chunks that one task works on, in row order."""

    chunks: Sequence[Chunk | StoredChunk]

    def __sizeof__(self) -> int:
        """Reports the size of the rows, so that Dask sends tasks to them instead of moving them."""
        return sum(chunk.memory_bytes for chunk in self.chunks)


@dataclass(frozen=True)
class FarthestRows:
    """Some rows that are far from their nearest centers. Each array has one entry for each row."""

    indices: Array
    """The rows' indices in the whole fit."""
    squared_distances: Array
    labels: Array
    values: Array

    @classmethod
    def merge(cls, groups: Sequence["FarthestRows"], count: int) -> "FarthestRows":
        """Returns the `count` farthest rows of all groups, farthest first and ties in row order."""
        indices = np.concatenate([group.indices for group in groups])
        squared_distances = np.concatenate([group.squared_distances for group in groups])
        labels = np.concatenate([group.labels for group in groups])
        values = np.concatenate([group.values for group in groups])
        order = np.lexsort((indices, -squared_distances))[:count]
        return cls(indices[order], squared_distances[order], labels[order], values[order])


@dataclass
class ShardMetrics:
    """The metrics of one set of centers on one shard.

    Floats are kept for each chunk, so that the client adds them up the same way for any shards.
    """

    sizes: Array
    """The number of the shard's rows in each cluster."""
    inertias: list[float] = field(default_factory=list)
    """The inertia of each chunk."""
    distance_sums: list[Array] = field(default_factory=list)
    """For each chunk, each cluster's sum of distances. It is empty unless they were requested."""
    farthest: list[FarthestRows] = field(default_factory=list)
    """The shard's farthest rows, as one entry. It is empty if there are none to report."""


def shrinking_spans(chunk_count: int, threads: int) -> Iterator[slice]:
    """Divides the chunks into ever smaller shards, for threads that each take the next one.

    The threads then finish a pass together, even if some run slower or have more rows to relabel.
    """
    start = 0
    while start < chunk_count:
        stop = start + math.ceil((chunk_count - start) / (2 * threads - 1))
        yield slice(start, stop)
        start = stop


def profiles(shard: Shard) -> list[tuple[int, Array]]:
    """Returns each chunk's number of rows and its column profile."""
    return [(chunk.size, chunk.profile) for chunk in shard.chunks]


def sums(shard: Shard, fits: Sequence[Array], scaling: Array) -> list[Array]:
    """Runs a Lloyd pass for each set of centers in `fits`, and returns its fixed-point sums.

    Each chunk is loaded once for all of the fits.
    """
    layout = shard.chunks[0].layout if shard.chunks else None
    passes = [backend().lloyd_pass(centers, scaling, layout) for centers in fits]
    new_states = []
    for chunk in shard.chunks:
        stored_matrix = chunk.matrix
        matrix = backend().load_matrix(stored_matrix)
        # Labels are kept between passes only beside rows that stay where the kernels run.
        if len(passes) == 1 and matrix is stored_matrix and chunk.is_in_memory:
            # The state leaves the cache while it is in use. If Dask runs this task twice at once,
            # the second run starts without one.
            state = chunk.cache.pop("state", None)
            new_states.append((chunk, passes[0].update(matrix, state)))
        else:
            for lloyd in passes:
                lloyd.add(matrix)
    totals = [lloyd.sums() for lloyd in passes]
    for chunk, state in new_states:  # The states are complete only now that `sums` has returned.
        chunk.cache["state"] = state
    return totals


def set_bounds(shard: Shard, centers: Array, scaling: Array) -> None:
    """Runs a Lloyd pass on the chunks that keep bounds, so that later passes can skip rows."""
    sums(Shard([chunk for chunk in shard.chunks if chunk.has_bounds]), [centers], scaling)


def take(shard: Shard, indices: Array) -> list[Array]:
    """Returns, for each chunk, its rows among these ascending indices of the whole fit."""
    rows = []
    for chunk in shard.chunks:
        start, stop = indices.searchsorted([chunk.first_row, chunk.first_row + chunk.size])
        rows.append(chunk.matrix.take(indices[start:stop] - chunk.first_row))
    return rows


def thin_out(shard: Shard, stratum_rows: int, seed: int) -> Shard:
    """Returns a shard that has one of every `stratum_rows` rows, for Lloyd passes.

    If the rows are in scratch files for lack of memory, so is this sample.
    """
    sample_chunks: list[Chunk | StoredChunk] = []
    pending: list[Array] = []
    for chunk in shard.chunks:
        indices = draw_from_strata(
            chunk.first_row, chunk.first_row + chunk.size, stratum_rows, seed
        )
        pending.append(chunk.matrix.take(indices - chunk.first_row))
        row_count = sum(map(len, pending))
        if row_count >= SAMPLE_CHUNK_ROWS or (row_count and chunk is shard.chunks[-1]):
            rows = np.concatenate(pending)
            pending = []
            if isinstance(chunk, StoredChunk):
                # The first row of the last source chunk only serves to give the file a unique name.
                stored, _ = StoredChunk.write(
                    chunk.first_row, rows, chunk.path.parent / "sample", chunk.layout
                )
                sample_chunks.append(stored)
            else:
                sample_chunks.append(Chunk(0, rows, chunk.layout))
    return Shard(sample_chunks)


def measure(
    shard: Shard, fits: Sequence[Array], farthest_count: int, with_distances: bool
) -> list[ShardMetrics]:
    """Returns the shard's metrics for each set of centers in `fits`."""
    by_fit = [ShardMetrics(np.zeros(len(centers), np.int64)) for centers in fits]
    for chunk in shard.chunks:
        matrix = backend().load_matrix(chunk.matrix)
        uses_bounds = chunk.has_bounds and len(fits) == 1
        for metrics, centers in zip(by_fit, fits, strict=True):
            nearest = chunk.nearest(centers) if uses_bounds else matrix.nearest(centers)
            metrics.inertias.append(nearest.inertia())
            metrics.sizes += nearest.sizes()
            if with_distances:
                metrics.distance_sums.append(nearest.distance_sums())
            if farthest_count:
                rows, squares, labels = nearest.farthest(farthest_count)
                farthest = FarthestRows(rows + chunk.first_row, squares, labels, matrix.take(rows))
                candidates = [*metrics.farthest, farthest]
                metrics.farthest = [FarthestRows.merge(candidates, farthest_count)]
    return by_fit
