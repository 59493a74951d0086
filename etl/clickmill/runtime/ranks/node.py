"""This module starts the ranks of one node as child processes, and notices when one is lost."""

import os
import selectors
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import psutil

from clickmill import errors
from clickmill.errors import ResourceError
from clickmill.runtime import nccl, trust
from clickmill.runtime.process import ChildProcess, kill_all, module_command, same_imports
from clickmill.runtime.ranks.rank import EXIT_DONE, EXIT_STOPPED, Message, RankConfig, StoreAddress
from clickmill.runtime.ranks.resources import NodeResources, visible_gpu_variables
from clickmill.runtime.settings import RuntimeSettings

HEARTBEAT_TIMEOUT_SECONDS = 45
"""A rank that sends nothing for this long counts as lost."""
STARTUP_TIMEOUT_SECONDS = 300
"""The timeout until a rank first reports progress, as a cold filesystem can block heartbeats."""
POLL_SECONDS = 0.2
READ_BYTES = 1 << 16
MAX_QUOTED_CHARACTERS = 300
"""An error message quotes at most this much of a line from a rank's log."""
RESUME_ADVICE = "Run the same command again to resume from the last checkpoint."


class RankLostError(ResourceError):
    """A rank or a node died or stopped responding, perhaps only because another one failed."""


@dataclass(frozen=True)
class LaunchSpec:
    """The settings that all ranks of a process group share, on every node."""

    module: str
    """The Python module that each rank runs."""
    folder: str
    """The folder that holds the run's training plan and checkpoints."""
    world_size: int
    store: StoreAddress
    nccl_magic: int = field(default_factory=nccl.new_magic, repr=False)
    """NCCL's secret number. Ranks get it in their environment, since arguments are public."""

    def rank_configs(self, resources: NodeResources, first_rank: int) -> list[RankConfig]:
        """Returns the config of each rank on one node, whose ranks start at `first_rank`."""
        return [
            RankConfig(
                folder=self.folder,
                rank=first_rank + local_rank,
                world_size=self.world_size,
                backend=resources.backend,
                gpu=resources.gpus[local_rank] if resources.gpus else None,
                threads=resources.threads_per_rank,
                store=self.store,
            )
            for local_rank in range(resources.rank_count)
        ]


@dataclass
class _RankProcess:
    """A rank's process, and what its parent has heard from it."""

    rank: int
    process: ChildProcess
    log_path: Path
    last_heard_at: float = field(default_factory=time.monotonic)
    timeout_seconds: float = STARTUP_TIMEOUT_SECONDS
    partial_line: bytes = b""
    exit_status: int | None = None
    """This is None until the rank's pipe has closed, even if the process is already gone."""


