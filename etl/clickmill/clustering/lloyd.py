"""This module drives a KMeans fit over sharded rows.

It chooses initial centers from a sample, and then runs Lloyd's algorithm over all rows, with
scikit-learn's rules for convergence and for empty clusters. The work on the rows themselves is done
by the tasks in `shards`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.categories import CategoryLayout
from clickmill.clustering import shards
from clickmill.clustering.fixed_point import FixedPointScale
from clickmill.clustering.pools import Pool
from clickmill.clustering.sampling import draw_rows
from clickmill.clustering.seeding import Trial, best_of_trials, run_trial
from clickmill.clustering.shards import FarthestRows, ShardMetrics
from clickmill.errors import DataError, ResourceError

SAMPLE_ROWS_PER_CLUSTER = 1 << 11
"""The trials' sample has this many rows for each cluster, within the next two limits."""
MIN_SAMPLE_ROWS = 1 << 16
MAX_SAMPLE_ROWS = 1 << 18
MIN_SAMPLE_ROWS_PER_CLUSTER = 4
"""For a very large k, this overrides MAX_SAMPLE_ROWS."""
TRIAL_BUDGET = 256
"""By default there are TRIAL_BUDGET // k trials, within the next two limits.

Fits with many clusters vary less from start to start, so they need fewer trials.
"""
MIN_TRIALS = 2
MAX_TRIALS = 12
MAX_RESAMPLE_TRIALS = 6
"""A fit that only measures stability has at most this many trials."""
LARGE_SAMPLE_ROWS = 1 << 20
"""The best trial goes on with a larger sample, which has at most about this many rows."""
MIN_STRATUM_ROWS = 8
"""That sample has at most one of every this many rows."""
LARGE_SAMPLE_MIN_CLUSTERS = 17
LARGE_SAMPLE_MIN_GROWTH = 3
"""It is drawn only for at least this many clusters, and this many times the trials' rows.

With fewer clusters, the trials' centers are already close enough for a few cheap passes to finish.
"""
OUTLIER_ROWS = 1024
"""This many of the farthest rows are examined for a cluster that the sample has missed."""
MIN_OUTLIER_FRACTION = 0.005
"""Outliers that cause less than this fraction of the inertia are not worth more trials."""
MAX_ABS_VALUE = 1e15
"""Squares of larger values could overflow float32."""
ROUNDING_VARIANCE_FRACTION = 1e-13
"""A squared distance below this fraction of the mean variance is taken for rounding error."""
FIRST_BATCH_ITERATIONS = 4
"""An external solver's first batch is short, since a start from a sample often needs no more."""
MAX_BATCH_ITERATIONS = 32
"""Batches double up to this length, which bounds the work between two checkpoints."""

Solver = Callable[[Array, int], tuple[Array, int]]
"""An external solver, such as cuML. It maps (centers, max_iter) to (centers, iterations run)."""


@dataclass(frozen=True)
class KMeansState:
    """The state from which a KMeans fit can resume."""

    centers: Array
    iterations: int = 0
    """The number of Lloyd iterations that have run over all rows."""
    converged: bool = False


@dataclass(frozen=True)
class FitMetrics:
    """The metrics of one set of centers, over all rows."""

    inertia: float
    sizes: Array
    """The number of rows in each cluster."""
    distance_sums: Array
    """Each cluster's sum of distances to its center. It is 0 unless `with_distances` was set."""
    farthest: FarthestRows | None
    """The rows that are farthest from their centers, or None if none were requested."""


def check_enough_rows(row_count: int, cluster_count: int) -> None:
    """Raises a DataError if there are fewer rows than clusters."""
    if cluster_count > row_count:
        raise DataError(
            f"{cluster_count:,} clusters need at least as many rows, and there are {row_count:,}.\n"
            "Choose fewer clusters, or add rows."
        )


def check_usable(magnitudes: Array, names: Sequence[str]) -> None:
    """Raises a DataError if a column's largest absolute value is NaN or too large to cluster."""
    is_usable = magnitudes <= MAX_ABS_VALUE
    if not is_usable.all():
        name = names[int(is_usable.argmin())]
        raise DataError(
            f"Column {name} holds missing values, NaN, or numbers beyond {MAX_ABS_VALUE:g}.\n"
            "Fill or rescale them, or leave the column out."
        )


