"""Closes gloo's listener to other users of the machine, once the ranks have connected.

gloo asks its peers for no secret, and listens for as long as it runs. So the ranks tell each other,
through a store that only their user can read, which connections they made. Each rank then closes
its listener, and shuts down every other connection that the listener accepted. No tensor has been
sent by then. If a stranger took a rank's place, the first collective operation fails.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

Address = tuple[str, int]
Connection = tuple[Address, Address]
"""The address of the end that is in the reporting process, and then that of the other end."""


def own_connections() -> list[Connection]:
    """Returns this process's TCP connections."""
    return [ends for _, each in _tcp_sockets() if (ends := _ends_of(each))]


def seal(of_ranks: set[Connection]) -> None:
    """Closes this process's TCP listeners, and the connections to them that no rank made."""
    listening = set()
    for descriptor, each in _tcp_sockets():
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listening.add(each.getsockname()[:2])
            _replace_listener(descriptor)
    for _, each in _tcp_sockets():
        ends = _ends_of(each)
        if ends and ends[0] in listening and (ends[1], ends[0]) not in of_ranks:
            with contextlib.suppress(OSError):  # The stranger may just have left.
                each.shutdown(socket.SHUT_RDWR)


def _replace_listener(descriptor: int) -> None:
    """gloo's thread may be about to accept on the descriptor, and aborts unless that would block.

    So a listener that refuses every client takes its place.
    """
    with socket.socket(socket.AF_UNIX) as closed:
        closed.setblocking(False)
        closed.bind("")  # Linux makes up a name.
        closed.listen()
        closed.shutdown(socket.SHUT_RD)
        os.dup2(closed.fileno(), descriptor, inheritable=False)


def _tcp_sockets() -> Iterator[tuple[int, socket.socket]]:
    """Yields each descriptor with a copy of its socket.

    psutil reads the whole machine's table of sockets, and misses some while that table changes.
    """
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            copy = socket.socket(fileno=os.dup(descriptor))
        except OSError:  # It has been closed since.
            continue
        with copy:
            if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM:
                yield descriptor, copy


def _ends_of(each: socket.socket) -> Connection | None:
    """Returns None for a socket that is not connected."""
    try:
        return each.getsockname()[:2], each.getpeername()[:2]
    except OSError:
        return None
