"""This module closes gloo's listener to other users of the machine, once the ranks have connected.

gloo does not authenticate its peers, and it listens for as long as it runs. So the ranks tell each
other which connections they made, through a store that only their user can read. Each rank then
closes its listener, and shuts down every other connection that the listener accepted. No tensor has
been sent by then. If an outsider connected in a rank's place, the first collective operation fails.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

Address = tuple[str, int]
Connection = tuple[Address, Address]
"""The local and the remote address of a TCP connection, as the process that reports it sees it."""


def own_connections() -> list[Connection]:
    """Returns the TCP connections that this process has open."""
    connections = []
    for _, tcp_socket in _tcp_sockets():
        if connection := _connection_of(tcp_socket):
            connections.append(connection)
    return connections


def close_listeners(rank_connections: set[Connection]) -> None:
    """Closes this process's TCP listeners, and every connection to them that no rank made.

    `rank_connections` is the union of what `own_connections` returned in all ranks.
    """
    listening_addresses = set()
    for descriptor, tcp_socket in _tcp_sockets():
        if tcp_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listening_addresses.add(tcp_socket.getsockname()[:2])
            _replace_listener(descriptor)
    for _, tcp_socket in _tcp_sockets():
        connection = _connection_of(tcp_socket)
        if connection is None:
            continue
        local, remote = connection
        # The rank at the other end reported the same two addresses in the opposite order.
        if local in listening_addresses and (remote, local) not in rank_connections:
            with contextlib.suppress(OSError):  # The client may just have disconnected.
                tcp_socket.shutdown(socket.SHUT_RDWR)


def _replace_listener(descriptor: int) -> None:
    """Replaces a listening socket with one that refuses every client.

    Closing the descriptor would not do. gloo's thread may be about to call `accept` on it, and
    aborts the process on any error but "would block".
    """
    with socket.socket(socket.AF_UNIX) as replacement:
        replacement.setblocking(False)
        replacement.bind("")  # Linux picks an unused name.
        replacement.listen()
        replacement.shutdown(socket.SHUT_RD)
        os.dup2(replacement.fileno(), descriptor, inheritable=False)


def _tcp_sockets() -> Iterator[tuple[int, socket.socket]]:
    """Yields the descriptor of each TCP socket in this process, with a duplicate of the socket.

    psutil is not used, because it reads the whole machine's table of sockets, and misses some while
    that table changes.
    """
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            duplicate = socket.socket(fileno=os.dup(descriptor))
        except OSError:  # The descriptor was closed after the listing.
            continue
        with duplicate:
            is_internet = duplicate.family in (socket.AF_INET, socket.AF_INET6)
            if is_internet and duplicate.type == socket.SOCK_STREAM:
                yield descriptor, duplicate


def _connection_of(tcp_socket: socket.socket) -> Connection | None:
    """Returns a socket's local and remote address, or None if it is not connected."""
    try:
        return tcp_socket.getsockname()[:2], tcp_socket.getpeername()[:2]
    except OSError:
        return None
