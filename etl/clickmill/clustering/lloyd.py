"""KMeans over all rows: a start, then Lloyd iterations as scikit-learn does them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.clustering import shards
from clickmill.clustering.fixed_point import Grid
from clickmill.clustering.pools import Pool
from clickmill.clustering.sampling import draw_rows
from clickmill.clustering.seeding import Trial, run_trial
from clickmill.clustering.shards import FarRows
from clickmill.errors import DataError, ResourceError

MIN_SAMPLE_ROWS = 1 << 16
SAMPLE_ROWS_PER_CLUSTER = 1 << 11
MAX_SAMPLE_ROWS = 1 << 18
MAX_TRIALS = 12
TRIAL_BUDGET = 256
"""Clusters over all trials. Many clusters vary less from start to start, and need fewer trials."""
OUTLIER_ROWS = 1024
OUTLIER_SHARE = 0.005
"""Below this share of the inertia, the farthest rows are not worth another start."""
LARGEST_VALUE = 1e15
"""Squares of larger values could overflow float32."""
FIRST_BATCH, LARGEST_BATCH = 4, 32
"""Iterations between two checkpoints. A start from a sample often needs only a few."""

Solver = Callable[[Array, int], tuple[Array, int]]
"""From centers and a most of iterations, to centers and the iterations that it took."""


@dataclass(frozen=True)
class State:
    """All that a fit needs to go on."""

    centers: Array
    iterations: int = 0
    converged: bool = False


@dataclass(frozen=True)
class Quality:
    inertia: float
    sizes: Array
    distances: Array
    """The sum for each cluster, if it was asked for."""
    far: FarRows | None


def check_enough_rows(rows: int, clusters: int) -> None:
    if clusters > rows:
        raise DataError(
            f"{clusters:,} clusters need at least as many rows, and there are {rows:,}.\n"
            "Choose fewer clusters, or add rows."
        )


def check_usable(magnitudes: Array, names: Sequence[str]) -> None:
    if not (usable := magnitudes <= LARGEST_VALUE).all():
        raise DataError(
            f"Column {names[int(usable.argmin())]} holds missing values, NaN, or numbers beyond "
            f"{LARGEST_VALUE:g}.\nFill or rescale them, or leave the column out."
        )


def _sample_size(k: int) -> int:
    return max(min(max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_CLUSTER * k), MAX_SAMPLE_ROWS), 4 * k)


def _cheapest_merge(centers: Array, sizes: Array) -> float:
    """The inertia that it would cost to free a center, by joining two clusters (Ward's formula)."""
    costs = (
        sizes[:index]
        * (size / np.maximum(sizes[:index] + size, 1))
        * ((centers[:index] - center) ** 2).sum(axis=1)
        for index, (center, size) in enumerate(zip(centers, sizes, strict=True))
    )
    return min(float(cost.min(initial=math.inf)) for cost in costs)


class Rows:
    """The shards of a fit, as futures in a pool."""

    def __init__(self, pool: Pool, futures: Sequence[Any], names: Sequence[str]) -> None:
        self._pool, self.futures = pool, futures
        profiles = [each for found in self._each(shards.profiles) for each in found]
        for _, (least, most, mean, _) in profiles:
            check_usable(np.where(np.isfinite(mean), np.maximum(-least, most), np.nan), names)
        self._grid = Grid.over(profiles)
        self.count, self.moments = self._grid.rows, (self._grid.center, self._grid.deviations)

    def sample(self, numbers: Array) -> list[Any]:
        return [self._pool.submit(shards.take, shard, numbers) for shard in self.futures]

    def start(
        self, all_k: Sequence[int], seed: int, max_iter: int, tol: float, starts: int | None = None
    ) -> list[State]:
        """For each k, the best of several fits to a sample, which spares most passes."""
        sizes = {k: min(self.count, _sample_size(k)) for k in all_k}
        numbers = {size: draw_rows(self.count, size, seed) for size in set(sizes.values())}
        samples = {size: self.sample(drawn) for size, drawn in numbers.items()}

        def best(k: int, sample: list[Any], outliers: Array | None) -> Array:
            count = starts or max(2, min(MAX_TRIALS, TRIAL_BUDGET // k))
            limits = max_iter, tol * self._grid.variance, sizes[k] / self.count
            trials = [Trial(k, (seed, index), *limits) for index in range(count)]
            fits = [self._pool.submit(run_trial, trial, sample, outliers) for trial in trials]
            return min(self._pool.gather(fits), key=lambda fit: fit[0])[1]  # type: ignore[no-any-return]

        centers = {k: best(k, samples[sizes[k]], None) for k in all_k}
        sampled, others = [k for k in all_k if sizes[k] < self.count], {}
        qualities = dict(
            zip(sampled, self.measure([centers[k] for k in sampled], OUTLIER_ROWS), strict=True)
        )
        for k, quality in qualities.items():
            assert quality.far
            bar = max(
                OUTLIER_SHARE * quality.inertia, _cheapest_merge(centers[k], quality.sizes) / 2
            )
            if quality.far.distances.sum() > bar:
                rest = self.sample(np.setdiff1d(numbers[sizes[k]], quality.far.numbers))
                others[k] = best(k, rest, quality.far.values)
        for (k, other), quality in zip(
            others.items(), self.measure([*others.values()]), strict=True
        ):
            if quality.inertia < qualities[k].inertia:
                centers[k] = other
        return [State(centers[k]) for k in all_k]

    def iterate(self, states: Sequence[State], max_iter: int, tol: float) -> Iterator[list[State]]:
        """Each pass over the rows serves all the fits that go on."""
        states = list(states)
        while going := [
            at
            for at, each in enumerate(states)
            if not each.converged and each.iterations < max_iter
        ]:
            fits = tuple(states[at].centers for at in going)
            by_fit = zip(*self._each(shards.sums, fits, self._grid.lines), strict=True)
            for at, before, by_shard in zip(going, fits, by_fit, strict=True):
                sums = np.sum(by_shard, axis=0)
                self._reseed_empty(sums, before)
                centers = self._grid.means(sums, before)
                is_still = ((centers - before) ** 2).sum() <= tol * self._grid.variance
                states[at] = State(centers, states[at].iterations + 1, bool(is_still))
            yield list(states)

    def iterate_with(
        self, solver: Solver, state: State, max_iter: int, tol: float
    ) -> Iterator[list[State]]:
        """Another solver's iterations, in batches. One of ours after each judges convergence."""
        batch, is_at_rest = FIRST_BATCH, False
        while not (is_at_rest or state.converged) and state.iterations < max_iter:
            wanted = min(batch, max_iter - state.iterations)
            centers, done = solver(state.centers, wanted)
            if centers.shape != state.centers.shape or not np.isfinite(centers).all():
                raise ResourceError(
                    "The solver gave centers that are not finite numbers.\nUse --solver native."
                )
            state = State(centers.astype(np.float64), state.iterations + min(max(done, 1), wanted))
            [state] = next(self.iterate([state], max_iter, tol), [state])
            batch, is_at_rest = min(2 * batch, LARGEST_BATCH), done < wanted
            yield [state]
        # The two round differently, so taking turns they might never both come to rest.
        yield from self.iterate([state], max_iter, tol)

    def measure(
        self, fits: Sequence[Array], far_count: int = 0, *, with_distances: bool = False
    ) -> list[Quality]:
        by_shard = (
            self._each(shards.measure, tuple(fits), far_count, with_distances) if fits else []
        )
        return [
            Quality(
                math.fsum(inertia for each in found for inertia in each.inertias),
                np.sum([each.sizes for each in found], axis=0),
                np.sum([sums for each in found for sums in each.distances], axis=0),
                FarRows.farthest([far for each in found for far in each.far], far_count)
                if far_count
                else None,
            )
            for found in zip(*by_shard, strict=True)
        ]

    def _reseed_empty(self, sums: Array, centers: Array) -> None:
        """Move the rows that are farthest from their centers into the empty clusters."""
        empty = np.flatnonzero(sums[:, -1] == 0)
        far = self.measure([centers], len(empty))[0].far if len(empty) else None
        if far is None:
            return
        # With fewer distinct rows than clusters, all that is left to move is rounding error.
        noise = ((1 / self._grid.lines[1]) ** 2).sum() + 1e-13 * self._grid.variance
        for index, cluster in enumerate(empty):
            if far.distances[index] > noise:
                row = self._grid.sums_of(far.values[index])
                sums[far.labels[index]] -= row
                sums[cluster] = row

    def _each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        submit = self._pool.submit
        return self._pool.gather([submit(function, shard, *arguments) for shard in self.futures])
