"""These helpers list the ports of a test's own job, and connect without the job's TLS key."""

import contextlib
import socket
import ssl
import tempfile

import psutil

from clickmill.runtime.tls import Credentials

WAIT_SECONDS = 60
REQUEST = b"GET /sitemap.json HTTP/1.0\r\n\r\n"


def listeners(processes):
    """Returns the host and port of each TCP socket on which one of the processes listens."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            found |= {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
    return sorted(found)


def answered_client(address):
    """Returns the first kind of client without the job's key that gets an answer, or None.

    Dask greets every client that it accepts, and an HTTP server answers the request. A listener
    that is gone or keeps the client waiting raises an error, since that proves nothing.
    """
    clients = {
        "plain": None,
        "no certificate": _context(None),
        "another certificate": _context(Credentials.generate()),
    }
    return next((name for name, context in clients.items() if _is_answered(address, context)), None)


def assert_closed_to_strangers(processes, count):
    """Checks that there are `count` listeners, and that none answers a client without the key."""
    found = listeners(processes)
    assert len(found) == count
    assert [answered_client(address) for address in found] == [None] * count


def _context(credentials):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if credentials:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(credentials.certificate + credentials.key)
            file.flush()
            context.load_cert_chain(file.name)
    return context


def _is_answered(address, context):
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection(address, WAIT_SECONDS))
        try:
            if context:
                connection = stack.enter_context(context.wrap_socket(connection))
            connection.sendall(REQUEST)
            answer = connection.recv(8)
        except (ssl.SSLError, ConnectionError):
            return False
    is_tls_alert = not context and answer.startswith(b"\x15\x03")
    return bool(answer) and not is_tls_alert
