"""This module opens the server's port, and serves on it in this process or through workers."""

import ipaddress
import socket
import ssl
from contextlib import ExitStack, suppress

from clickmill.errors import ResourceError, UsageError
from clickmill.runtime.progress import Progress
from clickmill.serving.copies import folder_for_copies
from clickmill.serving.settings import ServeSettings
from clickmill.serving.supervisor import supervise_workers


def run_server(settings: ServeSettings) -> None:
    """Serves until SIGINT or SIGTERM, and returns once the requests in progress are answered."""
    progress = Progress(quiet=settings.quiet)
    _check_tls(settings)
    with (
        suppress(KeyboardInterrupt),
        _bind(settings) as listener,
        folder_for_copies(settings.scratch_dir) as copies_folder,
    ):
        host, port = listener.getsockname()[:2]
        if settings.token and not settings.tls_cert and not _is_loopback(host):
            progress.warn(
                f"Other machines can reach {host}, and without --tls-cert the token travels "
                "unencrypted."
            )

        def announce() -> None:
            progress.info(f"Listening on {_url(host, port, uses_tls=bool(settings.tls_cert))}")

        if settings.workers > 1:
            supervise_workers(settings, listener, copies_folder, progress, announce)
        else:
            from clickmill.serving.worker import run_worker

            run_worker(settings, listener, copies_folder, metrics_folder=None, on_ready=announce)


def _url(host: str, port: int, *, uses_tls: bool) -> str:
    scheme = "https" if uses_tls else "http"
    if ":" in host:  # A URL writes an IPv6 address in brackets.
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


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


def _bind(settings: ServeSettings) -> socket.socket:
    """Returns a socket that is bound to the port, on an IPv4 address if the host has one.

    It does not listen yet, so connections are refused until a worker has loaded the models.
    """
    try:
        candidates = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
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
        raise ResourceError(
            f"Cannot open port {settings.port} on {settings.host} ({error}).\n"
            "Give another --port or --host."
        ) from None
