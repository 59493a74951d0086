"""Runs `cluster` with KMeans: loads all rows, fits centers, labels the rows and describes them."""

import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clickmill.backends import steps
from clickmill.clustering.lloyd import KMeansState, ShardedRows, Solver, check_enough_rows
from clickmill.clustering.shards import Shard, shrinking_spans
from clickmill.jobs.cluster import tasks
from clickmill.jobs.cluster.centers import check_normalization, normalization_fields, read_centers
from clickmill.jobs.cluster.groups import file_groups, runs_on_cpu_threads
from clickmill.jobs.cluster.kmeans_fit import KMeansFit, KMeansFitter
from clickmill.jobs.cluster.needs import kmeans_needs
from clickmill.jobs.cluster.options import ClusterOptions, ClusterSettings
from clickmill.jobs.cluster.outputs import commit_outputs, staged_label_files
from clickmill.jobs.cluster.profiles import ClusterDescription, describe_clusters, table_transform
from clickmill.jobs.cluster.result import ClusterResult
from clickmill.jobs.cluster.settings import saved_centers
from clickmill.jobs.cluster.solver import choose_solver
from clickmill.jobs.cluster.tallies import FileTally, add_tallies, nearest_centers, tally_shard
from clickmill.jobs.prepared_rows import warn_about_table
from clickmill.jobs.requirements import Needs, check_disk_space
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable, TableFile
from clickmill.storage.documents import digest, read_json
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.details import ClusterDetails, Details
from clickmill.workspace.layout import KMEANS, KMEANS_LABELS
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
"""The format version of kmeans.json. It is also part of the cache keys."""
JOB = "cluster"
"""The name of the job's work directory and of its entry in the timings."""


class _LabelDetails(Details, frozen=True, kw_only=True):
    """The one field of `ClusterDetails` that is recorded with the labels."""

    dense_rows: str


