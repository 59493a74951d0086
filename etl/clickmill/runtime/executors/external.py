"""This executor uses a Dask cluster that is already running: `--scheduler`, or `client=`."""

import os
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any

from clickmill.errors import ResourceError, UsageError
from clickmill.runtime import sizing
from clickmill.runtime.allocation import allocated_memory, node_name
from clickmill.runtime.backend_choice import BackendChoice, choose_on_cluster
from clickmill.runtime.executors.dask_base import DaskExecutor

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 20


class ExternalExecutor(DaskExecutor):
    """An executor that connects to a cluster on first use, and leaves the cluster running."""

    @cached_property
    def client(self) -> "Client":
        client = self._settings.client
        if client is None:
            client = self._stack.enter_context(connect_to_scheduler(self._settings.scheduler or ""))
        self._monitor.wait_for_workers(client, self._settings.workers or 1, self._progress)
        return client

    def start(self, part_rows: int | None) -> None:
        self.client  # noqa: B018  (Reading the property connects.)

    def choose_backend(self) -> BackendChoice:
        return self._choice

    def capacity(self, part_rows: int | None) -> sizing.Capacity:
        if not self._choice.gpus:
            return self._host_capacity
        budget = self._choice.budget(self._settings.device_memory_limit)
        return sizing.with_gpus(self._host_capacity, len(self._choice.gpus), budget, part_rows)

    def fits(self, part_rows: int) -> bool:
        return part_rows <= self.capacity(None).part_rows

    def spans_nodes(self) -> bool:
        return set(self.query_workers(node_name).values()) != {node_name()}

    @cached_property
    def _choice(self) -> BackendChoice:
        with self._monitor.translating_errors():
            return choose_on_cluster(self.client, self._settings, self.on_each_worker)

    @cached_property
    def _host_capacity(self) -> sizing.Capacity:
        """Returns the capacity that the workers' threads and host memory allow."""
        workers = list_workers(self.client)
        if not workers:
            raise ResourceError(
                "The Dask cluster has lost its workers.\nStart some, and run this again."
            )
        slots = sum(worker["nthreads"] for worker in workers)
        return sizing.Capacity(slots, self._slot_bytes(workers))

    def _slot_bytes(self, workers: list[dict[str, Any]]) -> int:
        """Returns the memory for each task's data, on the worker with the least for each thread."""
        # Dask spills or pauses a worker well before its limit, so only half of that is used.
        limits: list[int] = [
            worker["memory_limit"] // 2 // worker["nthreads"]
            for worker in workers
            if worker["memory_limit"]
        ]
        if self._settings.memory_limit or not limits:
            # This takes every worker's node to have as much memory as the client's own machine.
            threads_by_host: Counter[str] = Counter()
            for worker in workers:
                threads_by_host[worker["host"]] += worker["nthreads"]
            node_bytes = sizing.memory_limit(allocated_memory(), self._settings.memory_limit)
            limits.append(node_bytes // max(threads_by_host.values()))
        return max(0, min(limits) - sizing.WORKER_BYTES)


def list_workers(client: "Client") -> list[dict[str, Any]]:
    """Returns the scheduler's current record of each worker, with its "address".

    It asks the scheduler directly, because `Client.scheduler_info` returns a cached copy, and the
    client's periodic refresh of that copy may just have left the workers out.
    """
    scheduler: Any = client.scheduler
    workers = client.sync(scheduler.identity, n_workers=-1)["workers"]
    return [worker | {"address": address} for address, worker in workers.items()]


def connect_to_scheduler(scheduler: str) -> "Client":
    """Returns a new client for a scheduler's address or scheduler file."""
    from distributed import Client

    if os.path.isfile(scheduler):
        location = {"scheduler_file": scheduler}
    elif ":" in scheduler:
        location = {"address": scheduler}
    else:
        raise UsageError(
            f'--scheduler "{scheduler}" is neither a scheduler file nor an address.\n'
            "Give the file that `dask scheduler --scheduler-file` wrote, or tcp://HOST:PORT."
        )
    try:
        return Client(**location, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ResourceError(
            f"No Dask scheduler answers at {scheduler} ({error}).\n"
            "Check the address, or leave out --scheduler to run on this machine."
        ) from None
