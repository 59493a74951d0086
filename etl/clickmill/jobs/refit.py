"""Gives `train` and `export` their rows under a Transform that never saw the held-out rows.

`prepare` does not know how its rows will be divided. If its Transform was fitted on validation or
test rows, the same recipe is fitted again on the training rows alone, and the rows are prepared
again into a copy under .clickmill/. The workspace's crit_parquet/ and transform/ are only read.
"""

import itertools
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from clickmill.clustering.parquet import RowFile
from clickmill.errors import DataError, WorkspaceError
from clickmill.jobs import refit_tasks, tasks
from clickmill.jobs.division import Division, PreparedDays, table_of_days
from clickmill.jobs.fitting import CountedRows, column_fits, fitted_columns
from clickmill.jobs.options import PrepareSettings
from clickmill.jobs.planning import (
    CODES_BYTES_PER_ROW,
    PARQUET_BYTES_PER_ROW,
    PART_COUNTS_BYTES_PER_ROW,
    bytes_in,
    check_disks,
)
from clickmill.jobs.recipes import recipe_name
from clickmill.jobs.refit_parts import Decoding, raw_sources, stage_raw_parts
from clickmill.jobs.refit_tasks import Part, PartCounts
from clickmill.jobs.session import Session, Step
from clickmill.jobs.survey import Source
from clickmill.jobs.table import Prepared
from clickmill.runtime.tasks import Task
from clickmill.schema import CRITEO, LABEL_COLUMN
from clickmill.sources.names import part_file_name
from clickmill.storage.documents import digest, encode_readably
from clickmill.storage.files import Stamp, write_file
from clickmill.transform.decoding import can_be_fitted_again
from clickmill.transform.description import FILE_NAME, Description, read_description
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.transform.recipe import built_in_recipes, parse_recipe
from clickmill.units import format_names
from clickmill.workspace.layout import STATE, TRANSFORM
from clickmill.workspace.ledger import Receipt
from clickmill.workspace.store import Draft, Workspace
from clickmill.workspace.worksite import Worksite

FORMAT = 1
REFIT = f"{STATE}/refit"
"""The name of the copy that `train` keeps, both as a folder and among the results."""


@dataclass(frozen=True)
class FittedRows:
    """Prepared rows, and the folder of the Transform that made them."""

    prepared: Prepared
    transform: Path


def fits_on_validation(workspace: Workspace, fit: Description) -> bool:
    """Returns whether the fit's recipe is of a benchmark that fits on its validation rows too."""
    settings = _prepare_settings(workspace)
    is_own = settings.recipe_text and recipe_name(settings) == fit.recipe
    text = settings.recipe_text if is_own else built_in_recipes().get(fit.recipe, "")
    return parse_recipe(text, fit.recipe).fit_on_validation


def kept_copy(workspace: Workspace, path: Path, fingerprint: str) -> Path | None:
    """Returns the kept copy of a file in crit_parquet/, if that Transform prepared the copy."""
    result, name = workspace.manifest.results.get(REFIT), workspace.layout.stored(path)
    if not result or result.details["fingerprint"] != fingerprint:
        return None
    copy = f"{REFIT}/{path.name}"
    original = result.details["originals"].get(name)
    if not original or not workspace.intact({name: Stamp(*original)}):
        return None
    return workspace.root / copy if workspace.intact({copy: result.files[copy]}) else None


