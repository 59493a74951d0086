"""This module defines `clickmill.KMeans`, scikit-learn's interface to the fit of `cluster`."""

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
from clickmill.clustering.lloyd import MAX_ABS_VALUE, KMeansState, ShardedRows, check_enough_rows
from clickmill.clustering.pools import Pool
from clickmill.clustering.shards import Chunk, Shard, shrinking_spans
from clickmill.clustering.tables import (
    ColumnNames,
    are_strings,
    as_table,
    column_names,
    is_dask,
    reorder_columns,
)
from clickmill.errors import DataError, UsageError
from clickmill.runtime.allocation import allocated_cores
from clickmill.runtime.executors.threads import ThreadPool
from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings

CHUNK_ROWS = 1 << 18
"""The kernels work on this many rows at a time."""
SEED_BYTES = 8


class KMeans(Clusterer):
    """A k-means estimator with scikit-learn's interface, for NumPy arrays, frames and Dask arrays.

    An array or frame in memory is fitted on this process's threads. A Dask array is fitted on the
    workers that hold its chunks if a `distributed.Client` is open, and is otherwise loaded into
    this process. The fit always runs on the CPU.

    Rows are added up as integers, so for a given `random_state` the centers do not depend on the
    number of threads or workers. float32 input stays float32, and all other numbers become float64.
    Unlike `sklearn.cluster.KMeans`, it takes no sample weights and no sparse input.

    Args:
        n_clusters: The number of clusters, which is at most the number of rows.
        init: How the first centers are chosen. With "k-means++", several trials each run greedy
            k-means++ and then Lloyd's algorithm on a sample of the rows, and the fit on all rows
            starts from the trial with the lowest inertia. With an array or frame of shape
            (n_clusters, n_features), it starts from those centers.
        n_init: The number of k-means++ trials. "auto" runs 12 for up to 21 clusters, and fewer for
            more clusters, down to 2. It has no effect if `init` holds centers.
        max_iter: The maximum number of Lloyd iterations, for each trial and for the final fit.
        tol: The fit has converged when the squared distances that the centers move in one iteration
            add up to at most `tol` times the mean variance of the columns.
        random_state: The seed for the sample and for k-means++, or a NumPy generator to draw one
            from. With None, each fit gets a new seed.

    Example:
        >>> import clickmill
        >>> X = [[0, 0], [0, 2], [10, 0], [10, 2]]
        >>> model = clickmill.KMeans(2, init=[[0, 0], [10, 0]]).fit(X)
        >>> model.cluster_centers_.tolist()
        [[0.0, 1.0], [10.0, 1.0]]
        >>> model.inertia_
        4.0
        >>> model.predict([[1, 1], [9, 1]]).tolist()
        [0, 1]
    """

    cluster_centers_: Array
    """The fitted centers, with the shape (n_clusters, n_features)."""
    labels_: Any
    """The cluster of each row of the fit. It is a lazy Dask array if the input was a Dask array."""
    inertia_: float
    """The sum of the rows' squared distances to their nearest centers."""
    n_iter_: int
    """The number of Lloyd iterations over all rows. Those of the trials do not count."""
    n_features_in_: int
    """The number of columns in the fit."""
    feature_names_in_: Array
    """The column names. Only a fit to a frame whose column names are all strings sets this."""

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
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: object = None) -> Self:  # noqa: N803
        """Computes the centers, and returns the fitted estimator.

        It warns if a cluster ends up empty, as happens with fewer distinct rows than clusters.

        Args:
            X: The rows, with the shape (n_samples, n_features). This may be a NumPy or Dask array,
                a pandas or Polars frame, an Arrow table or a list of rows. It is never changed.
            y: This is ignored. It is accepted because scikit-learn's pipelines pass it.

        Raises:
            DataError: X is not a table of real numbers, has fewer rows than `n_clusters`, or holds
                a value that is missing, infinite or larger in magnitude than 1e15.
            UsageError: A parameter of the estimator is not valid.
        """
        table = as_table(X)
        names = column_names(X)
        column_count = table.shape[1]
        self._check_parameters()
        initial_centers = self._initial_centers(column_count, names)
        check_enough_rows(len(table), self.n_clusters)

        with _distribute(table) as (pool, shards):
            rows = ShardedRows(pool, shards, [str(name) for name in names or range(column_count)])
            state = self._converge(rows, initial_centers)
            centers = state.centers.astype(table.dtype)
            if is_dask(table):
                [quality] = rows.measure([centers])
                labels = _lazy_labels(table, centers)
                inertia = quality.inertia
                nonempty_count = int(np.count_nonzero(quality.sizes))
            else:
                labels = np.empty(len(table), np.int32)
                futures = [pool.submit(_label_shard, shard, centers, labels) for shard in shards]
                inertia = math.fsum(chain.from_iterable(pool.gather(futures)))
                nonempty_count = _count_nonempty_clusters(labels, self.n_clusters)

        self.cluster_centers_ = centers
        self.labels_ = labels
        self.inertia_ = inertia
        self.n_iter_ = state.iterations
        self.n_features_in_ = column_count
        self._column_names = names
        vars(self).pop("feature_names_in_", None)  # An earlier fit may have set it.
        if names and are_strings(names):
            self.feature_names_in_ = np.array(names, object)
        if nonempty_count < self.n_clusters:
            message = (
                f"Only {nonempty_count} of the {self.n_clusters} clusters have rows. X may have "
                "too few distinct rows: lower n_clusters."
            )
            warnings.warn(convergence_warning(message), stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:  # noqa: N803
        """Returns the index of each row's nearest center.

        Args:
            X: The rows, in any form that `fit` accepts. If the fit was to a frame, the columns of
                a frame are matched by name, in any order. An array's columns go by position.

        Returns:
            An int32 array of shape (n_samples,). It is a lazy Dask array if X is a Dask array.

        Raises:
            DataError: X does not have the columns of the fit, or holds a value that `fit` rejects.
            UsageError: The estimator is not fitted. If scikit-learn has been imported, the error
                is also its `NotFittedError`.
        """
        table = self._checked_input(X)
        if is_dask(table):
            return _lazy_labels(table, self.cluster_centers_)
        return _labels(table, self.cluster_centers_)

    def transform(self, X: Any) -> Any:  # noqa: N803
        """Returns the Euclidean distance from each row to each center.

        Args:
            X: The rows, which are checked as `predict` checks them.

        Returns:
            An array of shape (n_samples, n_clusters), or the frame that `set_output` asked for. It
            is a lazy Dask array if X is a Dask array.
        """
        table = self._checked_input(X)
        centers = self.cluster_centers_
        if is_dask(table):
            chunks = (table.chunks[0], len(centers))
            meta = np.empty((0, 0), table.dtype)
            return table.map_blocks(_distances, centers, chunks=chunks, meta=meta)
        return self._wrap_output(_distances(table, centers), self.get_feature_names_out(), X)

    def score(self, X: Any, y: object = None) -> float:  # noqa: N803
        """Returns the negative inertia of the rows, so that a higher score is better.

        Args:
            X: The rows, which are checked as `predict` checks them. A Dask array is computed.
            y: This is ignored.
        """
        table = self._checked_input(X)
        centers = self.cluster_centers_
        if is_dask(table):
            chunks = ((1,) * table.numblocks[0], 1)
            inertias = table.map_blocks(_inertia, centers, chunks=chunks, meta=np.empty((0, 0)))
            return -math.fsum(inertias.compute().flat)
        return -float(_inertia(table, centers).item())

    def fit_predict(self, X: Any, y: object = None) -> Any:  # noqa: N803
        """Fits the estimator as `fit` does, and returns `labels_`, the cluster of each row."""
        return self.fit(X).labels_

    def fit_transform(self, X: Any, y: object = None) -> Any:  # noqa: N803
        """Fits the estimator as `fit` does, and returns the distances that `transform` gives."""
        return self.fit(X).transform(X)

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Returns the names of the columns that `transform` gives: "kmeans0", "kmeans1" and so on.

        Args:
            input_features: This is ignored, since the names do not depend on those of the input.
        """
        self._check_fitted()
        return np.array([f"kmeans{index}" for index in range(len(self.cluster_centers_))], object)

    def _converge(self, rows: ShardedRows, initial_centers: Array | None) -> KMeansState:
        """Returns the state after the last Lloyd iteration. Without centers, it runs the trials."""
        if initial_centers is None:
            trials = None if self.n_init == "auto" else int(self.n_init)
            [state] = rows.start([self.n_clusters], self._seed(), self.max_iter, self.tol, trials)
        else:
            state = KMeansState(initial_centers)
        for states in rows.iterate([state], self.max_iter, self.tol):
            [state] = states
        return state

    def _check_fitted(self) -> None:
        if not hasattr(self, "cluster_centers_"):
            raise not_fitted_error("This KMeans is not fitted yet.\nCall fit first.")

    def _checked_input(self, data: Any) -> Any:
        """Returns the rows as a table whose columns line up with those of the centers."""
        self._check_fitted()
        # A program may have set the centers by hand, in which case no names were recorded.
        fitted_names = getattr(self, "_column_names", None)
        table = reorder_columns(as_table(data), column_names(data), fitted_names, "X")
        column_count = self.cluster_centers_.shape[1]
        if table.shape[1] != column_count:
            raise DataError(
                f"X has {table.shape[1]} features, but KMeans is expecting {column_count} features "
                "as input.\nPass the same columns as in the fit."
            )
        return table

    def _check_parameters(self) -> None:
        counts: dict[str, object] = {"n_clusters": self.n_clusters, "max_iter": self.max_iter}
        if self.n_init != "auto":
            counts["n_init"] = self.n_init
        for name, value in counts.items():
            if not isinstance(value, numbers.Integral) or value < 1:
                raise UsageError(f"{name} must be an integer of at least 1, not {value!r}.")
        if not isinstance(self.tol, numbers.Real) or not self.tol >= 0:  # This rejects NaN too.
            raise UsageError(f"tol must be a number of at least 0, not {self.tol!r}.")

    def _initial_centers(self, column_count: int, names: ColumnNames | None) -> Array | None:
        """Returns the centers that `init` holds, in the column order of X. k-means++ gives None."""
        if isinstance(self.init, str) and self.init == "k-means++":
            return None
        shape = (self.n_clusters, column_count)
        try:
            centers = np.array(self.init, np.float64, order="C")
        except (TypeError, ValueError):
            centers = None
        if centers is None or centers.shape != shape or not np.isfinite(centers).all():
            raise UsageError(f'init must be "k-means++", or finite centers of shape {shape}.')
        return np.asarray(reorder_columns(centers, column_names(self.init), names, "init"))

    def _seed(self) -> int:
        state = self.random_state
        if isinstance(state, np.random.RandomState | np.random.Generator):
            return int.from_bytes(state.bytes(SEED_BYTES))
        if state is None:
            return int.from_bytes(np.random.default_rng().bytes(SEED_BYTES))
        if not isinstance(state, numbers.Integral) or state < 0:
            raise UsageError(f"random_state must be an integer of at least 0, not {state!r}.")
        return int(state)


@contextmanager
def _distribute(table: Any) -> Iterator[tuple[Pool, list[Any]]]:
    """Yields a pool and the futures of the table's shards, on Dask's workers or on threads."""
    client = _open_dask_client() if is_dask(table) else None
    if client:
        settings = RuntimeSettings(client)
        with closing(Runtime(settings, Progress(quiet=True))) as runtime:
            blocks = client.compute(list(table.to_delayed().ravel()))
            first_rows = accumulate(table.chunks[0], initial=0)
            shards = [
                runtime.submit(_make_shard, block, first_row)
                for block, first_row in zip(blocks, first_rows, strict=False)
            ]
            yield runtime, shards
        return
    table = np.asarray(table)
    threads = allocated_cores()
    # Shards consist of whole chunks, so the chunks are the same for any number of threads.
    spans = shrinking_spans(math.ceil(len(table) / CHUNK_ROWS), threads)
    row_spans = [slice(span.start * CHUNK_ROWS, span.stop * CHUNK_ROWS) for span in spans]
    with closing(ThreadPool(threads)) as pool:
        shards = [pool.submit(_make_shard, table[span], span.start) for span in row_spans]
        yield pool, shards


def _open_dask_client() -> Any:
    """Returns Dask's default client, or None. It never imports `distributed`, which is slow."""
    with suppress(KeyError, ValueError):  # No client was ever made, or none is open.
        return sys.modules["distributed"].default_client()
    return None


def _make_shard(table: Array, first_row: int) -> Shard:
    chunks = [
        Chunk(first_row + start, table[start : start + CHUNK_ROWS])
        for start in range(0, len(table), CHUNK_ROWS)
    ]
    return Shard(chunks)


def _label_shard(shard: Shard, centers: Array, labels: Array) -> list[float]:
    """Writes the shard's part of `labels`, and returns each chunk's inertia."""
    inertias = []
    for chunk in shard.chunks:
        nearest = chunk.nearest(centers)
        labels[chunk.first_row : chunk.first_row + chunk.size] = nearest.labels()
        inertias.append(nearest.inertia())
    return inertias


def _count_nonempty_clusters(labels: Array, cluster_count: int) -> int:
    """Counts the clusters that have rows. Usually the first chunk already shows that all do."""
    sizes = np.zeros(cluster_count, np.int64)
    for start in range(0, len(labels), CHUNK_ROWS):
        sizes += np.bincount(labels[start : start + CHUNK_ROWS], minlength=cluster_count)
        if sizes.all():
            break
    return int(np.count_nonzero(sizes))


def _tiled_chunks(table: Array) -> Iterator[tuple[slice, Tiles]]:
    """Checks each chunk's values, and yields its slice of the table and its tiles."""
    for start in range(0, len(table), CHUNK_ROWS):
        span = slice(start, start + CHUNK_ROWS)
        rows = table[span]
        if not (rows.min() >= -MAX_ABS_VALUE and rows.max() <= MAX_ABS_VALUE):
            raise DataError(
                f"X holds NaN, infinity or numbers beyond {MAX_ABS_VALUE:g}.\n"
                "Fill or rescale them, or leave those rows out."
            )
        yield span, host().tile(rows.T)


def _labels(table: Array, centers: Array) -> Array:
    labels = np.empty(len(table), np.int32)
    for span, tiles in _tiled_chunks(table):
        labels[span], _ = host().nearest(tiles, centers)
    return labels


def _lazy_labels(table: Any, centers: Array) -> Any:
    meta = np.empty(0, np.int32)
    return table.map_blocks(_labels, centers, drop_axis=1, dtype=np.int32, meta=meta)


def _distances(table: Array, centers: Array) -> Array:
    distances = np.empty((len(centers), len(table)), table.dtype)
    for span, tiles in _tiled_chunks(table):
        for index, center in enumerate(centers):
            _, squared_distances = host().nearest(tiles, center[None])
            distances[index, span] = np.sqrt(squared_distances)
    return distances.T


def _inertia(table: Array, centers: Array) -> Array:
    """Returns the inertia in an array of shape (1, 1), so that it can be a Dask array's block."""
    inertias = []
    for _, tiles in _tiled_chunks(table):
        _, squared_distances = host().nearest(tiles, centers)
        inertias.append(squared_distances.sum(dtype=np.float64))
    return np.array([[math.fsum(inertias)]])
