"""`cluster`: KMeans over all rows of crit_parquet/."""

import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.clustering.lloyd import (
    MOST_SAMPLE_ROWS,
    MOST_TRIALS,
    Rows,
    Solver,
    State,
    check_enough_rows,
)
from clickmill.clustering.parquet import RowFile, write_labels
from clickmill.jobs import tasks
from clickmill.jobs.options import ClusterSettings
from clickmill.jobs.planning import Needs, check_room
from clickmill.jobs.results import ClusterResult
from clickmill.jobs.session import Session
from clickmill.jobs.solving import cuml_solver, takes_cuml
from clickmill.jobs.table import find_table, mention_table
from clickmill.runtime import sizing
from clickmill.schema import Array
from clickmill.storage.documents import digest, read_json
from clickmill.workspace.layout import KMEANS, KMEANS_LABELS
from clickmill.workspace.ledger import Receipt
from clickmill.workspace.store import Draft
from clickmill.workspace.worksite import Worksite

FORMAT = 1
CELL_BYTES = LABEL_BYTES = 4
WORKING_BYTES = 90_000_000
"""For each worker, besides the rows: decoding a piece, or fitting the sample."""
STALL_SECONDS, STALL_LOADS = 300, 10
SLOWEST_CELLS_PER_SECOND = 1e8
"""Cells times centres: about a hundredth of what one core does."""


def cluster_needs(session: Session, settings: ClusterSettings, rows: int) -> Needs:
    """The rows stay in memory if they fit, and otherwise stream from scratch files."""
    capacity = session.runtime.capacity()
    cells = rows * len(settings.columns) * CELL_BYTES
    held = cells + rows * LABEL_BYTES
    memory = sizing.CLIENT_BYTES + sizing.workers_bytes(capacity.slots, 0)
    memory += capacity.slots * min(WORKING_BYTES, capacity.slot_bytes)
    labels = rows if settings.labels else 0
    if held <= capacity.slots * max(capacity.slot_bytes - WORKING_BYTES, sizing.SMALL_BYTES):
        return Needs(memory_bytes=memory + held, output_bytes=labels)
    return Needs(memory_bytes=memory, scratch_bytes=cells, output_bytes=labels)


