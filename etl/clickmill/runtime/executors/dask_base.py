"""This module holds what all executors that use a Dask cluster have in common."""

import queue
import threading
import uuid
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from clickmill.runtime.executors.base import Executor
from clickmill.runtime.executors.dispatch import Dispatcher
from clickmill.runtime.monitor import FIRST_START_SECONDS, Monitor
from clickmill.runtime.progress import Progress, Stage
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.tasks import Outcome, Task

if TYPE_CHECKING:
    from distributed import Client

SUBMITTED_PER_SLOT = 2
"""Each slot has one task running and one queued, so a worker never waits for the client."""


class DaskExecutor(Executor):
    """An executor that runs tasks on a Dask cluster. A subclass provides the client.

    Every wait goes through the monitor, so a lost cluster raises an error instead of hanging.
    """

    def __init__(self, settings: RuntimeSettings, monitor: Monitor, progress: Progress) -> None:
        self._settings = settings
        self._monitor = monitor
        self._progress = progress
        self._stack = ExitStack()

    @property
    @abstractmethod
    def client(self) -> "Client":
        """Returns the client of the running cluster."""

    def run(
        self, tasks: Sequence[Task[Outcome]], slots: int, stage: Stage
    ) -> Generator[tuple[int, Outcome, str], None, None]:
        dispatcher = Dispatcher(self, self._monitor, tasks, stage)
        return dispatcher.run(max_submitted=SUBMITTED_PER_SLOT * slots + 1)

    def submit(
        self, function: Callable[..., Any], *arguments: Any, name: str, worker: str | None = None
    ) -> Any:
        key = f"{name}-{uuid.uuid4().hex}"
        with self._monitor.translating_errors():
            return self.client.submit(function, *arguments, key=key, workers=worker)

    def gather(
        self, futures: Sequence[Any], on_idle: Callable[[], None] | None = None
    ) -> list[Any]:
        """Returns the futures' values, or raises if the cluster can no longer produce them.

        `on_idle` is called about once a second during the wait, and may raise to abandon it.
        """
        import asyncio

        client = self.client

        async def fetch() -> Any:
            return await client.gather(list(futures), asynchronous=True)

        with self._monitor.translating_errors():
            loop: Any = client.loop
            fetching = asyncio.run_coroutine_threadsafe(fetch(), loop.asyncio_loop)
            finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
            fetching.add_done_callback(finished.put)
            try:
                self._monitor.wait_for_next(finished, client, on_idle)
                values: list[Any] = fetching.result()
                return values
            finally:
                fetching.cancel()

    def on_each_worker(
        self, function: Callable[..., Outcome], *arguments: Any
    ) -> dict[str, Outcome]:
        client = self.client
        with self._monitor.translating_errors(), self._monitor.stall_timeout(FIRST_START_SECONDS):
            futures = {
                address: client.submit(
                    function, *arguments, pure=False, workers=[address], allow_other_workers=True
                )
                for address in client.nthreads()
            }
            return dict(zip(futures, self.gather(list(futures.values())), strict=True))

    def query_workers(
        self, function: Callable[..., Outcome], *arguments: Any, timeout: float | None = None
    ) -> dict[str, Outcome]:
        client = self.client
        options: dict[str, Any] = {"on_error": "ignore"}
        if timeout is not None:
            options["callback_timeout"] = timeout
        with self._monitor.translating_errors():
            return dict(client.run(function, *arguments, **options))

    def wait_for(self, call: Callable[[], Outcome]) -> Outcome:
        """Runs a blocking call on a thread, and raises if the cluster is lost before it returns."""
        finished: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def run_call() -> None:
            try:
                finished.put((call(), None))
            except Exception as error:
                finished.put((None, error))

        threading.Thread(target=run_call, daemon=True).start()
        outcome, error = self._monitor.wait_for_next(finished, self.client)
        if error:
            raise error
        return outcome  # type: ignore[no-any-return]

    def close(self) -> None:
        self._stack.close()