class KMeansJob:
    """The job that brings clusters/kmeans.json, and the labels if requested, up to date."""

    def __init__(
        self,
        session: Session[ClusterOptions],
        table: ParquetTable,
        settings: ClusterSettings,
        solver: Solver | None = None,
    ) -> None:
        """Checks that the request suits the rows, and finds out what is already done."""
        self.table = table
        self._session = session
        self._solver = solver
        self._saved_centers = saved = saved_centers(settings)
        if saved:
            check_normalization(saved, table_transform(session, table))
            check_enough_rows(table.rows, 1)
            settings = replace(settings, k=len(saved.centers), sweep=(), columns=saved.columns)
        else:
            check_enough_rows(table.rows, max(settings.all_k))
        self._settings = settings
        self._key = self._cache_key()
        self._is_fitted = self._is_current(KMEANS)
        self._is_up_to_date = self._is_fitted
        if self._is_fitted and settings.labels:
            self._is_up_to_date = self._is_current(KMEANS_LABELS)

    def needs(self) -> Needs:
        """Returns the memory and the disk space that `run` will take."""
        if self._is_up_to_date:
            return Needs()
        return kmeans_needs(self._session, self._settings, self.table.rows)

    def run(self) -> ClusterResult:
        """Computes and commits whatever is not up to date."""
        session = self._session
        workspace = session.workspace
        check_disk_space(session, JOB, self.needs())
        workspace.check_folders([KMEANS_LABELS])
        with session.job(JOB) as work_dir:
            outputs = {} if self._is_up_to_date else self._compute(work_dir)
            commit_outputs(workspace, outputs, KMEANS_LABELS, keep_labels=self._settings.labels)
        warn_about_table(session, self.table)
        fit = self._committed_fit()
        self._warn_about(fit)
        return self._result(fit)

    def _compute(self, work_dir: WorkDirectory) -> dict[str, StagedOutput]:
        """Makes the passes over the rows, and returns the staged outputs by name."""
        session = self._session
        session.runtime.compare_with_cpu(steps.KMEANS)
        scratch_folder = self._scratch_folder(work_dir)
        transform = table_transform(session, self.table)
        make_solver = None
        if not self._is_fitted and not self._saved_centers:
            make_solver = choose_solver(session, self._settings, self.table.rows, self._solver)

        shard_files = file_groups(session.runtime, self.table)
        shard_sizes = [sum(file.rows for file in files) for files in shard_files]
        started = time.monotonic()
        shards, rows = self._load_rows(shard_files, shard_sizes, scratch_folder)
        fitter = KMeansFitter(session, self._settings, rows, time.monotonic() - started)

        if self._is_fitted:  # Only the labels are missing.
            fit = self._committed_fit()
        elif self._saved_centers:
            centers = np.array(self._saved_centers.centers)
            fit = fitter.evaluate([KMeansState(centers, iterations=0, converged=True)])
        else:
            solver = make_solver(shards, shard_sizes) if make_solver else None
            fit = fitter.evaluate(fitter.fit(solver, work_dir, self._key))

        outputs = {}
        label_folder = work_dir.staging_dir / self._key if self._settings.labels else None
        with session.progress.stage("profile", []), fitter.stall_timeout():
            file_tallies = self._label_rows(shards, shard_files, fit, label_folder)
            if not self._is_fitted:
                description = self._describe(rows, fit, file_tallies)
                outputs[KMEANS] = self._stage_document(work_dir, transform, fit, description)
        if label_folder:
            outputs[KMEANS_LABELS] = self._stage_labels(label_folder, file_tallies)
        return outputs

    def _scratch_folder(self, work_dir: WorkDirectory) -> Path | None:
        """Returns the folder for the rows if they do not fit in memory, or None if they do.

        It also deletes what an interrupted job stored of other rows or other columns.
        """
        session = self._session
        needs = self.needs()
        if session.runtime.backend_choice.gpus:
            # How much memory other programs have left is known only once the GPUs have started.
            free_bytes = sum(session.runtime.query_workers(tasks.free_device_bytes).values())
            needs = kmeans_needs(session, self._settings, self.table.rows, free_bytes)
            check_disk_space(session, JOB, needs)
        folder = work_dir.scratch / digest(FORMAT, self.table.key, self._settings.columns)
        for stale_folder in set(work_dir.scratch.glob("*")) - {folder}:
            shutil.rmtree(stale_folder, ignore_errors=True)
        return folder if needs.scratch_bytes > 0 else None

    def _load_rows(
        self,
        shard_files: list[list[TableFile]],
        shard_sizes: list[int],
        scratch_folder: Path | None,
    ) -> tuple[list[Any], ShardedRows]:
        """Loads each group of files into a worker. Returns their futures, and all of the rows."""
        runtime = self._session.runtime
        columns = self._settings.columns
        runtime.start()  # Starting the workers must not count against the rows per second.
        with self._session.progress.stage("load", shard_sizes) as stage:
            stage.note = "to scratch files" if scratch_folder else ""
            futures = [
                runtime.submit(tasks.load_shard, files, columns, scratch_folder)
                for files in shard_files
            ]
            for index, future in enumerate(futures):
                future.add_done_callback(
                    lambda _, index=index: stage.update(index, shard_sizes[index], 1)
                )
            shards = futures
            if runs_on_cpu_threads(runtime):
                chunks = [chunk for shard in runtime.gather(futures) for chunk in shard.chunks]
                spans = shrinking_spans(len(chunks), runtime.capacity().slots)
                shards = [Shard(chunks[span]) for span in spans]
            return futures, ShardedRows(runtime, shards, columns)

    def _label_rows(
        self,
        shards: list[Any],
        shard_files: list[list[TableFile]],
        fit: KMeansFit,
        label_folder: Path | None,
    ) -> list[FileTally]:
        """Assigns every row to its nearest center, and returns the tallies in file order."""
        runtime = self._session.runtime
        centers = np.array(fit.centers, np.float32)
        futures = [
            runtime.submit(tally_shard, shard, files, centers, label_folder)
            for shard, files in zip(shards, shard_files, strict=True)
        ]
        return [tally for shard_tallies in runtime.gather(futures) for tally in shard_tallies]

    def _describe(
        self, rows: ShardedRows, fit: KMeansFit, file_tallies: list[FileTally]
    ) -> ClusterDescription:
        centers = np.array(fit.centers, np.float32)
        tallies = [file_tally.tally for file_tally in file_tallies]
        return describe_clusters(
            self._session,
            self.table,
            self._settings.columns,
            centers=centers,
            totals=add_tallies(self.table, tallies, len(centers)),
            moments=rows.moments,
            label_rows=partial(nearest_centers, centers),
            loaded_rows=rows,
        )

    def _stage_document(
        self,
        work_dir: WorkDirectory,
        transform: TransformMetadata | None,
        fit: KMeansFit,
        description: ClusterDescription,
    ) -> StagedOutput:
        table = self.table
        document = {
            "format": FORMAT,
            "synthetic": table.synthetic,
            "rows": table.rows,
            "seed": self._settings.seed,
            "columns": self._settings.columns,
            **normalization_fields(transform, self._settings.columns),
            **msgspec.structs.asdict(fit),
            **msgspec.structs.asdict(description),
        }
        details = ClusterDetails(scales=table.scales, dense_rows=table.key)
        new_files = work_dir.stage_document(KMEANS, document)
        return StagedOutput(self._key, details.to_dict(), new_files=new_files)

    def _stage_labels(self, label_folder: Path, file_tallies: list[FileTally]) -> StagedOutput:
        fingerprints = [file_tally.label_file for file_tally in file_tallies]
        new_files = staged_label_files(self.table, label_folder, KMEANS_LABELS, fingerprints)
        details = _LabelDetails(dense_rows=self.table.key)
        return StagedOutput(self._key, details.to_dict(), new_files=new_files)

    def _cache_key(self) -> str:
        """Returns the digest of everything that the fit and the labels depend on."""
        if self._saved_centers is None:
            return digest(FORMAT, self.table.key, replace(self._settings, labels=False, centers=""))
        if self._is_given_own_centers():
            # Keeping the key keeps the fit, with its iterations and its sweep.
            return self._session.workspace.manifest.results[KMEANS].key
        return digest(FORMAT, self.table.key, self._saved_centers)

    def _is_given_own_centers(self) -> bool:
        """Returns whether --centers repeats the fit that the workspace has for these rows."""
        workspace = self._session.workspace
        result = workspace.manifest.results.get(KMEANS)
        if result is None or ClusterDetails.from_result(result).dense_rows != self.table.key:
            return False
        if not workspace.is_intact(KMEANS):
            return False
        return read_centers(workspace.root / KMEANS, self.table.schema) == self._saved_centers

    def _is_current(self, result_name: str) -> bool:
        return self._session.workspace.current_result(result_name, self._key) is not None

    def _committed_fit(self) -> KMeansFit:
        return msgspec.convert(read_json(self._session.layout.root / KMEANS), KMeansFit)

    def _warn_about(self, fit: KMeansFit) -> None:
        warn = self._session.progress.warn
        if empty_count := fit.sizes.count(0):
            warn(f"{empty_count} clusters are empty: there are too few distinct rows.")
        if self._settings.sweep and fit.sweep and fit.sweep.suggested_k is None:
            warn("No value of k has a silhouette score, so the smallest was chosen.")

    def _result(self, fit: KMeansFit) -> ClusterResult:
        session = self._session
        settings = self._settings
        root = session.layout.root
        return ClusterResult(
            rows=self.table.rows,
            k=len(fit.centers),
            swept_k=tuple(settings.sweep),
            centers_source=root / settings.centers if self._saved_centers else None,
            seed=settings.seed,
            max_iter=settings.max_iter,
            tol=settings.tol,
            columns=tuple(settings.columns),
            sizes=tuple(fit.sizes),
            inertia=fit.inertia,
            iterations=fit.iterations,
            converged=fit.converged,
            path=root / KMEANS,
            labels=root / KMEANS_LABELS if settings.labels else None,
            synthetic=self.table.synthetic,
            backend=None if self._is_up_to_date else session.runtime.backend,
            fallbacks=session.fallbacks[JOB],
            reused=self._is_up_to_date,
            seconds=session.seconds[JOB],
        )
