"""This module runs tasks on threads. Kernels, codecs and file access all release the GIL.

The threads are daemons. Unlike those of `ThreadPoolExecutor`, they cannot keep the process from
exiting while they wait for a server or hang in a driver.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

from clickmill.runtime.parallel_time import PARALLEL_TIME
from clickmill.runtime.progress import Stage
from clickmill.runtime.tasks import Outcome, Task, run_task
from clickmill.storage.cancellation import cancel_writes_when

JOIN_SECONDS = 1
"""How long a stop waits for running calls before it abandons them. They can write no more."""


def run_on_threads(
    tasks: Sequence[Task[Outcome]],
    thread_count: int,
    stage: Stage,
    *,
    cancel_later_tasks: bool = False,
) -> Generator[tuple[int, Outcome], None, None]:
    """Yields each task's index and outcome, as the tasks finish.

    After a failure no new task starts, running tasks finish, and the error of the earliest failed
    task is raised. With `cancel_later_tasks`, running tasks that come after the failed one stop at
    their next progress report instead.
    """
    pending = deque(enumerate(tasks))
    stopped = threading.Event()
    # Each thread puts None on this queue when it ends.
    finished: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
    failures: dict[int, BaseException] = {}

    def on_progress(index: int, rows: int, fraction: float) -> None:
        if stopped.is_set():
            raise CancelledError
        # The list is a copy, because another thread may add a failure meanwhile.
        if cancel_later_tasks and any(failed < index for failed in list(failures)):
            raise CancelledError
        stage.update(index, rows, fraction)

    def work() -> None:
        cancel_writes_when(stopped)
        while not failures and not stopped.is_set():
            try:
                index, task = pending.popleft()
            except IndexError:
                break
            try:
                with PARALLEL_TIME.working():
                    outcome, rows = run_task(task.call, partial(on_progress, index))
            except BaseException as error:
                failures[index] = error
            else:
                stage.update(index, rows or task.rows, 1)
                finished.put((index, outcome))
        finished.put(None)

    thread_count = min(thread_count, len(tasks))
    threads = [threading.Thread(target=work, daemon=True) for _ in range(thread_count)]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            yield from iter(finished.get, None)
    finally:
        stopped.set()
        _join_briefly(threads)
    if failures:
        raise failures[min(failures)]


class ThreadPool:
    """A pool of threads with the `submit` and `gather` of a Dask client.

    As in Dask, a future among a call's arguments, or in a list among them, arrives as its value.
    """

    def __init__(self, threads: int) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Queues a call, and returns its future."""
        # This cannot deadlock: calls start in order, so any future that one needs has started.
        future: Future[Any] = Future()
        self._calls.put((future, partial(_call_with_results, function, arguments)))
        return future

    def gather(self, futures: Sequence[Future[Any]]) -> list[Any]:
        """Waits for the futures, and returns their values in order."""
        return [future.result() for future in futures]

    def close(self) -> None:
        """Cancels the calls that have not started, and waits briefly for the others."""
        self._closed.set()
        for _ in self._threads:
            self._calls.put(None)
        _join_briefly(self._threads)

    def _work(self) -> None:
        cancel_writes_when(self._closed)
        for future, call in iter(self._calls.get, None):
            try:
                if self._closed.is_set():
                    raise CancelledError
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del future, call  # An idle thread must not keep a task's rows alive.


def _call_with_results(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    values = [_resolve_futures(argument) for argument in arguments]
    with PARALLEL_TIME.working():
        return function(*values)


def _resolve_futures(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_resolve_futures(item) for item in argument]
    return argument.result() if isinstance(argument, Future) else argument


def _join_briefly(threads: Sequence[threading.Thread]) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    for thread in threads:
        if thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))
