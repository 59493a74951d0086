"""Fits KMeans for one k or for several, with checkpoints, to rows that the workers hold."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.clustering.lloyd import (
    MAX_SAMPLE_ROWS,
    MAX_TRIALS,
    KMeansState,
    ShardedRows,
    Solver,
)
from clickmill.jobs.cluster.options import ClusterSettings
from clickmill.jobs.cluster.sweep import Sweep, compare_fits
from clickmill.jobs.cluster.tallies import ClusterTotals
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

STALL_SECONDS = 300
"""The fixed part of the timeout after which a pass over the rows counts as stalled."""
STALL_LOADS = 10
"""The timeout adds this many times the loading time, as a lost worker's rows are loaded again."""
SLOWEST_CELLS_PER_SECOND = 1e8
"""The timeout also adds the time to compute the pass, if each running task has this speed.

The work of a pass is rows times columns times centers. A real core is about 100 times faster.
"""


class KMeansFit(msgspec.Struct, frozen=True, kw_only=True):
    """The chosen centers and their metrics. The field names are keys in the JSON document."""

    centers: list[list[float]]
    sizes: list[int]
    """The number of rows in each cluster."""
    inertia: float
    iterations: int
    converged: bool
    sweep: Sweep | None = None
    """All the fits that this one was chosen from, or None if there was only one k."""


class _Checkpoint(msgspec.Struct, frozen=True):
    """A `KMeansState` as the task journal stores it."""

    centers: list[list[float]] = msgspec.field(name="centres")
    iterations: int
    converged: bool


@dataclass(frozen=True)
class KMeansFitter:
    """A driver for the passes of KMeans, which reports their progress and notices a stall."""

    session: Session
    settings: ClusterSettings
    table: ParquetTable
    rows: ShardedRows
    load_seconds: float
    """The time that it took to load the rows."""

    def fit(self, solver: Solver | None, work_dir: WorkDirectory, key: str) -> list[KMeansState]:
        """Iterates until every fit has ended, and returns the final state for each k.

        It resumes from the checkpoint that the task journal has under `key`, and writes a new one
        after each pass. Without a `solver`, clickmill's own kernels run the iterations.
        """
        settings = self.settings
        progress = self.session.progress
        with progress.stage("kmeans", []) as stage, self.stall_timeout():
            states = _read_checkpoint(work_dir, key)
            if states:
                progress.info(f"kmeans: going on from iteration {_iterations(states)}")
            else:
                stage.note = "choosing a start"
                states = self._initial_states()
                self._write_checkpoint(work_dir, key, states)
            first_iteration = _iterations(states)
            if solver:
                [state] = states
                passes = self.rows.iterate_with(solver, state, settings.max_iter, settings.tol)
            else:
                passes = self.rows.iterate(states, settings.max_iter, settings.tol)
            for states in passes:
                self._write_checkpoint(work_dir, key, states)
                stage.note = f"iteration {_iterations(states)}"
                stage.update(0, (_iterations(states) - first_iteration) * self.rows.count, 0)
        return states

    def evaluate(
        self, states: Sequence[KMeansState], tally: Callable[[Array], ClusterTotals]
    ) -> KMeansFit:
        """Measures the fits on all rows, and returns the suggested one, or else the first.

        `tally` counts the rows and the clicks of the clusters around some centers.
        """
        # The centers are rounded to float32 first, so that the metrics describe the saved centers.
        all_centers = [state.centers.astype(np.float32) for state in states]
        is_sweep = len(states) > 1
        with self.stall_timeout():
            metrics = self.rows.measure(all_centers, with_distances=is_sweep)
        sweep = None
        best = 0
        if is_sweep:
            with self.session.progress.stage("compare", []), self._sample_timeout():
                fits = list(zip(states, metrics, map(tally, all_centers), strict=True))
                sweep = compare_fits(self.session, self.settings, self.table, self.rows, fits)
            if sweep.suggested_k:
                best = [entry.k for entry in sweep.fits].index(sweep.suggested_k)
        return KMeansFit(
            centers=all_centers[best].tolist(),
            sizes=metrics[best].sizes.tolist(),
            inertia=metrics[best].inertia,
            iterations=states[best].iterations,
            converged=states[best].converged,
            sweep=sweep,
        )

    def stall_timeout(self, extra_rows: int = 0) -> AbstractContextManager[None]:
        """Returns a context that limits the wait for a pass over all rows and `extra_rows` more."""
        runtime = self.session.runtime
        settings = self.settings
        cells = (self.rows.count + extra_rows) * sum(settings.all_k) * len(settings.columns)
        compute_seconds = cells / SLOWEST_CELLS_PER_SECOND / runtime.capacity().slots
        return runtime.monitor.stall_timeout(
            STALL_SECONDS + STALL_LOADS * self.load_seconds + compute_seconds
        )

    def _sample_timeout(self) -> AbstractContextManager[None]:
        """At worst, every trial runs all of its iterations on the largest sample."""
        trials = max(self.settings.n_init, MAX_TRIALS)
        return self.stall_timeout(MAX_SAMPLE_ROWS * trials * self.settings.max_iter)

    def _initial_states(self) -> list[KMeansState]:
        settings = self.settings
        trials = settings.n_init or None
        with self._sample_timeout():
            return self.rows.start(
                settings.all_k, settings.seed, settings.max_iter, settings.tol, trials
            )

    def _write_checkpoint(
        self, work_dir: WorkDirectory, key: str, states: Sequence[KMeansState]
    ) -> None:
        self.session.workspace.check_lease()
        checkpoints = [
            _Checkpoint(state.centers.tolist(), state.iterations, state.converged)
            for state in states
        ]
        work_dir.journal.record(key, TaskResult(details=checkpoints))


def _read_checkpoint(work_dir: WorkDirectory, key: str) -> list[KMeansState]:
    """Returns the states that an interrupted job reached, or an empty list if there was none."""
    task_result = work_dir.journal.finished_results([key]).get(key)
    if task_result is None:
        return []
    return [
        KMeansState(np.array(checkpoint.centers), checkpoint.iterations, checkpoint.converged)
        for checkpoint in msgspec.convert(task_result.details, list[_Checkpoint])
    ]


def _iterations(states: Sequence[KMeansState]) -> int:
    """Returns the number of passes so far, which all the fits of a sweep share."""
    return max(state.iterations for state in states)
