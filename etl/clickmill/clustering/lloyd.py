"""KMeans over all rows: a start, then Lloyd iterations as scikit-learn does them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.clustering import shards
from clickmill.clustering.grid import Grid
from clickmill.clustering.pools import Pool
from clickmill.clustering.seeding import Trial, run_trial
from clickmill.clustering.shards import FarRows
from clickmill.errors import DataError, ResourceError
from clickmill.schema import Array

LEAST_SAMPLE_ROWS = 1 << 16
SAMPLE_ROWS_PER_CLUSTER = 1 << 11
MOST_SAMPLE_ROWS = 1 << 18
MOST_TRIALS = 12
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
"""From centres and a most of iterations, to centres and the iterations that it took."""


@dataclass(frozen=True)
class State:
    """All that a fit needs to go on."""

    centres: Array
    iterations: int = 0
    converged: bool = False


@dataclass(frozen=True)
class Quality:
    inertia: float
    sizes: Array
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


def _cheapest_merge(centres: Array, sizes: Array) -> float:
    """The inertia that it would cost to free a centre, by joining two clusters (Ward's formula)."""
    costs = (
        sizes[:index]
        * (size / np.maximum(sizes[:index] + size, 1))
        * ((centres[:index] - centre) ** 2).sum(axis=1)
        for index, (centre, size) in enumerate(zip(centres, sizes, strict=True))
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

    def start(
        self, clusters: int, seed: int, max_iter: int, tol: float, starts: int | None = None
    ) -> State:
        """The best of several fits to a sample, which spares most passes over all rows."""
        rows = self._grid.rows
        wanted = min(max(LEAST_SAMPLE_ROWS, SAMPLE_ROWS_PER_CLUSTER * clusters), MOST_SAMPLE_ROWS)
        size = min(rows, max(wanted, 4 * clusters))
        numbers = np.sort(
            np.random.default_rng(seed).choice(rows, size, replace=False, shuffle=False)
        )
        trials = [
            Trial(clusters, (seed, index), max_iter, tol * self._grid.variance, size / rows)
            for index in range(starts or max(2, min(MOST_TRIALS, TRIAL_BUDGET // clusters)))
        ]

        def best(numbers: Array, outliers: Array | None) -> Array:
            sample = [self._pool.submit(shards.take, shard, numbers) for shard in self.futures]
            fits = [self._pool.submit(run_trial, trial, sample, outliers) for trial in trials]
            return min(self._pool.gather(fits), key=lambda fit: fit[0])[1]  # type: ignore[no-any-return]

        centres = best(numbers, None)
        if size < rows:
            quality = self.measure(centres, min(OUTLIER_ROWS, size // 2))
            assert quality.far
            bar = max(OUTLIER_SHARE * quality.inertia, _cheapest_merge(centres, quality.sizes) / 2)
            if quality.far.distances.sum() > bar:
                again = best(np.setdiff1d(numbers, quality.far.numbers), quality.far.values)
                if self.measure(again).inertia < quality.inertia:
                    centres = again
        return State(centres)

    def iterate(self, state: State, max_iter: int, tol: float) -> Iterator[State]:
        while not state.converged and state.iterations < max_iter:
            sums = np.sum(self._each(shards.sums, state.centres, self._grid.lines), axis=0)
            self._reseed_empty(sums, state.centres)
            centres = self._grid.means(sums, state.centres)
            movement = ((centres - state.centres) ** 2).sum()
            state = State(
                centres, state.iterations + 1, bool(movement <= tol * self._grid.variance)
            )
            yield state

    def iterate_with(
        self, solver: Solver, state: State, max_iter: int, tol: float
    ) -> Iterator[State]:
        """Another solver's iterations, in batches. One of ours after each judges convergence."""
        batch, is_at_rest = FIRST_BATCH, False
        while not (is_at_rest or state.converged) and state.iterations < max_iter:
            wanted = min(batch, max_iter - state.iterations)
            centres, done = solver(state.centres, wanted)
            if centres.shape != state.centres.shape or not np.isfinite(centres).all():
                raise ResourceError(
                    "The solver gave centres that are not finite numbers.\nUse --solver native."
                )
            state = State(centres.astype(np.float64), state.iterations + min(max(done, 1), wanted))
            state = next(self.iterate(state, max_iter, tol), state)
            batch, is_at_rest = min(2 * batch, LARGEST_BATCH), done < wanted
            yield state
        # The two round differently, so taking turns they might never both come to rest.
        yield from self.iterate(state, max_iter, tol)

    def measure(self, centres: Array, far_count: int = 0) -> Quality:
        inertias, sizes, far = zip(*self._each(shards.measure, centres, far_count), strict=True)
        found = [rows for shard in far for rows in shard]
        return Quality(
            math.fsum(inertia for shard in inertias for inertia in shard),
            np.sum(sizes, axis=0),
            FarRows.farthest(found, far_count) if found else None,
        )

    def _reseed_empty(self, sums: Array, centres: Array) -> None:
        """Move the rows that are farthest from their centres into the empty clusters."""
        empty = np.flatnonzero(sums[:, -1] == 0)
        far = self.measure(centres, len(empty)).far if len(empty) else None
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