class LocalRanks:
    """The rank processes of one node.

    The ranks connect to each other on the interface that has the address `host`. The caller must
    call `poll` in a loop while they run, and `close` at the end.
    """

    def __init__(
        self, settings: RuntimeSettings, resources: NodeResources, host: str, log_folder: Path
    ) -> None:
        self._resources = resources
        self._log_folder = log_folder
        self._ranks: list[_RankProcess] = []
        self._selector = selectors.DefaultSelector()
        self._last_poll_at = time.monotonic()
        self._interface = interface_with_address(host)
        self._variables = {
            **visible_gpu_variables(settings),
            **same_imports(),
            "OMP_NUM_THREADS": str(resources.threads_per_rank),
            "OPENBLAS_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": self._interface,
            # gloo must make all its connections at the start, since its listener is then closed.
            "TORCH_GLOO_LAZY_INIT": "0",
            # These make malloc keep freed memory. Otherwise every step would map its tensors
            # again, and pay a page fault for each page.
            "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
            "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
        }

    def start(
        self, spec: LaunchSpec, first_rank: int, listener: socket.socket | None = None
    ) -> None:
        """Starts this node's ranks. Rank 0 inherits `listener`, the socket of the TCP store."""
        variables = os.environ | self._variables
        variables |= nccl.nccl_variables(self._interface, spec.nccl_magic)
        variables.pop(nccl.COMM_ID_VARIABLE, None)
        for config in spec.rank_configs(self._resources, first_rank):
            if listener and config.rank == 0:
                config = replace(config, listener_fd=listener.fileno())
            log_path = self._log_folder / f"rank-{config.rank}.log"
            process = _start_process(spec.module, config, variables, log_path)
            rank = _RankProcess(config.rank, process, log_path)
            self._ranks.append(rank)
            self._selector.register(process.stdout, selectors.EVENT_READ, rank)

    @property
    def are_running(self) -> bool:
        """Returns whether any rank has started, and `poll` has not yet seen it exit."""
        return bool(self._selector.get_map())

    @property
    def were_stopped(self) -> bool:
        """Returns whether any rank exited early because it was asked to stop."""
        return any(rank.exit_status == EXIT_STOPPED for rank in self._ranks)

    def poll(self) -> Iterator[Message]:
        """Waits up to `POLL_SECONDS` for messages, and yields those of rank 0 that have a text.

        Raises the error that any rank reports, or `RankLostError` if a rank has died or timed out.
        """
        started_at = time.monotonic()
        for key, _ in self._selector.select(POLL_SECONDS):
            rank: _RankProcess = key.data
            for message in self._read_messages(key):
                if message.error:
                    error_class = getattr(errors, message.error, ResourceError)
                    raise error_class(message.text)
                if message.progress:
                    rank.timeout_seconds = HEARTBEAT_TIMEOUT_SECONDS
                if message.text and rank.rank == 0:
                    yield message
        self._check_heartbeats(started_at)

    def request_stop(self) -> None:
        """Asks every rank to save a checkpoint and exit, and does not wait for that."""
        for rank in self._ranks:
            rank.process.send()

    def close(self) -> None:
        """Kills the ranks that are still running, and waits for all of them."""
        kill_all([rank.process for rank in self._ranks])
        self._selector.close()

    def _read_messages(self, key: selectors.SelectorKey) -> list[Message]:
        """Reads from a rank's pipe, and checks the rank's exit status if the pipe has closed."""
        rank: _RankProcess = key.data
        data = os.read(key.fd, READ_BYTES)
        if not data:
            self._selector.unregister(key.fileobj)
            rank.exit_status = rank.process.wait()
            if rank.exit_status not in (EXIT_DONE, EXIT_STOPPED):
                raise self._lost_error(rank, _describe_exit(rank))
        *lines, rank.partial_line = (rank.partial_line + data).split(b"\n")
        rank.last_heard_at = time.monotonic()
        return [msgspec.json.decode(line, type=Message) for line in lines]

    def _check_heartbeats(self, poll_started_at: float) -> None:
        """Raises `RankLostError` if a rank had already timed out when this poll started."""
        now = time.monotonic()
        if now - self._last_poll_at > HEARTBEAT_TIMEOUT_SECONDS / 2:
            # This process was suspended, and so probably were the ranks. Their timeouts restart.
            for rank in self._ranks:
                rank.last_heard_at = now
        for rank in self._ranks:
            is_running = rank.exit_status is None
            if is_running and poll_started_at - rank.last_heard_at > rank.timeout_seconds:
                raise self._lost_error(rank, f"it has been silent for {rank.timeout_seconds:g} s")
        self._last_poll_at = now

    def _lost_error(self, rank: _RankProcess, reason: str) -> RankLostError:
        """Returns the error for a lost rank.

        If a signal killed any rank, the error names that one, since the others fail only because it
        is gone.
        """
        for candidate in self._ranks:
            status = candidate.process.returncode
            if status is not None and status < 0:
                rank = candidate
                reason = _describe_exit(candidate)
                break
        return RankLostError(
            f"Rank {rank.rank} on {self._resources.node} was lost: {reason}.\n"
            f"See {rank.log_path}. {RESUME_ADVICE}"
        )


def _start_process(
    module: str, config: RankConfig, variables: Mapping[str, str], log_path: Path
) -> ChildProcess:
    """Starts one rank, with pipes for its standard input and output, and its errors in the log."""
    inherited_fds = [] if config.listener_fd is None else [config.listener_fd]
    return ChildProcess(
        module_command(module, msgspec.json.encode(config).decode()),
        env=variables,
        log=log_path,
        pipe_stdout=True,
        pass_fds=inherited_fds,
    )


def _describe_exit(rank: _RankProcess) -> str:
    """Returns why a rank exited: the signal, the last error in its log, or else its status."""
    status = rank.process.wait()
    assert status is not None
    if status < 0:
        return f"it was killed by {signal.Signals(-status).name}"
    for line in reversed(rank.log_path.read_text(errors="replace").strip().splitlines()):
        if "Error" in line:
            return f"it failed ({line[:MAX_QUOTED_CHARACTERS]})"
    return f"it failed (status {status})"


def interface_with_address(host: str) -> str:
    """Returns the name of the network interface that has this address, or else of loopback."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return str(interface)
    return trust.LOOPBACK_INTERFACE
