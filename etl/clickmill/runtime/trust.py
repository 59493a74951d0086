"""When clickmill may use a library that cannot authenticate its peers, and on which network."""

import socket

from clickmill.errors import ResourceError, UsageError

ALL_NETWORKS = "all"
"""As the value of --trusted-network, this trusts whoever can reach the job's machines."""
LOOPBACK_INTERFACE = "lo"
TRAINING, CUML = "Training", "--solver cuml"

UCX_REFUSAL = (
    "UCX listens on every network and asks for no password, so whoever can reach the job could run "
    "code as you.\nLeave out --ucx to connect the workers by TLS. If you trust everyone on these "
    f"machines and their networks, add --trusted-network {ALL_NETWORKS}."
)
_LIBRARIES = {TRAINING: "torch.distributed", CUML: "NCCL"}


def require_trusted_network(work: str, network: str | None) -> str:
    """Returns the network that `work`, which is TRAINING or CUML, may use between nodes."""
    if not network:
        raise UsageError(
            f"{work} on several nodes needs --trusted-network: {_LIBRARIES[work]} cannot tell the "
            "job's processes from a stranger's.\nName the interface of a network whose users you "
            "all trust, as in --trusted-network ib0 or CLICKMILL_TRUSTED_NETWORK=ib0. Or use one "
            "node."
        )
    return network


def address_of(node: str, interface: str, flag: str) -> str:
    """Returns this node's IPv4 address on an interface, which the user named with `flag`."""
    import psutil

    addresses = {
        name: each.address
        for name, found in psutil.net_if_addrs().items()
        for each in reversed(found)
        if each.family == socket.AF_INET
    }
    if interface not in addresses:
        raise ResourceError(
            f"{node} has no interface {interface} with an IPv4 address.\n"
            f"Give {flag} one of: {', '.join(addresses)}."
        )
    return str(addresses[interface])
