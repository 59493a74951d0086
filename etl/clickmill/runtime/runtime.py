"""This module holds `Runtime`, through which a job runs its tasks without knowing where."""

import sys
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.backends import GPU, BackendSettings
from clickmill.runtime import nccl, preflight, sizing
from clickmill.runtime.allocation import allocated_memory
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.executors.base import Executor
from clickmill.runtime.executors.dask_base import DaskExecutor
from clickmill.runtime.executors.selection import outgrows_threads, select_executor
from clickmill.runtime.executors.threads import run_on_threads
from clickmill.runtime.monitor import Monitor
from clickmill.runtime.progress import Progress
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.tasks import Outcome, Task, on_backend
from clickmill.schema import FULL_PART_ROWS

if TYPE_CHECKING:
    from distributed import Client

CLEAN_UP_SECONDS = 5
RECORDED_LIBRARIES = "dask", "distributed", "numpy", "pyarrow"


class Runtime:
    """The object that runs a job's tasks on an executor.

    It selects the executor on first use, and starts it only once there is work. To any executor it
    adds progress stages, the job's backend, and the checks that precede work.
    """

    def __init__(
        self, settings: RuntimeSettings, progress: Progress, executor: Executor | None = None
    ) -> None:
        """Creates a runtime. If `executor` is given, the runtime uses and closes that one."""
        self.is_local = settings.is_local
        """Whether the job runs on this machine rather than on an existing cluster."""
        self.monitor = Monitor()
        """The monitor that turns stalls and lost workers into errors."""
        self.tasks_by_node: Counter[str] = Counter()
        """The number of tasks from `run` that each node's workers have finished."""
        self.shared_folders: list[Path] = []
        """The folders that every worker must see. Each is checked before the next task starts."""
        self._settings = settings
        self._progress = progress
        self._selected_executor = executor
        self._choice: BackendChoice | None = None
        self._part_rows: int | None = None
        self._job_id = uuid.uuid4().hex
        self._checked_folders: set[Path] = set()
        self._compared_steps: set[str] = set()
        self._is_started = False
        self._has_used_gpus = False
        self._has_futures = False
        """Whether `submit` has been called. Its results live on the executor that ran it."""

    def start(self) -> None:
        """Starts the workers or the GPU now. Otherwise they start with the first task."""
        if not self._is_started:
            self._choose_backend()
            self._executor.start(self._part_rows)
            self._is_started = True
        unchecked = [path for path in self.shared_folders if path not in self._checked_folders]
        if unchecked and self.spans_nodes:
            preflight.check_shared_folders(self._executor.on_each_worker, unchecked)
        self._checked_folders.update(unchecked)

    def close(self) -> None:
        """Stops any workers that this runtime started."""
        if self._selected_executor is not None:
            self._selected_executor.close()

    @property
    def backend_choice(self) -> BackendChoice:
        """Returns the job's backend and GPUs. The first use chooses them and tells the user."""
        return self._choose_backend()

    @property
    def backend(self) -> str | None:
        """Returns the name of the backend, or None if no work has needed one yet."""
        return self._choice.backend if self._choice else None

    @property
    def is_in_process(self) -> bool:
        """Returns whether all tasks so far have run on threads of this process."""
        return not self._is_started or self._executor.is_in_process

    @cached_property
    def spans_nodes(self) -> bool:
        """Returns whether any worker runs on a node other than this one."""
        return self._executor.spans_nodes()

    @property
    def versions(self) -> dict[str, str]:
        """Returns the versions of the main libraries, omitting any that have not been imported."""
        modules = (sys.modules.get(name) for name in RECORDED_LIBRARIES)
        return {module.__name__: module.__version__ for module in modules if module}

    @property
    def memory_limit(self) -> int:
        """Returns the host memory that the job may use on this machine, in bytes."""
        return sizing.memory_limit(allocated_memory(), self._settings.memory_limit)

    def capacity(self, part_rows: int | None = None) -> sizing.Capacity:
        """Returns how many tasks can run at once, and how much memory each may use.

        If `part_rows` is given, parts of that size must fit from now on.
        """
        if part_rows:
            self._part_rows = part_rows
        self._choose_backend()
        return self._executor.capacity(self._part_rows)

    def fits(self, part_rows: int) -> bool:
        """Returns whether the workers have enough memory for parts of this many rows."""
        self._choose_backend()
        return self._executor.fits(part_rows)

    def run(
        self, name: str, tasks: Sequence[Task[Outcome]], *, in_bytes: bool = False
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Runs tasks as the progress stage `name`. Yields each index and outcome as tasks finish.

        After a failure, earlier tasks still finish, so the error is always that of the earliest
        failed task. With `in_bytes`, the tasks report bytes rather than rows.
        """
        if not tasks:
            return
        weights = [task.weight for task in tasks]
        if not in_bytes:
            self._leave_threads_if_outgrown(len(tasks), sum(weights))
        backend = self._begin_work()
        tasks = [replace(task, call=partial(on_backend, backend, task.call)) for task in tasks]
        with (
            self._progress.stage(name, weights, in_bytes=in_bytes) as stage,
            closing(self._executor.run(tasks, self.capacity().slots, stage)) as outcomes,
        ):
            for index, outcome, node in outcomes:
                self.tasks_by_node[node] += 1
                yield index, outcome

    def transfer(
        self, name: str, tasks: Sequence[Task[Outcome]], threads: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Works like `run`, for tasks that move and report bytes.

        On one machine these need no Dask, and run on `threads` threads unless --workers is given.
        """
        if not self.is_local:
            yield from self.run(name, tasks, in_bytes=True)
        elif tasks:
            thread_count = self._settings.workers or threads
            weights = [task.weight for task in tasks]
            with self._progress.stage(name, weights, in_bytes=True) as stage:
                yield from run_on_threads(tasks, thread_count, stage)

    def submit(
        self, function: Callable[..., Any], *arguments: Any, worker: str | None = None
    ) -> Any:
        """Starts a call and returns its future. With `worker`, only that worker may run it."""
        backend = self._begin_work()
        self._has_futures = True
        name = getattr(function, "__name__", "task")
        return self._executor.submit(
            on_backend, backend, function, *arguments, name=name, worker=worker
        )

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Returns the futures' values, or raises if the workers can no longer produce them."""
        self.start()
        return self._executor.gather(futures)

    def on_each_worker(
        self, function: Callable[..., Outcome], *arguments: Any
    ) -> dict[str, Outcome]:
        """Runs a call on every worker, and returns the outcomes by worker address."""
        self.start()
        return self._executor.on_each_worker(function, *arguments)

    def compare_with_cpu(self, *steps: str) -> None:
        """Checks that every GPU gives the CPU's results in these backend steps.

        A job calls this before it passes rows to the steps. On the CPU backend it does nothing.
        """
        unchecked = tuple(step for step in steps if step not in self._compared_steps)
        if self.backend_choice.backend != GPU or not unchecked:
            return
        backend = self._begin_work()  # The time that workers take to start is not the stage's.
        with self._progress.stage("compare with the CPU", []):
            preflight.check_backends_agree(self._executor.on_each_worker, backend, unchecked)
        self._compared_steps.update(unchecked)

    def query_workers(self, function: Callable[[BackendSettings], Outcome]) -> dict[str, Outcome]:
        """Returns each live worker's answer by its address. The function must be quick."""
        self.start()
        return self._executor.query_workers(function, self._backend_settings)

    def end_job(self, clean_up: Callable[[BackendSettings], list[str]]) -> tuple[str, ...]:
        """Runs `clean_up` on every worker if the job used GPUs, and returns the job's fallbacks.

        A fallback is a sentence about a slower path that was taken. `clean_up` returns a worker's.
        """
        if not self._has_used_gpus:
            return ()
        self._has_used_gpus = False
        fallbacks = list(self.backend_choice.fallbacks)
        # This also runs after a failure, whose own error must not be hidden or delayed.
        with suppress(Exception):
            by_worker = self._executor.query_workers(
                clean_up, self._backend_settings, timeout=CLEAN_UP_SECONDS
            )
            for worker_fallbacks in by_worker.values():
                fallbacks += worker_fallbacks
        self._job_id = uuid.uuid4().hex
        return tuple(dict.fromkeys(fallbacks))

    @property
    def client(self) -> "Client":
        """Returns the Dask client, for a library such as cuML that drives the workers itself."""
        return self._started_dask_executor().client

    def confine_nccl(self) -> None:
        """Restricts where NCCL listens. A job calls this before cuML connects the workers."""
        with self.monitor.translating_errors():
            nccl.confine_on_cluster(self.client, self._settings.trusted_network)

    def wait_for(self, call: Callable[[], Outcome]) -> Outcome:
        """Runs a library call that drives the workers, and would hang if the cluster were lost."""
        return self._started_dask_executor().wait_for(call)

    @property
    def _executor(self) -> Executor:
        if self._selected_executor is None:
            self._selected_executor = select_executor(self._settings, self.monitor, self._progress)
        return self._selected_executor

    @property
    def _backend_settings(self) -> BackendSettings:
        return BackendSettings(
            self.backend_choice.backend,
            self.backend_choice.in_process_gpu or 0,  # A Dask worker sees its own GPU as number 0.
            self._settings.device_memory_limit,
            self._job_id,
            self._part_rows or FULL_PART_ROWS,
        )

    def _choose_backend(self) -> BackendChoice:
        """Returns the executor's backend, and announces it the first time."""
        if self._choice is None:
            self._choice = self._executor.choose_backend()
            if self._settings.backend:
                announce = self._progress.warn if self._choice.is_warning else self._progress.info
                announce(str(self._choice))
        return self._choice

    def _leave_threads_if_outgrown(self, task_count: int, rows: float) -> None:
        """Selects worker processes instead of CPU threads, if a stage is large enough."""
        if self._has_futures or self.backend_choice.gpus or not self._executor.is_in_process:
            return
        if outgrows_threads(min(task_count, self.capacity().slots), rows):
            self._settings = replace(self._settings, needs_processes=True, backend=None)
            self.close()
            self._selected_executor = None
            self._is_started = False

    def _begin_work(self) -> BackendSettings:
        """Starts the executor, notes any use of GPUs, and returns the backend for the tasks."""
        self.start()
        self._has_used_gpus = self.backend_choice.backend == GPU
        return self._backend_settings

    def _started_dask_executor(self) -> DaskExecutor:
        executor = self._executor
        assert isinstance(executor, DaskExecutor), "This needs a Dask cluster."
        self.start()
        return executor
