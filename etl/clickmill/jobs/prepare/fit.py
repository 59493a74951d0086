"""Provides the Transform that `prepare` applies: the one in place, a new fit, or a given one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from clickmill.errors import UsageError, WorkspaceError
from clickmill.jobs.prepare.engines.nvtabular.engine import Nvtabular, checked_scale
from clickmill.jobs.prepare.engines.nvtabular.exchange import categories_file
from clickmill.jobs.prepare.engines.nvtabular.tasks import renumber
from clickmill.jobs.prepare.options import NATIVE
from clickmill.jobs.prepare.recipes import recipe_name, rules_of
from clickmill.jobs.prepare.settings import PrepareSettings
from clickmill.jobs.prepare.tasks import fit_column
from clickmill.jobs.scan.count import count_files
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.sources.discovery.names import select_days
from clickmill.storage.documents import digest
from clickmill.storage.files import FileFingerprint, copy_file
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.metadata import (
    FILE_NAME,
    FORMAT,
    TransformMetadata,
    check_files,
    check_schema,
    read_metadata,
)
from clickmill.transform.recipe import ALL_BUT_LAST, ALL_DAYS, DEFAULT
from clickmill.transform.rules import Rules
from clickmill.transform.vocabulary import Vocabulary, vocabulary_files
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

KEY_VERSION = 1
"""Of what a fit computes. A Transform in an older format need not be fitted again."""


@dataclass(frozen=True)
class Fit:
    description: TransformMetadata
    folder: Path
    """Where its files are until it is published."""
    draft: StagedOutput | None
    """None if it is in place already."""


@dataclass(frozen=True)
class CountedRows:
    """Consecutive rows of a fit, such as a day, and the files that hold their counts."""

    rows: int
    files: list[Path]
    nulls: dict[str, int]
    first_nulls: dict[str, int]
    """The first row that misses each column, where the counts keep first rows."""

    @classmethod
    def of(cls, day: CountedDay, root: Path) -> "CountedRows":
        return cls(day.rows, [root / name for name in day.files], day.nulls, day.first_nulls or {})


class Fitter:
    def __init__(
        self, session: Session, settings: PrepareSettings, sources: Sequence[DayState]
    ) -> None:
        self._session, self._settings = session, settings
        self._workspace = session.workspace
        self.sources = [] if settings.transform else _fit_sources(settings.fit_days, sources)
        self._given: TransformMetadata | None = None
        self._schema = session.workspace.manifest.schema
        self._rules = rules_of(settings, self._schema)
        if settings.transform:
            self._given_folder = session.layout.root / settings.transform
            # A remembered Transform is read again only to repair the workspace's copy.
            if "transform" in session.options.given or not self._workspace.current_result(
                TRANSFORM, self._key
            ):
                self._given = read_metadata(self._given_folder)
                check_schema(self._given_folder, self._given, self._schema)
        elif self._rules.needs_first_rows and not self._workspace.current_result(
            TRANSFORM, self._key
        ):
            for source in self.sources:
                if not source.known or source.known.first_nulls is None:
                    source.needs_counting = True
                source.needs_firsts = True

    @property
    def _key(self) -> str:
        settings = self._settings
        if settings.transform:
            return digest(KEY_VERSION, settings.transform)
        days = [(source.day.name, source.known and source.known.key) for source in self.sources]
        engine = [] if settings.engine == NATIVE else [settings.engine]
        recipe = [] if settings.recipe == DEFAULT else [recipe_name(settings), self._rules]
        return digest(KEY_VERSION, settings.min_count, settings.max_vocab, days, *engine, *recipe)

    @property
    def expected_fingerprint(self) -> str | None:
        """None where a new fit is due."""
        if self._given:
            return self._given.fingerprint
        result = self._workspace.manifest.results.get(TRANSFORM)
        return result.details["fingerprint"] if result and result.key == self._key else None

    @property
    def is_fixed(self) -> bool:
        """Whether the Transform can be provided before any more days are counted."""
        if any(source.needs_counting for source in self.sources):
            return False
        return bool(self._given or self._workspace.current_result(TRANSFORM, self._key))

    def provide(self, work_dir: WorkDirectory, engine: Nvtabular | None) -> Fit:
        in_place = self._session.layout.root / TRANSFORM
        if self._workspace.current_result(TRANSFORM, self._key):
            description = read_metadata(in_place)
            if self._given in (None, description):
                return Fit(description, in_place, None)
        folder, is_users = work_dir.staging_dir / self._key, self._is_users(in_place)
        if is_users and not (self._given and self._given_folder.resolve() == in_place.resolve()):
            raise WorkspaceError(
                f"{in_place} was not fitted here, and clickmill does not write over it.\n"
                "Move it away, or apply it with --transform."
            )
        if self._given:
            description, files = self._given, self._copy(self._given, folder)
        else:
            description, files = self._fit(work_dir, folder, engine)
        new = {
            f"{TRANSFORM}/{name}": (folder / name, file_fingerprint)
            for name, file_fingerprint in files.items()
        }
        new |= work_dir.stage_document(f"{TRANSFORM}/{FILE_NAME}", description)
        self._workspace.start_flushing(path for path, _ in new.values())
        details = {"fingerprint": description.fingerprint, "is_users": is_users}
        details["recipe"] = description.recipe
        return Fit(description, folder, StagedOutput(self._key, details, new_files=new))

    def _is_users(self, in_place: Path) -> bool:
        result = self._workspace.manifest.results.get(TRANSFORM)
        return (in_place / FILE_NAME).exists() and (not result or result.details["is_users"])

    def _copy(self, description: TransformMetadata, folder: Path) -> dict[str, FileFingerprint]:
        check_files(self._given_folder, description, list(description.files))
        return {
            name: copy_file(self._given_folder / name, folder / name) for name in description.files
        }

    def _fit(
        self, work_dir: WorkDirectory, folder: Path, engine: Nvtabular | None
    ) -> tuple[TransformMetadata, dict[str, FileFingerprint]]:
        days, settings = [source.counted for source in self.sources], self._settings
        rows = sum(day.rows for day in days)
        moments, categories = (
            engine.fit(self.sources, settings.min_count, self._key) if engine else (None, None)
        )
        calls = {}
        count_files(self._session, self.sources)  # This refuses days whose counts are lost.
        counted = [CountedRows.of(day, self._session.layout.root) for day in days]
        for fit in column_fits(counted, self._rules, folder, work_dir.scratch):
            calls[fit.column] = partial(fit_column, fit)
            if categories and fit.categorical:
                theirs = categories_file(categories, fit.column)
                calls[fit.column] = partial(renumber, theirs, fit, rows)
        fitted = self._session.perform_by_column(
            work_dir, "fit", rows, calls, digest(self._key, FORMAT)
        )
        dense, vocabularies, files = fitted_columns(fitted, self._rules, folder)
        if moments:
            dense = {name: checked_scale(name, moments, exact) for name, exact in dense.items()}
        description = TransformMetadata(
            format=FORMAT,
            recipe=recipe_name(settings),
            min_count=settings.min_count,
            max_vocab=settings.max_vocab or None,
            fit_days=[day.name for day in days],
            rows=rows,
            synthetic=days[0].synthetic,
            dense=dense,
            categorical=vocabularies,
            files=files,
            rules=self._rules,
            custom_schema=self._workspace.manifest.custom_schema,
        )
        return description, files


def column_fits(
    counted: Sequence[CountedRows], rules: Rules, folder: Path, scratch: Path
) -> Iterator[ColumnFit]:
    """Yields the fit of each column to these rows. Its vocabulary is written to `folder`."""
    firsts = itertools.accumulate((each.rows for each in counted), initial=0)
    placed = list(zip(counted, firsts, strict=False))
    counts = [file for each in counted for file in each.files]
    starts = [start for each, start in placed for _ in each.files]
    hashed = [name for name in rules.categorical if name not in rules.dense]
    for column in *hashed, *rules.dense:  # The longest come first.
        first_nulls = (
            start + each.first_nulls[column] for each, start in placed if column in each.first_nulls
        )
        yield ColumnFit(
            column,
            rules.dense.get(column),
            rules.categorical.get(column),
            counts,
            starts,
            sum(each.nulls[column] for each in counted),
            next(first_nulls, None),
            folder,
            scratch,
        )


def fitted_columns(
    fitted: TaskResult, rules: Rules, folder: Path
) -> tuple[dict[str, Any], dict[str, Vocabulary], dict[str, FileFingerprint]]:
    """Returns what the dense steps learned, the vocabularies, and the vocabularies' files."""
    columns = rules.with_vocabulary
    names = [name for column in columns for name in vocabulary_files(column)]
    return (
        {name: fitted.details[name]["learned"] for name in rules.dense},
        {name: Vocabulary(**fitted.details[name]["vocabulary"]) for name in columns},
        {name: fitted.files[folder / name] for name in names},
    )


def _fit_sources(selection: str, sources: Sequence[DayState]) -> list[DayState]:
    eligible = [source for source in sources if source.labelled] or list(sources)
    if selection == ALL_DAYS:
        return eligible
    if selection == ALL_BUT_LAST:
        return eligible[:-1] or eligible
    by_name = {source.day.name: source for source in sources}
    chosen = [by_name[name] for name in select_days(selection, list(by_name))]
    for source in chosen:
        if source.labelled != eligible[0].labelled:
            raise UsageError(
                f"--fit-days names {source.day.name}, which has no labels. Where other days have "
                "them, such a day stays out of the fit.\nLeave it out of --fit-days."
            )
    return chosen
