"""Runs `cluster` with DBSCAN: fits a sample, labels every row from it, and describes the clusters.

The result is exact if the sample holds all rows.
"""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from clickmill.clustering.dbscan import DbscanSummary
from clickmill.clustering.lloyd import check_enough_rows
from clickmill.clustering.sampling import draw_rows
from clickmill.jobs.cluster import dbscan_tasks
from clickmill.jobs.cluster.dbscan_tasks import FileSums, StoredFit
from clickmill.jobs.cluster.needs import dbscan_needs
from clickmill.jobs.cluster.options import ClusterOptions, ClusterSettings
from clickmill.jobs.cluster.outputs import commit_outputs, staged_label_files
from clickmill.jobs.cluster.profiles import ClusterDescription, describe_clusters, table_transform
from clickmill.jobs.cluster.result import DbscanResult
from clickmill.jobs.cluster.settings import CLUSTER_SETTINGS, dbscan_settings
from clickmill.jobs.cluster.solver import dbscan_uses_cuml
from clickmill.jobs.cluster.tallies import ClusterTotals, add_tallies
from clickmill.jobs.prepared_rows import warn_about_table
from clickmill.jobs.requirements import Needs, check_disk_space
from clickmill.jobs.session import Session, Step
from clickmill.prepared.table import ParquetTable
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest, read_json
from clickmill.workspace.details import ClusterDetails
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import DBSCAN, DBSCAN_LABELS
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
"""The format version of dbscan.json. It is also part of the cache key."""
MODEL_FORMAT = 2
"""The format version of the model's scratch file. A job that left another one fits again."""
JOB = "dbscan"
"""The name of the job's work directory and of its timing. It is also part of the cache key."""


class _Overview(msgspec.Struct, frozen=True, kw_only=True):
    """The first fields of dbscan.json. The fit's summary and the profiles follow them."""

    format: int
    synthetic: bool
    rows: int
    columns: list[str]
    min_samples: int
    seed: int
    sample_rows: int
    approximate: bool
    noise: int
    sizes: list[int]


