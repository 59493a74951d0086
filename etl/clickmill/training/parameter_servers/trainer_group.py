"""This module joins the trainers of a `hybrid` run in a process group, for the all-reduce."""

import os
import socket

from clickmill.backends import CPU, GPU
from clickmill.runtime import nccl, trust
from clickmill.runtime.allocation import node_name
from clickmill.runtime.ranks.node import interface_with_address
from clickmill.runtime.ranks.rank import RankConfig
from clickmill.training.parameter_servers.messages import BecomeTrainer, Connect
from clickmill.training.parameter_servers.settings import HYBRID
from clickmill.training.process_group import join_process_group


class TrainerGroup:
    """One trainer's part in the group. It does nothing in a run that needs none."""

    def __init__(self, host: str, order: BecomeTrainer) -> None:
        """Opens the store's port if this is the first trainer, and a network is trusted."""
        self._order = order
        self._listener: socket.socket | None = None
        network = order.settings.trusted_network
        if network and network != trust.ALL_NETWORKS:
            host = trust.interface_address(node_name(), network, "--trusted-network")
        self._host = host
        if network and order.settings.strategy == HYBRID and order.rank == 0:
            self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)

    @property
    def store_address(self) -> tuple[str, int] | None:
        """Returns the address at which trainers on other nodes can find the store, if any."""
        return (self._host, self._listener.getsockname()[1]) if self._listener else None

    def join(self, order: Connect) -> None:
        """Joins the group that the order names, if it names one."""
        is_multi_node = isinstance(order.store, tuple)
        if self._listener and not is_multi_node:
            self._listener.close()
        if order.store is None:
            return
        interface = trust.LOOPBACK_INTERFACE
        if is_multi_node:
            interface = interface_with_address(self._host)
        os.environ.pop(nccl.COMM_ID_VARIABLE, None)
        os.environ.update(nccl.nccl_variables(interface, order.nccl_magic))
        # gloo must make all its connections at the start, since its listener is then closed.
        os.environ.update(GLOO_SOCKET_IFNAME=interface, TORCH_GLOO_LAZY_INIT="0")
        own = self._order
        join_process_group(
            RankConfig(
                folder=own.folder,
                rank=own.rank,
                world_size=own.world_size,
                backend=CPU if own.gpu is None else GPU,
                gpu=own.gpu,
                threads=own.threads,
                store=order.store,
                listener_fd=self._listener.detach() if self._listener and is_multi_node else None,
            )
        )
