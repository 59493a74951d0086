"""Runs `cluster` with KMeans: loads all rows, fits centers, labels the rows and describes them."""

import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.backends import steps
from clickmill.clustering.lloyd import KMeansState, Solver, check_enough_rows
from clickmill.errors import DataError
from clickmill.jobs.cluster import tasks
from clickmill.jobs.cluster.centers import check_normalization, normalization_fields
from clickmill.jobs.cluster.kmeans_fit import KMeansFit, KMeansFitter
from clickmill.jobs.cluster.kmeans_rows import LoadedRows
from clickmill.jobs.cluster.matching import Numbering, number_clusters
from clickmill.jobs.cluster.needs import kmeans_needs
from clickmill.jobs.cluster.options import KMEANS_FIT_OPTIONS, ZERO, ClusterOptions, ClusterSettings
from clickmill.jobs.cluster.outputs import ClusterOutputs
from clickmill.jobs.cluster.profiles import LabelledRows, describe_clusters
from clickmill.jobs.cluster.result import ClusterResult
from clickmill.jobs.cluster.sample import Sample, draw_sample
from clickmill.jobs.cluster.settings import saved_centers, settings_names
from clickmill.jobs.cluster.solver import choose_solver
from clickmill.jobs.cluster.source import RowSource, open_source, table_transform
from clickmill.jobs.cluster.space import build_space
from clickmill.jobs.cluster.space_reader import NO_ID, SpaceReader
from clickmill.jobs.cluster.tallies import (
    nearest_centers,
)
from clickmill.jobs.prepared_rows import warn_about_table
from clickmill.jobs.requirements import Needs, check_disk_space
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable
from clickmill.storage.documents import digest, read_json
from clickmill.workspace.details import ClusterDetails
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FIT_VERSION = 1
"""The version of what a fit computes. It is part of the cache keys."""
JOB = "cluster"
"""The name of the job's work directory and of its entry in the timings."""


