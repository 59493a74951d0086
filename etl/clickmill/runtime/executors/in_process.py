"""This executor runs a job on threads of this process, so no cluster has to start.

It is the default for a machine's CPUs, and for a single GPU.
"""

import queue
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from clickmill.backends.gpu import probe
from clickmill.runtime import sizing
from clickmill.runtime.allocation import node_name
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.executors.base import Executor
from clickmill.runtime.executors.threads import ThreadPool, run_on_threads
from clickmill.runtime.monitor import FIRST_START_SECONDS, Monitor
from clickmill.runtime.progress import Stage
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.tasks import Outcome, Task

THIS_PROCESS = "this process"
"""The name that is used where other executors give a worker's address."""


class InProcessExecutor(Executor):
    """An executor whose only worker is this process."""

    is_in_process = True

    def __init__(self, settings: RuntimeSettings, choice: BackendChoice, monitor: Monitor) -> None:
        self._settings = settings
        self._choice = choice
        self._monitor = monitor
        self._pool: ThreadPool | None = None
        self._started_capacity: sizing.Capacity | None = None
        self._capacities: dict[int | None, sizing.Capacity] = {}

    def choose_backend(self) -> BackendChoice:
        return self._choice

    def capacity(self, part_rows: int | None) -> sizing.Capacity:
        # Every stage asks, and the answer takes reading the files of several cgroups.
        if part_rows not in self._capacities:
            self._capacities[part_rows] = sizing.machine_capacity(
                self._settings, self._choice, part_rows, self._started_capacity
            )
        return self._capacities[part_rows]

    def start(self, part_rows: int | None) -> None:
        capacity = self.capacity(part_rows)
        self._pool = ThreadPool(capacity.slots)
        if self._choice.in_process_gpu is None:
            self._started_capacity = capacity
            self._capacities.clear()
        else:
            # CUDA starts in the background. If it fails, the comparison with the CPU says why.
            self._pool.submit(probe.smoke_test, self._choice.in_process_gpu)

    def run(
        self, tasks: Sequence[Task[Outcome]], slots: int, stage: Stage
    ) -> Generator[tuple[int, Outcome, str], None, None]:
        with closing(run_on_threads(tasks, slots, stage, cancel_later_tasks=True)) as outcomes:
            for index, outcome in outcomes:
                yield index, outcome, node_name()

    def submit(
        self, function: Callable[..., Any], *arguments: Any, name: str, worker: str | None = None
    ) -> Any:
        assert self._pool, "The executor has not been started."
        return self._pool.submit(function, *arguments)

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        # Waiting through the monitor turns a GPU that hangs into an error.
        finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(lambda _: finished.put(None))
        for _ in futures:
            self._monitor.wait_for_next(finished)
        return [future.result() for future in futures]

    def on_each_worker(
        self, function: Callable[..., Outcome], *arguments: Any
    ) -> dict[str, Outcome]:
        with self._monitor.stall_timeout(FIRST_START_SECONDS):
            [outcome] = self.gather([self.submit(function, *arguments, name="on_each_worker")])
        return {THIS_PROCESS: outcome}

    def query_workers(
        self, function: Callable[..., Outcome], *arguments: Any, timeout: float | None = None
    ) -> dict[str, Outcome]:
        return {THIS_PROCESS: function(*arguments)}

    def close(self) -> None:
        if self._pool:
            self._pool.close()
