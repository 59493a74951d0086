"""This module runs one rank of `--slurm`, which is one Slurm task.

Together the ranks form a Dask cluster. Rank 0 starts the scheduler and posts its address in the
rendezvous directory. Each worker rank starts its workers and posts a node report. The client's rank
waits for those workers and runs the job. When the job ends, every rank stops what it started.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from clickmill.errors import ClickmillError, ResourceError, WorkspaceError
from clickmill.runtime.cuda_workers import initialize_ucx
from clickmill.runtime.dask_config import DASK_ENVIRONMENT
from clickmill.runtime.executors.slurm import CLIENT_NAME
from clickmill.runtime.process import (
    WARNING_SIGNALS,
    ChildProcess,
    child_environment,
    module_command,
)
from clickmill.runtime.progress import Progress
from clickmill.runtime.settings import JOIN_SECONDS, RuntimeSettings
from clickmill.runtime.slurm import network, scheduler
from clickmill.runtime.slurm.joining import (
    INTERFACE_HINT,
    POLL_SECONDS,
    WorkerWait,
    scheduler_error,
)
from clickmill.runtime.slurm.node_workers import NodeWorkers
from clickmill.runtime.slurm.rank_info import RankInfo, Roles, expand_hosts
from clickmill.runtime.slurm.rendezvous import (
    PREFIX,
    SCHEDULER,
    NodeReport,
    Rendezvous,
    SchedulerAddress,
    report_name,
)
from clickmill.runtime.stopping import suppress_stop

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

PING_INTERVAL_SECONDS = 3
POLLS_PER_SECOND = 50
"""The rate of all ranks together. Each poll lists a folder on a filesystem that a site shares."""
MAX_REFUSED_PINGS = 3
"""A scheduler that once answered counts as dead after this many refused connections."""
SHUTDOWN_POLLS = 3
"""How many poll intervals the scheduler outlives the job, so that all workers stop before it."""


@dataclass(frozen=True)
class SlurmSettings:
    """The options that say how the ranks of a Slurm job connect and share out their roles."""

    interface: str | None = None
    """The network interface for Dask. By default it is the one that leads to the other nodes."""
    dedicated_head: bool = False
    """Whether rank 0, which has the scheduler, runs no workers."""
    dedicated_client: bool = False
    """Whether the client runs on rank 1, without workers."""
    join_timeout: float = JOIN_SECONDS
    """How long the ranks have to join, in seconds."""


class DaskRank:
    """This process's part in the job's Dask cluster: any of scheduler, workers and client."""

    def __init__(
        self, runs: Path, slurm: SlurmSettings, settings: RuntimeSettings, progress: Progress
    ) -> None:
        """Finds this process's rank. The rendezvous directory will be in the folder `runs`."""
        self._slurm = slurm
        self._settings = settings
        self._progress = progress
        self._info = RankInfo.from_environment()
        self._roles = Roles.assign(
            self._info.size,
            dedicated_head=slurm.dedicated_head,
            dedicated_client=slurm.dedicated_client,
        )
        self._rendezvous = Rendezvous(runs / f"{PREFIX}{self._info.launch_id}")
        self._join_deadline = time.monotonic() + slurm.join_timeout
        poll_seconds = max(POLL_SECONDS, self._info.size / POLLS_PER_SECOND)
        self._poll_seconds = min(poll_seconds, PING_INTERVAL_SECONDS)
        self._scheduler: ChildProcess | None = None
        self._workers: NodeWorkers | None = None
        self._scheduler_address = ""
        self._own_host = ""

    def run(self, job: Callable[["Client"], Result]) -> Result | None:
        """Plays this rank's roles until the job is over.

        The client's rank calls `job` and returns its result. All others return None, so that the
        exit status of the Slurm step is the client's.
        """
        if self._info.rank == self._roles.client:
            return self._run_client(job)
        for number in WARNING_SIGNALS:  # The client still needs its workers while it stops.
            signal.signal(number, signal.SIG_IGN)
        with suppress_stop(), ExitStack() as stack:
            if self._start_roles(stack):
                self._supervise(threading.Event())
        return None

    def _run_client(self, job: Callable[["Client"], Result]) -> Result:
        rendezvous = self._rendezvous
        with ExitStack() as stack:
            stack.callback(rendezvous.end)
            if not self._start_roles(stack):
                raise scheduler_error(rendezvous)
            client = stack.enter_context(self._connect())

            job_is_over = threading.Event()
            supervising = threading.Thread(target=self._supervise, args=[job_is_over])
            supervising.start()
            # These run in reverse order, so the other ranks learn of the end first.
            stack.callback(supervising.join)
            stack.callback(job_is_over.set)
            stack.callback(rendezvous.end)

            names = {rank: self._info.name_of(rank) for rank in self._roles.workers}
            wait = WorkerWait(rendezvous, names, self._slurm.join_timeout, self._join_deadline)
            wait.until_joined(client, self._progress)
            stack.callback(rendezvous.end_dead_launches)
            return job(client)

    def _start_roles(self, stack: ExitStack) -> bool:
        """Starts this rank's scheduler and workers. Returns False if the job is already over."""
        info = self._info
        rendezvous = self._rendezvous
        if info.rank == 0:
            stack.callback(rendezvous.end)
            rendezvous.create()
            self._scheduler = stack.enter_context(closing(self._start_scheduler()))
            if info.size > 1:
                stack.callback(time.sleep, SHUTDOWN_POLLS * self._poll_seconds)

        # A problem on this node goes into its report, so that the client raises it, once.
        report = NodeReport(info.node)
        if info.rank in self._roles.workers:
            try:
                self._workers = stack.enter_context(closing(NodeWorkers(info, self._settings)))
                report = self._workers.report
            except ClickmillError as error:
                report = NodeReport(info.node, problem=str(error))

        address = self._wait_for_scheduler_address()
        if address is None:
            return False
        self._scheduler_address = address
        try:
            peers = [network.host_of(address)]
            self._own_host = network.own_address(info.node, self._slurm.interface, peers)
        except ClickmillError as error:
            report = NodeReport(info.node, problem=str(error))
            self._workers = None
        rendezvous.post(report_name(info.rank), report)
        self._ensure_workers()
        return True

    def _start_scheduler(self) -> ChildProcess:
        info = self._info
        nodes = info.nodes or expand_hosts(os.environ["SLURM_STEP_NODELIST"])
        peers = [node for node in nodes if node != info.node]
        config = scheduler.SchedulerConfig(
            rendezvous_folder=str(self._rendezvous.folder),
            host=network.own_address(info.node, self._slurm.interface, peers),
            ucx=self._settings.ucx,
            join_timeout=self._slurm.join_timeout,
        )
        return ChildProcess(
            module_command(scheduler.__name__, msgspec.json.encode(config).decode()),
            env=child_environment(DASK_ENVIRONMENT),
            log=self._rendezvous.log(SCHEDULER),
            under_slurm=True,
        )

    def _wait_for_scheduler_address(self) -> str | None:
        """Returns the scheduler's address, or None if the scheduler or the job ended before."""
        rendezvous = self._rendezvous
        while True:
            if posted := rendezvous.read([SCHEDULER], SchedulerAddress):
                return posted[SCHEDULER].address
            if rendezvous.has_ended or self._own_scheduler_has_exited():
                return None
            if time.monotonic() > self._join_deadline:
                if rendezvous.folder.exists():
                    return None
                raise WorkspaceError(
                    f"{self._info.node} cannot see the workspace {rendezvous.workspace}, or the "
                    f"first node did not start within {self._slurm.join_timeout:g} s.\n"
                    "Put the workspace on a filesystem that all nodes share, and mount it in the "
                    "container."
                )
            time.sleep(self._poll_seconds)

    def _own_scheduler_has_exited(self) -> bool:
        return self._scheduler is not None and not self._scheduler.alive

    def _ensure_workers(self) -> None:
        if self._workers:
            self._workers.ensure_running(self._rendezvous, self._scheduler_address, self._own_host)

    def _supervise(self, job_is_over: threading.Event) -> None:
        """Keeps this rank's workers running until the job is over or the scheduler is gone.

        Every rank pings the scheduler, because rank 0 may be killed before it can end the launch.
        """
        rendezvous = self._rendezvous
        answered_at = time.monotonic()
        pinged_at = -math.inf
        has_answered = False
        refused_pings = 0
        while not job_is_over.wait(self._poll_seconds) and not rendezvous.has_ended:
            if time.monotonic() - pinged_at < PING_INTERVAL_SECONDS:
                continue
            # A UCX address is not a TCP port, so it cannot be pinged.
            error = None if self._settings.ucx else network.ping(self._scheduler_address)
            pinged_at = time.monotonic()
            if self._own_scheduler_has_exited():
                rendezvous.end()
            elif error is None:
                answered_at = pinged_at
                has_answered = True
                refused_pings = 0
                self._ensure_workers()
            elif has_answered and isinstance(error, ConnectionRefusedError):
                refused_pings += 1
                if refused_pings == MAX_REFUSED_PINGS:
                    rendezvous.end()
            elif pinged_at - answered_at > self._slurm.join_timeout:
                return  # Only this node may be cut off, so it leaves without ending the launch.

    def _connect(self) -> "Client":
        from distributed import Client, Security

        address = self._scheduler_address
        ucx = self._settings.ucx
        try:
            initialize_ucx(ucx)
            security = None if ucx else Security(**network.tls_options(self._rendezvous))
            return Client(address, security=security, name=CLIENT_NAME, set_as_default=False)
        except OSError as error:
            raise ResourceError(
                f"{self._info.node} cannot reach the job's scheduler at {address} ({error}).\n"
                f"See {self._rendezvous.folder}. {INTERFACE_HINT}"
            ) from None
