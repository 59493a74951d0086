"""The session: one command's access to its workspace, its runtime and its options.

`jobs/lifecycle.py` opens and closes a session.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from clickmill.errors import WorkspaceError
from clickmill.jobs.declaration import Options
from clickmill.jobs.options import ScratchOptions
from clickmill.jobs.tasks import end_job, release_encoders, run_and_flush, run_columns
from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.tasks import Task
from clickmill.storage import documents
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import RUNS
from clickmill.workspace.store import Workspace
from clickmill.workspace.work_directory import WorkDirectory

if TYPE_CHECKING:
    import typing_extensions
    from _typeshed import DataclassInstance

    # With the default, a bare `Session` means a session of any command. The standard TypeVar only
    # takes a default from Python 3.13 on.
    SessionOptions = typing_extensions.TypeVar(
        "SessionOptions", bound=Options, covariant=True, default=Options
    )
else:
    SessionOptions = TypeVar("SessionOptions")

Settings = TypeVar("Settings", bound="DataclassInstance")

READ_SETTINGS = "read"
"""The name under which the workspace remembers how rows are parsed. All jobs share those."""
SCHEMA_SETTINGS = "schema"
"""The name under which the workspace remembers where its schema came from."""
PREPARE_SETTINGS = "prepare"
"""The name under which the workspace remembers `PrepareSettings`. A new schema may reset some."""
MIN_COLUMN_TASKS = 4
ROWS_PER_COLUMN_TASK = 500_000


@dataclass(frozen=True)
class Step:
    """A task whose result is kept in the task journal, so that a later run can skip it."""

    key: str
    """A digest of everything that the task's result depends on."""
    task: Task[TaskResult]
    order: tuple[str, int] = ("", 0)
    """Steps start in ascending order of this, so that a compressed tar is read front to back."""


