"""This module keeps NCCL's sockets on one network, and closes them to outsiders as far as it can.

NCCL has no TLS in the builds that torch and RAPIDS install. But its TCP listeners drop a client
that does not begin with the right 64-bit number, which NCCL calls its magic. The listeners that
start a communicator draw that number at random, and the others take it from NCCL_SOCKET_MAGIC.
"""

import os
import secrets
from typing import TYPE_CHECKING

from clickmill.runtime import trust
from clickmill.runtime.allocation import node_name

if TYPE_CHECKING:
    from distributed import Client

COMM_ID_VARIABLE = "NCCL_COMM_ID"
"""This variable must be unset, because it makes NCCL use a well-known magic, not a random one."""


def new_magic() -> int:
    """Returns a secret random number for the processes of one job to use as NCCL's magic."""
    return secrets.randbits(64)


def nccl_variables(interface: str | None, magic: int) -> dict[str, str]:
    """Returns the NCCL environment variables that every process of a job must have.

    If `interface` is None, NCCL chooses the network interface itself.
    """
    variables = {
        "NCCL_SOCKET_MAGIC": hex(magic),
        "NCCL_RAS_ENABLE": "0",  # RAS is a status service that answers anyone, on a fixed port.
    }
    if interface:
        # The equals sign asks for this exact name. NCCL would otherwise take it as a prefix.
        variables["NCCL_SOCKET_IFNAME"] = f"={interface}"
    if interface == trust.LOOPBACK_INTERFACE:
        # Any user may write to an abstract Unix socket, whereas a socket file has permissions.
        variables["NCCL_IPC_USE_ABSTRACT_SOCKET"] = "0"
    return variables


def confine_on_cluster(client: "Client", trusted_network: str | None) -> None:
    """Sets NCCL's variables in a Dask cluster's scheduler and workers, where cuML runs NCCL.

    A cluster on one node is kept on loopback. One on several nodes needs `trusted_network`.
    """
    node_names = {client.run_on_scheduler(node_name), *client.run(node_name).values()}
    interface: str | None = trust.LOOPBACK_INTERFACE
    if len(node_names) > 1:
        network = trust.require_trusted_network(trust.CUML, trusted_network)
        interface = None if network == trust.ALL_NETWORKS else network
    magic = new_magic()
    client.run_on_scheduler(_set_variables, interface, magic)
    client.run(_set_variables, interface, magic)


def _set_variables(interface: str | None, magic: int) -> None:
    """Checks that this node has the interface, and sets NCCL's variables in this process."""
    if interface:
        trust.interface_address(node_name(), interface, "--trusted-network")
    os.environ.pop(COMM_ID_VARIABLE, None)
    os.environ.update(nccl_variables(interface, magic))
