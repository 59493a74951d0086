"""Keeps held-out rows out of the fit of the transform that `train` and `export` use.

`prepare` does not know how its rows will be split. If its transform was fitted on validation or
test rows, the same recipe is fitted again on the training rows alone, and the rows are prepared
again into a copy under .clickmill/. The workspace's crit_parquet/ and transform/ are only read.

A recipe with `fit_on_validation` is not fitted again. Nor is the transform of a model that --from
continues: if it differs from the workspace's, the copy is prepared with the model's transform.
In a workspace with --grow, that transform first grows on the training rows, and the copy holds only
the days whose prepared rows would differ.
With --segments, the copy and its transform also get the column with each row's cluster.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

from clickmill.jobs.holdout.refit_write import RefitWriter, WrittenPart, part_file_names
from clickmill.jobs.holdout.segments import with_segments
from clickmill.jobs.holdout.split import PreparedDayCounts, TrainValidationSplit, table_of_days
from clickmill.jobs.prepare.recipes import recipe_name
from clickmill.jobs.prepare.settings import DailySettings, PrepareSettings
from clickmill.jobs.session import Session
from clickmill.prepared.table import PreparedRows, table_files
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.documents import digest
from clickmill.transform.growing import columns_without_room, growing_columns
from clickmill.transform.metadata import TransformMetadata, read_metadata
from clickmill.transform.recipe import built_in_recipes, parse_recipe
from clickmill.transform.segments.stored import SavedClustering
from clickmill.units import format_names
from clickmill.workspace.details import Details
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import REFIT, TRANSFORM
from clickmill.workspace.store import StagedOutput, Workspace
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
_COPY_WRITTEN = "written"
"""The key under which the task journal records a complete copy."""


class RefitDetails(Details, frozen=True, kw_only=True):
    """The manifest's record of the copy that `train` keeps. The fields are a stored format."""

    fingerprint: str
    """The fingerprint of the transform that the copy was prepared with."""
    days: dict[str, str]
    """The cache key that each day had in crit_parquet/ when it was copied."""
    parts: list[WrittenPart]
    """The files of the copy. A day that has none is used as it is in crit_parquet/."""


@dataclass(frozen=True)
class FittedRows:
    """Prepared rows, and the folder of the transform that made them."""

    prepared: PreparedRows
    transform_folder: Path


def fits_on_validation(workspace: Workspace, fit: TransformMetadata) -> bool:
    """Returns whether the fit's recipe follows a benchmark that fits on its validation rows too."""
    settings = PrepareSettings(**workspace.manifest.request.options.get("prepare", {}))
    if settings.recipe_text and recipe_name(settings) == fit.recipe:
        text = settings.recipe_text
    else:
        text = built_in_recipes().get(fit.recipe, "")
    return parse_recipe(text, fit.recipe, fit.schema).fit_on_validation


def kept_copy_of_day(workspace: Workspace, prepared: PreparedRows, day: str) -> list[Path]:
    """Returns a day's files in the copy that `train` has kept, if it is intact and has any."""
    result = workspace.manifest.results.get(REFIT)
    if not result:
        return []
    details = RefitDetails.from_result(result)
    if details.days.get(day) != prepared.day_keys[day] or not workspace.is_intact(REFIT):
        return []
    days = [part.day for part in details.parts]
    names = zip(days, part_file_names(days), strict=True)
    return [workspace.root / REFIT / name for owner, name in names if owner == day]


