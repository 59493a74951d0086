"""Runs tasks on threads of this process: for work that waits on a GPU, a network or a codec."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any

from clickmill.runtime.progress import Stage
from clickmill.runtime.tasks import Outcome, Task, run_task

STOP_SECONDS = 1


def run_on_threads(
    tasks: Sequence[Task[Outcome]], count: int, stage: Stage, *, cancels_later: bool = False
) -> Generator[tuple[int, Outcome], None, None]:
    """After a failure, no task starts, and those that run still finish.

    With `cancels_later`, those that come after the failed one stop at their next report instead.
    """
    waiting, stopped = deque(enumerate(tasks)), threading.Event()
    finished: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
    failures: dict[int, BaseException] = {}

    def listen(index: int, rows: int, share: float) -> None:
        if stopped.is_set() or (cancels_later and index > min(list(failures), default=index)):
            raise CancelledError
        stage.update(index, rows, share)

    def work() -> None:
        with suppress(IndexError):  # None is waiting.
            while not failures and not stopped.is_set():
                index, task = waiting.popleft()
                try:
                    outcome, rows = run_task(task.call, partial(listen, index))
                except BaseException as error:
                    failures[index] = error
                else:
                    stage.update(index, rows or task.rows, 1)
                    finished.put((index, outcome))
        finished.put(None)

    # Daemons, unlike an executor's threads, cannot hold up a stop while they wait for a server.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(count, len(tasks)))]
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
    """Runs calls as Dask does: a future among the arguments, or in a list, arrives as its value.

    Its threads are daemons, so a call that hangs in a driver cannot hold up a stop.
    """

    def __init__(self, threads: int) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls, self._is_closed = queue.SimpleQueue(), False
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        # Calls start in order, so whatever one waits for is already running.
        future: Future[Any] = Future()
        self._calls.put((future, lambda: function(*map(_value, arguments))))
        return future

    def gather(self, futures: Sequence[Future[Any]]) -> list[Any]:
        return [future.result() for future in futures]

    def close(self) -> None:
        """Cancels the calls that have not started, and waits briefly for the others."""
        self._is_closed = True
        for _ in self._threads:
            self._calls.put(None)
        _join_briefly(self._threads)

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                if self._is_closed:
                    raise CancelledError
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del future, call  # An idle thread must not keep a task's rows alive.


def _value(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_value(item) for item in argument]
    return argument.result() if isinstance(argument, Future) else argument


def _join_briefly(threads: Sequence[threading.Thread]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, deadline - time.monotonic()))
