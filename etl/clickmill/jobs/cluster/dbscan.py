"""Runs `cluster` with DBSCAN: fits a sample, labels every row from it, and describes the clusters.

The result is exact if the sample holds all rows.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.clustering.dbscan import DbscanSummary
from clickmill.clustering.lloyd import check_enough_rows
from clickmill.clustering.sampling import draw_rows
from clickmill.jobs.cluster import dbscan_tasks
from clickmill.jobs.cluster.dbscan_tasks import FileSums, StoredFit
from clickmill.jobs.cluster.matching import number_clusters
from clickmill.jobs.cluster.needs import dbscan_needs
from clickmill.jobs.cluster.options import ZERO, ClusterOptions, ClusterSettings
from clickmill.jobs.cluster.outputs import ClusterOutputs
from clickmill.jobs.cluster.profiles import LabelledRows, describe_clusters
from clickmill.jobs.cluster.result import DbscanResult
from clickmill.jobs.cluster.sample import draw_sample
from clickmill.jobs.cluster.settings import dbscan_settings, settings_names
from clickmill.jobs.cluster.solver import dbscan_uses_cuml
from clickmill.jobs.cluster.source import open_source
from clickmill.jobs.cluster.space import build_space
from clickmill.jobs.cluster.space_reader import SpaceReader
from clickmill.jobs.cluster.tallies import ClusterTotals, add_tallies
from clickmill.jobs.prepared_rows import warn_about_table
from clickmill.jobs.requirements import Needs, check_disk_space
from clickmill.jobs.session import Session, Step
from clickmill.prepared.table import ParquetTable
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest, read_json
from clickmill.transform.segments.model import CORES_FILE
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FIT_VERSION = 1
"""The version of what a fit computes. It is part of the cache key."""
MODEL_FORMAT = 2
"""The format version of the model's scratch file. A job that left another one fits again."""
JOB = "dbscan"
"""The name of the job's work directory and of its timing. It is also part of the cache key."""


