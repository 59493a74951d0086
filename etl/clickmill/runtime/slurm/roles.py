"""One rank of `--slurm`: it starts and watches its roles, and on one rank runs the job."""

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
from clickmill.runtime.executors import local
from clickmill.runtime.executors.cuda import prepare_ucx
from clickmill.runtime.process import WARNING_SIGNALS, Child
from clickmill.runtime.progress import Progress
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm import network, scheduler
from clickmill.runtime.slurm.joining import INTERFACE_HINT, POLL_SECONDS, Joining, no_scheduler
from clickmill.runtime.slurm.node_workers import Crew
from clickmill.runtime.slurm.rank_info import Place, Roles, expand_hosts
from clickmill.runtime.slurm.rendezvous import PREFIX, Arrival, Invitation, Meeting
from clickmill.runtime.slurm.scheduler import CLIENT_NAME, INVITATION, SchedulerOrders
from clickmill.runtime.stopping import ending_quietly

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

JOIN_SECONDS = 300
KNOCK_EVERY_SECONDS = 3
POLLS_PER_SECOND = 50
"""By all ranks together: each poll lists a folder on a filesystem that a whole site shares."""
REFUSALS = 3


@dataclass(frozen=True)
class SlurmSettings:
    interface: str | None = None
    dedicated_head: bool = False
    dedicated_client: bool = False
    join_timeout: float = JOIN_SECONDS


class Rank:
    def __init__(
        self, runs: Path, slurm: SlurmSettings, settings: RuntimeSettings, progress: Progress
    ) -> None:
        self._place = place = Place.find()
        self._roles = Roles.among(
            place.size, dedicated_head=slurm.dedicated_head, dedicated_client=slurm.dedicated_client
        )
        self._meeting = Meeting(runs / f"{PREFIX}{place.launch}")
        self._slurm, self._settings, self._progress = slurm, settings, progress
        self._deadline = time.monotonic() + slurm.join_timeout
        self._pause = min(KNOCK_EVERY_SECONDS, max(POLL_SECONDS, place.size / POLLS_PER_SECOND))
        self._scheduler: Child | None = None
        self._crew: Crew | None = None
        self._address = self._host = ""

    def run(self, job: Callable[["Client"], Result]) -> Result | None:
        """None on every rank but the client's, so that the step's status is the client's."""
        if self._place.rank == self._roles.client:
            return self._run_job(job)
        for number in WARNING_SIGNALS:  # The client needs its workers while it stops.
            signal.signal(number, signal.SIG_IGN)
        with ending_quietly(), ExitStack() as stack:
            if self._take_roles(stack):
                self._watch(threading.Event())
        return None

    def _run_job(self, job: Callable[["Client"], Result]) -> Result:
        meeting, over = self._meeting, threading.Event()
        with ExitStack() as stack:
            stack.callback(meeting.end)
            if not self._take_roles(stack):
                raise no_scheduler(meeting)
            client = stack.enter_context(self._connect())
            watcher = threading.Thread(target=self._watch, args=[over])
            watcher.start()
            for step in watcher.join, over.set, meeting.end:
                stack.callback(step)
            names = {rank: self._place.name_of(rank) for rank in self._roles.workers}
            joining = Joining(meeting, names, self._slurm.join_timeout, self._deadline)
            joining.wait(client, self._progress)
            stack.callback(meeting.end_dead_ones)
            return job(client)

    def _take_roles(self, stack: ExitStack) -> bool:
        """False if the job is over already."""
        place, meeting = self._place, self._meeting
        if place.rank == 0:
            stack.callback(meeting.end)
            meeting.open()
            self._scheduler = stack.enter_context(closing(self._start_scheduler()))
            # The other ranks stop their workers first.
            stack.callback(time.sleep, 3 * self._pause * (place.size > 1))
        arrival = Arrival(place.node)
        try:
            if place.rank in self._roles.workers:
                self._crew = stack.enter_context(closing(Crew(place, self._settings)))
                arrival = self._crew.arrival
        except ClickmillError as error:
            arrival = Arrival(place.node, problem=str(error))
        if not (invitation := self._await_invitation()):
            return False
        self._address = invitation.address
        try:
            peers = [network.host_of(self._address)]
            self._host = network.own_address(place.node, self._slurm.interface, peers)
        except ClickmillError as error:
            arrival, self._crew = Arrival(place.node, problem=str(error)), None
        meeting.post(f"rank-{place.rank}", arrival)
        self._keep_crew()
        return True

    def _start_scheduler(self) -> Child:
        place, slurm = self._place, self._slurm
        nodes = place.nodes or expand_hosts(os.environ["SLURM_STEP_NODELIST"])
        host = network.own_address(
            place.node, slurm.interface, [n for n in nodes if n != place.node]
        )
        orders = SchedulerOrders(
            str(self._meeting.folder), host, self._settings.ucx, slurm.join_timeout
        )
        command = local.module_command(scheduler.__name__, msgspec.json.encode(orders).decode())
        return Child(command, local.CUDA_ENVIRONMENT, self._meeting.log("scheduler"))

    def _await_invitation(self) -> Invitation | None:
        meeting = self._meeting
        while not (invitation := meeting.read([INVITATION], Invitation).get(INVITATION)):
            if meeting.has_ended or (self._scheduler and not self._scheduler.alive):
                return None
            if time.monotonic() > self._deadline:
                if meeting.folder.exists():
                    return None
                raise WorkspaceError(
                    f"{self._place.node} cannot see the workspace {meeting.folder.parent.parent}, "
                    f"or the first node did not start within {self._slurm.join_timeout:g} s.\n"
                    "Put the workspace on a filesystem that all nodes share, and mount it in the "
                    "container."
                )
            time.sleep(self._pause)
        return invitation

    def _keep_crew(self) -> None:
        if self._crew:
            self._crew.keep_running(self._meeting, self._address, self._host)

    def _watch(self, over: threading.Event) -> None:
        """Until the job is over, or its scheduler is: the first rank may have been killed."""
        meeting, answered_at = self._meeting, time.monotonic()
        knocked_at, has_answered, refusals = -float(KNOCK_EVERY_SECONDS), False, 0
        while not over.wait(self._pause) and not meeting.has_ended:
            if time.monotonic() - knocked_at < KNOCK_EVERY_SECONDS:
                continue
            silence = None if self._settings.ucx else network.knock(self._address)
            knocked_at = time.monotonic()
            if self._scheduler and not self._scheduler.alive:
                meeting.end()
            elif not silence:
                answered_at, has_answered, refusals = knocked_at, True, 0
                self._keep_crew()
            elif has_answered and isinstance(silence, ConnectionRefusedError):
                if (refusals := refusals + 1) == REFUSALS:
                    meeting.end()
            elif knocked_at - answered_at > self._slurm.join_timeout:
                return

    def _connect(self) -> "Client":
        from distributed import Client, Security

        ucx = self._settings.ucx
        try:
            prepare_ucx(ucx)
            security = None if ucx else Security(**network.tls_options(self._meeting))
            return Client(self._address, security=security, name=CLIENT_NAME, set_as_default=False)
        except OSError as error:
            raise ResourceError(
                f"{self._place.node} cannot reach the job's scheduler at {self._address} ({error})."
                f"\nSee {self._meeting.folder}. {INTERFACE_HINT}"
            ) from None
