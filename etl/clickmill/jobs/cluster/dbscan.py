"""`cluster --algorithm dbscan`: exact on all rows or on a sample, which then labels the rest."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.backends import GPU
from clickmill.clustering.dbscan import DbscanSummary
from clickmill.clustering.lloyd import check_enough_rows
from clickmill.clustering.sampling import draw_rows
from clickmill.errors import ResourceError
from clickmill.jobs.cluster.dbscan_tasks import fit_cores, label_file, label_rows, sample_rows
from clickmill.jobs.cluster.options import DBSCAN, ClusterOptions, DbscanSettings
from clickmill.jobs.cluster.profiles import count_tallies, describe_clusters, fit_of
from clickmill.jobs.cluster.result import DbscanResult
from clickmill.jobs.cluster.settings import kmeans_settings
from clickmill.jobs.prepared_rows import mention_table
from clickmill.jobs.requirements import Needs, check_room
from clickmill.jobs.session import Session, Step
from clickmill.prepared.table import find_table
from clickmill.runtime import sizing
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest, read_json
from clickmill.units import format_bytes
from clickmill.workspace import layout
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
BYTES_PER_SAMPLE_CELL = 60
"""The fit holds the sample several times over, in float64. Measured."""
SCRATCH_BYTES_PER_CELL = 22


def dbscan_needs(session: Session, settings: DbscanSettings, columns: int, rows: int) -> Needs:
    capacity, cells = session.runtime.capacity(), min(rows, settings.sample) * columns
    fitting = cells * BYTES_PER_SAMPLE_CELL
    room = capacity.slot_bytes * (capacity.slots if session.runtime.is_local else 1)
    if fitting > max(room, sizing.SMALL_BYTES):
        raise ResourceError(
            f"DBSCAN on {min(rows, settings.sample):,} rows would need {format_bytes(fitting)} of "
            f"memory, and there is room for {format_bytes(room)}.\n"
            "Lower --sample, or raise --memory-limit."
        )
    memory = sizing.CLIENT_BYTES + sizing.workers_bytes(capacity.slots, 0) + fitting
    return Needs(
        memory_bytes=memory, scratch_bytes=cells * SCRATCH_BYTES_PER_CELL, output_bytes=rows
    )


class Dbscan:
    def __init__(self, session: Session[ClusterOptions]) -> None:
        self._session, self._workspace = session, session.workspace
        self._shared = kmeans_settings(session)
        self._settings = session.settings(DBSCAN, DbscanSettings)
        self._table = table = find_table(session.workspace)
        self.rows, self.synthetic = table.rows, table.synthetic
        check_enough_rows(self.rows, 1)
        shared = self._shared.seed, self._shared.columns
        self._key = digest(FORMAT, DBSCAN, table.key, self._settings, shared)
        wanted = [layout.DBSCAN, *[layout.DBSCAN_LABELS] * self._shared.labels]
        self._up_to_date = all(self._workspace.current_result(name, self._key) for name in wanted)

    def needs(self) -> Needs:
        if self._up_to_date:
            return Needs()
        return dbscan_needs(self._session, self._settings, len(self._shared.columns), self.rows)

    def run(self) -> DbscanResult:
        session, workspace, labels = self._session, self._workspace, self._shared.labels
        check_room(session, DBSCAN, self.needs())
        workspace.check_folders([layout.DBSCAN_LABELS])
        if not self._up_to_date:
            fit_of(session, self._table)
        with session.job(DBSCAN, shared_settings=["cluster"]) as work_dir:
            drafts: dict[str, StagedOutput | None] = (
                {} if self._up_to_date else {**self._compute(work_dir)}
            )
            if layout.DBSCAN_LABELS in workspace.manifest.results and not labels:
                drafts[layout.DBSCAN_LABELS] = None
            if drafts:
                workspace.commit(drafts, [layout.DBSCAN_LABELS])
        mention_table(session, self._table)
        path = session.layout.root / layout.DBSCAN
        found = read_json(path)
        names = "rows", "eps", "min_samples", "sample_rows", "approximate", "noise", "seed"
        return DbscanResult(
            **{name: found[name] for name in names},
            eps_was_chosen=found["k_distances"] is not None,
            columns=tuple(found["columns"]),
            sizes=tuple(found["sizes"]),
            path=path,
            labels=session.layout.root / layout.DBSCAN_LABELS if labels else None,
            synthetic=self.synthetic,
            backend=None if self._up_to_date else session.runtime.backend,
            fallbacks=session.fallbacks[DBSCAN],
            reused=self._up_to_date,
            seconds=session.seconds[DBSCAN],
        )

    def _compute(self, work_dir: WorkDirectory) -> dict[str, StagedOutput]:
        session, table, shared, settings = self._session, self._table, self._shared, self._settings
        size, cores = min(self.rows, settings.sample), work_dir.scratch / f"{self._key}.cores"
        summary = self._fit(work_dir, size, cores)
        files, label = table.files, partial(label_file, cores, DbscanSummary(**summary))
        outputs = [
            work_dir.staging_dir / self._key / file.name if shared.labels else None
            for file in files
        ]
        steps = [
            Step(
                digest(self._key, file.name, shared.labels, "tally"),
                Task(partial(label, file, shared.columns, path), file.rows, file.rows),
            )
            for file, path in zip(files, outputs, strict=True)
        ]
        task_results = session.perform(work_dir.journal, "label", steps)
        tallies, sums = [], np.zeros((summary["clusters"] + 1, len(shared.columns)))
        for tally, some, _ in (task_result.details for task_result in task_results):
            tallies.append(tally)
            sums[tally[0]] += np.reshape(some, (-1, sums.shape[1]))
        sizes = np.sum([*count_tallies(table, tallies, summary["clusters"])[0].values()], axis=0)
        centers, means = sums[:-1] / sizes[:-1, None], sums.sum(axis=0) / self.rows
        squares = (
            np.sum([task_result.details[2] for task_result in task_results], axis=0) / self.rows
        )
        moments = means, np.sqrt(np.maximum(squares - means**2, 0))
        relabel = partial(label_rows, cores, DbscanSummary(**summary))
        document = {
            "format": FORMAT,
            "synthetic": self.synthetic,
            "rows": self.rows,
            "columns": shared.columns,
            "min_samples": settings.min_samples,
            "seed": shared.seed,
            "sample_rows": size,
            "approximate": size < self.rows,
            "noise": int(sizes[-1]),
            "sizes": sizes[:-1].tolist(),
            **summary,
            **describe_clusters(session, table, shared.columns, centers, tallies, relabel, moments),
        }
        details = {"scales": table.scales, "dense_rows": table.key}
        drafts = {
            layout.DBSCAN: StagedOutput(
                self._key, details, new_files=work_dir.stage_document(layout.DBSCAN, document)
            )
        }
        if shared.labels:
            new = {
                f"{layout.DBSCAN_LABELS}/{file.name}": next(iter(task_result.files.items()))
                for file, task_result in zip(files, task_results, strict=True)
            }
            drafts[layout.DBSCAN_LABELS] = StagedOutput(self._key, details, new_files=new)
        return drafts

    def _fit(self, work_dir: WorkDirectory, size: int, cores: Path) -> Any:
        session, table, columns = self._session, self._table, self._shared.columns
        if done := work_dir.journal.finished_results([self._key]).get(self._key):
            return done.details
        numbers = draw_rows(self.rows, size, self._shared.seed)
        steps = []
        for files in table.split(session.runtime.capacity().slots):
            edges = numbers.searchsorted([files[0].first_row, files[-1].first_row + files[-1].rows])
            key = digest(self._key, edges.tolist(), files[0].name, files[-1].name)
            call = partial(
                sample_rows, files, columns, numbers[slice(*edges)], work_dir.scratch / key
            )
            rows = sum(file.rows for file in files)
            steps.append(Step(key, Task(call, rows, rows)))
        parts = [
            path
            for each in session.perform(work_dir.journal, "sample", steps)
            for path in each.files
        ]
        density = self._settings.eps or None, self._settings.min_samples
        call = partial(fit_cores, parts, len(columns), *density, cores, self._takes_cuml())
        return session.perform(work_dir.journal, DBSCAN, [Step(self._key, Task(call))])[0].details

    def _takes_cuml(self) -> bool:
        choice, wanted = self._session.runtime.backend_choice, self._session.options.solver
        takes = choice.backend == GPU and wanted != "native" and "cuML" in choice.libraries
        if wanted == "cuml" and not takes:
            raise ResourceError(
                "--solver cuml was asked for, and not every worker has cuML and a GPU.\n"
                "Use --solver native."
            )
        if takes:
            self._session.fall_back(
                "cuML found DBSCAN's core points, and the CPU labelled the rows."
            )
        elif choice.backend == GPU:
            reason = "--solver native was given" if wanted == "native" else "cuML is not available"
            self._session.fall_back(f"The CPU ran DBSCAN, as {reason}.")
        return takes