class DbscanJob:
    """The job that brings a DBSCAN clustering, and its labels if requested, up to date."""

    def __init__(
        self,
        session: Session[ClusterOptions],
        table: ParquetTable,
        settings: ClusterSettings,
        name: str,
    ) -> None:
        """Checks that there are rows, and finds out whether the results are up to date."""
        check_enough_rows(table.rows, 1)
        self.table = table
        self._session = session
        self._settings = settings
        self._dbscan_settings = dbscan_settings(session)
        self._sample_size = min(table.rows, self._dbscan_settings.sample)
        self._outputs = outputs = ClusterOutputs(session, table, settings, name)
        flags = [] if settings.missing == ZERO else [settings.missing]
        shared = settings.seed, settings.columns
        self._key = digest(FIT_VERSION, JOB, table.key, self._dbscan_settings, shared, *flags)
        result_names = [outputs.document, outputs.labels] if settings.labels else [outputs.document]
        self._is_up_to_date = outputs.only_renames() or all(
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
        check_disk_space(session, JOB, self.needs())
        session.workspace.check_folders([self._outputs.labels])
        with session.job(JOB, shared_settings=settings_names(session)) as work_dir:
            self._outputs.commit(work_dir, {} if self._is_up_to_date else self._compute(work_dir))
        warn_about_table(session, self.table)
        self._outputs.warn_of_unlabelled_days()
        return self._result()

    def _compute(self, work_dir: WorkDirectory) -> dict[str, StagedOutput]:
        """Fits, labels and describes, and returns the staged outputs by name."""
        session, outputs = self._session, self._outputs
        source = open_source(session, work_dir, self.table)
        space = build_space(session, source, self._settings)
        reader = SpaceReader.of(space, source)
        fit = self._fit_sample(work_dir, source.table, reader)
        sample = draw_sample(session, source.table, reader, partial(dbscan_tasks.label_rows, fit))
        cluster_count = fit.summary.clusters
        numbering = number_clusters(session, source, space, sample, cluster_count, outputs.path)

        key = digest(self._key, numbering.ids.tolist())
        label_folder = work_dir.staging_dir / key if self._settings.labels else None
        saved_labels = work_dir.scratch / key
        call = partial(
            dbscan_tasks.label_file,
            fit,
            reader=reader,
            numbering=numbering,
            scratch_folder=saved_labels,
        )
        task_results = self._label_files(work_dir, source.table, key, call, label_folder)
        file_sums = [FileSums.from_details(result.details) for result in task_results]
        totals = add_tallies(self.table, [sums.tally for sums in file_sums], cluster_count)
        means, moments = _means(file_sums, totals, space.center_width)
        rows = LabelledRows(
            source=source,
            space=space,
            numbering=numbering,
            label_folder=saved_labels,
            totals=totals,
            centers=means,
            moments=moments,
            sample=replace(sample, labels=numbering.renumber(sample.labels)),
        )
        staged = {outputs.document: self._stage_document(work_dir, rows, fit)}
        if label_folder:
            pairs = zip(self.table.files, task_results, strict=True)
            fingerprints = [result.files[label_folder / file.name] for file, result in pairs]
            staged[outputs.labels] = outputs.stage_labels(self._key, label_folder, fingerprints)
        return staged

    def _fit_sample(
        self, work_dir: WorkDirectory, table: ParquetTable, reader: SpaceReader
    ) -> StoredFit:
        """Fits the sample in one task, unless an interrupted job already has."""
        key = digest(self._key, MODEL_FORMAT)
        path = work_dir.scratch / f"{key}.model"
        task_result = work_dir.journal.finished_results([key]).get(key)
        if task_result is None:
            sample_paths = self._draw_sample(work_dir, table, reader)
            call = partial(
                dbscan_tasks.fit_sample,
                sample_paths,
                path,
                column_count=reader.space.center_width,
                eps=self._dbscan_settings.eps or None,
                min_samples=self._dbscan_settings.min_samples,
                use_cuml=dbscan_uses_cuml(self._session),
                # The job's other workers are idle during the fit, so it may use their cores.
                max_threads=self._session.runtime.capacity().slots,
            )
            step = Step(key, Task(call))
            [task_result] = self._session.perform(work_dir.journal, JOB, [step])
        return StoredFit(path, DbscanSummary(**task_result.details))

    def _draw_sample(
        self, work_dir: WorkDirectory, table: ParquetTable, reader: SpaceReader
    ) -> list[Path]:
        """Writes a uniform sample of the rows to scratch files, and returns them in row order."""
        session = self._session
        indices = draw_rows(self.table.rows, self._sample_size, self._settings.seed)
        steps = []
        for files in table.group_files(session.runtime.capacity().slots):
            first_row = files[0].first_row
            row_count = sum(file.rows for file in files)
            start, stop = indices.searchsorted([first_row, first_row + row_count]).tolist()
            key = digest(self._key, [start, stop], files[0].name, files[-1].name)
            call = partial(
                dbscan_tasks.sample_rows,
                files,
                reader,
                indices[start:stop],
                work_dir.scratch / key,
            )
            steps.append(Step(key, Task(call, row_count, row_count)))
        task_results = session.perform(work_dir.journal, "sample", steps)
        return [path for result in task_results for path in result.files]

    def _label_files(
        self,
        work_dir: WorkDirectory,
        table: ParquetTable,
        key: str,
        label_file: Callable[..., TaskResult],
        label_folder: Path | None,
    ) -> list[TaskResult]:
        """Labels every row, with one task for each file, and returns the results in file order."""
        # With fewer files than workers, each task also uses the cores of the idle ones.
        max_threads = max(1, self._session.runtime.capacity().slots // len(table.files))
        steps = []
        for file in table.files:
            label_path = label_folder / file.name if label_folder else None
            call = partial(label_file, file, label_path=label_path, max_threads=max_threads)
            step_key = digest(key, file.name, self._settings.labels)
            steps.append(Step(step_key, Task(call, file.rows, file.rows)))
        return self._session.perform(work_dir.journal, "label", steps)

    def _stage_document(
        self, work_dir: WorkDirectory, rows: LabelledRows, fit: StoredFit
    ) -> StagedOutput:
        settings = self._settings
        *cluster_sizes, noise = rows.totals.sizes.tolist()
        used = {"columns": settings.columns, "missing": settings.missing, "seed": settings.seed}
        fields = {
            "settings": used | asdict(self._dbscan_settings),
            "min_samples": self._dbscan_settings.min_samples,
            "sample_rows": self._sample_size,
            "approximate": self._sample_size < self.table.rows,
            "noise": noise,
            "sizes": cluster_sizes,
            **asdict(fit.summary),
        }
        description = describe_clusters(self._session, rows)
        path = work_dir.staging_dir / CORES_FILE
        cores = dbscan_tasks.save_cores(fit, rows.space.center_width, rows.numbering, path)
        return self._outputs.stage_document(
            work_dir,
            self._key,
            rows.source,
            rows.space,
            fields,
            description,
            {CORES_FILE: (path, cores)},
        )

    def _result(self) -> DbscanResult:
        session = self._session
        document = read_json(self._outputs.path)
        return DbscanResult(
            **self._outputs.result_fields(document),
            eps=document["eps"],
            eps_was_chosen=document["k_distances"] is not None,
            min_samples=document["min_samples"],
            seed=document["seed"],
            sample_rows=document["sample_rows"],
            approximate=document["approximate"],
            sizes=tuple(document["sizes"]),
            noise=document["noise"],
            backend=None if self._is_up_to_date else session.runtime.backend,
            fallbacks=session.fallbacks[JOB],
            reused=self._is_up_to_date,
            seconds=session.seconds[JOB],
        )


def _means(
    file_sums: list[FileSums], totals: ClusterTotals, column_count: int
) -> tuple[Array, tuple[Array, Array]]:
    """Returns each cluster's mean, which stands in for a center, and the moments of all rows."""
    row_count = totals.sizes.sum()
    # The last entry is for noise, which its label of -1 indexes.
    cluster_sums = np.zeros((len(totals.sizes), column_count))
    for sums in file_sums:
        cluster_sums[sums.tally.clusters] += np.reshape(sums.cluster_sums, (-1, column_count))
    means = cluster_sums.sum(axis=0) / row_count
    mean_squares = np.sum([sums.square_sums for sums in file_sums], axis=0) / row_count
    stds = np.sqrt(np.maximum(mean_squares - means**2, 0))
    return cluster_sums / np.maximum(totals.sizes, 1)[:, None], (means, stds)
