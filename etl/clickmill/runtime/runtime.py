"""Runs tasks on Dask: on a cluster of its own, or on one that the user names."""

import itertools
import os
import queue
import sys
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.errors import ResourceError, UsageError
from clickmill.runtime import sizing
from clickmill.runtime.granted import granted_cores, granted_memory
from clickmill.runtime.local import LocalWorkers, local_workers
from clickmill.runtime.progress import Progress
from clickmill.runtime.tasks import Outcome, Task, run_task, tell_client
from clickmill.runtime.threads import run_on_threads

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_SECONDS = 20
WORKERLESS_SECONDS = 60
"""How long a job goes on with no worker at all."""
FIRST_START_SECONDS = 600
"""Local workers may have to compile the kernels, from a slow shared filesystem."""
SLOW_START_SECONDS = 3
HEALTH_CHECK_SECONDS = 1.0
QUEUED_PER_SLOT = 2


@dataclass(frozen=True)
class RuntimeSettings:
    client: "Client | None"
    scheduler: str | None
    workers: int | None
    memory_limit: int | None


class Runtime:
    """Nothing starts until there is work."""

    def __init__(self, settings: RuntimeSettings, progress: Progress) -> None:
        self._settings, self._progress = settings, progress
        self.is_local = settings.client is None and settings.scheduler is None
        self.worker_log = Path(os.devnull)
        self._stack = ExitStack()
        self._local: LocalWorkers | None = None
        self._client: Client | None = None
        self._capacity: sizing.Capacity | None = None
        self._part_rows: int | None = None
        self._workers_seen_at = 0.0

    def close(self) -> None:
        self._stack.close()

    @property
    def versions(self) -> dict[str, str]:
        """Of the libraries that this process has loaded. Asking for others would load them."""
        loaded = (sys.modules.get(name) for name in ("dask", "distributed", "numpy", "pyarrow"))
        return {module.__name__: module.__version__ for module in loaded if module}

    @property
    def memory_limit(self) -> int:
        granted = granted_memory()
        return min(
            granted, self._settings.memory_limit or int(granted * sizing.DEFAULT_MEMORY_SHARE)
        )

    def capacity(self, part_rows: int | None = None) -> sizing.Capacity:
        """`part_rows` is the size of parts that must fit, from now on."""
        if self.is_local:
            self._part_rows = part_rows or self._part_rows
            self._capacity = self._local_capacity(self._part_rows)
        elif self._capacity is None:
            self._capacity = self._remote_capacity()
        return self._capacity

    def holds(self, part_rows: int) -> bool:
        if not self.is_local:
            return part_rows <= self.capacity().part_rows
        with suppress(ResourceError):
            return bool(self._local_capacity(part_rows))
        return False

    @property
    def client(self) -> "Client":
        if self._client is None:
            if self.is_local:
                wanted, seconds = self.capacity().slots, FIRST_START_SECONDS
                self._local = self._stack.enter_context(closing(local_workers()))
                client = self._local.connect(wanted, self.worker_log)
            else:
                client = self._settings.client or self._connect()
                wanted, seconds = self._settings.workers or 1, WORKERLESS_SECONDS
            self._await_workers(client, wanted, seconds)
            self._client = client
        return self._client

    def run(
        self, name: str, tasks: Sequence[Task[Outcome]], *, in_bytes: bool = False
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Each task's index and outcome, as they finish.

        After a failure, earlier tasks still finish, so the error raised is always the first one.
        """
        if not tasks:
            return
        client, topic = self.client, f"clickmill-{uuid.uuid4().hex}"
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        running: dict[Future[Any], int] = {}
        waiting = enumerate(tasks)
        failed: Future[Any] | None = None
        most_running = QUEUED_PER_SLOT * self.capacity().slots + 1
        with (
            self._progress.stage(name, [task.weight for task in tasks], in_bytes=in_bytes) as stage,
            ExitStack() as end,
        ):
            client.subscribe_topic(topic, lambda event: stage.update(*event[1]))
            end.callback(_abandon, client, topic, running)
            while True:
                room = 0 if failed else most_running - len(running)
                for index, task in itertools.islice(waiting, room):
                    future = self.submit(run_task, task.call, partial(tell_client, topic, index))
                    running[future] = index
                    future.add_done_callback(finished.put)
                if not running:
                    break
                future = self._next(finished)
                if future not in running:
                    continue
                index = running.pop(future)
                # An outcome lost with its worker is made again, and gathering waits for it.
                if future.status not in ("error", "cancelled"):
                    [(outcome, rows)] = self.gather([future])
                    stage.update(index, rows or tasks[index].rows, 1)
                    yield index, outcome
                else:
                    failed = future
                    for later in [each for each in running if running[each] > index]:
                        del running[later]
                        later.release()
            if failed:
                self.gather([failed])

    def transfer(
        self, name: str, tasks: Sequence[Task[Outcome]], threads: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        """`run`, for tasks that move bytes and report those. On one machine they need no Dask."""
        if not self.is_local:
            yield from self.run(name, tasks, in_bytes=True)
        elif tasks:
            with self._progress.stage(name, [t.weight for t in tasks], in_bytes=True) as stage:
                yield from run_on_threads(tasks, self._settings.workers or threads, stage)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        with self._reporting_losses():
            return self.client.submit(function, *arguments, pure=False)

    def gather(self, futures: Sequence["Future[Any]"]) -> list[Any]:
        """The outcomes, or an error if the cluster can no longer produce them."""
        import asyncio

        async def fetch() -> Any:
            return await self.client.gather(list(futures), asynchronous=True)

        with self._reporting_losses():
            loop: Any = self.client.loop
            fetching = asyncio.run_coroutine_threadsafe(fetch(), loop.asyncio_loop)
            finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
            fetching.add_done_callback(finished.put)
            try:
                return self._next(finished).result()  # type: ignore[no-any-return]
            finally:
                fetching.cancel()

    def _next(self, finished: "queue.SimpleQueue[Any]") -> Any:
        self._workers_seen_at = time.monotonic()
        while True:
            try:
                return finished.get(timeout=HEALTH_CHECK_SECONDS)
            except queue.Empty:
                self._count_workers(self.client, WORKERLESS_SECONDS, 1)

    def _await_workers(self, client: "Client", wanted: int, seconds: float) -> None:
        self._workers_seen_at = time.monotonic()
        explained = not self.is_local
        while self._count_workers(client, seconds, wanted) < wanted:
            time.sleep(0.01)
            if not explained and time.monotonic() - self._workers_seen_at > SLOW_START_SECONDS:
                self._progress.say("Starting workers. The first start compiles the kernels.")
                explained = True

    def _count_workers(self, client: "Client", patience: float, wanted: int) -> int:
        with self._reporting_losses():
            if client.status != "running":
                raise ConnectionError
            workers = len(client.nthreads())
        if workers >= wanted:
            self._workers_seen_at = time.monotonic()
        elif self._local and not self._local.alive:
            raise self._lost("The local workers ended")
        elif time.monotonic() - self._workers_seen_at > patience:
            raise self._lost(
                f"The scheduler has had {workers} of {wanted} workers for {patience} s"
            )
        return workers

    @contextmanager
    def _reporting_losses(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker
        from distributed.client import ClosedClientError
        from distributed.comm.core import CommClosedError

        try:
            yield
        except KilledWorker:
            raise self._lost("Workers died again and again, perhaps for lack of memory") from None
        except (CancelledError, ClosedClientError, CommClosedError, ConnectionError):
            raise self._lost("The connection to the Dask scheduler was lost") from None

    def _lost(self, what: str) -> ResourceError:
        logs = self.worker_log if self.is_local else "the logs of the scheduler and its workers"
        return ResourceError(f"{what}.\nSee {logs}. The same command continues the job.")

    def _connect(self) -> "Client":
        from distributed import Client

        target = self._settings.scheduler or ""
        is_file = os.path.isfile(target)
        if not is_file and ":" not in target:
            raise UsageError(
                f'--scheduler "{target}" is neither a scheduler file nor an address.\n'
                "Give the file that `dask scheduler --scheduler-file` wrote, or tcp://HOST:PORT."
            )
        where = {"scheduler_file" if is_file else "address": target}
        try:
            client = Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ResourceError(
                f"No Dask scheduler answers at {target} ({error}).\n"
                "Check the address, or leave out --scheduler to run on this machine."
            ) from None
        return self._stack.enter_context(client)  # type: ignore[no-any-return]

    def _local_capacity(self, part_rows: int | None) -> sizing.Capacity:
        started = self._capacity.slots if self._capacity and self._client else None
        workers = started or self._settings.workers
        return sizing.local_capacity(self.memory_limit, granted_cores(), workers, part_rows)

    def _remote_capacity(self) -> sizing.Capacity:
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        nodes: dict[str, int] = {}
        for worker in workers:
            nodes[worker["host"]] = nodes.get(worker["host"], 0) + worker["nthreads"]
        # Dask spills or pauses a worker well before its own limit.
        limits = [w["memory_limit"] // 2 // w["nthreads"] for w in workers if w["memory_limit"]]
        if self._settings.memory_limit or not limits:
            limits.append(self.memory_limit // max(nodes.values()))
        return sizing.Capacity(sum(nodes.values()), max(0, min(limits) - sizing.WORKER_BYTES))


def _abandon(client: "Client", topic: str, running: "dict[Future[Any], int]") -> None:
    for future in running:
        future.release()
    if client.status == "running":
        client.unsubscribe_topic(topic)
