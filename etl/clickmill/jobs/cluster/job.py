"""`cluster`: KMeans over all rows of crit_parquet/."""

import itertools
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.backends import steps
from clickmill.clustering.lloyd import (
    KMeansState,
    ShardedRows,
    check_enough_rows,
)
from clickmill.jobs.cluster import tasks
from clickmill.jobs.cluster.centers import Centers, check_scales, normalization, read_centers
from clickmill.jobs.cluster.dbscan import Dbscan
from clickmill.jobs.cluster.kmeans import Fitting
from clickmill.jobs.cluster.observations import nearest_centers, note_shard
from clickmill.jobs.cluster.options import DBSCAN, ClusterOptions, ClusterSettings
from clickmill.jobs.cluster.profiles import describe_clusters, fit_of
from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.cluster.settings import cluster_settings, kmeans_settings
from clickmill.jobs.cluster.solver import cuml_solver, takes_cuml
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.prepared_rows import mention_table
from clickmill.jobs.requirements import Needs, check_room
from clickmill.jobs.session import Session
from clickmill.prepared.table import RowFile, find_table
from clickmill.runtime import sizing
from clickmill.storage.documents import digest, read_json
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.layout import KMEANS, KMEANS_LABELS
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
CELL_BYTES = LABEL_BYTES = 4
WORKING_BYTES = 90_000_000
"""For each worker, besides the rows: decoding a piece, or fitting the sample."""


def execute(invocation: Invocation[ClusterOptions]) -> ClusterResult | DbscanResult:
    """Clusters the prepared rows, unless the stored clusters are up to date."""
    with open_session(invocation) as session:
        return clustering_job(session).run()


def plan(invocation: Invocation[ClusterOptions]) -> Plan:
    """Returns what `cluster` would need, and writes nothing."""
    with open_session(invocation, dry_run=True) as session:
        job = clustering_job(session)
        return make_plan(session, {"cluster": job.needs()}, job.rows, job.synthetic)


def clustering_job(session: Session[ClusterOptions]) -> "Clustering | Dbscan":
    """Returns the job of the current algorithm."""
    if cluster_settings(session).algorithm == DBSCAN:
        return Dbscan(session)
    return Clustering(session)


def cluster_needs(
    session: Session, settings: ClusterSettings, rows: int, device_bytes: int | None = None
) -> Needs:
    """Rows that no GPU holds stay in memory if they fit, and otherwise go to scratch files.

    `device_bytes` is the room on the GPUs. Without it, they are taken to be free.
    """
    capacity = session.runtime.capacity()
    device_bytes = capacity.device_bytes if device_bytes is None else device_bytes
    cells = rows * len(settings.columns) * CELL_BYTES
    held = max(0, cells + rows * LABEL_BYTES - device_bytes)
    memory = sizing.CLIENT_BYTES + sizing.workers_bytes(capacity.slots, 0)
    memory += capacity.slots * min(WORKING_BYTES, capacity.slot_bytes)
    labels = rows if settings.labels else 0
    if held <= capacity.slots * max(capacity.slot_bytes - WORKING_BYTES, sizing.SMALL_BYTES):
        return Needs(memory_bytes=memory + held, output_bytes=labels)
    return Needs(memory_bytes=memory, scratch_bytes=cells, output_bytes=labels)


