"""This module runs a process group across the tasks of a Slurm step.

Each task, usually one per node, starts its own training ranks. Task 0 is the coordinator: it also
runs the job, and tells the others when to start. The tasks communicate only through heartbeat files
in the rendezvous directory.
"""

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from clickmill.backends import CPU
from clickmill.errors import ClickmillError, ResourceError, WorkspaceError
from clickmill.runtime import trust
from clickmill.runtime.process import WARNING_SIGNALS
from clickmill.runtime.ranks.coordinator import Nodes
from clickmill.runtime.ranks.node import (
    HEARTBEAT_TIMEOUT_SECONDS,
    RESUME_ADVICE,
    LaunchSpec,
    LocalRanks,
    RankLostError,
)
from clickmill.runtime.ranks.resources import NodeResources
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm import network
from clickmill.runtime.slurm.gpus import own_gpus
from clickmill.runtime.slurm.rank_info import RankInfo, expand_hosts
from clickmill.runtime.slurm.rendezvous import PREFIX, Rendezvous
from clickmill.runtime.slurm.roles import POLLS_PER_SECOND, SlurmSettings
from clickmill.runtime.stopping import suppress_stop

Result = TypeVar("Result")

COORDINATOR_TASK = 0
# The time between polls grows with the number of tasks, within these bounds, to spare the
# shared filesystem.
MIN_POLL_SECONDS = 0.3
MAX_POLL_SECONDS = 5
POLLS_FOR_A_REPORT = 3
"""The number of poll intervals to wait for another task to report a failure that it has seen."""


@dataclass(frozen=True)
class Heartbeat:
    """The state of one task, which it writes again and again to show that it is alive."""

    sequence_number: int = 0
    """This grows with every write, so a heartbeat that stays the same means a lost task."""
    resources: NodeResources | None = None
    """The task's resources, once it has detected them. The coordinator does not send its own."""
    launch_spec: LaunchSpec | None = None
    """The coordinator sets this to make the other tasks start their ranks."""
    first_ranks: tuple[int, ...] = ()
    """The first training rank of each task. The coordinator sets it along with `launch_spec`."""
    error: str | None = None
    """The message of the error that made the task fail, for the coordinator to show."""


