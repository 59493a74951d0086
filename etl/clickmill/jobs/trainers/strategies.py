"""Runs a training plan under the chosen strategy: on ranks, or with parameter servers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from clickmill.errors import ResourceError, WorkspaceError
from clickmill.jobs.command import Invocation
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.session import Session
from clickmill.jobs.trainers import resources
from clickmill.jobs.trainers.options import TrainerOptions
from clickmill.models.shape import ModelShape
from clickmill.runtime import trust
from clickmill.runtime.members.launchers import Launcher, open_launcher
from clickmill.runtime.members.sites import Site
from clickmill.runtime.ranks.coordinator import Nodes, ProcessGroup
from clickmill.runtime.ranks.resources import NodeResources
from clickmill.training.any_plan import AnyShape, read_any_plan
from clickmill.training.parameter_servers import placement
from clickmill.training.parameter_servers.click_coordinator import ClickCoordinator
from clickmill.training.parameter_servers.coordinator import Coordinator, train_with_servers
from clickmill.training.parameter_servers.settings import HYBRID, ServerSettings
from clickmill.training.plan import damaged_files
from clickmill.units import format_count

RANK_MODULE = "clickmill.training.rank"
"""The module that each rank runs. It is named and not imported, because it imports torch."""


class Strategy(Protocol):
    """The processes that train, and the way in which they share the model."""

    @property
    def nodes(self) -> list[NodeResources]:
        """Returns the resources of each place that trains."""

    def describe(self) -> str:
        """Returns the processes for a message, such as "2 ranks"."""

    def check_memory(self, shape: ModelShape) -> None:
        """Raises a ResourceError if the model does not fit."""

    def run(self, folder: Path) -> None:
        """Completes the plan in a run's folder."""


@contextmanager
def open_strategy(
    session: Session[TrainerOptions], invocation: Invocation[Any]
) -> Iterator[Strategy]:
    """Yields the strategy that the options ask for, once its nodes or workers have joined."""
    options = session.options
    settings = options.select(RuntimeOptions).runtime_settings(invocation.client)
    if not options.uses_servers:
        local_settings = replace(settings, client=None, scheduler=None)
        if options.scheduler:
            session.progress.warn(
                "--scheduler is not used, since it needs --strategy ps or hybrid."
            )
        yield _AllReduce(session, ProcessGroup(local_settings, invocation.nodes or Nodes()))
        return
    with open_launcher(settings, session.progress) as launcher:
        yield WithServers(session, launcher, ClickCoordinator)


class _AllReduce:
    """The strategy in which every table lives on one of the ranks."""

    def __init__(self, session: Session[TrainerOptions], group: ProcessGroup) -> None:
        self._session = session
        self._group = group
        self.nodes = group.node_resources
        self.spans_nodes = len(self.nodes) > 1

    def describe(self) -> str:
        return format_count(self._group.world_size, "rank")

    def check_memory(self, shape: ModelShape) -> None:
        resources.check_memory(shape, self._group, self._session.options.memory_limit)

    def run(self, folder: Path) -> None:
        session = self._session
        self._group.run(RANK_MODULE, folder, session.run_folder, session.progress, "train")
        _check_shared_writes(self, folder)


class WithServers:
    """The strategies `ps` and `hybrid`. Without either, one trainer holds all rows itself."""

    def __init__(
        self,
        session: Session[TrainerOptions],
        launcher: Launcher,
        coordinator_type: type[Coordinator[Any]],
    ) -> None:
        options = session.options
        self._session = session
        self._launcher = launcher
        self._coordinator_type = coordinator_type
        self._sites = launcher.sites()
        self.nodes = [site.resources for site in placement.trainer_sites(self._sites)]
        self.spans_nodes = len({site.resources.node for site in self._sites}) > 1
        if not options.uses_servers:
            self._settings = ServerSettings.without_servers()
            self.nodes, self.spans_nodes = self.nodes[:1], False
            return
        if options.strategy == HYBRID and len({each.node for each in self.nodes}) > 1:
            trust.require_trusted_network(trust.TRAINING, options.trusted_network)
        if options.strategy == HYBRID and len({bool(each.gpus) for each in self.nodes}) > 1:
            raise ResourceError(
                "Only some of the workers have a GPU, and --strategy hybrid needs trainers of one "
                "kind.\nUse --strategy ps, or --backend cpu."
            )
        cache, cache_bytes, staleness = options.cache_settings
        self._settings = ServerSettings(
            strategy=options.strategy,
            server_count=options.servers or placement.default_server_count(self._sites),
            cache=cache,
            cache_bytes=cache_bytes,
            staleness=staleness,
            bsp=options.bsp,
            trusted_network=options.trusted_network,
        )

    def describe(self) -> str:
        if not self._settings.server_count:
            return "1 process"
        trainers = format_count(sum(each.rank_count for each in self.nodes), "trainer")
        return f"{format_count(self._settings.server_count, 'server')} and {trainers}"

    def check_memory(self, shape: AnyShape) -> None:
        limit = self._session.options.memory_limit
        resources.check_server_memory(shape, self._sites, self._settings, limit)

    def run(self, folder: Path) -> None:
        session, shape = self._session, read_any_plan(folder).shape

        def fits_in_memory(sites: Sequence[Site]) -> bool:
            limit = session.options.memory_limit
            try:
                resources.check_server_memory(shape, sites, self._settings, limit)
            except ResourceError:
                return False
            return True

        train_with_servers(
            self._coordinator_type,
            self._launcher,
            self._settings,
            folder,
            session.run_folder,
            session.progress,
            fits_in_memory,
        )
        _check_shared_writes(self, folder)


def _check_shared_writes(strategy: "_AllReduce | WithServers", folder: Path) -> None:
    if strategy.spans_nodes and damaged_files(folder):
        raise WorkspaceError(
            "Several nodes wrote the weights to one file, and it does not have their checksum.\n"
            "Put the workspace on a filesystem that supports parallel writes, such as Lustre."
        )
