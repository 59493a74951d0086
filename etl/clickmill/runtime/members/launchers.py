"""This module starts a job's members, on this machine or beside the workers of a Dask cluster.

A member is always a process of its own, so it shares no interpreter with a Dask worker. It ends
when its parent does, or when it loses its connection to the job.
"""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.backends import CPU
from clickmill.errors import ResourceError
from clickmill.runtime.allocation import allocated_cores, allocated_memory
from clickmill.runtime.dask_config import LOOPBACK
from clickmill.runtime.executors.external import connect_to_scheduler, list_workers
from clickmill.runtime.executors.slurm import is_slurm_client
from clickmill.runtime.members.sites import Site
from clickmill.runtime.process import ChildProcess, child_environment, kill_all, module_command
from clickmill.runtime.progress import Progress
from clickmill.runtime.ranks.resources import NodeResources, visible_gpu_variables
from clickmill.runtime.settings import JOIN_SECONDS, RuntimeSettings
from clickmill.units import format_count

if TYPE_CHECKING:
    from distributed import Client

SERVER_RESOURCE = "parameter-server"
"""A Dask worker with this resource runs servers, and no trainer."""
WORKER_CALL_SECONDS = 90

_children: dict[str, ChildProcess] = {}
"""The members that this process has started, by their ids."""


@dataclass(frozen=True)
class _Secret:
    """Bytes that stay out of the log, to which a Dask worker writes a failed call's arguments."""

    value: bytes = field(repr=False)