class Clustering:
    def __init__(self, session: Session) -> None:
        self._session, self._workspace = session, session.workspace
        self._settings = session.settings("cluster", ClusterSettings)
        self._table = find_table(session.workspace)
        check_enough_rows(self._table.rows, self._settings.k)
        fit = asdict(replace(self._settings, labels=False))
        self._key = digest(FORMAT, self._table.key, {n: fit[n] for n in fit if n != "algorithm"})
        self._fitted = self._workspace.current(KMEANS, self._key) is not None
        self._labelled = self._fitted and bool(self._workspace.current(KMEANS_LABELS, self._key))
        self._load_seconds = 0.0
        self._up_to_date = self._labelled if self._settings.labels else self._fitted

    @property
    def rows(self) -> int:
        return self._table.rows

    @property
    def synthetic(self) -> bool:
        return self._table.synthetic

    def needs(self) -> Needs:
        return (
            Needs() if self._up_to_date else cluster_needs(self._session, self._settings, self.rows)
        )

    def run(self) -> ClusterResult:
        session, settings, needs = self._session, self._settings, self.needs()
        check_room(session, "cluster", needs)
        self._workspace.check_folders([KMEANS_LABELS])
        with session.job("cluster") as site:
            drafts: dict[str, Draft | None] = {}
            if KMEANS_LABELS in self._workspace.manifest.results and not settings.labels:
                drafts[KMEANS_LABELS] = None
            if not self._up_to_date:
                drafts |= self._compute(site, stream=needs.scratch_bytes > 0)
            if drafts:
                self._workspace.publish(drafts, [KMEANS_LABELS])
        mention_table(session, self._table)
        found = self._published()
        if empty := found["sizes"].count(0):
            session.progress.warn(f"{empty} clusters are empty: there are too few distinct rows.")
        return ClusterResult(
            **{name: found[name] for name in ("rows", "inertia", "iterations", "converged")},
            **{name: getattr(settings, name) for name in ("k", "seed", "max_iter", "tol")},
            columns=tuple(settings.columns),
            sizes=tuple(found["sizes"]),
            path=session.layout.root / KMEANS,
            labels=session.layout.root / KMEANS_LABELS if settings.labels else None,
            synthetic=self.synthetic,
            backend=None if self._up_to_date else session.runtime.backend,
            reused=self._up_to_date,
            seconds=session.seconds["cluster"],
        )

    def _published(self) -> Any:
        return read_json(self._session.layout.root / KMEANS)

    def _compute(self, site: Worksite, *, stream: bool) -> dict[str, Draft]:
        runtime, table = self._session.runtime, self._table
        groups = table.split(runtime.capacity().slots)
        scratch = site.scratch / digest(FORMAT, table.key, self._settings.columns)
        for folder in {*site.scratch.glob("*")} - {scratch}:
            shutil.rmtree(folder, ignore_errors=True)
        columns = len(self._settings.columns)
        with_cuml = not self._fitted and takes_cuml(self._session, self.rows, columns)
        sizes, began = [sum(file.rows for file in files) for files in groups], time.monotonic()
        rows = self._load(groups, sizes, scratch if stream else None)
        self._load_seconds = time.monotonic() - began
        drafts = {}
        if self._fitted:
            centres = np.array(self._published()["centers"])
        else:
            solver = cuml_solver(self._session, rows.futures, sizes, columns) if with_cuml else None
            document = self._fit(rows, solver, site)
            centres = np.array(document["centers"])
            details = {"scales": table.scales, "dense_rows": table.key}
            drafts[KMEANS] = Draft(self._key, details, new=site.draft_document(KMEANS, document))
        if self._settings.labels:
            drafts[KMEANS_LABELS] = self._label(rows, groups, centres, site.drafts / self._key)
        return drafts

    def _load(
        self, groups: Sequence[Sequence[RowFile]], sizes: Sequence[int], scratch: Path | None
    ) -> Rows:
        runtime, columns = self._session.runtime, self._settings.columns
        runtime.client  # noqa: B018  (so that starting Dask does not count against the rows/s)
        with self._session.progress.stage("load", sizes) as stage:
            stage.note = "to scratch files" if scratch else ""
            futures = [
                runtime.submit(tasks.load_shard, files, columns, scratch) for files in groups
            ]
            for index, future in enumerate(futures):
                future.add_done_callback(
                    lambda _, index=index: stage.update(index, sizes[index], 1)
                )
            return Rows(runtime, futures, columns)

    def _patience(self, rows: int) -> AbstractContextManager[None]:
        """For a step that visits so many rows, and may first have to load lost ones again."""
        runtime, cells = self._session.runtime, self._settings.k * len(self._settings.columns)
        computing = rows * cells / SLOWEST_CELLS_PER_SECOND / runtime.capacity().slots
        return runtime.watch.patience(STALL_SECONDS + STALL_LOADS * self._load_seconds + computing)

    def _fit(self, rows: Rows, solver: Solver | None, site: Worksite) -> dict[str, Any]:
        settings = self._settings

        def checkpoint(state: State) -> None:
            self._workspace.check_lease()
            saved = asdict(state) | {"centres": state.centres.tolist()}
            site.ledger.record(self._key, Receipt(details=saved))

        with self._session.progress.stage("kmeans", []) as stage, self._patience(self.rows):
            if saved := site.ledger.finished([self._key]).get(self._key):
                state = State(**saved.details | {"centres": np.array(saved.details["centres"])})
                self._session.progress.say(f"kmeans: going on from iteration {state.iterations}")
            else:
                stage.note = "choosing a start"
                with self._patience(self.rows + MOST_SAMPLE_ROWS * MOST_TRIALS * settings.max_iter):
                    state = rows.start(settings.k, settings.seed, settings.max_iter, settings.tol)
                checkpoint(state)
            iterate = partial(rows.iterate_with, solver) if solver else rows.iterate
            first, states = state.iterations, iterate(state, settings.max_iter, settings.tol)
            for state in states:
                checkpoint(state)
                stage.note = f"iteration {state.iterations}"
                stage.update(0, (state.iterations - first) * self.rows, 0)
            # As precise as the rows, so that the sizes and inertia are of these very numbers.
            centres = state.centres.astype(np.float32)
            quality = rows.measure(centres)
        return {
            "format": FORMAT,
            "synthetic": self.synthetic,
            "rows": self.rows,
            "seed": settings.seed,
            "columns": settings.columns,
            "centers": centres.tolist(),
            "sizes": quality.sizes.tolist(),
            "inertia": quality.inertia,
            "iterations": state.iterations,
            "converged": state.converged,
        }

    def _label(
        self, rows: Rows, groups: Sequence[Sequence[RowFile]], centres: Array, folder: Path
    ) -> Draft:
        runtime = self._session.runtime
        with self._session.progress.stage("label", []), self._patience(self.rows):
            futures = [
                runtime.submit(write_labels, shard, files, centres, folder)
                for shard, files in zip(rows.futures, groups, strict=True)
            ]
            new = {
                f"{KMEANS_LABELS}/{name}": (folder / name, stamp)
                for stamps in runtime.gather(futures)
                for name, stamp in stamps.items()
            }
        return Draft(self._key, {"dense_rows": self._table.key}, new=new)