class Refit:
    """Decides whether a split's rows must be prepared again, and prepares them if so.

    A job gets its rows from `provide_rows`. Once it has succeeded, it calls `keep` if later runs
    should reuse a new copy, and then `clear`.
    """

    def __init__(
        self,
        session: Session,
        prepared: PreparedRows,
        day_counts: PreparedDayCounts,
        split: TrainValidationSplit,
        model_transform: Path | None = None,
        segments: SavedClustering | None = None,
    ) -> None:
        """`model_transform` is the folder of a continued model's transform, if there is one.

        Without one, `segments` may be a clustering whose column the rows are to get.
        """
        self._segments = segments
        self._session = session
        self._workspace = session.workspace
        self._day_counts = day_counts
        self._split = split
        self._model_transform = model_transform
        self._prepared = replace(prepared, table=table_of_days(prepared.table, split.days))
        self._fit = read_metadata(model_transform) if model_transform else prepared.fit
        if segments:
            self._fit = with_segments(self._fit, segments)
        self._day_keys = {day: prepared.day_keys[day] for day in split.days}
        self._new_copy: StagedOutput | None = None

    @cached_property
    def seen_days(self) -> list[str]:
        """The held-out days that the workspace's transform, or the model's, was fitted on."""
        if not self._fit.has_learned:
            return []
        fit_days = self._day_counts.with_copies(self._fit.fit_days)
        return [day for day in self._split.held_out_days if day in fit_days]

    @cached_property
    def is_needed(self) -> bool:
        """Whether the rows in crit_parquet/ may not do as they are, or need a new transform."""
        if self.fits_again or self.grows:
            return True
        fingerprints = (self._prepared.fit_of(day).fingerprint for day in self._exact_days)
        return any(fingerprint != self._fit.fingerprint for fingerprint in fingerprints)

    @cached_property
    def grows(self) -> bool:
        """Whether the continued model's transform grows on the training rows."""
        return self._is_asked_to_grow and not self._obstacle_to_growing

    @property
    def _is_asked_to_grow(self) -> bool:
        if not self._model_transform or not growing_columns(self._fit.rules):
            return False
        return DailySettings.remembered(self._workspace.manifest).grow

    @property
    def _obstacle_to_growing(self) -> str | None:
        if columns_without_room(self._fit.rules):
            return 'its recipe has rare = "last"'
        if self._fit.schema != self._prepared.fit.schema:
            return "it was fitted with another schema"
        return None

    @property
    def _exact_days(self) -> list[str]:
        """The days whose rows must be exactly what the transform makes of the raw ones.

        With the workspace's own transform, the rows of an earlier generation are good to learn
        from. Held-out rows must be exact even then, so that their scores are those of `predict`.
        """
        if self._model_transform or self._segments or self.fits_again:
            return self._split.days
        return [day for day in self._split.days if day in self._split.held_out_days]

    @cached_property
    def fits_again(self) -> bool:
        """Whether the workspace's recipe is fitted again, on the training rows."""
        if self._model_transform:
            return False
        return bool(self.seen_days) and not fits_on_validation(self._workspace, self._fit)

    @cached_property
    def key(self) -> str:
        """A digest of everything that the copy depends on."""
        if self.grows:
            training_rows = self._split.train_days, self._split.random_split
            return digest(FORMAT, self._day_keys, "grow", self._fit, *training_rows)
        if not self.fits_again:
            exact_days = [self._exact_days] if self._prepared.earlier_generations else []
            return digest(FORMAT, self._day_keys, self._fit.fingerprint, *exact_days)
        segments = [self._segments.key] if self._segments else []
        recipe = self._fit.recipe, self._fit.rules, *segments
        return digest(
            FORMAT, self._day_keys, recipe, self._split.train_days, self._split.random_split
        )

    def provide_rows(self, job: str) -> FittedRows:
        """Returns the rows of the split's days, from crit_parquet/ or from a copy.

        A new copy stays in a work directory of the job until `keep` or `clear`.
        """
        self._log_decision()
        root = self._workspace.root
        if not self.is_needed:
            return FittedRows(self._prepared, self._model_transform or root / TRANSFORM)
        if kept := self._find_kept_copy():
            return self._open_copy(root / REFIT, kept.parts)
        return self._write_copy(job)

    def keep(self) -> None:
        """Commits a new copy, which replaces the one that was kept before."""
        if self._new_copy:
            shutil.rmtree(self._workspace.root / REFIT, ignore_errors=True)
            self._workspace.commit({REFIT: self._new_copy})

    def clear(self, job: str) -> None:
        """Empties the refit's work directory, which deletes a new copy unless it was kept."""
        self._work_directory(job).clear()

    def _log_decision(self) -> None:
        progress = self._session.progress
        if self._is_asked_to_grow and self._obstacle_to_growing:
            progress.warn(f"The model's transform cannot grow, since {self._obstacle_to_growing}.")
        if self.grows:
            progress.info("The model's transform grows by the new values of the training rows.")
        elif self._model_transform:
            if self.is_needed:
                progress.info(
                    "The rows were prepared by another fit, so the model's own transform is "
                    "applied."
                )
        elif self.fits_again:
            progress.info(
                f"{TRANSFORM}/ was fitted on held-out rows too ({format_names(self.seen_days)}), "
                "so its recipe is fitted on the training rows alone."
            )
        elif self.seen_days:
            progress.info(
                f"As its benchmark does, the recipe {self._fit.recipe} keeps "
                f"{format_names(self.seen_days)} in its fit."
            )

    def _find_kept_copy(self) -> RefitDetails | None:
        """Returns the details of the kept copy, if it is intact and holds the right rows."""
        result = self._workspace.manifest.results.get(REFIT)
        if not result:
            return None
        details = RefitDetails.from_result(result)
        # If the continued model was trained on this copy, the copy's key comes from the recipe and
        # the split, and so differs from `self.key`. It still holds the right rows.
        is_models_copy = (
            self._model_transform is not None
            and not self.grows
            and {part.day for part in details.parts} == self._day_keys.keys()
            and details.fingerprint == self._fit.fingerprint
            and details.days == self._day_keys
        )
        key = result.key if is_models_copy else self.key
        return details if self._workspace.current_result(REFIT, key) else None

    def _write_copy(self, job: str) -> FittedRows:
        """Stages a copy, unless an interrupted run has completed it, and opens it."""
        work_dir = self._resume_work_directory(job)
        written = work_dir.journal.finished_results([_COPY_WRITTEN]).get(_COPY_WRITTEN)
        if not written:
            writer = RefitWriter(
                self._session,
                work_dir,
                self._prepared,
                self._day_counts,
                self._split,
                self._model_transform,
                self._segments,
                self._exact_days,
                fits_again=self.fits_again,
                grows=self.grows,
            )
            parts, files = writer.run()
            written = TaskResult(files, parts)
            work_dir.journal.record(_COPY_WRITTEN, written)
        work_dir.clear_scratch()

        parts = msgspec.convert(written.details, list[WrittenPart])
        rows = self._open_copy(work_dir.staging_dir, parts)
        details = RefitDetails(
            fingerprint=rows.prepared.fit.fingerprint, days=self._day_keys, parts=parts
        )
        new_files = {
            f"{REFIT}/{path.relative_to(work_dir.staging_dir)}": (path, fingerprint)
            for path, fingerprint in written.files.items()
        }
        self._new_copy = StagedOutput(self.key, details.to_dict(), new_files=new_files)
        return rows

    def _work_directory(self, job: str) -> WorkDirectory:
        return self._session.work_directory(f"{job}-refit")

    def _resume_work_directory(self, job: str) -> WorkDirectory:
        """Returns the work directory, after emptying it if its work was begun for other rows."""
        work_dir = self._work_directory(job)
        if not work_dir.journal.recorded_result(self.key):
            work_dir.clear()
            work_dir = self._work_directory(job)  # The old object still has the journal in memory.
            work_dir.journal.record(self.key, TaskResult())
        return work_dir

    def _open_copy(self, folder: Path, parts: Sequence[WrittenPart]) -> FittedRows:
        """Returns the split's days, from the copy if it has them and otherwise as they are."""
        transform_folder = folder / TRANSFORM
        if self._model_transform and not self.grows:
            transform_folder = self._model_transform
        fit = read_metadata(transform_folder)
        days = [part.day for part in parts]
        rows_by_path = {
            folder / name: part.rows
            for name, part in zip(part_file_names(days), parts, strict=True)
        }
        other_days = [day for day in self._split.days if day not in days]
        others = table_of_days(self._prepared.table, other_days)
        files = [*table_files(folder, rows_by_path, fit.schema), *others.files]
        table = replace(others, files=files, file_days=[*days, *others.file_days])
        table = table_of_days(table, self._split.days)
        with open_parquet(files[0].path) as file:
            columns = fit.file_columns(file.schema_arrow)
        day_keys = {day: digest(key, fit.fingerprint) for day, key in self._day_keys.items()}
        earlier = {
            day: fingerprint
            for day, fingerprint in self._prepared.earlier_generations.items()
            if day in other_days and day not in self._exact_days
        }
        return FittedRows(PreparedRows(table, fit, columns, day_keys, earlier), transform_folder)
