"""This module opens the server's ports, and serves on them in this process or through workers."""

import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from clickmill.errors import UsageError
from clickmill.runtime.progress import Progress
from clickmill.serving.addresses import format_address, port_error
from clickmill.serving.copies import folder_for_copies
from clickmill.serving.settings import ServeSettings
from clickmill.serving.supervisor import supervise_workers


def run_server(settings: ServeSettings) -> None:
    """Serves until SIGINT or SIGTERM, and returns once the requests in progress are answered."""
    progress = Progress(quiet=settings.quiet)
    _check_tls(settings)
    with (
        suppress(KeyboardInterrupt),
        _bind(settings, settings.port, "--port") as listener,
        _reserve_grpc_port(settings, listener) as grpc_port,
        folder_for_copies(settings.scratch_dir) as copies_folder,
    ):
        host, port = listener.getsockname()[:2]
        settings = replace(settings, host=host, port=port, grpc_port=grpc_port)
        if settings.token and not settings.tls_cert and not _is_loopback(host):
            progress.warn(
                f"Other machines can reach {host}, and without --tls-cert the token travels "
                "unencrypted."
            )

        def announce() -> None:
            scheme = "https" if settings.tls_cert else "http"
            message = f"Listening on {scheme}://{format_address(host, port)}"
            if grpc_port:
                message += f" and for gRPC on {format_address(host, grpc_port)}"
            progress.info(message)

        if settings.workers > 1:
            supervise_workers(settings, listener, copies_folder, progress, announce)
        else:
            from clickmill.serving.worker import run_worker

            run_worker(settings, listener, copies_folder, metrics_folder=None, on_ready=announce)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _check_authentication(settings: ServeSettings, address: str) -> None:
    if settings.token and settings.no_auth:
        raise UsageError("Give either a token or --no-auth, not both.")
    if not (settings.token or settings.no_auth or _is_loopback(address)):
        raise UsageError(
            f"Will not serve on {settings.host} without a token: other machines can reach that "
            "address.\nGive a token as --token-file or CLICKMILL_TOKEN (in Python, token=). To let "
            "anyone who can reach the port use the models, add --no-auth."
        )


def _check_tls(settings: ServeSettings) -> None:
    if settings.tls_key and not settings.tls_cert:
        raise UsageError("--tls-key requires --tls-cert. Add --tls-cert or remove --tls-key.")
    if not settings.tls_cert:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # With an empty password, an encrypted key fails instead of prompting on the terminal.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise UsageError(
            f"--tls-cert and --tls-key cannot be used ({error.strerror}).\n"
            "Give a certificate and its unencrypted key, in PEM format."
        ) from None


@contextmanager
def _reserve_grpc_port(settings: ServeSettings, listener: socket.socket) -> Iterator[int | None]:
    """Checks that the gRPC port is free on the listener's address, and yields its number.

    grpcio cannot take over a socket, so each worker binds the port itself, and several workers need
    SO_REUSEPORT for that. They would then share the port with any other gRPC server that has it.
    The socket here lacks that option, so it fails instead.
    """
    if settings.grpc_port is None:
        yield None
        return
    host = listener.getsockname()[0]
    with (
        _bind(replace(settings, host=host), settings.grpc_port, "--grpc-port") as reserved,
        socket.socket(socket.AF_UNIX) as lock,
    ):
        port = reserved.getsockname()[1]
        try:
            # A server that is still loading its models does not listen yet, but holds this name.
            # Linux frees a name that starts with a null byte when its process ends.
            lock.bind(f"\0clickmill-grpc-{format_address(host, port)}")
        except OSError as error:
            raise port_error(host, port, "--grpc-port", error) from None
        yield port


def _bind(settings: ServeSettings, port: int, flag: str) -> socket.socket:
    """Returns a socket that is bound to the port, on an IPv4 address if the host has one.

    It does not listen yet, so connections are refused until a worker has loaded the models.
    """
    try:
        candidates = socket.getaddrinfo(settings.host, port, type=socket.SOCK_STREAM)
        ipv4_candidates = [info for info in candidates if info[0] == socket.AF_INET]
        family, socket_type, protocol, _, address = (ipv4_candidates or candidates)[0]
        _check_authentication(settings, str(address[0]))
        with ExitStack() as close_on_error:
            listener = close_on_error.enter_context(socket.socket(family, socket_type, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            close_on_error.pop_all()
            return listener
    except (OSError, UnicodeError) as error:
        raise port_error(settings.host, port, flag, error) from None
