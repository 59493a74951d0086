"""Provides the transform that `prepare` applies: the current one, a given one, or a new fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.jobs.prepare.cache_keys import transform_key
from clickmill.jobs.prepare.engines.base import Engine
from clickmill.jobs.prepare.fit import fit_transform, select_fit_days
from clickmill.jobs.prepare.recipes import recipe_rules
from clickmill.jobs.prepare.settings import PrepareSettings
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.storage.files import FileFingerprint, copy_file
from clickmill.transform.metadata import (
    FILE_NAME,
    TransformMetadata,
    check_files,
    check_schema,
    read_metadata,
)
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


class TransformProvider:
    """Decides whether the workspace's transform is reused, replaced by a given one, or fitted."""

    def __init__(
        self,
        session: Session,
        settings: PrepareSettings,
        states: Sequence[DayState],
        engine_type: type[Engine],
    ) -> None:
        """Checks a given transform, or marks the days whose counts are not enough for the fit."""
        self.settings = settings
        self.fit_days = [] if settings.transform else select_fit_days(settings.fit_days, states)
        """The days that the transform is fitted on, which are none for a given transform."""
        self._workspace = session.workspace
        self._engine_tags = engine_type.cache_key_tags
        schema = session.workspace.manifest.schema
        self._rules = recipe_rules(settings, schema)
        self._folder = session.layout.root / TRANSFORM
        self._given_folder = session.layout.root / settings.transform
        self._given: TransformMetadata | None = None
        self._provided: ReadyTransform | None = None
        if settings.transform:
            # A remembered --transform is read again only to repair the workspace's copy.
            if "transform" in session.options.given or not self._is_current():
                self._given = read_metadata(self._given_folder)
                check_schema(self._given_folder, self._given, schema)
        elif self._rules.needs_first_rows and not self._is_current():
            self._request_first_rows()

    @property
    def known_fingerprint(self) -> str | None:
        """Returns the fingerprint of the transform to apply, or None if it is yet to be fitted."""
        if self._given:
            return self._given.fingerprint
        result = self._workspace.manifest.results.get(TRANSFORM)
        if result and result.key == self._key():
            return TransformDetails.from_result(result).fingerprint
        return None

    @property
    def is_fixed(self) -> bool:
        """Returns whether the transform can be provided before any more days are counted."""
        if any(state.needs_counting for state in self.fit_days):
            return False
        return self._given is not None or self._is_current()

    def provide(self, engine: Engine) -> ReadyTransform:
        """Returns the transform. The first call stages a new one, unless transform/ is current.

        The days of the fit must have been counted.
        """
        if self._provided is None:
            self._provided = self._reuse_current() or self._stage_new(engine)
        return self._provided

    def _key(self) -> str:
        return transform_key(self.settings, self._rules, self.fit_days, self._engine_tags)

    def _is_current(self) -> bool:
        """Returns whether transform/ has the right cache key, and all its files are intact."""
        return self._workspace.current_result(TRANSFORM, self._key()) is not None

    def _request_first_rows(self) -> None:
        """Has the days of the fit counted with first-row indices, unless their counts have them."""
        for state in self.fit_days:
            state.needs_first_rows = True
            if not state.stored_counts or state.stored_counts.first_nulls is None:
                state.needs_counting = True

    def _reuse_current(self) -> ReadyTransform | None:
        if not self._is_current():
            return None
        metadata = read_metadata(self._folder)
        if self._given is not None and self._given != metadata:  # The given folder has changed.
            return None
        return ReadyTransform(metadata, self._folder, None)

    def _stage_new(self, engine: Engine) -> ReadyTransform:
        """Copies the given transform, or fits one, into the staging folder."""
        is_users = self._is_users_transform()
        if is_users and not self._is_given_in_place():
            raise WorkspaceError(
                f"Will not overwrite {self._folder}: it was not fitted here.\n"
                "Move it away, or apply it with --transform."
            )
        key = self._key()
        folder = engine.work_dir.staging_dir / key
        if self._given:
            metadata = self._given
            files = self._copy_given(metadata, folder)
        else:
            metadata, files = fit_transform(
                engine, self.fit_days, self.settings, self._rules, folder, key
            )
        new_files = {f"{TRANSFORM}/{name}": (folder / name, files[name]) for name in files}
        new_files |= engine.work_dir.stage_document(f"{TRANSFORM}/{FILE_NAME}", metadata)
        self._workspace.start_flushing(path for path, _ in new_files.values())
        details = TransformDetails(
            fingerprint=metadata.fingerprint, is_users=is_users, recipe=metadata.recipe
        )
        staged_output = StagedOutput(key, details.to_dict(), new_files=new_files)
        return ReadyTransform(metadata, folder, staged_output)

    def _is_users_transform(self) -> bool:
        """Returns whether transform/ holds a transform that the user put there."""
        if not (self._folder / FILE_NAME).exists():
            return False
        result = self._workspace.manifest.results.get(TRANSFORM)
        return result is None or TransformDetails.from_result(result).is_users

    def _is_given_in_place(self) -> bool:
        """Returns whether --transform names the workspace's own transform/."""
        return self._given is not None and self._given_folder.resolve() == self._folder.resolve()

    def _copy_given(self, metadata: TransformMetadata, folder: Path) -> dict[str, FileFingerprint]:
        names = list(metadata.files)
        check_files(self._given_folder, metadata, names)
        return {name: copy_file(self._given_folder / name, folder / name) for name in names}
