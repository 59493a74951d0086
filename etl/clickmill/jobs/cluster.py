"""`cluster`: KMeans over all rows of crit_parquet/."""

import itertools
import json
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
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
from clickmill.errors import WorkspaceError
from clickmill.jobs import tasks
from clickmill.jobs.options import ClusterSettings
from clickmill.jobs.planning import Needs, check_room
from clickmill.jobs.prepared import (
    days_in_parquet,
    dense_rows_key,
    foreign_parquet,
    mention_other_days,
    mention_others_files,
)
from clickmill.jobs.results import ClusterResult
from clickmill.jobs.session import Session
from clickmill.jobs.solving import cuml_solver, takes_cuml
from clickmill.runtime import sizing
from clickmill.schema import Array
from clickmill.sources.parquet import open_parquet
from clickmill.storage.documents import digest
from clickmill.workspace.layout import KMEANS, KMEANS_LABELS, PARQUET
from clickmill.workspace.ledger import Receipt
from clickmill.workspace.manifest import Result
from clickmill.workspace.store import Draft, Workspace
from clickmill.workspace.worksite import Worksite

FORMAT = 1
SHARD_ROWS = 1 << 24
"""At most, so that no task runs for long."""
CELL_BYTES = LABEL_BYTES = 4
WORKING_BYTES = 90_000_000
"""For each worker, besides the rows: decoding a piece, or fitting the sample."""
STALL_SECONDS, STALL_LOADS = 300, 10
SLOWEST_CELLS_PER_SECOND = 1e8
"""Cells times centres: about a hundredth of what one core does."""


@dataclass(frozen=True)
class _Table:
    files: list[RowFile]
    key: str
    scales: str | None
    synthetic: bool

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)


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
        self._table = _find_table(session.workspace)
        check_enough_rows(self._table.rows, self._settings.k)
        self._key = digest(FORMAT, self._table.key, replace(self._settings, labels=False))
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
        if self._table.scales and "prepare" not in session.seconds:
            mention_others_files(session, PARQUET)
            mention_other_days(session)
        if not self._table.scales:
            session.progress.say(
                f"{PARQUET}/ is another tool's, and is read as it is. Missing values count as 0."
            )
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
        return json.loads((self._session.layout.root / KMEANS).read_bytes())

    def _compute(self, site: Worksite, *, stream: bool) -> dict[str, Draft]:
        runtime, table = self._session.runtime, self._table
        groups = _split(table.files, runtime.capacity().slots)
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
        return runtime.patience(STALL_SECONDS + STALL_LOADS * self._load_seconds + computing)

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


def _find_table(workspace: Workspace) -> _Table:
    folder = workspace.root / PARQUET
    if paths := foreign_parquet(workspace):
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        files = _row_files(folder, {path: _count_rows(path) for path in paths}, is_foreign=True)
        return _Table(files, digest(stamps), None, synthetic=False)
    days = days_in_parquet(workspace.manifest.results)
    if not days:
        raise WorkspaceError(
            f"There are no prepared rows in {folder}.\nRun `clickmill prepare` first."
        )
    for day in days:
        assert isinstance(day, Result)
        for name in day.files.keys() - workspace.intact(day.files).keys():
            raise WorkspaceError(
                f"{workspace.root / name} is missing or changed.\n`clickmill run` rebuilds it."
            )
    sizes = dict(sorted(item for day in days for item in day.details["rows"].items()))
    files = _row_files(folder, {workspace.root / name: rows for name, rows in sizes.items()})
    key = dense_rows_key(workspace.manifest.results)
    return _Table(files, key, days[0].details["scales"], days[0].details["synthetic"])


def _count_rows(path: Path) -> int:
    with open_parquet(path) as file:
        return int(file.metadata.num_rows)


def _row_files(folder: Path, sizes: dict[Path, int], *, is_foreign: bool = False) -> list[RowFile]:
    firsts = itertools.accumulate(sizes.values(), initial=0)
    return [
        RowFile(path, str(path.relative_to(folder)), first, rows, is_foreign)
        for (path, rows), first in zip(sizes.items(), firsts, strict=False)
    ]


def _split(files: Sequence[RowFile], slots: int) -> list[list[RowFile]]:
    """Consecutive files, in a multiple of `slots` groups of about equal rows."""
    rows = sum(file.rows for file in files)
    count = slots * -(-rows // (slots * SHARD_ROWS))
    groups = itertools.groupby(
        files, lambda file: (2 * file.first_row + file.rows) * count // (2 * rows)
    )
    return [list(group) for _, group in groups]
