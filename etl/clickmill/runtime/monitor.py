"""Waits on a Dask cluster, and turns its losses and stalls into errors instead of hangs."""

import math
import os
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.errors import ResourceError
from clickmill.runtime.executors.cuda import CudaWorkers
from clickmill.runtime.executors.local import LocalWorkers
from clickmill.runtime.progress import Progress

if TYPE_CHECKING:
    from distributed import Client

WORKERLESS_SECONDS = 60
"""How long a job goes on with no worker at all."""
FIRST_START_SECONDS = 600
"""Local workers may have to compile the kernels, from a slow shared filesystem."""
SLOW_START_SECONDS = 3
HEALTH_CHECK_SECONDS = 1.0


class Watch:
    def __init__(self) -> None:
        self.local: LocalWorkers | CudaWorkers | None = None
        self.log = Path(os.devnull)
        """Of the local workers."""
        self._patience, self._workers_seen_at = math.inf, 0.0

    @contextmanager
    def patience(self, seconds: float) -> Iterator[None]:
        """Within this, a longer wait for an outcome is an error."""
        before, self._patience = self._patience, seconds
        try:
            yield
        finally:
            self._patience = before

    def next(
        self,
        client: "Client | None",
        finished: "queue.SimpleQueue[Any]",
        when_idle: Callable[[], None] = lambda: None,
    ) -> Any:
        """Returns the next item of the queue. Without a client, the work runs in this process."""
        self._workers_seen_at = time.monotonic()
        # Counted, not read off a clock: the time that a job is suspended for is no stall.
        waited = 0.0
        while waited < self._patience:
            try:
                return finished.get(timeout=HEALTH_CHECK_SECONDS)
            except queue.Empty:
                waited += HEALTH_CHECK_SECONDS
                if client:
                    self._count_workers(client, WORKERLESS_SECONDS, 1)
                when_idle()
        stall = f"The work has stalled: no step has ended for {waited:.0f} s"
        if client:
            raise self._lost(stall)
        raise ResourceError(f"{stall}.\nCheck the GPU. The same command continues the job.")

    def await_workers(self, client: "Client", wanted: int, progress: Progress) -> None:
        self._workers_seen_at, explained = time.monotonic(), not self.local
        seconds = FIRST_START_SECONDS if self.local else WORKERLESS_SECONDS
        while self._count_workers(client, seconds, wanted) < wanted:
            time.sleep(0.01)
            if not explained and time.monotonic() - self._workers_seen_at > SLOW_START_SECONDS:
                progress.say("Starting workers. The first start compiles the kernels.")
                explained = True

    def _count_workers(self, client: "Client", patience: float, wanted: int) -> int:
        with self.reporting_losses():
            if client.status != "running":
                raise ConnectionError
            workers = len(client.nthreads())
        if workers >= wanted:
            self._workers_seen_at = time.monotonic()
        elif self.local and not self.local.alive:
            raise self._lost("The local workers ended")
        elif time.monotonic() - self._workers_seen_at > patience:
            raise self._lost(
                f"The scheduler has had {workers} of {wanted} workers for {patience} s"
            )
        return workers

    @contextmanager
    def reporting_losses(self) -> Iterator[None]:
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
        logs = self.log if self.local else "the logs of the scheduler and its workers"
        return ResourceError(f"{what}.\nSee {logs}. The same command continues the job.")
