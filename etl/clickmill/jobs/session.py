"""One command's hold on a workspace and a runtime."""

import contextlib
import copy
import itertools
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from clickmill import __version__
from clickmill.backends import GPU
from clickmill.errors import (
    ClickmillError,
    ResourceError,
    UsageError,
    WorkspaceError,
    explaining_os_errors,
)
from clickmill.jobs.options import (
    NVTABULAR,
    ClusterSettings,
    DbscanSettings,
    PathLike,
    PrepareSettings,
)
from clickmill.jobs.stats.findings import StatsSettings
from clickmill.jobs.tasks import durably, end_job, for_columns
from clickmill.jobs.validation import is_utf8
from clickmill.models.hard_links import replace_hard_links
from clickmill.runtime.backend_choice import choose_locally
from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.tasks import Task
from clickmill.sources.reading import ReadSettings
from clickmill.storage import documents
from clickmill.storage.remote.urls import without_secrets
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import MODELS, RUNS, Layout
from clickmill.workspace.manifest import load_manifest
from clickmill.workspace.store import Workspace
from clickmill.workspace.work_directory import WorkDirectory

if TYPE_CHECKING:
    from distributed import Client

Settings = TypeVar(
    "Settings", ReadSettings, PrepareSettings, ClusterSettings, DbscanSettings, StatsSettings
)

RUN_FORMAT = 1
CPU_COMMANDS = "download", "decompress", "synth", "export", "predict"
MIN_COLUMN_TASKS, ROWS_PER_COLUMN_TASK = 4, 1_500_000


@dataclass(frozen=True)
class Step:
    key: str
    """Of all that the step depends on."""
    task: Task[TaskResult]
    order: tuple[str, int] = ("", 0)
    """Steps start in this order, so that a compressed tar is read from front to back."""


