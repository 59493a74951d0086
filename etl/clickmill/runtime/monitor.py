"""This module waits on workers, and turns losses and stalls into errors instead of hangs."""

import math
import os
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.errors import ResourceError
from clickmill.runtime.process import ChildProcess
from clickmill.runtime.progress import Progress

if TYPE_CHECKING:
    from distributed import Client

NO_WORKERS_SECONDS = 60
"""How long a job waits without any worker before it fails."""
FIRST_START_SECONDS = 600
"""How long workers may take to start. They may have to compile kernels on a slow filesystem."""
SLOW_START_SECONDS = 3
"""After this long, the user is told why local workers are slow to start."""
HEALTH_CHECK_SECONDS = 1.0
WORKER_POLL_SECONDS = 0.01

_HOW_TO_RESUME = "The same command continues the job."


class Monitor:
    """An object that checks the health of a job's workers while the client waits for them."""

    def __init__(self) -> None:
        self.worker_process: ChildProcess | None = None
        """The parent process of the workers, if this process started them."""
        self.log = Path(os.devnull)
        """The file that local workers write their output to."""
        self._stall_timeout = math.inf
        self._workers_seen_at = 0.0

    @contextmanager
    def stall_timeout(self, seconds: float) -> Iterator[None]:
        """Makes it an error, within the block, to wait longer than this for any one outcome."""
        previous = self._stall_timeout
        self._stall_timeout = seconds
        try:
            yield
        finally:
            self._stall_timeout = previous

    def wait_for_next(
        self,
        finished: "queue.SimpleQueue[Any]",
        client: "Client | None" = None,
        on_idle: Callable[[], None] | None = None,
    ) -> Any:
        """Returns the queue's next item, or raises if the work stalls or the cluster is lost.

        `client` is None if the work runs in this process. `on_idle` runs after each health check.
        """
        self._workers_seen_at = time.monotonic()
        # This counts intervals instead of reading a clock, so a suspended job is not a stalled one.
        waited = 0.0
        while waited < self._stall_timeout:
            try:
                return finished.get(timeout=HEALTH_CHECK_SECONDS)
            except queue.Empty:
                waited += HEALTH_CHECK_SECONDS
                if client:
                    self._has_workers(client, 1, NO_WORKERS_SECONDS)
                if on_idle:
                    on_idle()
        problem = f"The work has stalled: no task has finished for {waited:.0f} s"
        if client:
            raise self._cluster_error(problem)
        raise ResourceError(f"{problem}.\nCheck the GPU. {_HOW_TO_RESUME}")

    def wait_for_workers(self, client: "Client", count: int, progress: Progress) -> None:
        """Returns once the scheduler has `count` workers, or raises if they do not come."""
        self._workers_seen_at = time.monotonic()
        timeout = FIRST_START_SECONDS if self.worker_process else NO_WORKERS_SECONDS
        should_explain = self.worker_process is not None
        while not self._has_workers(client, count, timeout):
            time.sleep(WORKER_POLL_SECONDS)
            if should_explain and time.monotonic() - self._workers_seen_at > SLOW_START_SECONDS:
                progress.info("Starting workers. The first start compiles the kernels.")
                should_explain = False

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turns Dask's errors about lost workers or a lost scheduler into ResourceError."""
        from concurrent.futures import CancelledError

        from distributed import KilledWorker
        from distributed.client import ClosedClientError
        from distributed.comm.core import CommClosedError

        try:
            yield
        except KilledWorker:
            problem = "Workers died repeatedly, perhaps for lack of memory"
            raise self._cluster_error(problem) from None
        except (CancelledError, ClosedClientError, CommClosedError, ConnectionError):
            raise self._cluster_error("The connection to the Dask scheduler was lost") from None

    def _has_workers(self, client: "Client", count: int, timeout: float) -> bool:
        """Returns whether there are `count` workers. Raises after `timeout` seconds with fewer."""
        with self.translating_errors():
            if client.status != "running":
                raise ConnectionError
            present = len(client.nthreads())
        if present >= count:
            self._workers_seen_at = time.monotonic()
            return True
        if self.worker_process and not self.worker_process.alive:
            raise self._cluster_error("The local workers exited")
        if time.monotonic() - self._workers_seen_at > timeout:
            raise self._cluster_error(
                f"The scheduler has had {present} of {count} workers for {timeout} s"
            )
        return False

    def _cluster_error(self, problem: str) -> ResourceError:
        logs = self.log if self.worker_process else "the logs of the scheduler and its workers"
        return ResourceError(f"{problem}.\nSee {logs}. {_HOW_TO_RESUME}")
