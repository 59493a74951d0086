"""This module hands one stage's tasks to Dask a few at a time, and collects their outcomes."""

import itertools
import queue
import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol

from clickmill.runtime.allocation import node_name
from clickmill.runtime.monitor import Monitor
from clickmill.runtime.progress import Stage
from clickmill.runtime.tasks import Listener, Outcome, Task, run_task

if TYPE_CHECKING:
    from distributed import Client, Future


class Submitter(Protocol):
    """The methods of `DaskExecutor` that a `Dispatcher` uses. They are documented there."""

    @property
    def client(self) -> "Client":
        """Returns the client of the running cluster."""

    def submit(
        self, function: Callable[..., Any], *arguments: Any, name: str, worker: str | None = None
    ) -> Any: ...

    def gather(
        self, futures: Sequence[Any], on_idle: Callable[[], None] | None = None
    ) -> list[Any]: ...


class _WorkerLostError(Exception):
    """The worker that a task was pinned to is gone, and the task has been submitted again."""


class Dispatcher(Generic[Outcome]):
    """An object that runs the tasks of one stage on a Dask cluster, in order of their indices."""

    def __init__(
        self, executor: Submitter, monitor: Monitor, tasks: Sequence[Task[Outcome]], stage: Stage
    ) -> None:
        self._executor = executor
        self._monitor = monitor
        self._tasks = tasks
        self._stage = stage
        self._progress_topic = f"clickmill-{uuid.uuid4().hex}"
        self._finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._submitted: dict[Future[Any], int] = {}
        """The task index of each future whose outcome is still awaited."""
        self._pinned_workers = {task.worker for task in tasks if task.worker}
        """The workers that tasks are pinned to, and that are not known to be lost."""

    def run(self, max_submitted: int) -> Generator[tuple[int, Outcome, str], None, None]:
        """Yields each task's index, its outcome and the node that ran it, as the tasks finish."""
        client = self._executor.client
        client.subscribe_topic(self._progress_topic, self._on_progress)
        try:
            yield from self._outcomes(max_submitted)
        finally:
            for future in self._submitted:
                future.release()
            if client.status == "running":
                client.unsubscribe_topic(self._progress_topic)

    def _on_progress(self, event: tuple[float, tuple[int, int, float]]) -> None:
        _timestamp, (index, rows, fraction) = event
        self._stage.update(index, rows, fraction)

    def _outcomes(self, max_submitted: int) -> Generator[tuple[int, Outcome, str], None, None]:
        executor = self._executor
        unsubmitted = iter(range(len(self._tasks)))
        failed = None
        while True:
            if failed is None:
                for index in itertools.islice(unsubmitted, max_submitted - len(self._submitted)):
                    self._submit(index)
            if not self._submitted:
                break
            future = self._monitor.wait_for_next(
                self._finished, executor.client, self._resubmit_from_lost_workers
            )
            if future not in self._submitted:  # It was cancelled or submitted again.
                continue
            if future.status in ("error", "cancelled"):
                # Earlier tasks go on, so the error that is raised does not depend on timing.
                failed = future
                self._cancel_after(self._submitted.pop(future))
                continue
            try:
                # Dask recomputes an outcome that was lost with its worker, and this waits for it.
                on_idle = partial(self._raise_if_resubmitted, future)
                [(outcome, rows, node)] = executor.gather([future], on_idle)
            except _WorkerLostError:
                continue
            index = self._submitted.pop(future)
            self._stage.update(index, rows or self._tasks[index].rows, 1)
            yield index, outcome, node
        if failed is not None:
            executor.gather([failed])  # This raises the task's error.

    def _submit(self, index: int) -> None:
        task = self._tasks[index]
        listener = partial(_send_progress, self._progress_topic, index)
        worker = task.worker if task.worker in self._pinned_workers else None
        future = self._executor.submit(
            _run_on_worker, task.call, listener, name="run_on_worker", worker=worker
        )
        self._submitted[future] = index
        future.add_done_callback(self._finished.put)

    def _cancel_after(self, failed_index: int) -> None:
        for future, index in list(self._submitted.items()):
            if index > failed_index:
                del self._submitted[future]
                future.release()

    def _resubmit_from_lost_workers(self) -> None:
        """Submits a lost worker's pinned tasks to any worker. Dask would let them wait for ever."""
        if not self._pinned_workers:
            return
        with self._monitor.translating_errors():
            lost = self._pinned_workers - self._executor.client.nthreads().keys()
        self._pinned_workers -= lost
        for future, index in list(self._submitted.items()):
            if self._tasks[index].worker in lost:
                del self._submitted[future]
                future.release()
                self._submit(index)

    def _raise_if_resubmitted(self, future: "Future[Any]") -> None:
        self._resubmit_from_lost_workers()
        if future not in self._submitted:
            raise _WorkerLostError


def _run_on_worker(call: Callable[[], Any], listener: Listener) -> tuple[Any, int, str]:
    """Runs a task on a worker. Returns its outcome, the rows it reported and the node's name."""
    outcome, rows = run_task(call, listener)
    return outcome, rows, node_name()


def _send_progress(topic: str, index: int, rows: int, fraction: float) -> None:
    """Sends a task's progress from its worker to the client, or stops a task that was cancelled."""
    from distributed import get_worker

    worker = get_worker()
    task_state = worker.state.tasks.get(worker.get_current_task())
    if task_state is None or task_state.state == "cancelled":
        raise CancelledError
    worker.log_event(topic, (index, rows, fraction))
