"""Keeps NCCL's sockets on one network, and closes them to strangers as far as NCCL allows.

NCCL has no TLS in the builds that torch and RAPIDS install. But its TCP listeners drop a client
that does not begin with the right 64-bit number, which NCCL calls its magic. The listeners that
start a communicator draw that number at random, and the others take NCCL_SOCKET_MAGIC.
"""

import os
import secrets
from typing import TYPE_CHECKING

from clickmill.runtime import trust
from clickmill.runtime.executors.external import node_name

if TYPE_CHECKING:
    from distributed import Client

FIXED_ID = "NCCL_COMM_ID"
"""With this variable, NCCL takes a well-known magic in place of a random one."""


def new_magic() -> int:
    return secrets.randbits(64)


def nccl_variables(interface: str | None, magic: int) -> dict[str, str]:
    """Returns the environment for all of a job's processes. Without `interface`, NCCL chooses."""
    variables = {
        "NCCL_SOCKET_MAGIC": hex(magic),
        "NCCL_RAS_ENABLE": "0",  # That status service answers anyone, on a fixed port.
    }
    if interface:
        variables["NCCL_SOCKET_IFNAME"] = f"={interface}"
    if interface == trust.LOOPBACK_INTERFACE:
        # Any user may write to an abstract Unix socket, whereas a socket file has permissions.
        variables["NCCL_IPC_USE_ABSTRACT_SOCKET"] = "0"
    return variables


def confine_on_cluster(client: "Client", trusted_network: str | None) -> None:
    """Prepares a Dask cluster for cuML, which runs NCCL in the scheduler and in every worker."""
    nodes = {client.run_on_scheduler(node_name), *client.run(node_name).values()}
    interface: str | None = trust.LOOPBACK_INTERFACE
    if len(nodes) > 1:
        network = trust.require_trusted_network(trust.CUML, trusted_network)
        interface = None if network == trust.ALL_NETWORKS else network
    magic = new_magic()
    client.run_on_scheduler(_confine, interface, magic)
    client.run(_confine, interface, magic)


def _confine(interface: str | None, magic: int) -> None:
    if interface:
        trust.address_of(node_name(), interface, "--trusted-network")
    os.environ.pop(FIXED_ID, None)
    os.environ.update(nccl_variables(interface, magic))
