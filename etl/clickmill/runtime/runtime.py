"""Runs tasks: on a Dask cluster of its own, on one that the user names, or in this process."""

import itertools
import queue
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.backends import GPU, BackendSettings
from clickmill.backends.gpu.budget import Budget
from clickmill.errors import ResourceError
from clickmill.runtime import nccl, preflight, sizing
from clickmill.runtime.allocation import granted_cores, granted_memory
from clickmill.runtime.backend_choice import Choice, choose_locally, choose_on
from clickmill.runtime.dispatching import Dispatch
from clickmill.runtime.executors import external
from clickmill.runtime.executors.cuda import CudaWorkers, cuda_orders
from clickmill.runtime.executors.in_process import THIS_PROCESS, InProcess
from clickmill.runtime.executors.local import local_workers
from clickmill.runtime.executors.threads import run_on_threads
from clickmill.runtime.monitor import FIRST_START_SECONDS, Watch
from clickmill.runtime.progress import Progress
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.tasks import Outcome, Task, on_backend
from clickmill.schema import FULL_PART_ROWS

if TYPE_CHECKING:
    from distributed import Client

QUEUED_PER_SLOT = 2
CLEAN_UP_SECONDS = 5


class Runtime:
    """Nothing starts until there is work."""

    def __init__(self, settings: RuntimeSettings, progress: Progress) -> None:
        self._settings, self._progress = settings, progress
        self.is_local = settings.is_local
        self.watch = Watch()
        self._stack = ExitStack()
        self.steps_by_node: Counter[str] = Counter()
        self.shared_folders: list[Path] = []
        """What every worker must see."""
        self._has_small_job = self._has_used_gpus = False
        self._compared: set[str] = set()
        self._job = uuid.uuid4().hex
        self._capacity: sizing.Capacity | None = None
        self._part_rows: int | None = None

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
        self._part_rows = part_rows or self._part_rows
        if self.is_local:
            self._capacity = self._local_capacity(self._part_rows)
            return self._capacity
        if self._capacity is None:
            is_asked = bool(self._settings.memory_limit)
            self._capacity = external.capacity_of(self.client, self.memory_limit, is_asked=is_asked)
        if gpus := len(self.choice.gpus):
            return sizing.with_gpus(self._capacity, gpus, self._budget, self._part_rows)
        return self._capacity

    def spare_dask(self) -> None:
        """For a job that takes less time than Dask does to start, unless workers were asked for."""
        self._has_small_job = self.is_local and not self._settings.workers

    def holds(self, part_rows: int) -> bool:
        if not self.is_local:
            return part_rows <= self.capacity().part_rows
        with suppress(ResourceError):
            return bool(self._local_capacity(part_rows))
        return False

    @cached_property
    def choice(self) -> Choice:
        if self.is_local:
            choice = choose_locally(self._settings, may_run_here=True)
        else:
            with self.watch.reporting_losses():
                choice = choose_on(self._connection, self._settings, self.on_each_worker)
        if self._settings.backend:
            (self._progress.warn if choice.is_warning else self._progress.say)(str(choice))
        return choice

    @property
    def backend(self) -> str | None:
        """None until there has been work to choose one for."""
        return self.choice.backend if "choice" in vars(self) else None

    def start(self) -> None:
        """Starts the workers or the GPU now, rather than with the first task."""
        self._in_process or self.client  # noqa: B018

    @cached_property
    def client(self) -> "Client":
        if self.spans_nodes:
            preflight.check_sight(self.on_each_worker, self.shared_folders)
        return self._connection

    def compare_with_cpu(self, *steps: str) -> None:
        """On GPUs, a job calls this before it gives any rows to these steps."""
        new = tuple(step for step in steps if step not in self._compared)
        if self.choice.backend != GPU or not new:
            return
        if self.choice.own_gpu is None:
            self.start()  # Starting Dask does not count as comparing.
        with self._progress.stage("compare with the CPU", []):
            on_each = self._in_process.on_each_worker if self._in_process else self.on_each_worker
            self._has_used_gpus = True
            preflight.check_backends_agree(on_each, self._backend_settings, new)
        self._compared.update(new)

    def confine_nccl(self) -> None:
        """A job calls this before it lets cuML connect the workers by NCCL."""
        with self.watch.reporting_losses():
            nccl.confine_on_cluster(self.client, self._settings.trusted_network)

    def ask_gpus(self, function: Callable[[BackendSettings], Outcome]) -> dict[str, Outcome]:
        """Returns each living worker's answer by its address. The function must be quick."""
        if self._in_process:
            return {THIS_PROCESS: function(self._backend_settings)}
        with self.watch.reporting_losses():
            return dict(self.client.run(function, self._backend_settings, on_error="ignore"))

    def end_job(self, clean_up: Callable[[BackendSettings], list[str]]) -> tuple[str, ...]:
        """Runs `clean_up` on the GPUs' workers, if they had work, and returns the fallbacks."""
        if not self._has_used_gpus:
            return ()
        self._has_used_gpus, found = False, [*self.choice.fallbacks]
        # This also runs after a failure, whose own error must not be hidden or held up.
        with suppress(Exception):
            if self._in_process:
                found += clean_up(self._backend_settings)
            else:
                options: dict[str, Any] = {
                    "on_error": "ignore",
                    "callback_timeout": CLEAN_UP_SECONDS,
                }
                answers = self.client.run(clean_up, self._backend_settings, **options)
                found += itertools.chain(*answers.values())
        self._job = uuid.uuid4().hex
        return tuple(dict.fromkeys(found))

    @cached_property
    def spans_nodes(self) -> bool:
        if self.is_local:
            return False
        with self.watch.reporting_losses():
            nodes = self._connection.run(external.node_name, on_error="ignore")
        return {*nodes.values()} != {external.node_name()}

    def run(
        self, name: str, tasks: Sequence[Task[Outcome]], *, in_bytes: bool = False
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Each task's index and outcome, as they finish.

        After a failure, earlier tasks still finish, so the error raised is always the first one.
        """
        if not tasks:
            return
        if self._has_small_job:
            with self._progress.stage(name, [task.weight for task in tasks]) as stage:
                yield from run_on_threads(tasks, self.capacity().slots, stage)
            return
        self.start()
        weights = [task.weight for task in tasks]
        with self._progress.stage(name, weights, in_bytes=in_bytes) as stage:
            slots = self.capacity().slots
            if self._in_process:
                self._has_used_gpus = True
                outcomes = self._in_process.run(self._backend_settings, tasks, slots, stage)
            else:
                outcomes = Dispatch(self, tasks, stage).run(QUEUED_PER_SLOT * slots + 1)
            with closing(outcomes):
                for index, outcome, node in outcomes:
                    self.steps_by_node[node] += 1
                    yield index, outcome

    def transfer(
        self, name: str, tasks: Sequence[Task[Outcome]], threads: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        """`run`, for tasks that move bytes and report those. On one machine they need no Dask."""
        if not self.is_local:
            yield from self.run(name, tasks, in_bytes=True)
        elif tasks:
            with self._progress.stage(name, [t.weight for t in tasks], in_bytes=True) as stage:
                yield from run_on_threads(tasks, self._settings.workers or threads, stage)

    def submit(
        self, function: Callable[..., Any], *arguments: Any, worker: str | None = None
    ) -> Any:
        """Returns a future. With `worker`, no other worker runs the function."""
        self._has_used_gpus = self.choice.backend == GPU
        call = self._backend_settings, function, *arguments
        if self._in_process:
            return self._in_process.submit(on_backend, *call)
        with self.watch.reporting_losses():
            key = f"{getattr(function, '__name__', 'task')}-{uuid.uuid4().hex}"
            return self.client.submit(on_backend, *call, key=key, workers=worker)

    def gather(
        self, futures: Sequence[Any], when_idle: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """The outcomes, or an error if the cluster can no longer produce them."""
        if self.is_local and self._in_process:
            return self._in_process.gather(futures)
        import asyncio

        async def fetch() -> Any:
            return await self._connection.gather(list(futures), asynchronous=True)

        with self.watch.reporting_losses():
            loop: Any = self._connection.loop
            fetching = asyncio.run_coroutine_threadsafe(fetch(), loop.asyncio_loop)
            finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
            fetching.add_done_callback(finished.put)
            try:
                return self.watch.next(self._connection, finished, when_idle).result()  # type: ignore[no-any-return]
            finally:
                fetching.cancel()

    def wait_for(self, call: Callable[[], Outcome]) -> Outcome:
        """For a library that blocks while it drives the workers, and may do so for ever."""
        finished: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def attempt() -> None:
            try:
                finished.put((call(), None))
            except Exception as error:
                finished.put((None, error))

        threading.Thread(target=attempt, daemon=True).start()
        outcome, error = self.watch.next(self._connection, finished)
        if error:
            raise error
        return outcome  # type: ignore[no-any-return]

    @property
    def _backend_settings(self) -> BackendSettings:
        choice, limit = self.choice, self._settings.device_memory_limit
        part_rows = self._part_rows or FULL_PART_ROWS
        return BackendSettings(choice.backend, choice.own_gpu or 0, limit, self._job, part_rows)

    @property
    def _budget(self) -> Budget:
        return self.choice.budget(self._settings.device_memory_limit)

    @cached_property
    def _in_process(self) -> InProcess | None:
        if self.choice.own_gpu is None:
            return None
        here = InProcess(self.choice.own_gpu, self.capacity().slots, self.watch)
        self._stack.callback(here.close)
        return here

    @cached_property
    def _connection(self) -> "Client":
        if not self.is_local:
            client = self._settings.client or self._stack.enter_context(
                external.connect(self._settings.scheduler or "")
            )
            self.watch.await_workers(client, self._settings.workers or 1, self._progress)
            return client
        slots, gpus = self.capacity().slots, tuple(gpu.id for gpu in self.choice.gpus)
        if "Dask-CUDA" in self.choice.libraries:
            orders = cuda_orders(self._settings, self.choice, slots)
            self.watch.local = self._stack.enter_context(
                closing(CudaWorkers(orders, self.watch.log))
            )
            client = self.watch.local.connect(FIRST_START_SECONDS)
        else:
            seats = gpus or (None,) * slots
            self.watch.local = self._stack.enter_context(closing(local_workers()))
            client = self.watch.local.connect(seats, slots // len(seats), self.watch.log)
        self.watch.await_workers(client, len(gpus) or slots, self._progress)
        return client

    def on_each_worker(
        self, function: Callable[..., Outcome], *arguments: Any
    ) -> dict[str, Outcome]:
        """By the workers' addresses."""
        client = self._connection
        submit = partial(client.submit, function, *arguments, pure=False, allow_other_workers=True)
        with self.watch.reporting_losses(), self.watch.patience(FIRST_START_SECONDS):
            futures = {address: submit(workers=[address]) for address in client.nthreads()}
            return dict(zip(futures, self.gather(list(futures.values())), strict=True))

    def _local_capacity(self, part_rows: int | None) -> sizing.Capacity:
        started = self._capacity if self.watch.local else None
        limit, cores = self.memory_limit, granted_cores()
        if gpus := self.choice.gpus:
            if started:
                return sizing.with_gpus(started, len(gpus), self._budget, part_rows)
            return sizing.gpu_capacity(limit, cores, len(gpus), self._budget, part_rows)
        workers = started.slots if started else self._settings.workers
        return sizing.local_capacity(limit, cores, workers, part_rows)