class ShardedRows:
    """The rows of a KMeans fit, which a pool holds as shards, and the passes that run over them."""

    futures: Sequence[Any]
    """Each `Shard` in row order, as a future unless the pool shares this process's memory."""
    count: int
    """The total number of rows."""
    moments: tuple[Array, Array]
    """Each column's mean, and each column's standard deviation."""

    def __init__(
        self,
        pool: Pool,
        futures: Sequence[Any],
        names: Sequence[str],
        layout: CategoryLayout | None = None,
    ) -> None:
        """Waits for the shards, and checks their values. Errors name a column from `names`."""
        self._pool = pool
        self.futures = futures
        self.layout = layout
        profiles = list(chain.from_iterable(self._map_shards(shards.profiles)))
        for _, (minima, maxima, means, _) in profiles:
            # A NaN shows in the mean, but not always in the minimum or the maximum.
            magnitudes = np.where(np.isfinite(means), np.maximum(-minima, maxima), np.nan)
            check_usable(magnitudes, names)
        self._scale = FixedPointScale.from_profiles(profiles)
        if layout:  # For the tolerance, all the levels of a category count as one column.
            total_variance = self._scale.mean_variance * len(self._scale.column_means)
            self._scale = replace(self._scale, mean_variance=total_variance / layout.row_width)
        self.count = self._scale.row_count
        self.moments = self._scale.column_means, self._scale.column_stds

    def sample(self, indices: Array) -> list[Any]:
        """Returns, for each shard, a future of its rows among these ascending row indices."""
        return [self._pool.submit(shards.take, shard, indices) for shard in self.futures]

    def take(self, indices: Array) -> Array:
        """Returns the rows at these ascending indices."""
        by_shard = self._pool.gather(self.sample(indices))
        return np.concatenate([rows for chunks in by_shard for rows in chunks])

    def start(
        self, all_k: Sequence[int], seed: int, max_iter: int, tol: float, trials: int | None = None
    ) -> list[KMeansState]:
        """Returns an initial state for each k, from the best of several trial fits to a sample.

        Such a start saves most of the passes over all rows. A sample can miss a tiny, distant
        cluster, so if the farthest rows cause much of the inertia, the trials are repeated with
        those rows added, and the better result is kept. With many clusters, that result then
        converges on a larger sample.
        """
        sizes = {k: min(self.count, _sample_size(k)) for k in all_k}
        indices = {size: draw_rows(self.count, size, seed) for size in set(sizes.values())}
        samples = {size: self.sample(drawn) for size, drawn in indices.items()}
        tolerance = tol * self._scale.mean_variance

        def best_centers(k: int, sample: list[Any], outliers: Array | None) -> Array:
            futures = []
            for index in range(trials or _default_trial_count(k)):
                trial = Trial(
                    k, (seed, index), max_iter, tolerance, sizes[k] / self.count, self.layout
                )
                futures.append(self._pool.submit(run_trial, trial, sample, outliers))
            results: list[tuple[float, Array]] = self._pool.gather(futures)
            _, best = min(results, key=lambda result: result[0])
            return best

        centers = {k: best_centers(k, samples[sizes[k]], None) for k in all_k}

        sampled_k = [k for k in all_k if sizes[k] < self.count]
        stratum_rows = max(MIN_STRATUM_ROWS, math.ceil(self.count / LARGE_SAMPLE_ROWS))
        refined_k = [
            k
            for k in all_k
            if k >= LARGE_SAMPLE_MIN_CLUSTERS
            and self.count // stratum_rows >= LARGE_SAMPLE_MIN_GROWTH * sizes[k]
        ]
        if len(sampled_k) == len(all_k) == 1 and not refined_k:
            # This pass serves both the next one and the first iteration.
            self._map_shards(shards.set_bounds, centers[all_k[0]], self._scale.scaling)
        measured = self.measure([centers[k] for k in sampled_k], OUTLIER_ROWS)
        qualities = dict(zip(sampled_k, measured, strict=True))
        retried = {}
        for k, quality in qualities.items():
            outliers = quality.farthest
            assert outliers is not None
            threshold = max(
                MIN_OUTLIER_FRACTION * quality.inertia,
                _cheapest_merge_cost(centers[k], quality.sizes) / 2,
            )
            if outliers.squared_distances.sum() > threshold:
                inliers = self.sample(_without(indices[sizes[k]], outliers.indices))
                retried[k] = best_centers(k, inliers, outliers.values)

        for k, quality in zip(retried, self.measure(list(retried.values())), strict=True):
            if quality.inertia < qualities[k].inertia:
                centers[k] = retried[k]

        if refined_k:
            larger_sample = [
                self._pool.submit(shards.thin_out, shard, stratum_rows, seed)
                for shard in self.futures
            ]
            for k in refined_k:
                centers[k] = self._refine(larger_sample, centers[k], max_iter, tolerance)
        return [KMeansState(centers[k]) for k in all_k]

    def fit_samples(
        self, all_k: Sequence[int], samples: Sequence[Array], seed: int, max_iter: int, tol: float
    ) -> list[list[Array]]:
        """Returns, for each k, the centers of an independent fit to each of these samples."""
        tolerance = tol * self._scale.mean_variance
        futures = []
        for k in all_k:
            trial_count = min(MAX_RESAMPLE_TRIALS, _default_trial_count(k))
            for number, sample in enumerate(samples, 1):
                seeds = [(seed, index, number) for index in range(trial_count)]
                trials = [Trial(k, each, max_iter, tolerance, 1, self.layout) for each in seeds]
                futures.append(self._pool.submit(best_of_trials, tuple(trials), sample))
        centers = iter(self._pool.gather(futures))
        return [[next(centers) for _ in samples] for _ in all_k]

    def iterate(
        self, states: Sequence[KMeansState], max_iter: int, tol: float
    ) -> Iterator[list[KMeansState]]:
        """Runs Lloyd iterations until every fit has ended, and yields all states after each one.

        One pass over the rows serves all the fits that are still running.
        """
        states = list(states)
        while True:
            running = [
                index
                for index, state in enumerate(states)
                if not state.converged and state.iterations < max_iter
            ]
            if not running:
                return
            fits = tuple(states[index].centers for index in running)
            sums_by_shard = self._map_shards(shards.sums, fits, self._scale.scaling)
            sums_by_fit = zip(*sums_by_shard, strict=True)
            for index, shard_sums in zip(running, sums_by_fit, strict=True):
                states[index] = self._next_state(states[index], np.sum(shard_sums, axis=0), tol)
            yield list(states)

    def iterate_with(
        self, solver: Solver, state: KMeansState, max_iter: int, tol: float
    ) -> Iterator[list[KMeansState]]:
        """Runs an external solver's iterations in batches, and yields the state after each batch.

        One native iteration follows each batch, and decides whether the fit has converged.
        """
        batch_size = FIRST_BATCH_ITERATIONS
        solver_converged = False
        while not (solver_converged or state.converged) and state.iterations < max_iter:
            requested = min(batch_size, max_iter - state.iterations)
            centers, completed = solver(state.centers, requested)
            if centers.shape != state.centers.shape or not np.isfinite(centers).all():
                raise ResourceError(
                    "The solver returned centers that are not finite, or have the wrong shape.\n"
                    "Use --solver native."
                )
            iterations = state.iterations + min(max(completed, 1), requested)
            state = KMeansState(centers.astype(np.float64), iterations)
            [state] = next(self.iterate([state], max_iter, tol), [state])
            batch_size = min(2 * batch_size, MAX_BATCH_ITERATIONS)
            solver_converged = completed < requested
            yield [state]
        # Native iterations finish the fit. The two solvers round differently, so if they kept
        # taking turns, they might never both converge.
        yield from self.iterate([state], max_iter, tol)

    def measure(
        self, fits: Sequence[Array], farthest_count: int = 0, *, with_distances: bool = False
    ) -> list[FitMetrics]:
        """Returns the metrics of each set of centers in `fits`, from one pass over the rows."""
        if not fits:
            return []
        by_shard = self._map_shards(shards.measure, tuple(fits), farthest_count, with_distances)
        return [_combine(metrics, farthest_count) for metrics in zip(*by_shard, strict=True)]

    def _refine(self, sample: list[Any], centers: Array, max_iter: int, tolerance: float) -> Array:
        """Runs Lloyd iterations on a sample's shards, and returns the last centers.

        A cluster that has no rows in the sample keeps its center, which may stand for outliers.
        """
        scaling = self._scale.scaling
        for _ in range(max_iter):
            futures = [
                self._pool.submit(shards.sums, shard, (centers,), scaling) for shard in sample
            ]
            [sums] = np.sum(self._pool.gather(futures), axis=0)
            old_centers = centers
            centers = self._scale.centers_from(sums, old_centers)
            if ((centers - old_centers) ** 2).sum() <= tolerance:
                break
        return centers

    def _next_state(self, state: KMeansState, sums: Array, tol: float) -> KMeansState:
        """Moves the centers to the means of their clusters, and tests for convergence."""
        self._reseed_empty_clusters(sums, state.centers)
        centers = self._scale.centers_from(sums, state.centers)
        squared_shift = ((centers - state.centers) ** 2).sum()
        converged = bool(squared_shift <= tol * self._scale.mean_variance)
        return KMeansState(centers, state.iterations + 1, converged)

    def _reseed_empty_clusters(self, sums: Array, centers: Array) -> None:
        """Moves the rows that are farthest from their centers into the empty clusters of `sums`."""
        empty_clusters = np.flatnonzero(sums[:, -1] == 0)
        if not len(empty_clusters):
            return
        [quality] = self.measure([centers], len(empty_clusters))
        farthest = quality.farthest
        assert farthest is not None
        # With fewer distinct rows than clusters, the largest distances are only rounding error.
        _, steps = self._scale.scaling
        float_error = ROUNDING_VARIANCE_FRACTION * self._scale.mean_variance
        rounding_error = ((1 / steps) ** 2).sum() + float_error
        for rank, cluster in enumerate(empty_clusters):
            if farthest.squared_distances[rank] > rounding_error:
                values = farthest.values[[rank]]
                [center] = self.layout.as_centers(values) if self.layout else values
                row = self._scale.encode(center)
                sums[farthest.labels[rank]] -= row
                sums[cluster] = row

    def _map_shards(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Runs `function(shard, *arguments)` on every shard, and returns the results in order."""
        futures = [self._pool.submit(function, shard, *arguments) for shard in self.futures]
        return self._pool.gather(futures)


def _sample_size(k: int) -> int:
    size = min(max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_CLUSTER * k), MAX_SAMPLE_ROWS)
    return max(size, MIN_SAMPLE_ROWS_PER_CLUSTER * k)


def _without(indices: Array, excluded: Array) -> Array:
    """Returns the ascending `indices` that are not among the few `excluded` ones."""
    positions = np.minimum(indices.searchsorted(excluded), len(indices) - 1)
    return np.delete(indices, positions[indices[positions] == excluded])


def _default_trial_count(k: int) -> int:
    return max(MIN_TRIALS, min(MAX_TRIALS, TRIAL_BUDGET // k))


def _cheapest_merge_cost(centers: Array, sizes: Array) -> float:
    """Returns the least inertia that freeing a center by merging two clusters would add.

    The cost of a merge is given by Ward's formula. With only one cluster, the result is infinite.
    """
    cheapest = math.inf
    for index, (center, size) in enumerate(zip(centers, sizes, strict=True)):
        weights = sizes[:index] * (size / np.maximum(sizes[:index] + size, 1))
        costs = weights * ((centers[:index] - center) ** 2).sum(axis=1)
        cheapest = min(cheapest, float(costs.min(initial=math.inf)))
    return cheapest


def _combine(by_shard: Sequence[ShardMetrics], farthest_count: int) -> FitMetrics:
    """Adds up the shards' metrics for one set of centers."""
    inertias = [inertia for shard in by_shard for inertia in shard.inertias]
    distance_sums = [sums for shard in by_shard for sums in shard.distance_sums]
    farthest = None
    if farthest_count:
        candidates = [rows for shard in by_shard for rows in shard.farthest]
        farthest = FarthestRows.merge(candidates, farthest_count)
    sizes = np.sum([shard.sizes for shard in by_shard], axis=0)
    return FitMetrics(math.fsum(inertias), sizes, np.sum(distance_sums, axis=0), farthest)
