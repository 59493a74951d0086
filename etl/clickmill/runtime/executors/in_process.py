"""Runs a job for one GPU on threads of this process, which spares it the start of a cluster."""

import queue
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from clickmill.backends import BackendSettings, host
from clickmill.backends.gpu import probe
from clickmill.runtime.executors.external import node_name
from clickmill.runtime.executors.threads import ThreadPool, run_on_threads
from clickmill.runtime.monitor import FIRST_START_SECONDS, Watch
from clickmill.runtime.progress import Stage
from clickmill.runtime.tasks import Outcome, Task, on_backend

THIS_PROCESS = "this process"
"""Stands in the place of a worker's address."""


class InProcess:
    """Does for one GPU what `Runtime` otherwise has Dask do."""

    def __init__(self, gpu_index: int, threads: int, watch: Watch) -> None:
        self._watch, self._pool = watch, ThreadPool(threads)
        # CUDA starts while the CPU's kernels load. Should it fail, the comparison says why.
        self._pool.submit(probe.try_out, gpu_index)

    def close(self) -> None:
        self._pool.close()

    def run(
        self, settings: BackendSettings, tasks: Sequence[Task[Outcome]], threads: int, stage: Stage
    ) -> Generator[tuple[int, Outcome, str], None, None]:
        """Yields each task's index, its outcome and the name of this node."""
        on_gpu = [replace(t, call=partial(on_backend, settings, t.call)) for t in tasks]
        with closing(run_on_threads(on_gpu, threads, stage, cancels_later=True)) as outcomes:
            for index, outcome in outcomes:
                yield index, outcome, node_name()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._pool.submit(function, *arguments)

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(lambda _: finished.put(None))
        for _ in futures:
            self._watch.next(None, finished)
        return self._pool.gather(futures)

    def on_each_worker(
        self, function: Callable[..., Outcome], *arguments: Any
    ) -> dict[str, Outcome]:
        host()  # Compiling the CPU's kernels may take long, and must not count as a stall.
        with self._watch.patience(FIRST_START_SECONDS):
            return {THIS_PROCESS: self.gather([self._pool.submit(function, *arguments)])[0]}
