"""Gives `train` and `export` their rows under a Transform that never saw the held-out rows.

`prepare` does not know how its rows will be divided. If its Transform was fitted on validation or
test rows, the same recipe is fitted again on the training rows alone, and the rows are prepared
again into a copy under .clickmill/. The workspace's crit_parquet/ and transform/ are only read.
"""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from clickmill.jobs.holdout.refit_write import REFIT, RefitWriter, file_names
from clickmill.jobs.holdout.split import Division, PreparedDays, table_of_days
from clickmill.jobs.prepare.recipes import recipe_name
from clickmill.jobs.prepare.settings import PrepareSettings
from clickmill.jobs.session import Session
from clickmill.prepared.table import Prepared, RowFile
from clickmill.storage.documents import digest
from clickmill.transform.metadata import TransformMetadata, read_metadata
from clickmill.transform.recipe import built_in_recipes, parse_recipe
from clickmill.units import format_names
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import Result
from clickmill.workspace.store import StagedOutput, Workspace
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
_WRITTEN = "written"
"""The step in the ledger that stands for a whole copy."""


@dataclass(frozen=True)
class FittedRows:
    """Prepared rows, and the folder of the Transform that made them."""

    prepared: Prepared
    transform: Path


def fits_on_validation(workspace: Workspace, fit: TransformMetadata) -> bool:
    """Returns whether the fit's recipe is of a benchmark that fits on its validation rows too."""
    settings = PrepareSettings(**workspace.manifest.request.options.get("prepare", {}))
    is_own = settings.recipe_text and recipe_name(settings) == fit.recipe
    text = settings.recipe_text if is_own else built_in_recipes().get(fit.recipe, "")
    return parse_recipe(text, fit.recipe, fit.schema).fit_on_validation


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
        self._fit = read_metadata(given) if given else prepared.fit
        self._day_keys = {day: prepared.day_keys[day] for day in division.days}
        self._new_copy: StagedOutput | None = None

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
        division, days = self._division, self._day_keys
        if self._given:
            return digest(FORMAT, days, self._fit.fingerprint)
        recipe = self._fit.recipe, self._fit.rules
        return digest(FORMAT, days, recipe, division.train_days, division.draw)

    def provide(self, job: str) -> FittedRows:
        """Returns the division's days. A new copy stays among the job's drafts until `clear`."""
        root, say = self._workspace.root, self._session.progress.info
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
        if kept := self._find_kept():
            return self._rows_in(root / REFIT, kept.details["parts"])
        work_dir = self._work_directory(job)
        written = work_dir.journal.finished_results([_WRITTEN]).get(_WRITTEN)
        if not written:
            plan = self._prepared, self._known, self._division, self._given
            parts, files = RefitWriter(self._session, work_dir, *plan).run()
            written = TaskResult(files, parts)
            work_dir.journal.record(_WRITTEN, written)
        work_dir.clear_scratch()
        rows = self._rows_in(work_dir.staging_dir, written.details)
        fingerprint = rows.prepared.fit.fingerprint
        details = {"fingerprint": fingerprint, "days": self._day_keys, "parts": written.details}
        new = {
            f"{REFIT}/{p.relative_to(work_dir.staging_dir)}": (p, s)
            for p, s in written.files.items()
        }
        self._new_copy = StagedOutput(self.key, details, new_files=new)
        return rows

    def keep(self) -> None:
        """Puts a new copy in the place of the kept one. Call this once the job has succeeded."""
        if self._new_copy:
            shutil.rmtree(self._workspace.root / REFIT, ignore_errors=True)
            self._workspace.commit({REFIT: self._new_copy})

    def clear(self, job: str) -> None:
        self._session.work_directory(f"{job}-refit").clear()

    def _work_directory(self, job: str) -> WorkDirectory:
        """Returns the job's unfinished work, without any that was begun for other rows."""
        work_dir = self._session.work_directory(f"{job}-refit")
        if not work_dir.journal.recorded_result(self.key):
            work_dir.clear()
            work_dir = self._session.work_directory(f"{job}-refit")
            work_dir.journal.record(self.key, TaskResult())
        return work_dir

    def _find_kept(self) -> Result | None:
        """Returns the kept copy, if it is whole and holds the rows that are wanted."""
        kept = self._workspace.manifest.results.get(REFIT)
        if not kept:
            return None
        # The copy may be the very one that the continued model was trained on.
        holds = kept.details["fingerprint"], kept.details["days"]
        is_models = self._given and holds == (self._fit.fingerprint, self._day_keys)
        return self._workspace.current_result(REFIT, kept.key if is_models else self.key)

    def _rows_in(self, folder: Path, parts: Sequence[tuple[str, int]]) -> FittedRows:
        transform, days = self._given or folder / TRANSFORM, [day for day, _ in parts]
        fit = read_metadata(transform)
        firsts = itertools.accumulate((rows for _, rows in parts), initial=0)
        files = [
            RowFile(folder / name, name, first, rows, False, fit.schema)
            for name, first, (_, rows) in zip(file_names(days), firsts, parts, strict=False)
        ]
        labels = [column for column in self._prepared.columns if column == fit.schema.label_column]
        day_keys = {day: digest(self._prepared.day_keys[day], fit.fingerprint) for day in days}
        table = replace(self._prepared.table, files=files, days=days)
        return FittedRows(Prepared(table, fit, [*labels, *fit.columns], day_keys), transform)
