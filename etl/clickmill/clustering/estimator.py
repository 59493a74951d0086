"""`clickmill.KMeans`: scikit-learn's interface to the same fit that `cluster` runs."""

import math
import numbers
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np

from clickmill.backends import host
from clickmill.clustering.lloyd import Rows, State, check_enough_rows
from clickmill.clustering.pools import Pool
from clickmill.clustering.shards import Piece, Shard
from clickmill.errors import DataError, UsageError
from clickmill.runtime.granted import granted_cores
from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.threads import ThreadPool
from clickmill.schema import Array

PIECE_ROWS = 1 << 18
_PARAMETERS = "n_clusters", "init", "n_init", "max_iter", "tol", "random_state"


class KMeans:
    """KMeans for a NumPy array, on this process's threads, or for a Dask array, where it lies.

    `init` is "k-means++", for the best of several greedy starts on a sample, or an array of
    centres, for plain Lloyd iterations from there. `n_init` is the number of those starts. The
    other arguments mean what scikit-learn's do.
    """

    cluster_centers_: Array
    labels_: Any
    """A NumPy array, or a lazy Dask array where the input was one."""
    inertia_: float
    n_iter_: int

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
        table = _as_table(X)
        centres = self._checked_start(table.shape[1])
        check_enough_rows(len(table), self.n_clusters)
        with _sharded(table) as (pool, futures):
            rows = Rows(pool, futures, [str(column) for column in range(table.shape[1])])
            if centres is None:
                starts = None if self.n_init == "auto" else int(self.n_init)
                states = rows.start(
                    [self.n_clusters], self._seed(), self.max_iter, self.tol, starts
                )
            else:
                states = [State(centres)]
            *_, [state] = rows.iterate(states, self.max_iter, self.tol)
            centres = self.cluster_centers_ = state.centres.astype(table.dtype)
            self.n_iter_ = state.iterations
            if _is_dask(table):
                self.inertia_, self.labels_ = (
                    rows.measure([centres])[0].inertia,
                    self.predict(table),
                )
            else:
                self.labels_ = np.empty(len(table), np.int32)
                found = [pool.submit(_label, each, centres, self.labels_) for each in futures]
                self.inertia_ = math.fsum(chain.from_iterable(pool.gather(found)))
        return self

    def predict(self, X: Any) -> Any:  # noqa: N803
        """The nearest centre of each row: lazily, for a Dask array."""
        if not hasattr(self, "cluster_centers_"):
            raise UsageError("This KMeans has no centres yet.\nCall fit first.")
        table, centres = _as_table(X), self.cluster_centers_
        if table.shape[1] != centres.shape[1]:
            raise DataError(f"X has {table.shape[1]} columns, and the fit had {centres.shape[1]}.")
        if _is_dask(table):
            blank = np.empty(0, np.int32)
            return table.map_blocks(_predict, centres, drop_axis=1, dtype=np.int32, meta=blank)
        return _predict(table, centres)

    def fit_predict(self, X: Any, y: object = None) -> Any:  # noqa: N803
        return self.fit(X).labels_

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PARAMETERS}

    def set_params(self, **params: Any) -> Self:
        if unknown := sorted(params.keys() - _PARAMETERS):
            raise UsageError(f"KMeans has no {unknown[0]}. It has: {', '.join(_PARAMETERS)}.")
        vars(self).update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        """Only scikit-learn calls this, as its pipelines do."""
        tags = sys.modules["sklearn.utils"]
        return tags.Tags(estimator_type="clusterer", target_tags=tags.TargetTags(required=False))

    def _checked_start(self, columns: int) -> Array | None:
        for name in "n_clusters", "max_iter", *["n_init"] * (self.n_init != "auto"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if not isinstance(self.tol, numbers.Real) or not self.tol >= 0:
            raise UsageError(f"tol must be a number of at least 0, not {self.tol!r}.")
        if isinstance(self.init, str) and self.init == "k-means++":
            return None
        shape = self.n_clusters, columns
        with suppress(TypeError, ValueError):
            centres = np.array(self.init, np.float64)
            if centres.shape == shape and np.isfinite(centres).all():
                return centres
        raise UsageError(f'init must be "k-means++", or finite centres of shape {shape}.')

    def _seed(self) -> int:
        state = self.random_state
        if isinstance(state, np.random.RandomState | np.random.Generator):
            return int.from_bytes(state.bytes(8))
        if state is None:
            return int.from_bytes(np.random.default_rng().bytes(8))
        if not isinstance(state, numbers.Integral) or state < 0:
            raise UsageError(f"random_state must be a whole number of at least 0, not {state!r}.")
        return int(state)


def _is_dask(table: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(table, sys.modules["dask.array"].Array)


def _as_table(data: Any) -> Any:
    try:
        table: Any = data if _is_dask(data) else np.asarray(data)
    except ValueError:
        raise DataError("X must be a table of numbers, whose rows are equally long.") from None
    if table.ndim != 2 or table.shape[1] == 0 or table.dtype.kind not in "biuf":
        raise DataError(
            f"X must be a table of numbers, with rows and columns, not {table.dtype} of shape "
            f"{table.shape}."
        )
    dtype = np.float32 if table.dtype == np.float32 else np.float64
    if not _is_dask(table):
        return np.require(table, dtype, "A")
    if np.isnan(table.shape).any():
        table = table.copy().compute_chunk_sizes()
    return table.astype(dtype).rechunk({1: -1})


@contextmanager
def _sharded(table: Any) -> Iterator[tuple[Pool, list[Any]]]:
    if _is_dask(table) and (client := _dask_client()):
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


def _label(shard: Shard, centres: Array, labels: Array) -> list[float]:
    """Fill in the shard's labels, and return each piece's inertia."""
    inertias = []
    for piece in shard.pieces:
        nearest = piece.nearest(centres)
        labels[piece.first_row :][: piece.size] = nearest.labels()
        inertias.append(nearest.inertia())
    return inertias


def _predict(table: Array, centres: Array) -> Array:
    labels = np.empty(len(table), np.int32)
    for at in range(0, len(table), PIECE_ROWS):
        rows = table[at : at + PIECE_ROWS]
        if not np.isfinite(rows).all():
            raise DataError("X holds NaN or infinity.\nFill them, or leave those rows out.")
        labels[at : at + PIECE_ROWS], _ = host().nearest(host().tile(rows.T), centres)
    return labels