class Refit:
    """Decides whether the rows must be prepared again, and does it."""

    def __init__(
        self,
        session: Session,
        prepared: Prepared,
        known: PreparedDays,
        division: Division,
        given: Path | None = None,
    ) -> None:
        """`given` is the folder of a Transform to apply instead, as a continued model needs."""
        self._session, self._workspace = session, session.workspace
        self._known, self._division, self._given = known, division, given
        self._prepared = replace(prepared, table=table_of_days(prepared.table, division.days))
        self._fit = read_description(given) if given else prepared.fit

    @cached_property
    def seen_days(self) -> list[str]:
        """The days with held-out rows that the workspace's or the given Transform was fitted on."""
        seen = self._known.with_copies(self._fit.fit_days) if self._fit.has_learned else set()
        return [day for day in self._division.held_out_days if day in seen]

    @cached_property
    def is_needed(self) -> bool:
        if self._given:
            return self._fit.fingerprint != self._prepared.fit.fingerprint
        return bool(self.seen_days) and not fits_on_validation(self._workspace, self._fit)

    @cached_property
    def key(self) -> str:
        """Stands for all that the new rows depend on."""
        division = self._division
        days = [self._prepared.day_keys[day] for day in division.days]
        if self._given:
            return digest(FORMAT, days, self._fit.fingerprint)
        recipe = self._fit.recipe, self._fit.rules
        return digest(FORMAT, days, recipe, division.train_days, division.draw)

    def provide(self, job: str, *, keep: bool) -> FittedRows:
        """Returns the division's days. With `keep`, a new copy replaces the one that is kept.

        Otherwise it lasts until `clear` is called.
        """
        root, say = self._workspace.root, self._session.progress.say
        if not self.is_needed:
            if self.seen_days and not self._given:
                say(
                    f"As its benchmark does, the recipe {self._fit.recipe} keeps "
                    f"{format_names(self.seen_days)} in its fit."
                )
            return FittedRows(self._prepared, self._given or root / TRANSFORM)
        if self._given:
            say("The rows were prepared by another fit, so the model's own Transform is applied.")
        else:
            say(
                f"{TRANSFORM}/ was fitted on held-out rows too ({format_names(self.seen_days)}), "
                "so its recipe is fitted on the training rows alone."
            )
        if kept := self._workspace.current(REFIT, self.key):
            return self._rows_in(root / REFIT, kept.details["parts"])
        if keep and REFIT in self._workspace.manifest.results:  # This frees its room first.
            self._workspace.publish({REFIT: None})
        site = self._worksite(job)
        parts, files = self._prepare(site)
        if not keep:
            shutil.rmtree(site.scratch, ignore_errors=True)
            return self._rows_in(site.drafts, parts)
        self._keep(site, parts, files)
        self.clear(job)
        return self._rows_in(root / REFIT, parts)

    def clear(self, job: str) -> None:
        self._session.worksite(f"{job}-refit").clear()

    def _worksite(self, job: str) -> Worksite:
        """Returns the job's unfinished work, without any that was begun for other rows."""
        site = self._session.worksite(f"{job}-refit")
        if not site.ledger.recorded(self.key):
            site.clear()
            site = self._session.worksite(f"{job}-refit")
            site.ledger.record(self.key, Receipt())
        return site

    def _prepare(self, site: Worksite) -> tuple[list[tuple[str, int]], dict[Path, Stamp]]:
        """Returns the day and the number of rows of each new part, and all new files."""
        days = self._division.days
        counts = self._known.count_files(days)
        if counts is None:
            raise WorkspaceError(
                "The counts of the prepared days are damaged, or are of other rows by now.\n"
                "Run `clickmill prepare` first."
            )
        # Local raw files give exactly the rows that `prepare` would. Remote ones cost a download.
        is_local = not any("://" in file for d in days for file in self._known.counted[d].sources)
        found = None
        if not is_local or len(self._sources) < len(days):
            found = self._from_prepared_rows(site, counts)
        parts, fit, files = found or self._from_raw_files(site)
        return [(part.day, part.rows) for part in parts], files | self._write(site, parts, fit)

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return raw_sources(self._session, self._known, self._division.days)

    def _from_raw_files(
        self, site: Worksite
    ) -> tuple[Sequence[Part], Description, dict[Path, Stamp]]:
        if gone := [day for day in self._division.days if day not in self._sources]:
            wanted = "the model's Transform" if self._given else "a fit on the training rows"
            raise DataError(
                f"The raw files of {format_names(gone)} are gone or have changed, and the prepared "
                f"rows do not keep all the values that {wanted} needs.\nPut the raw files back, or "
                "name their new place with `clickmill prepare INPUT`."
            )
        self._check_room(site, CODES_BYTES_PER_ROW + PART_COUNTS_BYTES_PER_ROW)
        parts = stage_raw_parts(self._session, site, list(self._sources.values()))
        return parts, *self._transform(site, parts, "raw")

    def _from_prepared_rows(
        self, site: Worksite, counts: Sequence[Path]
    ) -> tuple[Sequence[Part], Description, dict[Path, Stamp]] | None:
        """Returns None if the prepared rows have lost something that the new Transform needs."""
        if self._needs_counting:
            is_own_fit = not _prepare_settings(self._workspace).transform
            covers = {*self._division.train_days} <= {*self._fit.fit_days}
            if not (is_own_fit and covers and can_be_fitted_again(self._fit)):
                return None
        self._check_room(site, 0)
        decoding = Decoding(self._session, site, self._prepared, counts)
        parts = decoding.parts()
        fit, files = self._transform(site, parts, "decoded")
        days = [self._known.counted[day] for day in self._division.days]
        nulls = {name: sum(day.nulls[name] for day in days) for name in CRITEO.features}
        is_suited = decoding.suits(fit, self._given or site.drafts / TRANSFORM, nulls)
        return (parts, fit, files) if is_suited else None

    @property
    def _needs_counting(self) -> bool:
        """Whether the stored counts of the training days will not do for the new fit."""
        days = [self._known.counted[day] for day in self._division.train_days]
        lack_firsts = self._fit.rules.needs_first_rows and any(d.first_nulls is None for d in days)
        return not self._given and (bool(self._division.draw) or lack_firsts)

    def _transform(
        self, site: Worksite, parts: Sequence[Part], origin: str
    ) -> tuple[Description, dict[Path, Stamp]]:
        """Returns the given Transform, or fits a new one and returns it with its files."""
        if self._given:
            return self._fit, {}
        train_days, rules, folder = (
            self._division.train_days,
            self._fit.rules,
            site.drafts / TRANSFORM,
        )
        if self._needs_counting:
            counted, rare_rows = self._count(
                site, [p for p in parts if p.day in train_days], origin
            )
        else:
            days = [self._known.counted[day] for day in train_days]
            counted = [CountedRows.of(day, self._workspace.root) for day in days]
            rare_rows = Counter[str]()
        rows = sum(each.rows for each in counted)
        fits = column_fits(counted, rules, folder, site.scratch)
        calls = {fit.column: partial(tasks.fit_column, fit) for fit in fits}
        fitted = self._session.perform_by_column(site, "fit", rows, calls, f"fit {origin}")
        dense, vocabularies, files = fitted_columns(fitted, rules, folder)
        description = replace(
            self._fit,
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
        stamp = write_file(folder / FILE_NAME, [encode_readably(description)])
        return description, {**fitted.files, folder / FILE_NAME: stamp}

    def _count(
        self, site: Worksite, parts: Sequence[Part], origin: str
    ) -> tuple[list[CountedRows], Counter[str]]:
        """Counts the training rows. Also returns the rows that each column's counts leave out."""
        count = partial(
            refit_tasks.count_training_rows, with_firsts=self._fit.rules.needs_first_rows
        )
        firsts, steps = itertools.accumulate((part.rows for part in parts), initial=0), []
        for part, first in zip(parts, firsts, strict=False):
            key = digest("count", origin, first, part.rows)
            call = partial(count, part, self._division.draw, first, site.scratch / f"{key}.counts")
            steps.append(Step(key, Task(call, part.rows, part.rows)))
        counted, rare_rows = [], Counter[str]()
        for receipt in self._session.perform(site.ledger, "count", steps):
            found = PartCounts(**receipt.details)
            counted.append(
                CountedRows(found.rows, [*receipt.files], found.nulls, found.first_nulls)
            )
            rare_rows.update(found.rare_rows)
        return counted, rare_rows

    def _write(self, site: Worksite, parts: Sequence[Part], fit: Description) -> dict[Path, Stamp]:
        metadata = {
            "clickmill.format": str(PARQUET_FORMAT),
            "clickmill.transform": fit.fingerprint,
            "clickmill.synthetic": str(self._prepared.table.synthetic).lower(),
        }
        folder, steps = self._given or site.drafts / TRANSFORM, []
        for part, name in zip(parts, _file_names([part.day for part in parts]), strict=True):
            call = partial(refit_tasks.write_part, part, fit, folder, metadata, site.drafts / name)
            key = digest("write", name, fit.fingerprint, part.path.name)
            steps.append(Step(key, Task(call, part.rows, part.rows)))
        receipts = self._session.perform(site.ledger, "write", steps)
        return {path: stamp for receipt in receipts for path, stamp in receipt.files.items()}

    def _keep(self, site: Worksite, parts: list[tuple[str, int]], files: dict[Path, Stamp]) -> None:
        table, stored = self._prepared.table, self._workspace.layout.stored
        stamps = {
            n: s for r in self._workspace.manifest.results.values() for n, s in r.files.items()
        }
        # A day that was unpacked since it was prepared is cut into other parts.
        is_cut_alike = parts == [(d, f.rows) for d, f in zip(table.days, table.files, strict=True)]
        names = [stored(file.path) for file in table.files if is_cut_alike]
        details = {
            "fingerprint": read_description(self._given or site.drafts / TRANSFORM).fingerprint,
            "parts": parts,
            "originals": {name: (stamps[name].size, stamps[name].checksum) for name in names},
        }
        new = {f"{REFIT}/{p.relative_to(site.drafts)}": (p, stamp) for p, stamp in files.items()}
        shutil.rmtree(self._workspace.root / REFIT, ignore_errors=True)
        self._workspace.publish({REFIT: Draft(self.key, details, new=new)})

    def _rows_in(self, folder: Path, parts: Sequence[tuple[str, int]]) -> FittedRows:
        transform, days = self._given or folder / TRANSFORM, [day for day, _ in parts]
        fit = read_description(transform)
        firsts = itertools.accumulate((rows for _, rows in parts), initial=0)
        files = [
            RowFile(folder / name, name, first, rows, False)
            for name, first, (_, rows) in zip(_file_names(days), firsts, parts, strict=False)
        ]
        labels = [column for column in self._prepared.columns if column == LABEL_COLUMN]
        day_keys = {day: digest(self._prepared.day_keys[day], fit.fingerprint) for day in days}
        table = replace(self._prepared.table, files=files, days=days)
        return FittedRows(Prepared(table, fit, [*labels, *fit.columns], day_keys), transform)

    def _check_room(self, site: Worksite, scratch_bytes_per_row: int) -> None:
        rows = self._prepared.table.rows
        demands = {
            site.drafts: rows * PARQUET_BYTES_PER_ROW,
            site.scratch: rows
            * (scratch_bytes_per_row + self._needs_counting * PART_COUNTS_BYTES_PER_ROW),
        }
        remedy = "Make room, or fit on the training days with `clickmill prepare --fit-days`."
        if self._given:
            remedy = f"Make room, or run `clickmill prepare --transform {self._given}` first."
        demands = {folder: size - bytes_in(folder) for folder, size in demands.items()}
        check_disks("A second copy of the prepared rows", demands, remedy)


def _prepare_settings(workspace: Workspace) -> PrepareSettings:
    return PrepareSettings(**workspace.manifest.request.options.get("prepare", {}))


def _file_names(days: Sequence[str]) -> list[str]:
    """Returns a file name for each part, given the day of each."""
    return [
        part_file_name(day, number)
        for day, parts in itertools.groupby(days)
        for number, _ in enumerate(parts)
    ]