class KMeansJob:
    """The job that brings a KMeans clustering, and its labels if requested, up to date."""

    def __init__(
        self,
        session: Session[ClusterOptions],
        table: ParquetTable,
        settings: ClusterSettings,
        name: str,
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
            settings = replace(
                settings, k=len(saved.centers), sweep=(), columns=saved.columns, missing=ZERO
            )
        else:
            check_enough_rows(table.rows, max(settings.all_k))
        self._settings = settings
        self._outputs = ClusterOutputs(session, table, settings, name)
        self._key = self._cache_key()
        self._is_fitted = self._is_current(self._outputs.document)
        self._is_up_to_date = self._is_fitted
        if self._is_fitted and settings.labels:
            self._is_up_to_date = self._is_current(self._outputs.labels)
        self._is_up_to_date |= self._outputs.only_renames()

    def needs(self) -> Needs:
        """Returns the memory and the disk space that `run` will take."""
        if self._is_up_to_date:
            return Needs()
        return kmeans_needs(self._session, self._settings, self.table.rows)

    def run(self) -> ClusterResult:
        """Computes and commits whatever is not up to date."""
        session = self._session
        check_disk_space(session, JOB, self.needs())
        session.workspace.check_folders([self._outputs.labels])
        with session.job(JOB, shared_settings=settings_names(session)) as work_dir:
            self._outputs.commit(work_dir, {} if self._is_up_to_date else self._compute(work_dir))
        warn_about_table(session, self.table)
        self._outputs.warn_of_unlabelled_days()
        return self._result()

    def _compute(self, work_dir: WorkDirectory) -> dict[str, StagedOutput]:
        """Makes the passes over the rows, and returns the staged outputs by name."""
        session, settings, outputs = self._session, self._settings, self._outputs
        session.runtime.compare_with_cpu(steps.KMEANS)
        source = open_source(session, work_dir, self.table)
        reader = self._reader(source)
        space = reader.space
        make_solver = None
        if not self._is_fitted and not self._saved_centers:
            make_solver = choose_solver(session, settings, space, self.table.rows, self._solver)
        loaded = LoadedRows(session, source.table, reader, self._scratch_folder(work_dir, reader))
        fitter = KMeansFitter(session, settings, self.table, loaded.rows, loaded.seconds)
        label_folder = work_dir.staging_dir / self._key if settings.labels else None

        staged = {}
        if self._is_fitted:  # Only the labels are missing.
            centers = np.array(read_json(outputs.path)["centers"], np.float32)
            with fitter.stall_timeout():
                _, file_tallies = loaded.label(centers, label_folder)
        else:
            if self._saved_centers:
                states = [KMeansState(np.array(self._saved_centers.centers), 0, converged=True)]
            else:
                solver = make_solver(loaded.futures, loaded.sizes) if make_solver else None
                states = fitter.fit(solver, work_dir, self._key)
            fit = fitter.evaluate(states, lambda centers: loaded.label(centers)[0])
            with session.progress.stage("label", []), fitter.stall_timeout():
                centers, numbering, sample = self._renumber(source, reader, loaded, fit)
                saved_labels = work_dir.scratch / f"{self._key}-labels"
                totals, file_tallies = loaded.label(centers, label_folder, saved_labels)
            rows = LabelledRows(
                source=source,
                space=space,
                numbering=numbering,
                label_folder=saved_labels,
                totals=totals,
                centers=centers,
                moments=loaded.rows.moments,
                sample=sample,
            )
            staged[outputs.document] = self._stage_document(work_dir, rows, fit)
        if label_folder:
            fingerprints = [file_tally.label_file for file_tally in file_tallies]
            staged[outputs.labels] = outputs.stage_labels(self._key, label_folder, fingerprints)
        return staged

    def _reader(self, source: RowSource) -> SpaceReader:
        """Returns the reader for the space of the saved centers, or else of the settings."""
        space = self._saved_centers.space if self._saved_centers else None
        if not space or not (space.categories or any(axis.present for axis in space.numbers)):
            return SpaceReader.of(build_space(self._session, source, self._settings), source)
        if source.transform and not (space.numbers and source.days_without_raw_numbers):
            reader = SpaceReader.of(space, source)
            if not any(NO_ID in ids for ids in reader.level_ids.values()):
                return reader
        raise DataError(
            "The centers of --centers depend on raw values that these prepared rows do not keep.\n"
            "Label the raw rows with `clickmill assign`, or give -k to fit new centers."
        )

    def _scratch_folder(self, work_dir: WorkDirectory, reader: SpaceReader) -> Path | None:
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
        definition = (
            [self._settings.columns] if reader.is_plain else [reader.space, reader.level_ids]
        )
        folder = work_dir.scratch / digest(FIT_VERSION, self.table.key, *definition)
        for stale_folder in set(work_dir.scratch.glob("*")) - {folder}:
            shutil.rmtree(stale_folder, ignore_errors=True)
        return folder if needs.scratch_bytes > 0 else None

    def _renumber(
        self, source: RowSource, reader: SpaceReader, loaded: LoadedRows, fit: KMeansFit
    ) -> tuple[Array, Numbering, Sample]:
        """Returns the centers in the order of their ids, the numbering, and a labelled sample."""
        centers = np.array(fit.centers, np.float32)
        label_rows = partial(nearest_centers, centers, reader.space.layout)
        sample = draw_sample(self._session, source.table, reader, label_rows, loaded.rows)
        if self._saved_centers:
            names = dict(self._saved_centers.names or ())
            return centers, Numbering(np.arange(len(centers)), names), sample
        numbering = number_clusters(
            self._session, source, reader.space, sample, len(centers), self._outputs.path
        )
        sample = replace(sample, labels=numbering.renumber(sample.labels))
        return centers[numbering.ids.argsort()], numbering, sample

    def _stage_document(
        self, work_dir: WorkDirectory, rows: LabelledRows, fit: KMeansFit
    ) -> StagedOutput:
        settings = self._settings
        used: dict[str, Any] = {"centers": settings.centers}
        if not self._saved_centers:
            used = {name: getattr(settings, name) for name in KMEANS_FIT_OPTIONS}
            used["k"] = settings.sweep or settings.k
        fields = {
            "settings": used,
            **normalization_fields(rows.source.transform, settings.columns),
            **msgspec.structs.asdict(fit),
            "centers": rows.centers.tolist(),
            "sizes": rows.totals.sizes[:-1].tolist(),
        }
        description = describe_clusters(self._session, rows)
        return self._outputs.stage_document(
            work_dir, self._key, rows.source, rows.space, fields, description
        )

    def _cache_key(self) -> str:
        """Returns the digest of everything that the fit and the labels depend on."""
        if self._saved_centers is None:
            settings = asdict(replace(self._settings, labels=False, centers=""))
            if settings["missing"] == ZERO:  # The default is in no key, so stored keys stay valid.
                del settings["missing"]
            vocabularies = []
            if not set(self.table.schema.categorical).isdisjoint(self._settings.columns):
                transform = table_transform(self._session, self.table)
                vocabularies = [transform.fingerprint] if transform else []
            return digest(FIT_VERSION, self.table.key, settings, *vocabularies)
        if self._is_given_own_centers():
            # Keeping the key keeps the fit, with its iterations and its sweep.
            return self._session.workspace.manifest.results[self._outputs.document].key
        return digest(FIT_VERSION, self.table.key, self._saved_centers)

    def _is_given_own_centers(self) -> bool:
        """Returns whether --centers repeats the fit that the workspace has for these rows."""
        workspace = self._session.workspace
        result = workspace.manifest.results.get(self._outputs.document)
        if result is None or ClusterDetails.from_result(result).dense_rows != self.table.key:
            return False
        if not workspace.is_intact(self._outputs.document):
            return False
        own_centers = read_json(self._outputs.path).get("centers")
        assert self._saved_centers
        return bool(own_centers == self._saved_centers.centers)

    def _is_current(self, result_name: str) -> bool:
        return self._session.workspace.current_result(result_name, self._key) is not None

    def _result(self) -> ClusterResult:
        session, settings = self._session, self._settings
        document = read_json(self._outputs.path)
        fit = msgspec.convert(document, KMeansFit)
        if empty_count := fit.sizes.count(0):
            session.progress.warn(
                f"{empty_count} clusters are empty: there are too few distinct rows."
            )
        return ClusterResult(
            **self._outputs.result_fields(document),
            k=len(fit.centers),
            swept_k=tuple(settings.sweep),
            verdict=fit.sweep.verdict if fit.sweep and settings.sweep else "",
            centers_source=session.layout.root / settings.centers if self._saved_centers else None,
            seed=settings.seed,
            max_iter=settings.max_iter,
            tol=settings.tol,
            sizes=tuple(fit.sizes),
            inertia=fit.inertia,
            iterations=fit.iterations,
            converged=fit.converged,
            backend=None if self._is_up_to_date else session.runtime.backend,
            fallbacks=session.fallbacks[JOB],
            reused=self._is_up_to_date,
            seconds=session.seconds[JOB],
        )
