"""The addresses that a job listens on, and its mutual TLS."""

import contextlib
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from clickmill.errors import ResourceError
from clickmill.runtime import trust
from clickmill.runtime.executors.local import LOOPBACK
from clickmill.runtime.slurm.rendezvous import Meeting
from clickmill.runtime.tls import Credentials

KNOCK_SECONDS = 3
ANY_PORT = 9


def own_address(node: str, interface: str | None, peers: Sequence[str]) -> str:
    """That of the interface, or else the one that leads to the peers."""
    if interface:
        return trust.address_of(node, interface, "--interface")
    for peer in peers:
        # Connecting a datagram socket only chooses a route.
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((peer, ANY_PORT))
            return str(probe.getsockname()[0])
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname()) if peers else LOOPBACK
    raise ResourceError(
        f"{node} finds no route to {peers[0]}.\nName the nodes' common network with --interface."
    )


def host_of(address: str) -> str:
    return urlsplit(address).hostname or ""


def knock(address: str) -> OSError | None:
    """Why nothing answers at a Dask address, or None."""
    try:
        socket.create_connection((host_of(address), urlsplit(address).port), KNOCK_SECONDS).close()
    except OSError as error:
        return error
    return None


def tls_options(meeting: Meeting) -> dict[str, Any]:
    """Returns the keywords of Dask's `Security` for every role of this launch."""
    # Dask takes a name with a line break for the content itself.
    certificate, key = (
        path.read_text() if "\n" in str(path) else str(path)
        for path in (meeting.certificate, meeting.key)
    )
    return Credentials(certificate, key).security_options()