class DbscanJob:
    """The job that brings clusters/dbscan.json, and the labels if requested, up to date."""

    def __init__(
        self, session: Session[ClusterOptions], table: ParquetTable, settings: ClusterSettings
    ) -> None:
        """Checks that there are rows, and finds out whether the results are up to date."""
        check_enough_rows(table.rows, 1)
        self.table = table
        self._session = session
        self._settings = settings
        self._dbscan_settings = dbscan_settings(session)
        self._sample_size = min(table.rows, self._dbscan_settings.sample)
        self._key = digest(
            FORMAT, JOB, table.key, self._dbscan_settings, (settings.seed, settings.columns)
        )
        result_names = [DBSCAN, DBSCAN_LABELS] if settings.labels else [DBSCAN]
        self._is_up_to_date = all(
            session.workspace.current_result(name, self._key) for name in result_names
        )

    def needs(self) -> Needs:
        """Returns the memory and the disk space that `run` will take."""
        if self._is_up_to_date:
            return Needs()
        return dbscan_needs(self._session, self._settings, self.table.rows)

    def run(self) -> DbscanResult:
        """Computes and commits the results, unless they are up to date."""
        session = self._session
        workspace = session.workspace
        check_disk_space(session, JOB, self.needs())
        workspace.check_folders([DBSCAN_LABELS])
        if not self._is_up_to_date:
            table_transform(session, self.table)  # Fail before the fit if the profiles would.
        with session.job(JOB, shared_settings=[CLUSTER_SETTINGS]) as work_dir:
            outputs = {} if self._is_up_to_date else self._compute(work_dir)
            commit_outputs(workspace, outputs, DBSCAN_LABELS, keep_labels=self._settings.labels)
        warn_about_table(session, self.table)
        return self._result()

    def _compute(self, work_dir: WorkDirectory) -> dict[str, StagedOutput]:
        """Fits, labels and describes, and returns the staged outputs by name."""
        table = self.table
        fit = self._fit_sample(work_dir)
        label_folder = work_dir.staging_dir / self._key if self._settings.labels else None
        task_results = self._label_files(work_dir, fit, label_folder)
        file_sums = [FileSums.from_details(result.details) for result in task_results]
        totals = add_tallies(table, [sums.tally for sums in file_sums], fit.summary.clusters)
        document = {
            **msgspec.structs.asdict(self._overview(totals)),
            **asdict(fit.summary),
            **msgspec.structs.asdict(self._describe(fit, file_sums, totals)),
        }

        details = ClusterDetails(scales=table.scales, dense_rows=table.key)
        new_files = work_dir.stage_document(DBSCAN, document)
        outputs = {DBSCAN: StagedOutput(self._key, details.to_dict(), new_files=new_files)}
        if label_folder:
            fingerprints = [next(iter(result.files.values())) for result in task_results]
            new_files = staged_label_files(table, label_folder, DBSCAN_LABELS, fingerprints)
            outputs[DBSCAN_LABELS] = StagedOutput(self._key, details.to_dict(), new_files=new_files)
        return outputs

    def _fit_sample(self, work_dir: WorkDirectory) -> StoredFit:
        """Fits the sample in one task, unless an interrupted job already has."""
        key = digest(self._key, MODEL_FORMAT)
        path = work_dir.scratch / f"{key}.model"
        task_result = work_dir.journal.finished_results([key]).get(key)
        if task_result is None:
            sample_paths = self._draw_sample(work_dir)
            call = partial(
                dbscan_tasks.fit_sample,
                sample_paths,
                path,
                column_count=len(self._settings.columns),
                eps=self._dbscan_settings.eps or None,
                min_samples=self._dbscan_settings.min_samples,
                use_cuml=dbscan_uses_cuml(self._session),
                # The job's other workers are idle during the fit, so it may use their cores.
                max_threads=self._session.runtime.capacity().slots,
            )
            step = Step(key, Task(call))
            [task_result] = self._session.perform(work_dir.journal, JOB, [step])
        return StoredFit(path, DbscanSummary(**task_result.details))

    def _draw_sample(self, work_dir: WorkDirectory) -> list[Path]:
        """Writes a uniform sample of the rows to scratch files, and returns them in row order."""
        session = self._session
        indices = draw_rows(self.table.rows, self._sample_size, self._settings.seed)
        steps = []
        for files in self.table.group_files(session.runtime.capacity().slots):
            first_row = files[0].first_row
            row_count = sum(file.rows for file in files)
            start, stop = indices.searchsorted([first_row, first_row + row_count]).tolist()
            key = digest(self._key, [start, stop], files[0].name, files[-1].name)
            call = partial(
                dbscan_tasks.sample_rows,
                files,
                self._settings.columns,
                indices[start:stop],
                work_dir.scratch / key,
            )
            steps.append(Step(key, Task(call, row_count, row_count)))
        task_results = session.perform(work_dir.journal, "sample", steps)
        return [path for result in task_results for path in result.files]

    def _label_files(
        self, work_dir: WorkDirectory, fit: StoredFit, label_folder: Path | None
    ) -> list[TaskResult]:
        """Labels every row, with one task for each file, and returns the results in file order."""
        columns = self._settings.columns
        # With fewer files than workers, each task also uses the cores of the idle ones.
        max_threads = max(1, self._session.runtime.capacity().slots // len(self.table.files))
        steps = []
        for file in self.table.files:
            label_path = label_folder / file.name if label_folder else None
            call = partial(dbscan_tasks.label_file, fit, file, columns, label_path, max_threads)
            key = digest(self._key, file.name, self._settings.labels, "tally")
            steps.append(Step(key, Task(call, file.rows, file.rows)))
        return self._session.perform(work_dir.journal, "label", steps)

    def _describe(
        self, fit: StoredFit, file_sums: list[FileSums], totals: ClusterTotals
    ) -> ClusterDescription:
        """Profiles the clusters. DBSCAN has no centers, so each cluster's mean stands in."""
        columns = self._settings.columns
        row_count = self.table.rows
        # The last entry is for noise, which its label of -1 indexes.
        cluster_sums = np.zeros((fit.summary.clusters + 1, len(columns)))
        for sums in file_sums:
            cluster_sums[sums.tally.clusters] += np.reshape(sums.cluster_sums, (-1, len(columns)))
        means = cluster_sums.sum(axis=0) / row_count
        mean_squares = np.sum([sums.square_sums for sums in file_sums], axis=0) / row_count
        stds = np.sqrt(np.maximum(mean_squares - means**2, 0))
        return describe_clusters(
            self._session,
            self.table,
            columns,
            centers=cluster_sums[:-1] / totals.sizes[:-1, None],
            totals=totals,
            moments=(means, stds),
            label_rows=partial(dbscan_tasks.label_rows, fit),
        )

    def _overview(self, totals: ClusterTotals) -> _Overview:
        *cluster_sizes, noise = totals.sizes.tolist()
        return _Overview(
            format=FORMAT,
            synthetic=self.table.synthetic,
            rows=self.table.rows,
            columns=list(self._settings.columns),
            min_samples=self._dbscan_settings.min_samples,
            seed=self._settings.seed,
            sample_rows=self._sample_size,
            approximate=self._sample_size < self.table.rows,
            noise=noise,
            sizes=cluster_sizes,
        )

    def _result(self) -> DbscanResult:
        session = self._session
        root = session.layout.root
        document = read_json(root / DBSCAN)
        overview = msgspec.convert(document, _Overview)
        summary = msgspec.convert(document, DbscanSummary)
        return DbscanResult(
            rows=overview.rows,
            eps=summary.eps,
            eps_was_chosen=summary.k_distances is not None,
            min_samples=overview.min_samples,
            seed=overview.seed,
            columns=tuple(overview.columns),
            sample_rows=overview.sample_rows,
            approximate=overview.approximate,
            sizes=tuple(overview.sizes),
            noise=overview.noise,
            path=root / DBSCAN,
            labels=root / DBSCAN_LABELS if self._settings.labels else None,
            synthetic=self.table.synthetic,
            backend=None if self._is_up_to_date else session.runtime.backend,
            fallbacks=session.fallbacks[JOB],
            reused=self._is_up_to_date,
            seconds=session.seconds[JOB],
        )
