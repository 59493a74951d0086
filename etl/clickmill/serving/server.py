"""`serve`: opens the port, and keeps the worker processes running."""

import ipaddress
import os
import signal
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing import connection
from pathlib import Path

import msgspec

from clickmill.errors import ResourceError, UsageError
from clickmill.runtime.executors.local import module_command, same_imports
from clickmill.runtime.progress import Progress
from clickmill.serving.copies import folder_for_copies
from clickmill.serving.settings import STOP_SIGNALS, ServeSettings

WORKER_MODULE = "clickmill.serving.worker"
WATCH_SECONDS, STOP_SECONDS = 0.2, 28


def run_server(settings: ServeSettings) -> None:
    progress = Progress(quiet=settings.quiet)
    _check_tls(settings)
    with (
        suppress(KeyboardInterrupt),
        _bound(settings) as listener,
        folder_for_copies(settings.scratch_dir) as copies,
    ):
        host, port = listener.getsockname()[:2]
        if settings.token and not settings.tls_cert and not _is_loopback(host):
            progress.warn(
                f"Other machines can reach {host}, and without --tls-cert the token travels "
                "unencrypted."
            )
        address = (
            f"http{'s' * bool(settings.tls_cert)}://{f'[{host}]' if ':' in host else host}:{port}"
        )

        def announce() -> None:
            progress.say(f"Listening on {address}")

        if settings.workers > 1:
            _supervise(settings, listener, copies, progress, announce)
        else:
            from clickmill.serving.worker import work

            work(settings, listener, copies, None, announce)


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
        raise UsageError("--tls-key needs --tls-cert. Add that.")
    try:
        if settings.tls_cert:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise UsageError(
            f"--tls-cert and --tls-key cannot be used ({error.strerror}).\n"
            "Give a certificate and its unencrypted key, in PEM."
        ) from None


def _bound(settings: ServeSettings) -> socket.socket:
    """It does not listen yet, so connections are refused until the models are loaded."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, number, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        _check_authentication(settings, str(address[0]))
        with ExitStack() as stack:
            listener = stack.enter_context(socket.socket(family, kind, number))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            stack.pop_all()
            return listener
    except (OSError, UnicodeError) as error:
        raise ResourceError(
            f"Port {settings.port} of {settings.host} cannot be opened ({error}).\n"
            "Give another --port or --host."
        ) from None


def _supervise(
    settings: ServeSettings,
    listener: socket.socket,
    copies: Path,
    progress: Progress,
    announce: Callable[[], None],
) -> None:
    def start(*, quiet: bool) -> "subprocess.Popen[bytes]":
        worker = subprocess.Popen(
            module_command(WORKER_MODULE, str(listener.fileno()), str(copies), figures),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | same_imports(),
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        assert worker.stdin
        os.write(worker.stdin.fileno(), msgspec.json.encode(replace(settings, quiet=quiet)) + b"\n")
        return worker

    def await_ready(worker: "subprocess.Popen[bytes]") -> None:
        assert worker.stdout
        while not stops:
            if connection.wait([worker.stdout.fileno()], WATCH_SECONDS):
                if worker.stdout.readline():
                    return
                raise ResourceError(
                    "A worker of the server could not start.\nSee its message above."
                )

    workers: list[subprocess.Popen[bytes]] = []
    with (
        _noting_stops() as stops,
        tempfile.TemporaryDirectory(prefix="clickmill-") as figures,
        ExitStack() as stack,
    ):
        stack.callback(_stop, workers, listener)
        workers += (start(quiet=settings.quiet or at > 0) for at in range(settings.workers))
        for worker in workers:
            await_ready(worker)
        if not stops:
            announce()
        while not stops:
            time.sleep(WATCH_SECONDS)
            for at, worker in enumerate(workers):
                if worker.poll() is not None and not stops:
                    with worker:
                        progress.warn(
                            f"A worker ended with status {worker.returncode}, and is replaced."
                        )
                    workers[at] = start(quiet=settings.quiet or at > 0)
                    await_ready(workers[at])


@contextmanager
def _noting_stops() -> Iterator[list[int]]:
    """Unlike an exception, a note cannot be dropped, or cut the draining short."""
    stops: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                before = signal.signal(number, lambda number, _: stops.append(number))
                stack.callback(signal.signal, number, before)
        yield stops


def _stop(workers: list["subprocess.Popen[bytes]"], listener: socket.socket) -> None:
    listener.close()
    deadline = time.monotonic() + STOP_SECONDS
    for worker in workers:
        worker.terminate()
    for worker in workers:
        with worker:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(max(0, deadline - time.monotonic()))
            worker.kill()
