"""This module decides on which network a library that cannot authenticate its peers may run.

torch.distributed, NCCL and UCX accept whoever reaches their ports. They may therefore leave the
machine only on a network that the user has named with --trusted-network.
"""

import socket

from clickmill.errors import ResourceError, UsageError

ALL_NETWORKS = "all"
"""As the value of --trusted-network, this trusts whoever can reach the job's machines."""
LOOPBACK_INTERFACE = "lo"

# These features need a trusted network on several nodes. Each value is its name in messages.
TRAINING = "Training"
CUML = "--solver cuml"
_LIBRARY_OF_FEATURE = {TRAINING: "torch.distributed", CUML: "NCCL"}

UCX_UNTRUSTED_MESSAGE = (
    "UCX listens on every network and asks for no password, so whoever can reach the job could run "
    "code as you.\nLeave out --ucx to connect the workers by TLS. If you trust everyone on these "
    f"machines and their networks, add --trusted-network {ALL_NETWORKS}."
)
"""The error message for --ucx without --trusted-network all."""


def require_trusted_network(feature: str, network: str | None) -> str:
    """Returns `network`, the value of --trusted-network, or raises `UsageError` if it is not set.

    `feature` is `TRAINING` or `CUML`, and tells the user what needs the option.
    """
    if not network:
        raise UsageError(
            f"{feature} on several nodes needs --trusted-network, because "
            f"{_LIBRARY_OF_FEATURE[feature]} cannot tell the job's processes from anyone else's.\n"
            "Name the interface of a network on which you trust every user, as in "
            "--trusted-network ib0 or CLICKMILL_TRUSTED_NETWORK=ib0, or use one node."
        )
    return network


def interface_address(node: str, interface: str, flag: str) -> str:
    """Returns this node's first IPv4 address on a network interface.

    The error for a missing interface names this node as `node`, and the user's option as `flag`.
    """
    import psutil

    ipv4_addresses: dict[str, str] = {}
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if address.family == socket.AF_INET:
                ipv4_addresses.setdefault(name, address.address)
    if interface not in ipv4_addresses:
        raise ResourceError(
            f"{node} has no interface {interface} with an IPv4 address.\n"
            f"Set {flag} to one of: {', '.join(ipv4_addresses)}."
        )
    return ipv4_addresses[interface]