class Launcher(ABC):
    """A way to start and end members."""

    host = LOOPBACK
    """The IP address on which the members reach the job's own process."""

    def __init__(self, settings: RuntimeSettings) -> None:
        self._settings = settings

    @abstractmethod
    def sites(self) -> list[Site]:
        """Returns the sites that there are now, in a stable order."""

    def start(
        self, site: Site, member_id: str, module: str, config: bytes, log: Path, threads: int
    ) -> None:
        """Starts `python -m module`, and sends it `config` as a line. A lost site does nothing."""
        secret = _Secret(config)
        self._call(site, _start_child, member_id, module, secret, log, threads, self._settings)

    def is_running(self, site: Site, member_id: str) -> bool:
        """Returns whether a member's process is known to exist."""
        return bool(self._call(site, _is_running, member_id))

    def kill(self, site: Site, member_ids: Sequence[str]) -> None:
        """Ends members at once, if their site can still be reached."""
        self._call(site, _kill_children, list(member_ids))

    @abstractmethod
    def _call(self, site: Site, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns what a function returns at the site, or None if the site is lost."""


class LocalLauncher(Launcher):
    """A launcher whose only site is this machine. Its members listen on loopback."""

    def __init__(self, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        resources = NodeResources.detect(settings, allocated_cores(), allocated_memory())
        self._site = Site(name="local", host=LOOPBACK, resources=resources)

    def sites(self) -> list[Site]:
        return [self._site]

    def _call(self, site: Site, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class DaskLauncher(Launcher):
    """A launcher with a site for each worker of a Dask cluster.

    In a Slurm step, a worker stands for its whole task, which may run several trainers. Any other
    worker runs one trainer, within its own threads and memory limit.
    """

    def __init__(self, settings: RuntimeSettings, client: "Client") -> None:
        from distributed.comm.addressing import get_address_host_port
        from distributed.utils import get_ip

        super().__init__(replace(settings, client=None))
        self._client = client
        self._is_slurm = is_slurm_client(client)
        self._known: dict[str, Site] = {}
        scheduler: Any = client.scheduler
        self.host = get_ip(*get_address_host_port(scheduler.address))

    def sites(self) -> list[Site]:
        try:
            workers = list_workers(self._client)
        except OSError as error:
            raise ResourceError(
                f"The Dask scheduler was lost ({error}).\nRun the command again to resume."
            ) from None
        addresses = {worker["address"]: worker for worker in workers}
        new = {key: worker for key, worker in addresses.items() if key not in self._known}
        for address, worker in new.items():
            resources = self._run(address, _detect, self._settings, worker, self._is_slurm)
            if resources:
                self._known[address] = Site(
                    name=address,
                    host=worker["host"],
                    resources=resources,
                    is_for_servers=SERVER_RESOURCE in worker["resources"],
                )
        return [site for address, site in self._known.items() if address in addresses]

    def wait_for_trainer_sites(self, count: int, progress: Progress) -> None:
        """Returns once this many workers can run trainers, or raises after `JOIN_SECONDS`."""
        for seconds_waited in range(JOIN_SECONDS):
            found = sum(not site.is_for_servers for site in self.sites())
            if found >= count:
                return
            if seconds_waited == 0:
                progress.info(f"Waiting for {format_count(count, 'worker')} to train on.")
            time.sleep(1)
        raise ResourceError(
            f"After {JOIN_SECONDS} s, the Dask cluster has {found} of the {count} workers that are "
            "to train.\nStart more, or lower --workers."
        )

    def _call(self, site: Site, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._run(site.name, function, *arguments)

    def _run(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with suppress(OSError, KeyError):  # TimeoutError is an OSError too.
            options: dict[str, Any] = {
                "workers": [address],
                "callback_timeout": WORKER_CALL_SECONDS,
            }
            return self._client.run(_off_loop, function, *arguments, **options).get(address)
        return None


@contextmanager
def open_launcher(settings: RuntimeSettings, progress: Progress) -> Iterator[Launcher]:
    """Yields the launcher for these settings, once a cluster has the workers that they ask for."""
    if settings.is_local:
        yield LocalLauncher(settings)
        return
    with ExitStack() as stack:
        client = settings.client or stack.enter_context(
            connect_to_scheduler(settings.scheduler or "")
        )
        launcher = DaskLauncher(settings, client)
        launcher.wait_for_trainer_sites(
            1 if is_slurm_client(client) else settings.workers or 1, progress
        )
        yield launcher


async def _off_loop(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a call on a thread, so that the worker keeps answering its scheduler."""
    return await asyncio.to_thread(function, *arguments)


def _detect(settings: RuntimeSettings, worker: Mapping[str, Any], is_slurm: bool) -> NodeResources:
    if is_slurm:
        from clickmill.runtime.slurm.gpus import own_gpus
        from clickmill.runtime.slurm.rank_info import RankInfo

        task = RankInfo.from_environment()
        gpu_slice = slice(None) if settings.backend == CPU else own_gpus(task)
        return NodeResources.detect(settings, task.cores(), task.memory(), gpu_slice)
    cores = min(worker["nthreads"], allocated_cores())
    memory = min(worker["memory_limit"] or allocated_memory(), allocated_memory())
    return NodeResources.detect(replace(settings, workers=1), cores, memory)


def _start_child(
    member_id: str, module: str, config: _Secret, log: Path, threads: int, settings: RuntimeSettings
) -> None:
    variables = visible_gpu_variables(settings) | {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        # These make malloc keep freed memory, so that a step does not map its tensors again.
        "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 27),
        "MALLOC_ARENA_MAX": "2",
    }
    if not os.access(log.parent, os.W_OK):
        raise ResourceError(
            f"A worker cannot write to {log.parent}.\nThe workspace must be on a filesystem that "
            "all nodes share, and be mounted in the container."
        )
    _kill_children([name for name, child in list(_children.items()) if not child.alive])
    try:
        child = ChildProcess(module_command(module), env=child_environment(variables), log=log)
    except OSError as error:
        raise ResourceError(
            f"A process for training could not be started ({error}).\n"
            "Remove the cause, and run the command again."
        ) from None
    _children[member_id] = child
    child.send(config.value)


def _is_running(member_id: str) -> bool:
    return member_id in _children and _children[member_id].alive


def _kill_children(member_ids: Sequence[str]) -> None:
    kill_all([_children.pop(each) for each in member_ids if each in _children])
