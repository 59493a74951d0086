"""This module runs a process group from its first node, alone or with others in a Slurm step."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from clickmill.errors import ResourceError
from clickmill.runtime.allocation import allocated_cores, allocated_memory
from clickmill.runtime.dask_config import LOOPBACK
from clickmill.runtime.progress import Progress, Stage
from clickmill.runtime.ranks.node import LaunchSpec, LocalRanks, RankLostError
from clickmill.runtime.ranks.rank import StoreAddress
from clickmill.runtime.ranks.resources import TORCH_REMEDY, NodeResources
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.stopping import uninterrupted

STOP_TIMEOUT_SECONDS = 25
"""The time that ranks get for a last checkpoint. Slurm warns a job 30 s before it ends it."""

Launcher = Callable[[LaunchSpec, Sequence[NodeResources]], None]
"""A function that runs all ranks of a process group, and returns when they have finished."""

_custom_launcher: ContextVar[Launcher | None] = ContextVar("custom_launcher", default=None)


@contextmanager
def use_launcher(launcher: Launcher) -> Iterator[None]:
    """Makes process groups in this block call `launcher` instead of starting child processes.

    A launcher can run a single rank in the calling process, for example, which avoids importing
    torch again for each of many small runs.
    """
    token = _custom_launcher.set(launcher)
    try:
        yield
    finally:
        _custom_launcher.reset(token)


class Nodes:
    """The nodes that a process group runs on.

    This class stands for the local machine alone. `SlurmNodes` extends it to a Slurm step.
    """

    host = LOOPBACK
    """The address that this node's ranks listen on."""
    is_multi_node = False
    private_folder: Path | None = None
    """A folder that all ranks on this node see. None means the system's temporary folder."""

    def gather_resources(self, settings: RuntimeSettings) -> list[NodeResources]:
        """Returns the resources of every node, in rank order, once all nodes have joined."""
        return [NodeResources.detect(settings, allocated_cores(), allocated_memory())]

    def start_other_nodes(self, spec: LaunchSpec, resources: Sequence[NodeResources]) -> None:
        """Tells every other node to start its ranks."""

    def check_other_nodes(self, *, wait_for_reports: bool = False) -> None:
        """Raises an error if another node has reported a failure or has stopped responding.

        With `wait_for_reports`, it first gives the nodes time to report a failure that has only
        just happened.
        """


class ProcessGroup:
    """A process group, which consists of all ranks of a run on all of its nodes.

    Creating one waits for the nodes to join, and `run` starts the ranks.
    """

    def __init__(self, settings: RuntimeSettings, nodes: Nodes) -> None:
        self._settings = settings
        self._nodes = nodes
        self.node_resources = nodes.gather_resources(settings)
        self._check_gpu_layout()

    @property
    def world_size(self) -> int:
        """Returns the number of ranks on all nodes together."""
        return sum(resources.rank_count for resources in self.node_resources)

    def run(self, module: str, folder: Path, logs: Path, progress: Progress, name: str) -> None:
        """Runs the Python module `module` in every rank, and returns when all have finished.

        The ranks work in `folder`, and those on this node write their logs to the folder `logs`.
        `name` labels the progress bar. After a stop signal, to this process or to a rank, the ranks
        get time to save a checkpoint, and then `KeyboardInterrupt` is raised.
        """
        self._warn_of_unused_gpus(progress)
        with ExitStack() as stack:
            store, listener = self._open_store(stack)
            spec = LaunchSpec(module, str(folder), self.world_size, store)
            if launcher := _custom_launcher.get():
                launcher(spec, self.node_resources)
                return
            ranks = LocalRanks(self._settings, self.node_resources[0], self._nodes.host, logs)
            stack.enter_context(closing(ranks))
            stage = stack.enter_context(progress.stage(name, [1]))
            ranks.start(spec, first_rank=0, listener=listener)
            if listener:
                listener.close()  # Rank 0 has its own copy now.
            self._nodes.start_other_nodes(spec, self.node_resources)
            try:
                self._wait_for_ranks(ranks, progress, stage)
            except RankLostError:
                # The cause may be on another node, whose error then replaces this one.
                self._nodes.check_other_nodes(wait_for_reports=True)
                raise
            except KeyboardInterrupt:
                _stop_with_checkpoint(ranks)
                raise
            stage.note = ""
            if ranks.were_stopped:
                raise KeyboardInterrupt

    def _check_gpu_layout(self) -> None:
        """Checks TorchRec's assumption that a rank's GPU is its rank modulo the GPUs per node."""
        gpus = [gpu for resources in self.node_resources for gpu in resources.gpus]
        if not gpus:
            return
        gpus_per_node = max(gpus) + 1
        if gpus != [rank % gpus_per_node for rank in range(self.world_size)]:
            counts = ", ".join(
                f"{resources.node} has {len(resources.gpus)}" for resources in self.node_resources
            )
            raise ResourceError(
                f"Every node needs the same number of GPUs, but {counts}.\n"
                "Set the number with --gpus, or use --backend cpu."
            )

    def _warn_of_unused_gpus(self, progress: Progress) -> None:
        node_names = {
            resources.node for resources in self.node_resources if resources.has_unused_gpu
        }
        if node_names:
            progress.warn(
                f"torch cannot use the GPU of {', '.join(sorted(node_names))}, so training runs on "
                f"the CPU. {TORCH_REMEDY}"
            )

    def _open_store(self, stack: ExitStack) -> tuple[StoreAddress, socket.socket | None]:
        """Returns the address of the ranks' store, and its listening socket if it uses TCP."""
        if self.world_size == 1:
            return os.devnull, None  # A single rank never opens the store.
        if self._nodes.is_multi_node:
            # torch would listen on every interface, so it is given a socket that is already bound.
            listener = socket.create_server((self._nodes.host, 0), backlog=socket.SOMAXCONN)
            stack.enter_context(listener)
            return listener.getsockname(), listener
        folder = tempfile.TemporaryDirectory(
            prefix="clickmill-", dir=self._nodes.private_folder, ignore_cleanup_errors=True
        )
        return os.path.join(stack.enter_context(folder), "store"), None

    def _wait_for_ranks(self, ranks: LocalRanks, progress: Progress, stage: Stage) -> None:
        """Shows rank 0's progress and messages until this node's ranks have exited."""
        while ranks.are_running:
            for message in ranks.poll():
                if message.progress:
                    rows, fraction_done = message.progress
                    stage.note = message.text
                    stage.update(0, rows, fraction_done)
                else:
                    progress.info(message.text)
            self._nodes.check_other_nodes()


def _stop_with_checkpoint(ranks: LocalRanks) -> None:
    """Asks the ranks to save a checkpoint, and waits up to `STOP_TIMEOUT_SECONDS` for them."""
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    with uninterrupted(), suppress(ResourceError):
        ranks.request_stop()
        while ranks.are_running and time.monotonic() < deadline:
            # In a user's own program, `uninterrupted` does not hold back a second Ctrl-C.
            with suppress(KeyboardInterrupt):
                list(ranks.poll())
