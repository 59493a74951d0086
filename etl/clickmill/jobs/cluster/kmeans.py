"""Fits KMeans for one k or for several, with checkpoints, over rows that the workers hold."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.clustering import scores
from clickmill.clustering.lloyd import (
    MAX_SAMPLE_ROWS,
    MAX_TRIALS,
    FitMetrics,
    KMeansState,
    ShardedRows,
    Solver,
)
from clickmill.clustering.sampling import draw_rows
from clickmill.jobs.cluster.options import ClusterSettings
from clickmill.jobs.session import Session
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

STALL_SECONDS, STALL_LOADS = 300, 10
SLOWEST_CELLS_PER_SECOND = 1e8
"""Cells times centers: about a hundredth of what one core does."""
SILHOUETTE_ROWS = 5000


@dataclass(frozen=True)
class Fitting:
    session: Session
    settings: ClusterSettings
    rows: ShardedRows
    load_seconds: float

    def patience(self, extra_rows: int = 0) -> AbstractContextManager[None]:
        """For a step that visits every row, and may first have to load lost ones again."""
        runtime, settings = self.session.runtime, self.settings
        cells = (self.rows.count + extra_rows) * sum(settings.all_k) * len(settings.columns)
        computing = cells / SLOWEST_CELLS_PER_SECOND / runtime.capacity().slots
        return runtime.monitor.stall_timeout(
            STALL_SECONDS + STALL_LOADS * self.load_seconds + computing
        )

    def fit(self, solver: Solver | None, work_dir: WorkDirectory, key: str) -> list[KMeansState]:
        session, settings, rows = self.session, self.settings, self.rows
        limits = settings.max_iter, settings.tol

        def checkpoint(states: Sequence[KMeansState]) -> None:
            session.workspace.check_lease()
            saved = [_to_checkpoint(state) for state in states]
            work_dir.journal.record(key, TaskResult(details=saved))

        with session.progress.stage("kmeans", []) as stage, self.patience():
            if saved := work_dir.journal.finished_results([key]).get(key):
                states = [_from_checkpoint(entry) for entry in saved.details]
                session.progress.info(f"kmeans: going on from iteration {_passes(states)}")
            else:
                stage.note, trials = "choosing a start", settings.n_init or None
                with self.patience(MAX_SAMPLE_ROWS * (trials or MAX_TRIALS) * settings.max_iter):
                    states = rows.start(settings.all_k, settings.seed, *limits, trials)
                checkpoint(states)
            first = _passes(states)
            steps = (
                rows.iterate_with(solver, states[0], *limits)
                if solver
                else rows.iterate(states, *limits)
            )
            for states in steps:
                checkpoint(states)
                stage.note = f"iteration {_passes(states)}"
                stage.update(0, (_passes(states) - first) * rows.count, 0)
        return states

    def judge(self, states: Sequence[KMeansState]) -> dict[str, Any]:
        """The figures of the one fit, or of the one with the best silhouette."""
        # As precise as the rows, so that the sizes and inertia are of these very numbers.
        fits, is_sweep = [state.centers.astype(np.float32) for state in states], len(states) > 1
        with self.patience():
            qualities = self.rows.measure(fits, with_distances=is_sweep)
            sweep = self._sweep(fits, qualities, states) if is_sweep else None
        suggested = sweep["suggested_k"] if sweep else None
        best = [len(each) for each in fits].index(suggested) if suggested else 0
        return {
            "centers": fits[best].tolist(),
            "sizes": qualities[best].sizes.tolist(),
            "inertia": qualities[best].inertia,
            "iterations": states[best].iterations,
            "converged": states[best].converged,
            "sweep": sweep,
        }

    def _sweep(
        self, fits: Sequence[Array], qualities: Sequence[FitMetrics], states: Sequence[KMeansState]
    ) -> dict[str, Any]:
        runtime, size = self.session.runtime, min(self.rows.count, SILHOUETTE_ROWS)
        sample = self.rows.sample(draw_rows(self.rows.count, size, self.settings.seed))
        [silhouettes] = runtime.gather([runtime.submit(scores.silhouettes, sample, tuple(fits))])
        table = [
            {
                "k": len(centers),
                "inertia": quality.inertia,
                "davies_bouldin": scores.davies_bouldin(
                    centers, quality.sizes, quality.distance_sums
                ),
                "silhouette": silhouette,
                "iterations": state.iterations,
                "converged": state.converged,
                "centers": centers.tolist(),
            }
            for centers, quality, state, silhouette in zip(
                fits, qualities, states, silhouettes, strict=True
            )
        ]
        scored = {len(fit): s for fit, s in zip(fits, silhouettes, strict=True) if s is not None}
        best = max(scored, key=scored.__getitem__, default=None)
        return {"suggested_k": best, "silhouette_rows": size, "fits": table}


def _passes(states: Sequence[KMeansState]) -> int:
    return max(state.iterations for state in states)


def _to_checkpoint(state: KMeansState) -> dict[str, Any]:
    """Returns a state as the task journal stores it. The stored key is spelt "centres"."""
    return {
        "centres": state.centers.tolist(),
        "iterations": state.iterations,
        "converged": state.converged,
    }


def _from_checkpoint(entry: dict[str, Any]) -> KMeansState:
    return KMeansState(np.array(entry["centres"]), entry["iterations"], entry["converged"])