class SlurmNodes(Nodes):
    """The nodes of the current Slurm step, as one of its tasks sees them."""

    def __init__(self, runs_folder: Path, slurm: SlurmSettings) -> None:
        self._task = RankInfo.from_environment()
        self._slurm = slurm
        self._rendezvous = Rendezvous(runs_folder / f"{PREFIX}{self._task.launch_id}")
        node_names = self._task.nodes or expand_hosts(os.environ["SLURM_STEP_NODELIST"])
        self._other_node_names = [name for name in node_names if name != self._task.node]
        self.is_multi_node = len(node_names) > 1
        if self._task.size > 1:  # Each task may be in a container with its own temporary folder.
            self.private_folder = self._rendezvous.private
        poll_seconds = self._task.size / POLLS_PER_SECOND
        self._poll_seconds = min(max(MIN_POLL_SECONDS, poll_seconds), MAX_POLL_SECONDS)
        self._join_deadline = time.monotonic() + slurm.join_timeout
        self._own_heartbeat = Heartbeat()
        self._heartbeats: dict[int, Heartbeat] = {}
        self._last_heard_at: dict[int, float] = {}
        self._last_read_at = 0.0

    def run(self, settings: RuntimeSettings, job: Callable[[Nodes], Result]) -> Result | None:
        """Runs `job` on the coordinator and returns its result. Other tasks only run their ranks.

        The other tasks return None even after a failure, which the coordinator reports. The step's
        exit status is therefore the job's.
        """
        is_coordinator = self._task.rank == COORDINATOR_TASK
        if self.is_multi_node:
            if not is_coordinator and not settings.trusted_network:
                return None  # The coordinator prints the error, once.
            trust.require_trusted_network(trust.TRAINING, settings.trusted_network)
        finished = threading.Event()
        heartbeats = threading.Thread(target=self._write_heartbeats, args=[finished], daemon=True)
        try:
            if is_coordinator:
                self._rendezvous.create()
                heartbeats.start()
                return job(self)
            # The ranks get these signals too, and this task must stay while they save a checkpoint.
            for signal_number in (*WARNING_SIGNALS, signal.SIGTERM):
                signal.signal(signal_number, signal.SIG_IGN)
            heartbeats.start()
            with suppress_stop():
                self._follow_coordinator(settings)
            return None
        finally:
            finished.set()
            if is_coordinator:
                self._rendezvous.end()

    def gather_resources(self, settings: RuntimeSettings) -> list[NodeResources]:
        own_resources = self._detect_resources(settings)
        while True:
            self.check_other_nodes()
            joined = {
                task: heartbeat.resources
                for task, heartbeat in self._heartbeats.items()
                if heartbeat.resources
            }
            missing = [task for task in self._other_tasks if task not in joined]
            if not missing:
                return [own_resources, *(joined[task] for task in self._other_tasks)]
            if time.monotonic() > self._join_deadline:
                names = ", ".join(self._task.name_of(task) for task in missing)
                raise ResourceError(
                    f"{names} did not join within {self._slurm.join_timeout:g} s.\n"
                    "Check that every node sees the workspace."
                )
            time.sleep(self._poll_seconds)

    def start_other_nodes(self, spec: LaunchSpec, resources: Sequence[NodeResources]) -> None:
        rank_counts = [task_resources.rank_count for task_resources in resources]
        first_ranks = tuple(itertools.accumulate(rank_counts, initial=0))
        self._own_heartbeat = replace(
            self._own_heartbeat, launch_spec=spec, first_ranks=first_ranks
        )

    def check_other_nodes(self, *, wait_for_reports: bool = False) -> None:
        if wait_for_reports:
            time.sleep(POLLS_FOR_A_REPORT * self._poll_seconds)
        self._read_heartbeats(self._other_tasks)
        for task, heartbeat in self._heartbeats.items():
            if heartbeat.error:
                raise ResourceError(f"On {self._task.name_of(task)}: {heartbeat.error}")

    @property
    def _other_tasks(self) -> range:
        """Returns the numbers of all tasks but the coordinator."""
        return range(COORDINATOR_TASK + 1, self._task.size)

    def _detect_resources(self, settings: RuntimeSettings) -> NodeResources:
        """Returns this task's resources. On several nodes, it also sets `host`."""
        task = self._task
        trusted_network = settings.trusted_network
        if self.is_multi_node and trusted_network == trust.ALL_NETWORKS:
            self.host = network.own_address(
                task.node, self._slurm.interface, self._other_node_names
            )
        elif self.is_multi_node and trusted_network:
            self.host = trust.interface_address(task.node, trusted_network, "--trusted-network")
        gpu_slice = slice(None) if settings.backend == CPU else own_gpus(task)
        return NodeResources.detect(settings, task.cores(), task.memory(), gpu_slice)

    def _follow_coordinator(self, settings: RuntimeSettings) -> None:
        """Starts this task's ranks whenever the coordinator says so, and watches them."""
        try:
            resources = self._detect_resources(settings)
            self._own_heartbeat = replace(self._own_heartbeat, resources=resources)
            ranks = LocalRanks(settings, resources, self.host, self._rendezvous.folder)
            with closing(ranks):
                started = None
                while coordinator := self._coordinator_heartbeat():
                    # A job may launch several times, as it does for each seed.
                    if coordinator.launch_spec not in (None, started) and not ranks.are_running:
                        started = coordinator.launch_spec
                        assert started
                        ranks.start(started, coordinator.first_ranks[self._task.rank])
                    list(ranks.poll())
        except ClickmillError as error:
            # The task stays until the coordinator has read the error and ended the job.
            self._own_heartbeat = replace(self._own_heartbeat, error=str(error))
            while self._coordinator_heartbeat():
                time.sleep(self._poll_seconds)

    def _coordinator_heartbeat(self) -> Heartbeat | None:
        """Returns the coordinator's latest heartbeat, or an empty one before its first arrives.

        Returns None once the job has ended or the coordinator is lost.
        """
        try:
            self._read_heartbeats([COORDINATOR_TASK])
        except RankLostError:
            return None
        if self._rendezvous.has_ended:
            return None
        if COORDINATOR_TASK in self._heartbeats:
            return self._heartbeats[COORDINATOR_TASK]
        if time.monotonic() > self._join_deadline:
            raise WorkspaceError(
                f"{self._task.node} cannot see the workspace, or the first node did not start.\n"
                "Put the workspace on a filesystem that all nodes share."
            )
        return Heartbeat()

    def _read_heartbeats(self, tasks: Sequence[int]) -> None:
        """Reads these tasks' heartbeats, at most once per poll interval.

        Raises `RankLostError` if a heartbeat has not changed for `HEARTBEAT_TIMEOUT_SECONDS`.
        """
        now = time.monotonic()
        seconds_since_read = now - self._last_read_at
        if seconds_since_read >= self._poll_seconds:
            self._last_read_at = now
            # If this task was suspended, so probably were the others. Their timeouts restart.
            was_suspended = seconds_since_read > HEARTBEAT_TIMEOUT_SECONDS / 2
            names = [str(task) for task in tasks]
            for name, heartbeat in self._rendezvous.read(names, Heartbeat).items():
                task = int(name)
                if was_suspended or heartbeat != self._heartbeats.get(task):
                    self._heartbeats[task] = heartbeat
                    self._last_heard_at[task] = now
        for task, heard_at in self._last_heard_at.items():
            if self._last_read_at - heard_at > HEARTBEAT_TIMEOUT_SECONDS:
                raise RankLostError(
                    f"{self._task.name_of(task)} was lost: it has been silent for "
                    f"{HEARTBEAT_TIMEOUT_SECONDS} s.\n{RESUME_ADVICE}"
                )

    def _write_heartbeats(self, finished: threading.Event) -> None:
        """Writes this task's heartbeat once per poll interval, until `finished` is set."""
        for sequence_number in itertools.count():
            heartbeat = replace(self._own_heartbeat, sequence_number=sequence_number)
            with suppress(OSError):  # Another write will report a full disk, with a clearer error.
                self._rendezvous.post(str(self._task.rank), heartbeat)
            self._rendezvous.heartbeat()
            if finished.wait(self._poll_seconds):
                return
