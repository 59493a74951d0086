"""Prepares a division's rows again: finds their raw values, fits the Transform, and writes them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from clickmill.errors import DataError, WorkspaceError
from clickmill.jobs.holdout import refit_tasks
from clickmill.jobs.holdout.refit_parts import Decoding, raw_sources, stage_raw_parts
from clickmill.jobs.holdout.refit_tasks import DecodedPart, Part, PartCounts
from clickmill.jobs.holdout.split import Division, PreparedDays
from clickmill.jobs.prepare import tasks
from clickmill.jobs.prepare.fit import CountedRows, column_fits, fitted_columns
from clickmill.jobs.requirements import (
    CODES_BYTES_PER_CELL,
    PARQUET_BYTES_PER_CELL,
    PART_COUNTS_BYTES_PER_CELL,
    bytes_in,
    check_disks,
)
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session, Step
from clickmill.prepared.table import Prepared
from clickmill.runtime.tasks import Task
from clickmill.sources.discovery.names import part_file_name
from clickmill.storage.documents import digest, encode_indented
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.transform.decoding import can_be_fitted_again
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.transform.metadata import FILE_NAME, TransformMetadata, read_metadata
from clickmill.units import format_names
from clickmill.workspace.layout import STATE, TRANSFORM
from clickmill.workspace.work_directory import WorkDirectory

REFIT = f"{STATE}/refit"
"""The name of the copy that `train` keeps, both as a folder and among the results."""


@dataclass(frozen=True)
class _Fitted:
    """The parts to write, and the Transform to write them with."""

    parts: Sequence[Part]
    fit: TransformMetadata
    files: dict[Path, FileFingerprint]
    """The files of a new Transform."""


class RefitWriter:
    """Writes Parquet files, and a new Transform unless one is given, as drafts of `site`."""

    def __init__(
        self,
        session: Session,
        work_dir: WorkDirectory,
        prepared: Prepared,
        known: PreparedDays,
        division: Division,
        given: Path | None,
    ) -> None:
        """`prepared` has the division's days, in its order."""
        self._session, self._work_dir, self._prepared = session, work_dir, prepared
        self._known, self._division, self._given = known, division, given
        self._folder = given or work_dir.staging_dir / TRANSFORM

    def run(self) -> tuple[list[tuple[str, int]], dict[Path, FileFingerprint]]:
        """Returns the day and the number of rows of each new part, and all new files."""
        days = self._division.days
        if self._known.count_files(days) is None:
            raise WorkspaceError(
                "The counts of the prepared days are damaged, or are of other rows by now.\n"
                "Run `clickmill prepare` first."
            )
        # Local raw files are the faster source, and are exact. Remote ones cost a download.
        is_local = not any("://" in file for d in days for file in self._known.counted[d].sources)
        fitted = None
        if not is_local or len(self._sources) < len(days):
            fitted = self._from_prepared_rows()
        fitted = fitted or self._from_raw_files()
        return [(part.day, part.rows) for part in fitted.parts], fitted.files | self._write(fitted)

    @cached_property
    def _sources(self) -> dict[str, DayState]:
        return raw_sources(self._session, [self._known.counted[d] for d in self._division.days])

    @property
    def _needs_counting(self) -> bool:
        """Whether there is a fit to make for which the training days' stored counts will not do."""
        days = [self._known.counted[day] for day in self._division.train_days]
        lack_firsts = any(day.first_nulls is None for day in days)
        needs_firsts = self._prepared.fit.rules.needs_first_rows
        return not self._given and (bool(self._division.draw) or (needs_firsts and lack_firsts))

    def _from_raw_files(self) -> _Fitted:
        if gone := [day for day in self._division.days if day not in self._sources]:
            wanted = "the model's Transform" if self._given else "a fit on the training rows"
            raise DataError(
                f"The raw files of {format_names(gone)} are gone or have changed, and the prepared "
                f"rows do not keep all the values that {wanted} needs.\nPut the raw files back, or "
                "name their new place with `clickmill prepare INPUT`."
            )
        self._check_room(
            self._prepared.fit.schema.row_bytes(CODES_BYTES_PER_CELL + PART_COUNTS_BYTES_PER_CELL)
        )
        parts = stage_raw_parts(self._session, self._work_dir, list(self._sources.values()))
        return self._fit(parts, "raw")

    def _from_prepared_rows(self) -> _Fitted | None:
        """Returns None if the prepared rows have lost something that the new Transform needs."""
        if self._needs_counting:
            old, options = self._prepared.fit, self._session.workspace.manifest.request.options
            is_own_fit = not options.get("prepare", {}).get("transform")
            has_seen_all = {*self._division.train_days} <= {*old.fit_days}
            if not (is_own_fit and has_seen_all and can_be_fitted_again(old)):
                return None
        self._check_room(0)
        prepared, days = self._prepared, [self._known.counted[day] for day in self._division.days]
        decoding = Decoding(self._session, self._work_dir, prepared.fit, days)
        parts = [
            DecodedPart(
                day, file.rows, file.path, prepared.columns, decoding.decoders, prepared.fit.schema
            )
            for day, file in zip(prepared.table.days, prepared.table.files, strict=True)
        ]
        fitted = self._fit(parts, "decoded")
        return fitted if decoding.suits(fitted.fit, self._folder) else None

    def _fit(self, parts: Sequence[Part], origin: str) -> _Fitted:
        """`origin` keeps the steps for raw parts apart from those for decoded ones."""
        if self._given:
            return _Fitted(parts, read_metadata(self._given), {})
        train_days, old = self._division.train_days, self._prepared.fit
        if self._needs_counting:
            counted, rare_rows = self._count([p for p in parts if p.day in train_days], origin)
        else:
            root = self._session.layout.root
            counted = [CountedRows.of(self._known.counted[day], root) for day in train_days]
            rare_rows = Counter[str]()
        rows = sum(each.rows for each in counted)
        fits = column_fits(counted, old.rules, self._folder, self._work_dir.scratch)
        calls = {fit.column: partial(tasks.fit_column, fit) for fit in fits}
        task_result = self._session.perform_by_column(
            self._work_dir, "fit", rows, calls, f"fit {origin}"
        )
        dense, vocabularies, files = fitted_columns(task_result, old.rules, self._folder)
        fit = replace(
            old,
            fit_days=train_days,
            rows=rows,
            synthetic=self._prepared.table.synthetic,
            dense=dense,
            categorical={
                name: replace(each, rare_rows=each.rare_rows + rare_rows[name])
                for name, each in vocabularies.items()
            },
            files=files,
        )
        path = self._folder / FILE_NAME
        return _Fitted(
            parts, fit, {**task_result.files, path: write_file(path, [encode_indented(fit)])}
        )

    def _count(self, parts: Sequence[Part], origin: str) -> tuple[list[CountedRows], Counter[str]]:
        """Counts the training rows. Also returns the rows that each column's counts leave out."""
        with_firsts, draw = self._prepared.fit.rules.needs_first_rows, self._division.draw
        count = partial(refit_tasks.count_training_rows, with_firsts=with_firsts)
        firsts, steps = itertools.accumulate((part.rows for part in parts), initial=0), []
        for part, first in zip(parts, firsts, strict=False):
            key = digest("count", origin, first, part.rows)
            call = partial(count, part, draw, first, self._work_dir.scratch / f"{key}.counts")
            steps.append(Step(key, Task(call, part.rows, part.rows)))
        counted, rare_rows = [], Counter[str]()
        for task_result in self._session.perform(self._work_dir.journal, "count", steps):
            found, files = PartCounts(**task_result.details), list(task_result.files)
            counted.append(CountedRows(found.rows, files, found.nulls, found.first_nulls))
            rare_rows.update(found.rare_rows)
        return counted, rare_rows

    def _write(self, fitted: _Fitted) -> dict[Path, FileFingerprint]:
        fit, steps = fitted.fit, []
        metadata = {
            "clickmill.format": str(PARQUET_FORMAT),
            "clickmill.transform": fit.fingerprint,
            "clickmill.synthetic": str(self._prepared.table.synthetic).lower(),
        }
        names = file_names([part.day for part in fitted.parts])
        for part, name in zip(fitted.parts, names, strict=True):
            path = self._work_dir.staging_dir / name
            call = partial(refit_tasks.write_part, part, fit, self._folder, metadata, path)
            key = digest("write", name, fit.fingerprint, part.path.name)
            steps.append(Step(key, Task(call, part.rows, part.rows)))
        task_results = self._session.perform(self._work_dir.journal, "write", steps)
        return {
            path: file_fingerprint
            for task_result in task_results
            for path, file_fingerprint in task_result.files.items()
        }

    def _check_room(self, scratch_bytes_per_row: int) -> None:
        if self._needs_counting:
            scratch_bytes_per_row += self._prepared.fit.schema.row_bytes(PART_COUNTS_BYTES_PER_CELL)
        rows, work_dir = self._prepared.table.rows, self._work_dir
        sizes = {
            work_dir.staging_dir: self._prepared.fit.schema.row_bytes(PARQUET_BYTES_PER_CELL),
            work_dir.scratch: scratch_bytes_per_row,
        }
        demands = {folder: rows * size - bytes_in(folder) for folder, size in sizes.items()}
        remedy = "Make room."
        if self._given:
            remedy = f"Make room, or run `clickmill prepare --transform {self._given}` first."
        elif not self._division.draw:
            remedy = "Make room, or name the training days with `clickmill prepare --fit-days`."
        if REFIT in self._session.workspace.manifest.results:
            remedy += f" The copy for an earlier split, {REFIT}/, can be deleted."
        check_disks("A second copy of the prepared rows", demands, remedy)


def file_names(days: Sequence[str]) -> list[str]:
    """Returns a file name for each part, given the day of each."""
    return [
        part_file_name(day, number)
        for day, parts in itertools.groupby(days)
        for number, _ in enumerate(parts)
    ]
