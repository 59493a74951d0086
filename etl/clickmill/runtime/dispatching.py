"""Hands one stage's tasks to Dask a few at a time, and collects their outcomes."""

import itertools
import queue
import uuid
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol

from clickmill.runtime.monitor import Watch
from clickmill.runtime.progress import Stage
from clickmill.runtime.tasks import Outcome, Task, run_on_worker, tell_client

if TYPE_CHECKING:
    from distributed import Client, Future


class Submitter(Protocol):
    """What a `Dispatch` needs of the runtime."""

    watch: Watch

    @property
    def client(self) -> "Client": ...

    def submit(self, function: Any, *arguments: Any, worker: str | None = None) -> Any: ...

    def gather(self, futures: Sequence[Any], when_idle: Callable[[], None]) -> list[Any]: ...


class _WorkerLostError(Exception):
    """The worker that a task was bound to is gone."""


class Dispatch(Generic[Outcome]):
    """The run of one stage on a Dask cluster."""

    def __init__(self, runtime: Submitter, tasks: Sequence[Task[Outcome]], stage: Stage) -> None:
        self._runtime, self._tasks, self._stage = runtime, tasks, stage
        self._topic = f"clickmill-{uuid.uuid4().hex}"
        self._finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._running: dict[Future[Any], int] = {}
        self._bound_workers = {task.worker for task in tasks if task.worker}
        """The workers that tasks are bound to, and that are not known to be lost."""

    def run(self, max_running: int) -> Generator[tuple[int, Outcome, str], None, None]:
        """Yields each task's index, its outcome and the node that ran it."""
        client = self._runtime.client
        client.subscribe_topic(self._topic, lambda event: self._stage.update(*event[1]))
        try:
            yield from self._outcomes(max_running)
        finally:
            for future in self._running:
                future.release()
            if client.status == "running":
                client.unsubscribe_topic(self._topic)

    def _outcomes(self, max_running: int) -> Generator[tuple[int, Outcome, str], None, None]:
        runtime, running = self._runtime, self._running
        waiting, failed = iter(range(len(self._tasks))), None
        while True:
            for index in itertools.islice(waiting, 0 if failed else max_running - len(running)):
                self._start(index)
            if not running:
                break
            future = runtime.watch.next(runtime.client, self._finished, self._unbind_from_lost)
            if future not in running:
                continue
            if future.status in ("error", "cancelled"):
                failed, index = future, running.pop(future)
                for later in [each for each in running if running[each] > index]:
                    del running[later]
                    later.release()
                continue
            try:
                # An outcome lost with its worker is made again, and gathering waits for it.
                [(outcome, rows, node)] = runtime.gather([future], partial(self._check, future))
            except _WorkerLostError:
                continue
            index = running.pop(future)
            self._stage.update(index, rows or self._tasks[index].rows, 1)
            yield index, outcome, node
        if failed:
            runtime.gather([failed], lambda: None)

    def _start(self, index: int) -> None:
        task, listener = self._tasks[index], partial(tell_client, self._topic, index)
        worker = task.worker if task.worker in self._bound_workers else None
        future = self._runtime.submit(run_on_worker, task.call, listener, worker=worker)
        self._running[future] = index
        future.add_done_callback(self._finished.put)

    def _unbind_from_lost(self) -> None:
        """Starts a lost worker's tasks again on any other. Dask would let them wait for ever."""
        if not self._bound_workers:
            return
        with self._runtime.watch.reporting_losses():
            lost = self._bound_workers - self._runtime.client.nthreads().keys()
        self._bound_workers -= lost
        for future, index in list(self._running.items()):
            if self._tasks[index].worker in lost:
                del self._running[future]
                future.release()
                self._start(index)

    def _check(self, awaited: "Future[Any]") -> None:
        self._unbind_from_lost()
        if awaited not in self._running:
            raise _WorkerLostError
