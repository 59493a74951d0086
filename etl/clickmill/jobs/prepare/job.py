"""Runs `prepare`: it counts the days, fits the transform, writes the Parquet, and commits."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.prepare.checks import check_output_folders
from clickmill.jobs.prepare.days import days_to_prepare, newly_retired, refuse_to_retire_all_labels
from clickmill.jobs.prepare.engines.base import Engine
from clickmill.jobs.prepare.engines.selection import select_engine
from clickmill.jobs.prepare.estimate import estimate_needs
from clickmill.jobs.prepare.invalidate import (
    clear_unfinished_copies,
    dropped_days,
    stale_results,
    warn_of_outdated_results,
)
from clickmill.jobs.prepare.options import PrepareOptions
from clickmill.jobs.prepare.outputs import ParquetOutputs, changed_folders
from clickmill.jobs.prepare.provider import ReadyTransform, TransformProvider
from clickmill.jobs.prepare.recipes import applied_recipe_name, prepare_settings
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.prepare.settings import daily_settings
from clickmill.jobs.prepare.write import count_and_write_days, write_days
from clickmill.jobs.prepared_rows import warn_about_external_files
from clickmill.jobs.requirements import Needs, check_disk_space
from clickmill.jobs.scan.count import Stager, keep_counts
from clickmill.jobs.scan.day_state import DayState, describe_days, inspect_days
from clickmill.jobs.scan.schema_choice import using_schema
from clickmill.jobs.session import Session
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.layout import PARQUET, TRANSFORM, UNLABELLED_PARQUET
from clickmill.workspace.manifest import DAILY_SETTINGS
from clickmill.workspace.store import StagedOutput

if TYPE_CHECKING:
    from clickmill.jobs.cluster.centers import SavedCenters

JOB_NAME = "prepare"


def execute(invocation: Invocation[PrepareOptions]) -> PrepareResult:
    """Brings crit_parquet/ and transform/ up to date with the days and the options."""
    with (
        open_session(invocation) as session,
        using_schema(session, invocation.inputs, session.options.transform),
    ):
        states = inspect_days(session, days_to_prepare(session, invocation.inputs))
        result = Preparation(session, states).run()
        warn_of_outdated_results(session, states)
        return result


def plan(invocation: Invocation[PrepareOptions]) -> Plan:
    """Returns what `prepare` would need, and writes nothing."""
    with (
        open_session(invocation, dry_run=True) as session,
        using_schema(session, invocation.inputs, session.options.transform),
    ):
        states = inspect_days(session, days_to_prepare(session, invocation.inputs))
        needs = {JOB_NAME: Preparation(session, states).needs()}
        row_count = sum(state.rows for state in states)
        return make_plan(session, needs, row_count, states[0].synthetic)


class Preparation:
    """The job that prepares some days. The commands `prepare` and `run` both use it."""

    def __init__(self, session: Session[PrepareOptions], states: Sequence[DayState]) -> None:
        """Works out the settings, and raises an error if the job could not run with them."""
        self._session = session
        self._states = states
        refuse_to_retire_all_labels(session.workspace.manifest, states)
        self._retired_days = newly_retired(session.workspace.manifest)
        self._settings = prepare_settings(session)
        self._engine_type = select_engine(self._settings.engine)
        self._engine_type.check_schema(session.workspace.manifest.schema)
        self._engine_type.check_recipe(applied_recipe_name(session, self._settings))
        self._outputs = ParquetOutputs(session.workspace, states)
        check_output_folders(session.workspace, self._outputs)
        self._provider = TransformProvider(
            session, self._settings, self._outputs, self._engine_type
        )
        # --part-rows also applies to days that were counted at another size.
        for state in states:
            if session.options.part_rows and state.stored_counts and state.day.available:
                state.change_part_rows(session.options.part_rows)

    def run(self, centers: "SavedCenters | None" = None) -> PrepareResult:
        """Counts, fits, writes and commits. Each step skips the work that is done already.

        If `centers` will be used to label the rows, a transform that does not suit them is refused
        straight after the fit.
        """
        session = self._session
        needs = self.needs()
        check_disk_space(session, JOB_NAME, needs)
        with session.job(JOB_NAME, [DAILY_SETTINGS]) as work_dir:
            work_dir.follow_parquet_link()
            stager = Stager(session, work_dir, keep_rows=True)
            with closing(self._engine_type(session, work_dir, stager)) as engine:
                engine.start(has_work=needs.memory_bytes > 0)

                self._count(engine)
                transform = self._fit(engine, centers)
                new_days = write_days(engine, self._outputs, transform)
                has_changed = self._commit(new_days, transform)

        self._warn_about_output(transform.metadata)
        return self._result(engine, transform, reused=not (has_changed or self._retired_days))

    def needs(self) -> Needs:
        """Returns the resources for the work that is left."""
        return estimate_needs(self._session, self._outputs, self._provider, self._engine_type)

    @property
    def drops_days(self) -> bool:
        """Returns whether the job will remove the Parquet files of an earlier day."""
        return bool(dropped_days(self._session.workspace, self._states))

    def _count(self, engine: Engine) -> None:
        """Counts the days that need it, and stages their rows.

        If the transform does not depend on those days, their rows are written at once instead.
        """
        has_new_days = any(state.needs_counting for state in self._states)
        if has_new_days and engine.writes_while_counting and self._provider.is_fixed:
            transform = self._provider.provide(engine)
            if not transform.metadata.rules.has_targets:  # Those need to know each row's number.
                count_and_write_days(engine, self._outputs, transform)
                return
        engine.stager.count(self._states)

    def _fit(self, engine: Engine, centers: "SavedCenters | None") -> ReadyTransform:
        """Returns the transform to apply, which is fitted now unless it is current or given."""
        transform = self._provider.provide(engine)
        if centers:
            from clickmill.jobs.cluster.centers import check_normalization

            workspace = self._session.workspace
            old_folder = workspace.root / TRANSFORM if workspace.is_intact(TRANSFORM) else None
            check_normalization(centers, transform.metadata, old_folder)
        return transform

    def _commit(self, new_days: dict[str, StagedOutput], transform: ReadyTransform) -> bool:
        """Moves all new files into place together. Returns whether any result has changed."""
        workspace = self._session.workspace
        changes: dict[str, StagedOutput | None] = {}  # None removes the result of that name.
        changes.update(dict.fromkeys(dropped_days(workspace, self._states)))
        changes.update(new_days)
        if transform.staged_output:
            changes[TRANSFORM] = transform.staged_output
        if changes:
            changes.update(dict.fromkeys(stale_results(self._session, changes)))
            workspace.commit(changes, changed_folders(workspace))
        if self._retired_days or self._session.options.drop is not None:
            clear_unfinished_copies(self._session)
        self._provider.record_selection()
        keep_counts(self._session, self._states)
        return bool(changes)

    def _warn_about_output(self, transform: TransformMetadata) -> None:
        warn = self._session.progress.warn
        days_are_synthetic = self._states[0].synthetic
        if days_are_synthetic and not transform.synthetic:
            warn("The transform was fitted on real days, and these days are synthetic.")
        if transform.synthetic and not days_are_synthetic:
            warn("The transform was fitted on synthetic days, and these days are real.")
        for folder in PARQUET, UNLABELLED_PARQUET:
            warn_about_external_files(self._session, folder)

    def _result(self, engine: Engine, ready: ReadyTransform, *, reused: bool) -> PrepareResult:
        transform = ready.metadata
        daily = daily_settings(self._session)
        root = self._session.layout.root
        given_transform = self._settings.transform
        has_unlabelled = UNLABELLED_PARQUET in self._outputs.folders
        return PrepareResult(
            **describe_days(self._session, self._states),
            parquet=root / PARQUET,
            unlabelled_parquet=root / UNLABELLED_PARQUET if has_unlabelled else None,
            transform=root / TRANSFORM,
            recipe=transform.recipe,
            has_vocabulary=bool(transform.categorical),
            min_count=transform.min_count,
            max_vocab=transform.max_vocab,
            fit_days=tuple(transform.fit_days),
            grow=daily.grow,
            new_values=ready.new_values,
            keep_last=daily.keep_last or None,
            retired_days=tuple(self._retired_days),
            transform_source=root / given_transform if given_transform else None,
            backend=None if reused else engine.backend,
            fallbacks=self._session.fallbacks[JOB_NAME],
            engine=self._settings.engine,
            reused=reused,
            seconds=self._session.seconds[JOB_NAME],
        )