class Session(Generic[SessionOptions]):
    """The state that the jobs of one command share.

    A workspace remembers a *request*: the days and the settings that it was last asked for. The
    session keeps a copy of the request as of the last job that succeeded, and restores that copy
    if the command fails.
    """

    def __init__(
        self, workspace: Workspace, runtime: Runtime, progress: Progress, options: SessionOptions
    ) -> None:
        self.workspace = workspace
        self.layout = workspace.layout
        self.runtime = runtime
        self.progress = progress
        self.options = options
        self.seconds: dict[str, float] = {}
        """The wall time of each finished job."""
        self.fallbacks: dict[str, tuple[str, ...]] = {}
        """For each job, one sentence for each way in which it did not run wholly on the GPU."""
        self.run_folder = self.layout.root / RUNS
        """The folder for this command's logs."""
        self._pending_fallbacks: list[str] = []
        self._accepted_request = copy.deepcopy(workspace.manifest.request)
        self._counted_at_start = [copy.copy(day) for day in workspace.manifest.counted]
        self._finished_in_transaction: list[WorkDirectory] | None = None
        """The jobs whose staged outputs the open transaction will clear, or None outside one."""

    def settings(self, name: str, settings_type: type[Settings], **changes: Any) -> Settings:
        """Returns the current settings that are stored under `name`, and remembers them.

        Each field takes its value from `changes`, or else from the given option of the same name,
        or else from what the workspace remembers, or else from its default.
        """
        field_names = {field.name for field in fields(settings_type)}
        remembered = self.workspace.manifest.request.options
        values = remembered.get(name, {}) | self.options.given_values() | changes
        settings = settings_type(**{key: values[key] for key in values if key in field_names})
        remembered[name] = asdict(settings)
        return settings

    def work_directory(self, job: str) -> WorkDirectory:
        """Returns the place for a job's task journal, scratch files and staged outputs."""
        scratch_dir = self.options.select(ScratchOptions).scratch_dir
        return WorkDirectory(job, self.layout, scratch_dir or self.workspace.manifest.scratch_dir)

    @contextlib.contextmanager
    def job(self, name: str, shared_settings: Sequence[str] = ()) -> Iterator[WorkDirectory]:
        """Times a job, yields its work directory, and clears that directory if the job succeeds.

        The request is saved first, so that `run` without options continues after a kill. On
        success, the settings under `name` and under each of `shared_settings` are accepted: they
        stay even if a later job of the command fails.
        """
        started = time.monotonic()
        work_dir = self.work_directory(name)
        self.workspace.save()
        try:
            yield work_dir
        finally:
            release_encoders()  # The tasks may have run in this process, which outlives the job.
            self.fallbacks[name] = *self.runtime.end_job(end_job), *self._pending_fallbacks
            self._pending_fallbacks = []
        for sentence in self.fallbacks[name]:
            self.progress.log(sentence)
        work_dir.clear_scratch()
        if self._finished_in_transaction is None:
            work_dir.clear_staging_dir()
        else:
            self._finished_in_transaction.append(work_dir)
        self.workspace.save()
        self._accept_request([name, READ_SETTINGS, SCHEMA_SETTINGS, *shared_settings])
        self.seconds[name] = time.monotonic() - started

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Joins several jobs, so that the failure of one leaves every earlier result as it was.

        The new results then become staged outputs again, which the next command reuses.
        """
        accepted_before = copy.deepcopy(self._accepted_request)
        finished: list[WorkDirectory] = []
        try:
            with self.workspace.transaction() as rollback:
                self._finished_in_transaction = finished
                yield
        except Exception:
            if rollback.is_needed:
                self._accepted_request = accepted_before
                finished = []
            self._restore_counted_days()
            raise
        finally:
            self._finished_in_transaction = None
            for work_dir in finished:
                work_dir.clear_staging_dir()

    def fall_back(self, sentence: str) -> None:
        """Records that the running job did not run wholly on the GPU. The summary shows it."""
        self._pending_fallbacks.append(sentence)

    def perform(
        self,
        journal: Journal,
        stage: str,
        steps: Sequence[Step],
        on_task_result: Callable[[int, TaskResult], None] = lambda *_: None,
    ) -> list[TaskResult]:
        """Runs the steps that no earlier run finished, and returns the results of all, in order.

        `on_task_result` is called with the index and the result of each step that runs now.
        """
        task_results = journal.finished_results(step.key for step in steps)
        pending = [index for index, step in enumerate(steps) if step.key not in task_results]
        pending.sort(key=lambda index: steps[index].order)
        if len(pending) < len(steps):
            self.progress.info(
                f"{stage}: {len(task_results):,} of {len(steps):,} steps were done before"
            )
        tasks = [steps[index].task for index in pending]
        if tasks and self.runtime.spans_nodes:
            tasks = [replace(task, call=partial(run_and_flush, task.call)) for task in tasks]
        outcomes = self.runtime.run(stage, tasks)
        with contextlib.closing(outcomes):
            for position, task_result in outcomes:
                index = pending[position]
                self.workspace.check_lease()
                journal.record(steps[index].key, task_result)
                task_results[steps[index].key] = task_result
                on_task_result(index, task_result)
        return [task_results[step.key] for step in steps]

    def perform_by_column(
        self,
        work_dir: WorkDirectory,
        stage: str,
        rows: int,
        calls: Mapping[str, Callable[[], TaskResult]],
        key: str,
    ) -> TaskResult:
        """Runs one call for each column, and returns one result with details by column name.

        On Dask a task costs about 5 ms, which is more than most columns of a small job take. With
        few rows, several columns therefore share a task.
        """
        names = list(calls)
        task_count = min(len(names), max(MIN_COLUMN_TASKS, rows // ROWS_PER_COLUMN_TASK))
        steps = []
        for first in range(task_count):
            group = {name: calls[name] for name in names[first::task_count]}
            steps.append(Step(documents.digest(key, *group), Task(partial(run_columns, group))))
        results = self.perform(work_dir.journal, stage, steps)
        files = dict(item for result in results for item in result.files.items())
        details = dict(item for result in results for item in result.details.items())
        return TaskResult(files, details)

    def forget_request(self) -> None:
        """Restores the accepted request, so that a bad day or option does not fail again."""
        if self.workspace.manifest.publication:
            return  # A commit is under way. The next command completes it, as it was requested.
        self.workspace.manifest.request = self._accepted_request
        self._restore_counted_days()

    def _accept_request(self, settings_names: Sequence[str]) -> None:
        request = self.workspace.manifest.request
        self._accepted_request.days = request.days
        self._accepted_request.dropped = request.dropped
        self._accepted_request.retired = request.retired
        self._accepted_request.schema = request.schema
        for name in settings_names:
            if name in request.options:
                self._accepted_request.options[name] = request.options[name]

    def _restore_counted_days(self) -> None:
        """Brings back counted days that the failed command dropped, renamed or moved.

        Earlier results may still need them.
        """
        manifest = self.workspace.manifest
        distinct = {
            (day.name, day.key, day.cut, day.partitions, *day.sources): day
            for day in [*self._counted_at_start, *manifest.counted]
        }
        manifest.counted = list(distinct.values())
        with contextlib.suppress(OSError, WorkspaceError):
            self.workspace.save()
