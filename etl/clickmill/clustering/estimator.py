"""`clickmill.KMeans`: scikit-learn's interface to the same fit that `cluster` runs."""

import math
import numbers
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.tiles import Tiles
from clickmill.clustering.conventions import Clusterer, convergence_warning, not_fitted_error
from clickmill.clustering.lloyd import LARGEST_VALUE, Rows, State, check_enough_rows
from clickmill.clustering.pools import Pool
from clickmill.clustering.shards import Piece, Shard
from clickmill.clustering.tables import (
    Names,
    are_strings,
    as_table,
    column_names,
    in_order,
    is_dask,
)
from clickmill.errors import DataError, UsageError
from clickmill.runtime.allocation import granted_cores
from clickmill.runtime.executors.threads import ThreadPool
from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings

PIECE_ROWS = 1 << 18


class KMeans(Clusterer):
    """KMeans for a NumPy array, on this process's threads, or for a Dask array, where it lies.

    `init` is "k-means++", for the best of several greedy starts on a sample, or an array of
    centers, for plain Lloyd iterations from there. `n_init` is the number of those starts. The
    other arguments mean what scikit-learn's do.
    """

    cluster_centers_: Array
    labels_: Any
    """A NumPy array, or a lazy Dask array where the input was one."""
    inertia_: float
    n_iter_: int
    n_features_in_: int
    feature_names_in_: Array
    """This is set only by a fit to a frame whose column names are all strings."""

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
    ) -> None:
        self.n_clusters, self.init, self.max_iter = n_clusters, init, max_iter
        self.n_init, self.tol, self.random_state = n_init, tol, random_state

    def fit(self, X: Any, y: object = None) -> Self:  # noqa: N803
        table, names = as_table(X), column_names(X)
        centers = self._checked_start(table.shape[1], names)
        check_enough_rows(len(table), self.n_clusters)
        with _sharded(table) as (pool, futures):
            rows = Rows(pool, futures, [str(name) for name in names or range(table.shape[1])])
            if centers is None:
                starts = None if self.n_init == "auto" else int(self.n_init)
                states = rows.start(
                    [self.n_clusters], self._seed(), self.max_iter, self.tol, starts
                )
            else:
                states = [State(centers)]
            *_, [state] = rows.iterate(states, self.max_iter, self.tol)
            centers = state.centers.astype(table.dtype)
            if is_dask(table):
                [quality] = rows.measure([centers])
                labels, inertia = _lazy_labels(table, centers), quality.inertia
                filled = int(np.count_nonzero(quality.sizes))
            else:
                labels = np.empty(len(table), np.int32)
                found = [pool.submit(_label, each, centers, labels) for each in futures]
                inertia = math.fsum(chain.from_iterable(pool.gather(found)))
                filled = _count_filled(labels, self.n_clusters)
        self.cluster_centers_, self.labels_, self.inertia_ = centers, labels, inertia
        self.n_iter_, self.n_features_in_, self._names = state.iterations, table.shape[1], names
        vars(self).pop("feature_names_in_", None)
        if names and are_strings(names):
            self.feature_names_in_ = np.array(names, object)
        if filled < self.n_clusters:
            message = (
                f"Only {filled} of the {self.n_clusters} clusters have rows. X may have too few "
                "distinct rows: lower n_clusters."
            )
            warnings.warn(convergence_warning(message), stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:  # noqa: N803
        """Returns the nearest center of each row: lazily, for a Dask array."""
        table, centers = self._like_the_fit(X), self.cluster_centers_
        return _lazy_labels(table, centers) if is_dask(table) else _labels(table, centers)

    def transform(self, X: Any) -> Any:  # noqa: N803
        """Returns each row's distance to each center: lazily, for a Dask array."""
        table, centers = self._like_the_fit(X), self.cluster_centers_
        if is_dask(table):
            chunks, blank = (table.chunks[0], len(centers)), np.empty((0, 0), table.dtype)
            return table.map_blocks(_distances, centers, chunks=chunks, meta=blank)
        return self._as_output(_distances(table, centers), self.get_feature_names_out(), X)

    def score(self, X: Any, y: object = None) -> float:  # noqa: N803
        """Returns the negative of the rows' inertia, so that higher is better."""
        table, centers = self._like_the_fit(X), self.cluster_centers_
        if is_dask(table):
            chunks, blank = ((1,) * table.numblocks[0], 1), np.empty((0, 0))
            return -math.fsum(
                table.map_blocks(_inertia, centers, chunks=chunks, meta=blank).compute().flat
            )
        return -float(_inertia(table, centers).item())

    def fit_predict(self, X: Any, y: object = None) -> Any:  # noqa: N803
        return self.fit(X).labels_

    def fit_transform(self, X: Any, y: object = None) -> Any:  # noqa: N803
        return self.fit(X).transform(X)

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Returns the names of the columns of `transform`. The input's names play no part."""
        self._check_fitted()
        return np.array([f"kmeans{index}" for index in range(len(self.cluster_centers_))], object)

    def _check_fitted(self) -> None:
        if not hasattr(self, "cluster_centers_"):
            raise not_fitted_error("This KMeans is not fitted yet.\nCall fit first.")

    def _like_the_fit(self, data: Any) -> Any:
        """Returns the rows as a table whose columns are those of the centers."""
        self._check_fitted()
        # A program may have set the centers by hand, with no fit.
        table = in_order(as_table(data), column_names(data), getattr(self, "_names", None), "X")
        if table.shape[1] != (columns := self.cluster_centers_.shape[1]):
            raise DataError(
                f"X has {table.shape[1]} features, but KMeans is expecting {columns} features as "
                "input.\nGive it the columns that the fit has."
            )
        return table

    def _checked_start(self, columns: int, names: Names | None) -> Array | None:
        for name in "n_clusters", "max_iter", *["n_init"] * (self.n_init != "auto"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if not isinstance(self.tol, numbers.Real) or not self.tol >= 0:
            raise UsageError(f"tol must be a number of at least 0, not {self.tol!r}.")
        if isinstance(self.init, str) and self.init == "k-means++":
            return None
        shape, centers = (self.n_clusters, columns), np.empty(0)
        with suppress(TypeError, ValueError):
            centers = np.array(self.init, np.float64, order="C")
        if centers.shape != shape or not np.isfinite(centers).all():
            raise UsageError(f'init must be "k-means++", or finite centers of shape {shape}.')
        return np.asarray(in_order(centers, column_names(self.init), names, "init"))

    def _seed(self) -> int:
        state = self.random_state
        if isinstance(state, np.random.RandomState | np.random.Generator):
            return int.from_bytes(state.bytes(8))
        if state is None:
            return int.from_bytes(np.random.default_rng().bytes(8))
        if not isinstance(state, numbers.Integral) or state < 0:
            raise UsageError(f"random_state must be a whole number of at least 0, not {state!r}.")
        return int(state)


@contextmanager
def _sharded(table: Any) -> Iterator[tuple[Pool, list[Any]]]:
    if is_dask(table) and (client := _dask_client()):
        settings = RuntimeSettings(client)
        with closing(Runtime(settings, Progress(quiet=True))) as runtime:
            blocks = client.compute(list(table.to_delayed().ravel()))
            firsts = accumulate(table.chunks[0], initial=0)
            futures = [runtime.submit(_shard, *each) for each in zip(blocks, firsts, strict=False)]
            yield runtime, futures
        return
    table, threads = np.asarray(table), granted_cores()
    # Whole pieces, and a few shards for each thread so that none waits long for the slowest.
    step = max(1, len(table) // (4 * threads * PIECE_ROWS)) * PIECE_ROWS
    with closing(ThreadPool(threads)) as pool:
        yield (
            pool,
            [pool.submit(_shard, table[at : at + step], at) for at in range(0, len(table), step)],
        )


def _dask_client() -> Any:
    with suppress(KeyError, ValueError):  # No client was ever made, or none is open.
        return sys.modules["distributed"].default_client()
    return None


def _shard(table: Array, first_row: int) -> Shard:
    pieces = [
        Piece(first_row + at, table[at : at + PIECE_ROWS])
        for at in range(0, len(table), PIECE_ROWS)
    ]
    return Shard(pieces)


def _label(shard: Shard, centers: Array, labels: Array) -> list[float]:
    """Fill in the shard's labels, and return each piece's inertia."""
    inertias = []
    for piece in shard.pieces:
        nearest = piece.nearest(centers)
        labels[piece.first_row :][: piece.size] = nearest.labels()
        inertias.append(nearest.inertia())
    return inertias


def _count_filled(labels: Array, clusters: int) -> int:
    """Counts the clusters that have rows. As a rule, the first piece shows that all do."""
    sizes = np.zeros(clusters, np.int64)
    for at in range(0, len(labels), PIECE_ROWS):
        sizes += np.bincount(labels[at : at + PIECE_ROWS], minlength=clusters)
        if sizes.all():
            break
    return int(np.count_nonzero(sizes))


def _tiled_pieces(table: Array) -> Iterator[tuple[slice, Tiles]]:
    for at in range(0, len(table), PIECE_ROWS):
        rows = table[at : at + PIECE_ROWS]
        if not (rows.min() >= -LARGEST_VALUE and rows.max() <= LARGEST_VALUE):
            raise DataError(
                f"X holds NaN, infinity or numbers beyond {LARGEST_VALUE:g}.\n"
                "Fill or rescale them, or leave those rows out."
            )
        yield slice(at, at + PIECE_ROWS), host().tile(rows.T)


def _labels(table: Array, centers: Array) -> Array:
    labels = np.empty(len(table), np.int32)
    for rows, tiles in _tiled_pieces(table):
        labels[rows], _ = host().nearest(tiles, centers)
    return labels


def _lazy_labels(table: Any, centers: Array) -> Any:
    blank = np.empty(0, np.int32)
    return table.map_blocks(_labels, centers, drop_axis=1, dtype=np.int32, meta=blank)


def _distances(table: Array, centers: Array) -> Array:
    distances = np.empty((len(centers), len(table)), table.dtype)
    for rows, tiles in _tiled_pieces(table):
        for index, center in enumerate(centers):
            distances[index, rows] = np.sqrt(host().nearest(tiles, center[None])[1])
    return distances.T


def _inertia(table: Array, centers: Array) -> Array:
    """Returns a table of one cell, which can be a block of a Dask array."""
    squares = (host().nearest(tiles, centers)[1] for _, tiles in _tiled_pieces(table))
    return np.array([[math.fsum(each.sum(dtype=np.float64) for each in squares)]])