class Clustering:
    def __init__(self, session: Session[ClusterOptions]) -> None:
        self._session, self._workspace = session, session.workspace
        self._table, self._settings = find_table(session.workspace), kmeans_settings(session)
        self._given: Centers | None = None
        if self._settings.saved:
            self._given = Centers(**self._settings.saved)
            check_scales(self._given, fit_of(session, self._table))
            k, columns = len(self._given.centers), self._given.columns
            self._settings = replace(self._settings, k=k, sweep=(), columns=columns)
        check_enough_rows(self._table.rows, 1 if self._given else max(self._settings.all_k))
        fit = replace(self._settings, labels=False, centers="")
        self._key = self._key_of_same_fit() or digest(FORMAT, self._table.key, self._given or fit)
        self._fitted = self._workspace.current_result(KMEANS, self._key) is not None
        self._labelled = self._fitted and bool(
            self._workspace.current_result(KMEANS_LABELS, self._key)
        )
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
        with session.job("cluster") as work_dir:
            drafts: dict[str, StagedOutput | None] = {}
            if KMEANS_LABELS in self._workspace.manifest.results and not settings.labels:
                drafts[KMEANS_LABELS] = None
            if not self._up_to_date:
                session.runtime.compare_with_cpu(steps.KMEANS)
                drafts |= self._compute(work_dir, stream=self._needs_scratch(needs))
            if drafts:
                self._workspace.commit(drafts, [KMEANS_LABELS])
        mention_table(session, self._table)
        found = self._published()
        if empty := found["sizes"].count(0):
            session.progress.warn(f"{empty} clusters are empty: there are too few distinct rows.")
        if settings.sweep and not found["sweep"]["suggested_k"]:
            session.progress.warn("No k has a silhouette, so the least is taken.")
        return ClusterResult(
            **{name: found[name] for name in ("rows", "inertia", "iterations", "converged")},
            **{name: getattr(settings, name) for name in ("seed", "max_iter", "tol")},
            k=len(found["centers"]),
            swept_k=tuple(settings.sweep),
            centers_source=session.layout.root / settings.centers if self._given else None,
            columns=tuple(settings.columns),
            sizes=tuple(found["sizes"]),
            path=session.layout.root / KMEANS,
            labels=session.layout.root / KMEANS_LABELS if settings.labels else None,
            synthetic=self.synthetic,
            backend=None if self._up_to_date else session.runtime.backend,
            fallbacks=session.fallbacks["cluster"],
            reused=self._up_to_date,
            seconds=session.seconds["cluster"],
        )

    def _needs_scratch(self, planned: Needs) -> bool:
        """Only once the GPUs have started is it known how much of them other programs have left."""
        session = self._session
        if not session.runtime.backend_choice.gpus:
            return planned.scratch_bytes > 0
        room = sum(session.runtime.query_workers(tasks.room_for_rows).values())
        needs = cluster_needs(session, self._settings, self.rows, room)
        check_room(session, "cluster", needs)
        return needs.scratch_bytes > 0

    def _published(self) -> Any:
        return read_json(self._session.layout.root / KMEANS)

    def _compute(self, work_dir: WorkDirectory, *, stream: bool) -> dict[str, StagedOutput]:
        runtime, table = self._session.runtime, self._table
        fit = fit_of(self._session, table)
        groups = table.split(runtime.capacity().slots)
        scratch = work_dir.scratch / digest(FORMAT, table.key, self._settings.columns)
        for other in {*work_dir.scratch.glob("*")} - {scratch}:
            shutil.rmtree(other, ignore_errors=True)
        session, settings = self._session, self._settings
        columns, fits = len(settings.columns), not (self._fitted or self._given)
        with_cuml = fits and takes_cuml(session, self.rows, columns, len(settings.all_k))
        sizes, began = [sum(file.rows for file in files) for files in groups], time.monotonic()
        rows = self._load(groups, sizes, scratch if stream else None)
        fitting = Fitting(session, settings, rows, time.monotonic() - began)
        if self._fitted:
            found = self._published()
        elif self._given:
            found = fitting.judge([KMeansState(np.array(self._given.centers), 0, True)])
        else:
            solver = cuml_solver(session, rows.futures, sizes, columns) if with_cuml else None
            found = fitting.judge(fitting.fit(solver, work_dir, self._key))
        centers, drafts = np.array(found["centers"], np.float32), {}
        folder = work_dir.staging_dir / self._key if settings.labels else None
        with session.progress.stage("profile", []), fitting.patience():
            shards = zip(rows.futures, groups, strict=True)
            futures = [runtime.submit(note_shard, *each, centers, folder) for each in shards]
            tallies, file_fingerprints = zip(
                *itertools.chain(*runtime.gather(futures)), strict=True
            )
            if not self._fitted:
                label = partial(nearest_centers, centers)
                found |= describe_clusters(
                    session, table, settings.columns, centers, tallies, label, rows.moments, rows
                )
                drafts[KMEANS] = self._draft(work_dir, found, fit)
        if folder:
            new = {
                f"{KMEANS_LABELS}/{file.name}": (folder / file.name, file_fingerprint)
                for file, file_fingerprint in zip(table.files, file_fingerprints, strict=True)
            }
            drafts[KMEANS_LABELS] = StagedOutput(
                self._key, {"dense_rows": table.key}, new_files=new
            )
        return drafts

    def _draft(
        self, work_dir: WorkDirectory, found: dict[str, Any], fit: TransformMetadata | None
    ) -> StagedOutput:
        table, settings = self._table, self._settings
        document = {
            "format": FORMAT,
            "synthetic": self.synthetic,
            "rows": self.rows,
            "seed": settings.seed,
            "columns": settings.columns,
            **normalization(fit, settings.columns),
            **found,
        }
        details = {"scales": table.scales, "dense_rows": table.key}
        return StagedOutput(self._key, details, new_files=work_dir.stage_document(KMEANS, document))

    def _key_of_same_fit(self) -> str | None:
        """A fit that is given its own centers for its own rows stays as it is."""
        result = self._workspace.manifest.results.get(KMEANS)
        if not self._given or not result or result.details["dense_rows"] != self._table.key:
            return None
        is_whole = self._workspace.current_result(KMEANS, result.key)
        is_same = (
            is_whole
            and read_centers(self._workspace.root / KMEANS, self._table.schema) == self._given
        )
        return result.key if is_same else None

    def _load(
        self, groups: Sequence[Sequence[RowFile]], sizes: Sequence[int], scratch: Path | None
    ) -> ShardedRows:
        runtime, columns = self._session.runtime, self._settings.columns
        runtime.start()  # Starting must not count against the rows per second.
        with self._session.progress.stage("load", sizes) as stage:
            stage.note = "to scratch files" if scratch else ""
            futures = [
                runtime.submit(tasks.load_shard, files, columns, scratch) for files in groups
            ]
            for index, future in enumerate(futures):
                future.add_done_callback(
                    lambda _, index=index: stage.update(index, sizes[index], 1)
                )
            return ShardedRows(runtime, futures, columns)
