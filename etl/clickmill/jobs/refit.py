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

from clickmill.clustering.parquet import RowFile
from clickmill.jobs.division import Division, PreparedDays, table_of_days
from clickmill.jobs.options import PrepareSettings
from clickmill.jobs.prepared import DAY_RESULT
from clickmill.jobs.recipes import recipe_name
from clickmill.jobs.refit_writing import RefitWriter, file_names
from clickmill.jobs.session import Session
from clickmill.jobs.table import Prepared
from clickmill.schema import LABEL_COLUMN
from clickmill.storage.documents import digest
from clickmill.storage.files import Stamp
from clickmill.transform.description import Description, read_description
from clickmill.transform.recipe import built_in_recipes, parse_recipe
from clickmill.units import format_names
from clickmill.workspace.layout import STATE, TRANSFORM
from clickmill.workspace.ledger import Receipt
from clickmill.workspace.manifest import Result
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
    settings = PrepareSettings(**workspace.manifest.request.options.get("prepare", {}))
    is_own = settings.recipe_text and recipe_name(settings) == fit.recipe
    text = settings.recipe_text if is_own else built_in_recipes().get(fit.recipe, "")
    return parse_recipe(text, fit.recipe).fit_on_validation


def kept_copy(workspace: Workspace, path: Path, fingerprint: str) -> Path | None:
    """Returns the kept copy of a file in crit_parquet/, if that Transform prepared the copy."""
    results, name = workspace.manifest.results, workspace.layout.stored(path)
    kept = results.get(REFIT)
    if not kept or kept.details["fingerprint"] != fingerprint or not kept.details["is_cut_alike"]:
        return None
    for day, key in kept.details["days"].items():
        original = results.get(DAY_RESULT + day)
        if original and original.key == key and name in original.files:
            copy = f"{REFIT}/{path.name}"
            stamps = {name: original.files[name], copy: kept.files[copy]}
            return workspace.root / copy if len(workspace.intact(stamps)) == len(stamps) else None
    return None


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
        self._day_keys = {day: prepared.day_keys[day] for day in division.days}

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
        if kept := self._find_kept():
            return self._rows_in(root / REFIT, kept.details["parts"])
        if keep and REFIT in self._workspace.manifest.results:  # This frees its room first.
            self._workspace.publish({REFIT: None})
        site = self._worksite(job)
        plan = self._prepared, self._known, self._division, self._given
        parts, files = RefitWriter(self._session, site, *plan).run()
        if not keep:
            site.clear_scratch()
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

    def _find_kept(self) -> Result | None:
        """Returns the kept copy, if it is whole and holds the rows that are wanted."""
        kept = self._workspace.manifest.results.get(REFIT)
        if not kept:
            return None
        # The copy may be the very one that the continued model was trained on.
        holds = kept.details["fingerprint"], kept.details["days"]
        is_models = self._given and holds == (self._fit.fingerprint, self._day_keys)
        return self._workspace.current(REFIT, kept.key if is_models else self.key)

    def _keep(self, site: Worksite, parts: list[tuple[str, int]], files: dict[Path, Stamp]) -> None:
        table = self._prepared.table
        details = {
            "fingerprint": read_description(self._given or site.drafts / TRANSFORM).fingerprint,
            "days": self._day_keys,
            "parts": parts,
            # A day that was unpacked since it was prepared is cut into other parts.
            "is_cut_alike": parts == [*zip(table.days, (f.rows for f in table.files), strict=True)],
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
            for name, first, (_, rows) in zip(file_names(days), firsts, parts, strict=False)
        ]
        labels = [column for column in self._prepared.columns if column == LABEL_COLUMN]
        day_keys = {day: digest(self._prepared.day_keys[day], fit.fingerprint) for day in days}
        table = replace(self._prepared.table, files=files, days=days)
        return FittedRows(Prepared(table, fit, [*labels, *fit.columns], day_keys), transform)
