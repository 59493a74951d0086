"""Prepares a split's rows again: gets their raw values, fits the transform, and writes them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from clickmill.errors import DataError, WorkspaceError
from clickmill.jobs.holdout import refit_tasks
from clickmill.jobs.holdout.generations import days_that_differ
from clickmill.jobs.holdout.refit_parts import DayDecoders, days_with_raw_files, stage_raw_parts
from clickmill.jobs.holdout.refit_tasks import DecodedPart, PartTotals, RefitPart
from clickmill.jobs.holdout.segments import copy_segment_files, with_segments
from clickmill.jobs.holdout.split import PreparedDayCounts, TrainValidationSplit, table_of_days
from clickmill.jobs.prepare import tasks
from clickmill.jobs.prepare.encodings import FitPart, Totals, fit_encodings
from clickmill.jobs.prepare.fit import CountedRows, column_fits, copy_side_tables, fitted_columns
from clickmill.jobs.prepare.grow import grow_transform
from clickmill.jobs.requirements import (
    CODES_BYTES_PER_CELL,
    PARQUET_BYTES_PER_CELL,
    PART_COUNTS_BYTES_PER_CELL,
    bytes_in,
    check_disks,
)
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session, Step
from clickmill.prepared.table import ParquetTable, PreparedRows
from clickmill.runtime.tasks import Task
from clickmill.sources.discovery.names import part_file_name
from clickmill.storage.documents import digest, encode_indented
from clickmill.storage.files import FileFingerprint, copy_file, write_file
from clickmill.transform.decoding import can_be_decoded, can_be_fitted_again
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.transform.metadata import (
    FILE_NAME,
    SEGMENTS_FOLDER,
    TransformMetadata,
    read_metadata,
)
from clickmill.transform.segments.stored import SavedClustering
from clickmill.units import format_names
from clickmill.workspace.layout import REFIT, TRANSFORM
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.work_directory import WorkDirectory


class WrittenPart(NamedTuple):
    """One Parquet file of a copy. It is stored as a JSON array, so the field order matters."""

    day: str
    rows: int


@dataclass(frozen=True)
class _FittedParts:
    """The parts to write, and the transform to write them with."""

    parts: Sequence[RefitPart]
    fit: TransformMetadata
    transform_files: dict[Path, FileFingerprint]
    """The files of a newly fitted transform. There are none for a model's that stays as it is."""


