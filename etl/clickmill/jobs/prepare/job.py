"""`prepare`: count the days, fit the Transform, write the Parquet."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from clickmill.backends import GPU
from clickmill.errors import WorkspaceError
from clickmill.jobs.cluster.centers import Centers, check_scales
from clickmill.jobs.cluster.options import ClusterOptions
from clickmill.jobs.command import Invocation
from clickmill.jobs.holdout.refit_write import REFIT
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.prepare.engines.nvtabular.engine import Nvtabular
from clickmill.jobs.prepare.fit import Fit, Fitter
from clickmill.jobs.prepare.options import NATIVE, PrepareOptions
from clickmill.jobs.prepare.recipes import prepare_settings
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.prepare.write import PartWriter, Pending, Wanted
from clickmill.jobs.prepared_rows import mention_others_files
from clickmill.jobs.requirements import (
    NVTABULAR_BYTES_PER_CELL,
    DayWork,
    Needs,
    check_room,
    day_needs,
)
from clickmill.jobs.scan.count import Part, Stager, keep_counts
from clickmill.jobs.scan.day_state import DayState, describe_days, survey
from clickmill.jobs.scan.inputs import workspace_days
from clickmill.jobs.scan.staging import ParquetTarget
from clickmill.jobs.session import Session
from clickmill.jobs.stats.job import days_key
from clickmill.prepared.days import DAY_RESULT, dense_rows_key, foreign_parquet
from clickmill.sources.discovery.names import part_file_name
from clickmill.storage.documents import digest
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.workspace import layout
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import PARQUET, TRANSFORM, UNLABELLED_PARQUET
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FOLDERS = PARQUET, UNLABELLED_PARQUET, TRANSFORM, layout.KMEANS_LABELS, layout.DBSCAN_LABELS


def execute(invocation: Invocation[PrepareOptions]) -> PrepareResult:
    """Counts the days, fits the Transform, and writes the Parquet files that are out of date."""
    with open_session(invocation) as session:
        sources = survey(session, workspace_days(session, invocation.inputs))
        result = Preparation(session, sources).run()
        mention_outdated(session, sources)
        return result


def plan(invocation: Invocation[PrepareOptions]) -> Plan:
    """Returns what `prepare` would need, and writes nothing."""
    with open_session(invocation, dry_run=True) as session:
        sources = survey(session, workspace_days(session, invocation.inputs))
        needs = {"prepare": Preparation(session, sources).needs()}
        rows = sum(source.rows for source in sources)
        return make_plan(session, needs, rows, sources[0].synthetic)


@dataclass(frozen=True)
class _Output:
    name: str
    source: DayState
    part: Part
    rows: int
    draft: StagedOutput


class Preparation:
    def __init__(self, session: Session[PrepareOptions], sources: Sequence[DayState]) -> None:
        self._session, self._workspace, self._sources = session, session.workspace, sources
        self._settings = prepare_settings(session)
        self._some_labelled = any(source.labelled for source in sources)
        for folder in dict.fromkeys(map(self._folder, sources)):
            if foreign_parquet(self._workspace, folder):
                raise WorkspaceError(
                    f"{session.layout.root / folder} holds Parquet that this workspace did not "
                    "write, and clickmill never changes that.\nUse another --base-dir, or move it."
                )
        self._workspace.check_folders(FOLDERS)
        self._refuse_own_results()
        self._fitter = Fitter(session, self._settings, sources)
        self._engine: Nvtabular | None = None
        for source in sources:
            if source.known and source.day.available:
                source.part_rows = session.options.part_rows or source.part_rows

    def _refuse_own_results(self) -> None:
        """This job replaces or removes those files, and an input must stay as it is."""
        root = self._workspace.root
        folders = {name: (root / name).resolve() for name in FOLDERS}
        results = {
            folder / name.removeprefix(f"{top}/")
            for name in self._workspace.owned_files()
            for top, folder in folders.items()
            if name.startswith(f"{top}/")
        }
        for path in (path for source in self._sources for path in source.day.files):
            if isinstance(path, Path) and path.resolve() in results:
                raise WorkspaceError(
                    f"{path} is a result of this workspace, which `prepare` would replace.\n"
                    "Use another --base-dir, or name the raw days with --replace."
                )

    @property
    def drops_days(self) -> bool:
        names = {DAY_RESULT + source.day.name for source in self._sources}
        results = self._workspace.manifest.results
        return any(name.startswith(DAY_RESULT) and name not in names for name in results)

    def needs(self) -> Needs:
        fingerprint = self._fitter.expected_fingerprint
        work = []
        for source in self._sources:
            rows_to_write = source.rows
            if fingerprint and source.known and source.part_rows == source.known.part_rows:
                rows_to_write = sum(output.rows for output in self._outputs(source, fingerprint)[1])
            if rows_to_write and source.cut != (source.known and source.known.cut):
                source.needs_counting, rows_to_write = True, source.rows
            work.append(DayWork(source, rows_to_write))
        vocabulary = None if fingerprint else (self._fitter.sources, self._settings.min_count)
        needs = day_needs(self._session, work, vocabulary)
        if self._settings.engine == NATIVE:
            return needs
        row_bytes = self._workspace.manifest.schema.row_bytes(NVTABULAR_BYTES_PER_CELL)
        extra = row_bytes * sum(each.rows_to_write for each in work)
        return replace(needs, scratch_bytes=needs.scratch_bytes + extra)

    def run(self, centers: Centers | None = None) -> PrepareResult:
        """`centers` will label the rows. A fit that does not suit them is refused at once."""
        session, needs = self._session, self.needs()
        check_room(session, "prepare", needs)
        with session.job("prepare") as work_dir, ExitStack() as stack:
            work_dir.follow_parquet_link()
            stager = Stager(session, work_dir, keep_rows=True)
            if self._settings.engine != NATIVE:
                self._engine = stack.enter_context(closing(Nvtabular(session, work_dir, stager)))
                self._engine.announce(has_work=bool(needs.memory_bytes))
            fit = self._count_and_fit(work_dir, stager)
            if centers:
                check_scales(centers, fit.description, self._transform_in_place())
            drafts = self._write_days(work_dir, stager, fit)
            if drafts:
                drafts |= self._outdated(drafts, fit)
                self._workspace.commit(drafts, FOLDERS)
            keep_counts(session, self._sources)
        self._warn(fit)
        return self._result(fit, reused=not drafts)

    def _transform_in_place(self) -> Path | None:
        return self._workspace.root / TRANSFORM if self._workspace.is_intact(TRANSFORM) else None

    def _count_and_fit(self, work_dir: WorkDirectory, stager: Stager) -> Fit:
        """With a fixed Transform, a GPU writes each part as soon as it has counted it."""
        has_new_days = any(source.needs_counting for source in self._sources)
        if (
            has_new_days
            and self._session.runtime.backend_choice.backend == GPU
            and self._fitter.is_fixed
        ):
            fit = self._fitter.provide(work_dir, None)
            target_of, fingerprint = (
                self._targets(work_dir, stager, fit),
                fit.description.fingerprint,
            )

            def target_if_unwritten(source: DayState) -> ParquetTarget | None:
                is_written = source.known and not self._outputs(source, fingerprint)[1]
                return None if is_written else target_of(source)

            stager.count(self._sources, target_if_unwritten)
            return fit
        stager.count(self._sources)
        return self._fitter.provide(work_dir, self._engine)

    def _targets(
        self, work_dir: WorkDirectory, stager: Stager, fit: Fit
    ) -> Callable[[DayState], ParquetTarget]:
        metadata = self._metadata(fit)
        key = digest(fit.description.fingerprint, metadata)

        def target_of(source: DayState) -> ParquetTarget:
            folder = self._drafts(work_dir, source)
            return ParquetTarget(stager.run, fit.description, fit.folder, metadata, folder, key)

        return target_of

    def _metadata(self, fit: Fit) -> dict[str, str]:
        metadata = {
            "clickmill.format": str(PARQUET_FORMAT),
            "clickmill.transform": fit.description.fingerprint,
            "clickmill.synthetic": str(self._sources[0].synthetic).lower(),
        }
        if fit.description.keeps_values:
            del metadata["clickmill.transform"]
        return metadata

    def _drafts(self, work_dir: WorkDirectory, source: DayState) -> Path:
        return (
            work_dir.parquet_staging_dir
            if self._folder(source) == PARQUET
            else work_dir.staging_dir
        )

    def _folder(self, source: DayState) -> str:
        return PARQUET if source.labelled == self._some_labelled else UNLABELLED_PARQUET

    def _outputs(self, source: DayState, fingerprint: str) -> tuple[StagedOutput, list[_Output]]:
        """The day's draft, with the files that are in place, and the files that it still lacks."""
        day, folder = source.counted, self._folder(source)
        draft = StagedOutput(
            digest(PARQUET_FORMAT, day.name, day.key, day.parts, fingerprint, folder)
        )
        result = self._workspace.manifest.results.get(DAY_RESULT + day.name)
        if result and result.key == draft.key:
            draft.reused_files = self._workspace.intact_files(result.files)
        parts = [
            ((split, part), rows)
            for split, sizes in enumerate(day.parts)
            for part, rows in enumerate(sizes)
        ]
        outputs = [
            _Output(f"{folder}/{part_file_name(day.name, number)}", source, part, rows, draft)
            for number, (part, rows) in enumerate(parts)
        ]
        draft.details = {"folder": folder, "rows": {output.name: output.rows for output in outputs}}
        return draft, [output for output in outputs if output.name not in draft.reused_files]

    def _write_days(
        self, work_dir: WorkDirectory, stager: Stager, fit: Fit
    ) -> dict[str, StagedOutput | None]:
        """Drafts of all that changes, with None for each day that was dropped."""
        results = self._workspace.manifest.results
        drafts: dict[str, StagedOutput | None] = {
            n: None for n in results if n.startswith(DAY_RESULT)
        }
        outputs, fingerprint = [], fit.description.fingerprint
        basis = fit.description.dense_basis
        for source in self._sources:
            day = source.counted
            draft, lacking = self._outputs(source, fingerprint)
            draft.details["synthetic"] = day.synthetic
            draft.details["scales"] = digest(*basis)
            draft.details["dense_rows"] = digest(day.name, day.key, day.parts, *basis)
            drafts.pop(DAY_RESULT + day.name, None)
            if lacking:
                drafts[DAY_RESULT + day.name] = draft
                outputs += lacking
        self._write_parts(work_dir, stager, fit, outputs)
        return drafts | ({TRANSFORM: fit.draft} if fit.draft else {})

    def _write_parts(
        self, work_dir: WorkDirectory, stager: Stager, fit: Fit, outputs: Sequence[_Output]
    ) -> None:
        keys = [digest(output.draft.key, output.name) for output in outputs]
        task_results = work_dir.journal.finished_results(keys)
        pending = {
            key: Wanted(o.source, o.part, o.rows, self._drafts(work_dir, o.source) / f"{key}.draft")
            for key, o in zip(keys, outputs, strict=True)
            if key not in task_results
        }
        if task_results:
            self._session.progress.info(
                f"write: {len(task_results):,} of {len(keys):,} steps were done before"
            )
        if self._engine:
            task_results |= self._write_by(self._engine, work_dir, fit, pending)
        else:
            targets = self._targets(work_dir, stager, fit)
            task_results |= PartWriter(self._session, work_dir.journal, stager, targets).write(
                pending
            )
        for key, output in zip(keys, outputs, strict=True):
            [output.draft.new_files[output.name]] = task_results[key].files.items()

    def _write_by(
        self, engine: Nvtabular, work_dir: WorkDirectory, fit: Fit, pending: Pending
    ) -> dict[str, TaskResult]:
        keys, task_results, metadata = list(pending), {}, self._metadata(fit)
        outputs = [(each.source, each.part, each.draft) for each in pending.values()]
        for index, task_result in engine.write(fit.description, fit.folder, metadata, outputs):
            self._workspace.check_lease()
            work_dir.journal.record(keys[index], task_result)
            self._workspace.start_flushing(task_result.files)
            task_results[keys[index]] = task_result
        return task_results

    def _outdated(self, drafts: dict[str, StagedOutput | None], fit: Fit) -> dict[str, None]:
        """Withdraws what would be wrong beside the new rows."""
        results = self._workspace.manifest.results
        of_rows = layout.KMEANS_LABELS, layout.DBSCAN, layout.DBSCAN_LABELS
        standing = dict.fromkeys(of_rows, ("dense_rows", dense_rows_key({**results, **drafts})))
        standing[layout.KMEANS] = "scales", digest(*fit.description.dense_basis)
        if self._holds_input(layout.KMEANS, self._session.options.select(ClusterOptions).centers):
            del standing[layout.KMEANS]
        withdrawn = [
            name
            for name, (basis, value) in standing.items()
            if name in results and results[name].details.get(basis) != value
        ]
        for name in withdrawn:
            self._session.progress.info(f"{name} belongs to the earlier rows, and is removed.")
        if REFIT in results and not self._holds_input(REFIT, self._session.options.transform):
            withdrawn.append(REFIT)  # This copy of the earlier rows would only take room.
        return dict.fromkeys(withdrawn)

    def _holds_input(self, result: str, given: str | None) -> bool:
        """Returns whether the path names the result, or a part of it, which then has to stay."""
        place = self._workspace.root / result
        return given is not None and Path(given).resolve().is_relative_to(place.resolve())

    def _warn(self, fit: Fit) -> None:
        warn, synthetic = self._session.progress.warn, self._sources[0].synthetic
        if fit.description.synthetic != synthetic:
            fitted, applied = ("real", "synthetic") if synthetic else ("synthetic", "real")
            warn(f"The Transform was fitted on {fitted} days, and these days are {applied}.")
        for folder in PARQUET, UNLABELLED_PARQUET:
            mention_others_files(self._session, folder)

    def _result(self, fit: Fit, *, reused: bool) -> PrepareResult:
        root, given = self._session.layout.root, self._settings.transform
        has_unlabelled = UNLABELLED_PARQUET in map(self._folder, self._sources)
        return PrepareResult(
            **describe_days(self._session, self._sources),
            parquet=root / PARQUET,
            unlabelled_parquet=root / UNLABELLED_PARQUET if has_unlabelled else None,
            transform=root / TRANSFORM,
            recipe=fit.description.recipe,
            has_vocabulary=bool(fit.description.categorical),
            min_count=fit.description.min_count,
            max_vocab=fit.description.max_vocab,
            fit_days=tuple(fit.description.fit_days),
            transform_source=root / given if given else None,
            backend=None if reused else (self._engine or self._session.runtime).backend,
            fallbacks=self._session.fallbacks["prepare"],
            engine=self._settings.engine,
            reused=reused,
            seconds=self._session.seconds["prepare"],
        )


def mention_outdated(session: Session, sources: Sequence[DayState]) -> None:
    """After `prepare` alone, results that are still true of the earlier days stay."""
    results = session.workspace.manifest.results
    if layout.STATS in results and results[layout.STATS].details.get("days") != days_key(sources):
        session.progress.warn(
            f"{layout.STATS} describes the earlier days. `clickmill run` updates it."
        )
    if layout.KMEANS in results and results[layout.KMEANS].details["dense_rows"] != dense_rows_key(
        results
    ):
        session.progress.warn(
            f"{layout.KMEANS} describes the earlier rows. `clickmill run` updates it."
        )
