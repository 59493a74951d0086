"""Runs tasks on threads of this process: for work that waits on a network, a disk or a codec."""

import queue
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any

from clickmill.runtime.progress import Stage
from clickmill.runtime.tasks import Outcome, Task, run_task

STOP_SECONDS = 0.3


def run_on_threads(
    tasks: Sequence[Task[Outcome]], count: int, stage: Stage
) -> Generator[tuple[int, Outcome], None, None]:
    """After a failure, no task starts, and those that run still finish."""
    waiting, stopped = deque(enumerate(tasks)), threading.Event()
    finished: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
    failures: dict[int, BaseException] = {}

    def listen(index: int, rows: int, share: float) -> None:
        if stopped.is_set():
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
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(STOP_SECONDS)
    if failures:
        raise failures[min(failures)]