class RefitWriter:
    """Stages a copy of the prepared rows in a work directory, under another transform.

    That is `model_transform` if it is given, which first grows on the training rows if `grows`.
    Otherwise it is the workspace's, which is fitted again if `fits_again`, and gets the column of
    any `segments`. A transform that is not just the model's is staged with the rows.

    `prepared` must hold exactly the split's days, in the split's order. Only `days` are copied, and
    of those only the ones whose prepared rows are not right already.
    """

    def __init__(
        self,
        session: Session,
        work_dir: WorkDirectory,
        prepared: PreparedRows,
        day_counts: PreparedDayCounts,
        split: TrainValidationSplit,
        model_transform: Path | None,
        segments: SavedClustering | None,
        days: Sequence[str],
        *,
        fits_again: bool,
        grows: bool,
    ) -> None:
        self._days = days
        self._grows = grows
        self._segments = segments
        self._fits_again = fits_again
        self._session = session
        self._work_dir = work_dir
        self._prepared = prepared
        self._day_counts = day_counts
        self._split = split
        self._model_transform = model_transform
        self._old_fit = read_metadata(model_transform) if model_transform else prepared.fit
        self._transform_folder = work_dir.staging_dir / TRANSFORM
        if model_transform and not grows:
            self._transform_folder = model_transform
        self._fitted_without_rows: _FittedParts | None = None

    def run(self) -> tuple[list[WrittenPart], dict[Path, FileFingerprint]]:
        """Writes the copy, and returns its parts in order and the fingerprints of all its files."""
        if self._day_counts.count_files(self._split.days) is None:
            raise WorkspaceError(
                "The counts of the prepared days are damaged, or now describe other rows.\n"
                "Run `clickmill prepare` first."
            )
        if not self._fits_again and not self._needs_counting:
            known = self._fitted_without_rows = self._fit([], "stored")
            self._days = days_that_differ(
                self._session,
                self._work_dir,
                self._prepared,
                self._day_counts,
                self._days,
                known.fit,
                self._transform_folder,
            )
            if not self._days:
                return [], known.transform_files
        fitted = None
        fits = self._prepared.fit, self._old_fit
        is_decodable = all(map(can_be_decoded, fits)) and not self._segments
        if is_decodable and not self._has_local_raw_files():
            fitted = self._fit_decoded_rows()
        if fitted is None:
            fitted = self._fit_raw_rows()
        parquet_files = self._write_parts(fitted)
        parts = [WrittenPart(part.day, part.rows) for part in fitted.parts]
        return parts, fitted.transform_files | parquet_files

    def _counted(self, days: Sequence[str]) -> list[CountedDay]:
        return [self._day_counts.counted[day] for day in days]

    @cached_property
    def _table(self) -> ParquetTable:
        """The prepared files of the days to copy."""
        return table_of_days(self._prepared.table, self._days)

    @cached_property
    def _raw_days(self) -> dict[str, DayState]:
        """The days whose raw files can still be read."""
        return days_with_raw_files(self._session, self._counted(self._days))

    def _has_local_raw_files(self) -> bool:
        """Local raw files are exact, and faster than decoding. Remote ones cost a download."""
        days = self._counted(self._days)
        if any("://" in file for day in days for file in day.sources):
            return False
        return len(self._raw_days) == len(days)

    @property
    def _needs_counting(self) -> bool:
        """Whether a fit is needed for which the training days' stored counts are not enough."""
        if not self._fits_again and not self._grows:
            return False
        if self._split.random_split:
            return True
        train_days = self._counted(self._split.train_days)
        lacks_first_rows = any(day.first_nulls is None for day in train_days)
        return self._old_fit.rules.needs_first_rows and lacks_first_rows

    def _fit_raw_rows(self) -> _FittedParts:
        """Reads the raw files again, or raises an error if any of them is no longer there."""
        lost_days = [day for day in self._days if day not in self._raw_days]
        if lost_days:
            consumer = "a fit on the training rows"
            if self._model_transform:
                consumer = "the model's transform"
            elif self._segments:
                consumer = "--segments"
            elif not self._fits_again:
                consumer = "the grown transform"
            raise DataError(
                f"The raw files of {format_names(lost_days)} are gone or have changed, and the "
                f"prepared rows do not keep all the values that {consumer} needs.\nPut the raw "
                "files back, or name their new location with `clickmill prepare INPUT`."
            )
        schema = self._prepared.fit.schema
        self._check_disks(schema.row_bytes(CODES_BYTES_PER_CELL + PART_COUNTS_BYTES_PER_CELL))
        parts = stage_raw_parts(self._session, self._work_dir, list(self._raw_days.values()))
        return self._fit(parts, "raw")

    def _fit_decoded_rows(self) -> _FittedParts | None:
        """Decodes the prepared rows. Returns None if they lack something that is needed."""
        if self._needs_counting and not self._can_count_decoded_rows():
            return None
        self._check_disks(0)
        prepared = self._prepared
        days = self._counted(self._days)
        decoding = DayDecoders(self._session, self._work_dir, prepared.fit, days)
        parts = [
            DecodedPart(
                day,
                file.rows,
                file.path,
                prepared.columns,
                decoding.by_day[day],
                prepared.fit.schema,
            )
            for day, file in zip(self._table.file_days, self._table.files, strict=True)
        ]
        fitted = self._fit(parts, "decoded")
        return fitted if decoding.is_exact_for(fitted.fit, self._transform_folder) else None

    def _can_count_decoded_rows(self) -> bool:
        """Returns whether the counts of decoded training rows give the same fit as raw ones."""
        request = self._session.workspace.manifest.request
        if request.options.get("prepare", {}).get("transform"):
            return False  # The user's transform may have been fitted on any other rows.
        old_fit = self._prepared.fit
        if self._grows or old_fit.growths:
            return False  # A value that was rare in each day may be frequent in several together.
        has_seen_all_days = set(self._split.train_days) <= set(old_fit.fit_days)
        return has_seen_all_days and can_be_fitted_again(old_fit)

    def _fit(self, parts: Sequence[RefitPart], source_name: str) -> _FittedParts:
        """Fits the workspace's recipe on the training rows, or grows a model's transform on them.

        `source_name` goes into the journal's keys, to keep raw and decoded parts apart.
        """
        if self._fitted_without_rows:
            return replace(self._fitted_without_rows, parts=parts)
        if self._model_transform and self._grows:
            return self._with_document(parts, self._grow(self._model_transform, parts, source_name))
        if self._model_transform:
            return _FittedParts(parts, self._old_fit, {})

        fit = self._prepared.fit
        folder = self._transform_folder
        own_folder = self._session.layout.root / TRANSFORM
        segments_folder = own_folder / SEGMENTS_FOLDER
        if self._segments:
            fit, segments_folder = with_segments(fit, self._segments), self._segments.folder
        segment_files = copy_segment_files(fit, segments_folder, folder)
        if self._fits_again:
            fit = self._fit_training_rows(fit, parts, source_name)
        else:
            for name in fit.files.keys() - segment_files.keys():
                copy_file(own_folder / name, folder / name)
        return self._with_document(parts, replace(fit, files=fit.files | segment_files))

    def _with_document(self, parts: Sequence[RefitPart], fit: TransformMetadata) -> _FittedParts:
        """Completes the staged transform with its transform.json."""
        folder = self._transform_folder
        path = folder / FILE_NAME
        fingerprint = write_file(path, [encode_indented(fit)])
        transform_files = {folder / name: file for name, file in fit.files.items()}
        return _FittedParts(parts, fit, {**transform_files, path: fingerprint})

    def _grow(
        self, model_transform: Path, parts: Sequence[RefitPart], source_name: str
    ) -> TransformMetadata:
        """Writes the model's vocabularies with the training rows' new values added to them."""
        counted, _ = self._training_counts(parts, source_name)
        fit, _ = grow_transform(
            self._session,
            self._work_dir,
            self._old_fit,
            model_transform,
            counted,
            self._split.train_days,
            self._transform_folder,
            f"grow {source_name}",
        )
        return fit

    def _fit_training_rows(
        self, old_fit: TransformMetadata, parts: Sequence[RefitPart], source_name: str
    ) -> TransformMetadata:
        """Writes the new vocabularies and tables, and returns the metadata that lists them."""
        folder = self._transform_folder
        counted, rare_rows = self._training_counts(parts, source_name)
        row_count = sum(counts.rows for counts in counted)
        fits = column_fits(counted, old_fit.rules, old_fit.schema, folder, self._work_dir.scratch)
        calls = {fit.column: partial(tasks.fit_column, fit) for fit in fits}
        task_result = self._session.perform_by_column(
            self._work_dir, "fit", row_count, calls, f"fit {source_name}"
        )

        dense, vocabularies, files = fitted_columns(
            task_result, old_fit.rules, old_fit.schema, folder
        )
        files |= copy_side_tables(old_fit.schema, self._session.layout.side_tables, folder)
        if old_fit.rules.additions:
            fold_totals, tables = self._fit_encodings(parts)
            files |= tables
            old_fit = replace(old_fit, fold_totals=fold_totals)
        if old_fit.rules.has_targets:
            keys = [day.key for day in self._counted(self._split.train_days)]
            old_fit = replace(old_fit, fit_keys=keys)
        return replace(
            old_fit.without_growths(),
            fit_days=self._split.train_days,
            rows=row_count,
            synthetic=self._prepared.table.synthetic,
            dense=dense,
            categorical={
                name: replace(vocabulary, rare_rows=vocabulary.rare_rows + rare_rows[name])
                for name, vocabulary in vocabularies.items()
            },
            files=files,
        )

    def _fit_encodings(
        self, parts: Sequence[RefitPart]
    ) -> tuple[Totals, dict[str, FileFingerprint]]:
        """Fits the added encodings to the training rows, which come from raw files."""
        fit_parts = []
        split_row = 0
        for part, first_row in zip(parts, _first_rows(parts), strict=True):
            if part.day in self._split.train_days:
                random_split = self._split.random_split
                fit_parts.append(FitPart(part.path, part.rows, first_row, random_split, split_row))
                split_row += part.rows
        fit = self._prepared.fit
        folder = self._transform_folder
        return fit_encodings(
            self._session, self._work_dir, fit_parts, fit.rules, fit.schema, folder, "refit"
        )

    def _training_counts(
        self, parts: Sequence[RefitPart], source_name: str
    ) -> tuple[list[CountedRows], Counter[str]]:
        """Returns the counts of the training rows, and the rows that each column's counts omit."""
        train_days = self._split.train_days
        if not self._needs_counting:
            root = self._session.layout.root
            return [CountedRows.from_day(day, root) for day in self._counted(train_days)], Counter()

        steps = self._count_steps([part for part in parts if part.day in train_days], source_name)
        counted = []
        rare_rows = Counter[str]()
        for task_result in self._session.perform(self._work_dir.journal, "count", steps):
            totals = msgspec.convert(task_result.details, PartTotals)
            files = list(task_result.files)
            counted.append(CountedRows(totals.rows, files, totals.nulls, totals.first_nulls))
            rare_rows.update(totals.rare_rows)
        return counted, rare_rows

    def _count_steps(self, parts: Sequence[RefitPart], source_name: str) -> list[Step]:
        steps = []
        first_row = 0
        for part in parts:
            key = digest("count", source_name, first_row, part.rows)
            call = partial(
                refit_tasks.count_training_rows,
                part,
                self._split.random_split,
                first_row,
                self._work_dir.scratch / f"{key}.counts",
                with_first_rows=self._old_fit.rules.needs_first_rows,
            )
            steps.append(Step(key, Task(call, part.rows, part.rows)))
            first_row += part.rows
        return steps

    def _write_parts(self, fitted: _FittedParts) -> dict[Path, FileFingerprint]:
        fit = fitted.fit
        metadata = {
            "clickmill.format": str(PARQUET_FORMAT),
            "clickmill.transform": fit.fingerprint,
            "clickmill.synthetic": str(self._prepared.table.synthetic).lower(),
        }
        names = part_file_names([part.day for part in fitted.parts])
        steps = []
        first_rows = _first_rows(fitted.parts)
        for part, name, first_row in zip(fitted.parts, names, first_rows, strict=True):
            fold_start = fit.fold_start(self._day_counts.counted[part.day].key, first_row)
            path = self._work_dir.staging_dir / name
            call = partial(
                refit_tasks.write_part,
                part,
                fit,
                self._transform_folder,
                metadata,
                path,
                fold_start,
            )
            key = digest("write", name, fit.fingerprint, part.path.name)
            steps.append(Step(key, Task(call, part.rows, part.rows)))

        files: dict[Path, FileFingerprint] = {}
        for task_result in self._session.perform(self._work_dir.journal, "write", steps):
            files.update(task_result.files)
        return files

    def _check_disks(self, scratch_row_bytes: int) -> None:
        """Raises an error unless the copy fits, with this much scratch space for each row."""
        schema = self._prepared.fit.schema
        if self._needs_counting:
            scratch_row_bytes += schema.row_bytes(PART_COUNTS_BYTES_PER_CELL)
        row_bytes = {
            self._work_dir.staging_dir: schema.row_bytes(PARQUET_BYTES_PER_CELL),
            self._work_dir.scratch: scratch_row_bytes,
        }
        rows = self._table.rows
        demands = {folder: rows * size - bytes_in(folder) for folder, size in row_bytes.items()}
        check_disks("A second copy of the prepared rows", demands, self._full_disk_remedy())

    def _full_disk_remedy(self) -> str:
        if self._grows or self._prepared.fit.growths:
            remedy = "Make room, or use fewer days."
        elif self._model_transform:
            command = f"clickmill prepare --transform {self._model_transform}"
            remedy = f"Make room, or run `{command}` first."
        elif self._split.random_split or self._segments:
            remedy = "Make room."
        else:
            remedy = "Make room, or name the training days with `clickmill prepare --fit-days`."
        if REFIT in self._session.workspace.manifest.results:
            remedy += f" The copy for an earlier split, {REFIT}/, can be deleted."
        return remedy


def _first_rows(parts: Sequence[RefitPart]) -> Iterator[int]:
    """Yields the number of each part's first row within its day."""
    for _, day_parts in itertools.groupby(parts, lambda part: part.day):
        row_counts = [part.rows for part in day_parts]
        yield from itertools.accumulate(row_counts[:-1], initial=0)


def part_file_names(days: Sequence[str]) -> list[str]:
    """Returns a file name for each part, given the day of each part in order."""
    return [
        part_file_name(day, index)
        for day, parts in itertools.groupby(days)
        for index, _ in enumerate(parts)
    ]
