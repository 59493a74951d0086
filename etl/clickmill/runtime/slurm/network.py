"""This module finds the addresses that a Slurm job listens on, and its TLS settings."""

import contextlib
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from clickmill.errors import ResourceError
from clickmill.runtime import trust
from clickmill.runtime.dask_config import LOOPBACK
from clickmill.runtime.slurm.rendezvous import Rendezvous
from clickmill.runtime.tls import Credentials

PING_TIMEOUT_SECONDS = 3
DISCARD_PORT = 9
"""A route lookup needs some port. Nothing is sent to it."""


def own_address(node: str, interface: str | None, peers: Sequence[str]) -> str:
    """Returns this node's IP address on `interface`, or else on the route to the other nodes.

    Without an interface or any peers, it is the loopback address. `node` is used in errors.
    """
    if interface:
        return trust.interface_address(node, interface, "--interface")
    if not peers:
        return LOOPBACK
    for peer in peers:
        # Connecting a datagram socket only chooses a route.
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((peer, DISCARD_PORT))
            return str(probe.getsockname()[0])
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    raise ResourceError(
        f"{node} has no route to {peers[0]}.\nName the nodes' common network with --interface."
    )


def host_of(address: str) -> str:
    """Returns the host in a Dask address such as tls://10.0.0.1:8786."""
    return urlsplit(address).hostname or ""


def ping(address: str) -> OSError | None:
    """Opens and closes a TCP connection to a Dask address. Returns the error, if that fails."""
    host_and_port = host_of(address), urlsplit(address).port
    try:
        socket.create_connection(host_and_port, PING_TIMEOUT_SECONDS).close()
    except OSError as error:
        return error
    return None


def tls_options(rendezvous: Rendezvous) -> dict[str, Any]:
    """Returns the keywords of Dask's `Security` for every role of this launch."""
    credentials = Credentials(_path_or_pem(rendezvous.certificate), _path_or_pem(rendezvous.key))
    return credentials.security_options()


def _path_or_pem(path: Path) -> str:
    """Returns the path, or its content if the path has a line break, which Dask takes for PEM."""
    return path.read_text() if "\n" in str(path) else str(path)