class Session:
    def __init__(
        self, workspace: Workspace, runtime: Runtime, progress: Progress, options: Mapping[str, Any]
    ) -> None:
        self.workspace, self.runtime, self.progress = workspace, runtime, progress
        self.options, self.layout = options, workspace.layout
        self.seconds: dict[str, float] = {}
        self.fallbacks: dict[str, tuple[str, ...]] = {}
        """For each job, a sentence for each way in which it did not run wholly on the GPU."""
        self._noted: list[str] = []
        self.run_folder = self.layout.root / RUNS
        self._agreed = copy.deepcopy(workspace.manifest.request)
        self._counted_before = list(map(copy.copy, workspace.manifest.counted))
        self._finished: list[WorkDirectory] | None = None
        """Within a transaction, these are the jobs whose drafts are cleared when it ends."""

    def settings(self, job: str, kind: type[Settings], **changes: Any) -> Settings:
        """The job's data options: as given now, or else as last given."""
        names = {field.name for field in fields(kind)}
        remembered = self.workspace.manifest.request.options
        values = remembered.get(job, {}) | dict(self.options) | changes
        settings = kind(**{name: value for name, value in values.items() if name in names})
        remembered[job] = asdict(settings)
        return settings

    def work_directory(self, job: str) -> WorkDirectory:
        scratch_dir = self.options.get("scratch_dir") or self.workspace.manifest.scratch_dir
        return WorkDirectory(job, self.layout, scratch_dir)

    @contextlib.contextmanager
    def job(self, name: str, also_agreed: Sequence[str] = ()) -> Iterator[WorkDirectory]:
        """What the command asks for is saved first, so that a bare `run` continues after a kill."""
        started, manifest, work_dir = (
            time.monotonic(),
            self.workspace.manifest,
            self.work_directory(name),
        )
        self.workspace.save()
        try:
            yield work_dir
        finally:
            self.fallbacks[name] = *self.runtime.end_job(end_job), *self._noted
            self._noted = []
        for sentence in self.fallbacks[name]:
            self.progress.log(sentence)
        work_dir.clear_scratch()
        if self._finished is None:
            work_dir.clear_drafts()
        else:
            self._finished.append(work_dir)
        self.workspace.save()
        self._agreed.days, self._agreed.dropped = manifest.request.days, manifest.request.dropped
        for group in {name, "read", *also_agreed} & manifest.request.options.keys():
            self._agreed.options[group] = manifest.request.options[group]
        self.seconds[name] = time.monotonic() - started

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Joins several jobs, so that the failure of one leaves every earlier result as it was.

        The new results then become drafts again, which the next command need not compute twice.
        """
        agreed, finished = copy.deepcopy(self._agreed), list[WorkDirectory]()
        try:
            with self.workspace.transaction() as rollback:
                self._finished = finished
                yield
        except Exception:
            if rollback.is_needed:
                self._agreed, finished = agreed, []
            self._restore_counted_days()
            raise
        finally:
            self._finished = None
            for work_dir in finished:
                work_dir.clear_drafts()

    def fall_back(self, sentence: str) -> None:
        """Adds to the running job's fallbacks, which the summary shows."""
        self._noted.append(sentence)

    def perform(
        self,
        journal: Journal,
        stage: str,
        steps: Sequence[Step],
        on_task_result: Callable[[int, TaskResult], None] = lambda *_: None,
    ) -> list[TaskResult]:
        """Run the steps that no earlier run finished. `on_receipt` hears of those that ran now."""
        task_results = journal.finished(step.key for step in steps)
        pending = [index for index, step in enumerate(steps) if step.key not in task_results]
        pending.sort(key=lambda index: steps[index].order)
        if len(pending) < len(steps):
            self.progress.say(
                f"{stage}: {len(task_results):,} of {len(steps):,} steps were done before"
            )
        work = [steps[index].task for index in pending]
        if work and self.runtime.spans_nodes:
            work = [replace(task, call=partial(durably, task.call)) for task in work]
        outcomes = self.runtime.run(stage, work)
        with contextlib.closing(outcomes):
            for place, task_result in outcomes:
                step = steps[pending[place]]
                self.workspace.check_lease()
                journal.record(step.key, task_result)
                task_results[step.key] = task_result
                on_task_result(pending[place], task_result)
        return [task_results[step.key] for step in steps]

    def perform_by_column(
        self,
        work_dir: WorkDirectory,
        stage: str,
        rows: int,
        calls: Mapping[str, Callable[[], TaskResult]],
        key: str,
    ) -> TaskResult:
        """One receipt, with each column's details under its name.

        A Dask task costs about 5 ms, which is more than most columns of a small job take. So with
        few rows, columns share tasks.
        """
        names = list(calls)
        count = min(len(names), max(MIN_COLUMN_TASKS, rows // ROWS_PER_COLUMN_TASK))
        groups = [{name: calls[name] for name in names[first::count]} for first in range(count)]
        steps = [
            Step(documents.digest(key, *group), Task(partial(for_columns, group)))
            for group in groups
        ]
        task_results = self.perform(work_dir.journal, stage, steps)
        return TaskResult(
            {
                path: file_fingerprint
                for each in task_results
                for path, file_fingerprint in each.files.items()
            },
            {name: details for each in task_results for name, details in each.details.items()},
        )

    def forget_request(self) -> None:
        """A command that fails leaves no day or option behind to fail the next one too."""
        if self.workspace.manifest.publication:  # The next command completes it, as it was asked.
            return
        self.workspace.manifest.request = self._agreed
        self._restore_counted_days()

    def _restore_counted_days(self) -> None:
        """A failed command may have dropped, renamed or moved days that earlier results need."""
        manifest = self.workspace.manifest
        days = [*self._counted_before, *manifest.counted]
        distinct = {(d.name, d.key, d.cut, d.partitions, *d.sources): d for d in days}
        manifest.counted = list(distinct.values())
        with contextlib.suppress(OSError, WorkspaceError):
            self.workspace.save()


def root_of(base_dir: PathLike) -> Path:
    if not isinstance(base_dir, str | os.PathLike):
        raise UsageError(f"base_dir must be a path, not {base_dir!r}.")
    root = Layout.at(base_dir).root
    if not is_utf8(str(root)):
        raise UsageError(
            f"The workspace's path, {root}, is not UTF-8 text.\nUse another --base-dir or rename "
            "the folder. If only the locale has another encoding, set PYTHONUTF8=1."
        )
    return root


@contextlib.contextmanager
def open_session(
    command: str,
    base_dir: PathLike,
    client: "Client | None",
    options: Mapping[str, Any],
    *,
    read_only: bool = False,
) -> Iterator[Session]:
    if client is not None and not hasattr(client, "scheduler_info"):
        raise UsageError(f"client must be a distributed.Client, not {client!r}.")
    if client is not None and "scheduler" in options:
        raise UsageError("Give either a client or a scheduler, not both.")
    layout, progress = Layout(root_of(base_dir)), Progress(quiet=options.get("quiet", False))
    with explaining_os_errors(), contextlib.ExitStack() as stack:
        where = runtime_settings(command, layout, client, options)
        may_use_gpus = where.backend or command in CPU_COMMANDS
        if where.is_local and may_use_gpus and options.get("backend") == GPU:
            # This fails at once, even where there is nothing to do.
            choose_locally(replace(where, backend=GPU), may_run_here=where.backend is not None)
        workspace = stack.enter_context(contextlib.closing(Workspace(layout, read_only=read_only)))
        runtime = stack.enter_context(contextlib.closing(Runtime(where, progress)))
        session = Session(workspace, runtime, progress, options)
        if not read_only:
            replace_hard_links(layout.root / MODELS, progress.warn)
            _move_scratch(workspace, options.get("scratch_dir"))
            scratch = workspace.manifest.scratch_dir
            runtime.shared_folders = [layout.state, *([Path(scratch)] if scratch else [])]
            stack.enter_context(_recording(command, session))
        try:
            with explaining_os_errors():
                yield session
        except ResourceError:  # The request was sound, and the next command may finish it.
            raise
        except ClickmillError:
            session.forget_request()
            raise


def runtime_settings(
    command: str, layout: Layout, client: "Client | None", options: Mapping[str, Any]
) -> RuntimeSettings:
    where = RuntimeSettings.of({"backend": "auto", **options}, client=client)
    if command in ("prepare", "run") and _engine(layout, options) == NVTABULAR:
        return replace(where, backend=None)  # The GPUs are NVTabular's.
    return replace(where, backend=None) if command in (*CPU_COMMANDS, "train") else where


def _engine(layout: Layout, options: Mapping[str, Any]) -> str | None:
    engine: str | None = options.get("engine")
    return engine or load_manifest(layout.manifest).request.options.get("prepare", {}).get("engine")


def _move_scratch(workspace: Workspace, scratch_dir: str | None) -> None:
    """Without --scratch-dir, a run continues wherever the last one left its work."""
    manifest = workspace.manifest
    old, owner = (
        workspace.layout.scratch(manifest.scratch_dir),
        Layout(Path(manifest.scratch_owner)),
    )
    if manifest.scratch_dir and not owner.state.exists():  # The workspace was moved, not copied.
        shutil.rmtree(owner.scratch(manifest.scratch_dir), ignore_errors=True)
    manifest.scratch_owner = (
        str(workspace.root.resolve()) if scratch_dir or manifest.scratch_dir else ""
    )
    if scratch_dir is None and old.exists():
        return
    if scratch_dir != manifest.scratch_dir:
        shutil.rmtree(old, ignore_errors=True)
        manifest.scratch_dir = scratch_dir


@contextlib.contextmanager
def _recording(command: str, session: Session) -> Iterator[None]:
    started, outcome = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), "done"
    folder = session.run_folder = _new_folder(session.run_folder / f"{started}-{command}")
    session.progress.log_file = folder / "log.txt"
    session.runtime.watch.log = folder / "workers.log"
    try:
        yield
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) else "stopped"
        session.progress.log(f"{outcome}: {error}")
        raise
    finally:
        record = {
            "format": RUN_FORMAT,
            "command": command,
            "outcome": outcome,
            "options": {
                name: without_secrets(value) if isinstance(value, str) else value
                for name, value in session.options.items()
            },
            "settings": session.workspace.manifest.request.options,
            "backend": session.runtime.backend,
            "fallbacks": {job: found for job, found in session.fallbacks.items() if found},
            "steps_by_node": dict(session.runtime.steps_by_node),
            "seconds": session.seconds,
            "stage_seconds": session.progress.stage_seconds,
            "versions": {"clickmill": __version__, "python": platform.python_version()}
            | session.runtime.versions,
        }
        with contextlib.suppress(OSError):
            (folder / "run.json").write_bytes(documents.encode_readably(record))


def _new_folder(wanted: Path) -> Path:
    names = itertools.chain([wanted], (Path(f"{wanted}-{n}") for n in itertools.count(2)))
    folder = next(name for name in names if not name.exists())
    folder.mkdir(parents=True)
    return folder
