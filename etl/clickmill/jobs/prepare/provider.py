"""Provides the transform that `prepare` applies.

The *base* is the workspace's own transform, a given one, or a new fit. With --grow, a base that is
not a new fit then grows on the days that have no prepared rows yet.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from clickmill.errors import UsageError, WorkspaceError
from clickmill.jobs.prepare.cache_keys import transform_key
from clickmill.jobs.prepare.engines.base import Engine
from clickmill.jobs.prepare.fit import CountedRows, fit_transform
from clickmill.jobs.prepare.fit_days import day_keys, day_keys_before_retiring, select_fit_days
from clickmill.jobs.prepare.grow import grow_transform
from clickmill.jobs.prepare.options import NATIVE, PrepareOptions
from clickmill.jobs.prepare.outputs import ParquetOutputs
from clickmill.jobs.prepare.recipes import recipe_rules
from clickmill.jobs.prepare.settings import PrepareSettings, daily_settings
from clickmill.jobs.scan.count import counts_files_of
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.storage.documents import digest
from clickmill.storage.files import FileFingerprint, copy_file
from clickmill.transform.growing import columns_without_room
from clickmill.transform.metadata import (
    FILE_NAME,
    TransformMetadata,
    check_files,
    check_schema,
    read_metadata,
)
from clickmill.transform.recipe import ALL_DAYS
from clickmill.transform.rules import Rules
from clickmill.units import format_names
from clickmill.workspace.details import TransformDetails
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.store import StagedOutput


@dataclass(frozen=True)
class ReadyTransform:
    """A transform whose files are all on disk, so that workers can apply it."""

    metadata: TransformMetadata
    folder: Path
    """The folder that holds its vocabularies until the commit."""
    staged_output: StagedOutput | None
    """The output that will replace transform/, or None if this transform is already there."""
    generations: Sequence[str]
    """The fingerprints with which a day may have been prepared, and then stays as it is."""
    new_values: int = 0
    """The number of values that growing has just given ids."""


class TransformProvider:
    """Decides whether the workspace's transform is kept, replaced by a given one, or fitted."""

    def __init__(
        self,
        session: Session[PrepareOptions],
        settings: PrepareSettings,
        outputs: ParquetOutputs,
        engine_type: type[Engine],
    ) -> None:
        """Checks a given transform, or marks the days whose counts are not enough for the fit."""
        manifest = session.workspace.manifest
        self.settings = settings
        self.grows = daily_settings(session).grow
        self.fit_days: list[DayState] = []
        """The days that a new fit would use, which are none for a given transform."""
        if not settings.transform:
            self.fit_days = select_fit_days(settings.fit_days, outputs.states, manifest)
        self._session = session
        self._workspace = session.workspace
        self._outputs = outputs
        self._engine_tags = engine_type.cache_key_tags
        self._rules = recipe_rules(settings, manifest.schema)
        self._folder = session.layout.root / TRANSFORM
        self._given_folder = session.layout.root / settings.transform
        self._result = manifest.results.get(TRANSFORM)
        self._details = TransformDetails.from_result(self._result) if self._result else None
        self._own = read_metadata(self._folder) if self._workspace.is_intact(TRANSFORM) else None
        self._given: TransformMetadata | None = None
        self._provided: ReadyTransform | None = None
        # A remembered --transform is read again only to repair the workspace's copy.
        if settings.transform and ("transform" in session.options.given or not self._base):
            self._given = read_metadata(self._given_folder)
            check_schema(self._given_folder, self._given, manifest.schema)
        self._check()
        base = self._base
        if base is None:
            _request_first_rows(self._rules, self.fit_days)
        else:
            _request_first_rows(base.rules, self._days_to_grow_on(base))

    @property
    def known_generations(self) -> Sequence[str] | None:
        """Returns `ReadyTransform.generations` before any growth, or None if a fit is to come."""
        if base := self._base:
            return self._generations(base)
        if self._details and self._has_key_of_new_fit() and not self._session.options.refit:
            return [self._details.fingerprint]  # It is damaged, and the fit will restore it.
        return None

    @property
    def is_fixed(self) -> bool:
        """Returns whether the transform can be provided before any more days are counted."""
        if self.grows:
            return False
        if not self._has_grown and any(state.needs_counting for state in self.fit_days):
            return False
        return self._base is not None

    def provide(self, engine: Engine) -> ReadyTransform:
        """Returns the transform. The first call stages a new one, unless transform/ is current.

        The days to fit or grow on must have been counted.
        """
        if self._provided is None:
            self._provided = self._provide(engine)
        return self._provided

    def record_selection(self) -> None:
        """Records another way to write the fit's --fit-days, which must not pass for a change."""
        result = self._workspace.manifest.results[TRANSFORM]
        details = TransformDetails.from_result(result)
        if details.selection not in (None, self._selection):
            result.details = msgspec.structs.replace(details, selection=self._selection).to_dict()

    @property
    def _selection(self) -> str:
        return "" if self.settings.transform else self.settings.fit_days

    @property
    def _has_grown(self) -> bool:
        return self._details is not None and self._details.has_grown

    @property
    def _base(self) -> TransformMetadata | None:
        """Returns the transform to start from, or None if there has to be a new fit.

        Counting the days may show that a fit is not needed after all.
        """
        return self._own if self._keeps_own() else self._given

    def _keeps_own(self) -> bool:
        """Returns whether transform/ is intact, and is the base."""
        own = self._own
        if own is None or own.schema != self._workspace.manifest.schema:
            return False
        if self.settings.transform:
            if not self._has_key_of_new_fit():
                return False
            if self._given is None or self._given == own:
                return True
            return self.grows and self._has_grown and self._given.fingerprint in own.lineage
        if self._session.options.refit:
            return self._has_key_of_new_fit() and not self._has_grown
        if (self.grows or self._has_grown) and self._has_same_options(own):
            return True
        return self._has_key_of_new_fit() or self._has_only_lost_days()

    def _key(self) -> str:
        days = day_keys(self.fit_days)
        return transform_key(self.settings, self._rules, days, self._engine_tags)

    def _has_key_of_new_fit(self) -> bool:
        """Returns whether transform/ is, or has grown from, what a new fit or copy would give."""
        return self._result is not None and self._result.key == self._key()

    def _has_only_lost_days(self) -> bool:
        """Returns whether transform/ would be current if no day had been retired since its fit."""
        if self._result is None or self.settings.transform:
            return False
        manifest = self._workspace.manifest
        days = day_keys_before_retiring(self.settings.fit_days, self._outputs.states, manifest)
        if days is None:
            return False
        return self._result.key == transform_key(
            self.settings, self._rules, days, self._engine_tags
        )

    def _has_same_options(self, own: TransformMetadata) -> bool:
        """Returns whether transform/ was fitted as the options ask, on whichever days."""
        assert self._details
        selection = self._details.selection
        if selection is None:  # The record is older than --grow.
            is_given = "fit_days" in self._session.options.given
            selection = ALL_DAYS if is_given else self._selection
        return (
            selection == self._selection
            and self.settings.engine == NATIVE
            and own.rules == self._rules
        )

    def _generations(self, base: TransformMetadata) -> Sequence[str]:
        """A given transform that is not to grow is applied to every day, exactly as it is."""
        return base.lineage if self.grows or base is self._own else [base.fingerprint]

    def _days_to_grow_on(self, base: TransformMetadata) -> list[DayState]:
        """Returns the new and the edited days. Days without labels stay out, as in a fit."""
        if not self.grows:
            return []
        states = select_fit_days(ALL_DAYS, self._outputs.states, self._workspace.manifest)
        return [state for state in states if not self._outputs.generation_of(state, base.lineage)]

    def _check(self) -> None:
        """Raises an error if the transform cannot be provided as the options ask."""
        base = self._base
        if self.grows and self.settings.engine != NATIVE:
            raise UsageError(
                f"--grow needs --engine {NATIVE}, since {self.settings.engine} numbers all values "
                f"anew in each fit.\nAdd --engine {NATIVE}, or --no-grow."
            )
        if self.grows and (names := columns_without_room(base.rules if base else self._rules)):
            raise UsageError(
                f'--grow cannot add ids to {format_names(names)}: the recipe has rare = "last", so '
                "the next id stands for rare values.\nUse a recipe that puts rare below first_id, "
                "or add --no-grow."
            )
        if self._result and self._own is None and not self._can_be_replaced():
            raise WorkspaceError(
                f"{self._folder} is missing or damaged, and a new fit would give other ids.\n"
                "Restore it from a backup, or add --refit to fit on the workspace's days and write "
                "all of them again."
            )
        if base is None and not self.fit_days:
            raise UsageError(
                f"A new fit is needed, and --fit-days {self.settings.fit_days} names only retired "
                "days.\nName other days, or use --fit-days all."
            )

    def _can_be_replaced(self) -> bool:
        """Returns whether a damaged transform/ may give way to a new one."""
        options = self._session.options
        if options.refit or options.transform:
            return True
        if self._has_grown or self._has_only_lost_days():
            return False
        return not self.grows or self._has_key_of_new_fit()

    def _provide(self, engine: Engine) -> ReadyTransform:
        base = self._base
        new_days = self._days_to_grow_on(base) if base else []
        if base and base is self._own:
            if not new_days:
                return ReadyTransform(base, self._folder, None, base.lineage)
            if self._is_users_transform():
                raise WorkspaceError(
                    f"Will not grow {self._folder}: it was not fitted here.\n"
                    "Move it away, and name its new place with --transform."
                )
            assert self._result
            assert self._details
            return self._grow(engine, base, self._folder, new_days, self._result.key, self._details)

        is_users = self._is_users_transform()
        if is_users and (new_days or not self._is_given_in_place()):
            raise WorkspaceError(
                f"Will not overwrite {self._folder}: it was not fitted here.\n"
                "Move it away, or apply it with --transform."
            )
        self._warn_if_ids_change(base)
        key = self._key()
        folder = engine.work_dir.staging_dir / key
        fitted_keys = {state.day.name: state.counted.key for state in self.fit_days}
        details = TransformDetails(fingerprint="", is_users=is_users, day_keys=fitted_keys)
        if base is None:
            metadata, files = fit_transform(
                engine, self.fit_days, self.settings, self._rules, folder, key
            )
            return self._stage(engine, metadata, folder, files, key, details)
        check_files(self._given_folder, base, list(base.files))
        if new_days:
            return self._grow(engine, base, self._given_folder, new_days, key, details)
        files = {name: copy_file(self._given_folder / name, folder / name) for name in base.files}
        return self._stage(engine, base, folder, files, key, details)

    def _grow(
        self,
        engine: Engine,
        base: TransformMetadata,
        base_folder: Path,
        states: Sequence[DayState],
        key: str,
        details: TransformDetails,
    ) -> ReadyTransform:
        """Stages the base after it has grown on these days. It keeps the base's cache key."""
        session = self._session
        counts_files_of(session, states)  # This raises an error if the counts are lost for good.
        counted = [CountedRows.from_day(state.counted, session.layout.root) for state in states]
        names = [state.day.name for state in states]
        growth_key = digest("grow", base, day_keys(states))
        folder = engine.work_dir.staging_dir / growth_key
        metadata, files = grow_transform(
            session, engine.work_dir, base, base_folder, counted, names, folder, growth_key
        )
        details = msgspec.structs.replace(details, has_grown=True)
        new_values = metadata.value_count - base.value_count
        return self._stage(engine, metadata, folder, files, key, details, new_values)

    def _stage(
        self,
        engine: Engine,
        metadata: TransformMetadata,
        folder: Path,
        files: dict[str, FileFingerprint],
        key: str,
        details: TransformDetails,
        new_values: int = 0,
    ) -> ReadyTransform:
        """Adds transform.json to the files in `folder`, and returns them ready for the commit."""
        new_files = {f"{TRANSFORM}/{name}": (folder / name, files[name]) for name in files}
        new_files |= engine.work_dir.stage_document(f"{TRANSFORM}/{FILE_NAME}", metadata)
        self._workspace.start_flushing(path for path, _ in new_files.values())
        details = msgspec.structs.replace(
            details,
            fingerprint=metadata.fingerprint,
            recipe=metadata.recipe,
            selection=self._selection,
        )
        output = StagedOutput(key, details.to_dict(), new_files=new_files)
        return ReadyTransform(metadata, folder, output, self._generations(metadata), new_values)

    def _warn_if_ids_change(self, given: TransformMetadata | None) -> None:
        """Warns before a transform whose ids were meant to last is replaced."""
        if self._details is None or not (self.grows or self._has_grown):
            return
        if given is None and self._has_key_of_new_fit() and not self._has_grown:
            return  # The fit only repairs it.
        if given is None:
            action = "fitted again"
        elif self._details.fingerprint in self._generations(given):
            return
        else:
            action = f"replaced by {self._given_folder}"
        self._session.progress.warn(
            f"As the options ask, {TRANSFORM}/ is {action}, and does not keep its ids. The days "
            "are prepared again. Existing models keep their own transforms."
        )

    def _is_users_transform(self) -> bool:
        """Returns whether transform/ holds a transform that the user put there."""
        if not (self._folder / FILE_NAME).exists():
            return False
        return self._details is None or self._details.is_users

    def _is_given_in_place(self) -> bool:
        """Returns whether --transform names the workspace's own transform/."""
        return self._given is not None and self._given_folder.resolve() == self._folder.resolve()


def _request_first_rows(rules: Rules, states: Sequence[DayState]) -> None:
    """Has the days counted with first-row indices, if the rules need those and they lack them."""
    if not rules.needs_first_rows:
        return
    for state in states:
        state.needs_first_rows = True
        if not state.stored_counts or state.stored_counts.first_nulls is None:
            state.needs_counting = True
