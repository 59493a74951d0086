"""A process that serves: the command's own, or `python -m clickmill.serving.worker`."""

import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
import uvicorn

from clickmill.serving.app import App
from clickmill.serving.connections import IdleClosingProtocol
from clickmill.serving.metrics import Metrics
from clickmill.serving.registry import Registry
from clickmill.serving.settings import STOP_SIGNALS, ServeSettings
from clickmill.serving.version import Shared

DRAIN_SECONDS = 25
IDLE_SECONDS = 75
"""Longer than load balancers keep an idle connection, so that they are the ones to close it."""


def work(
    settings: ServeSettings,
    listener: socket.socket,
    copies: Path,
    figures: Path | None,
    on_ready: Callable[[], None],
) -> None:
    """Until a stop signal, and then until the requests that have begun are answered."""
    metrics, shared, over = Metrics(figures), Shared(settings, copies), threading.Event()
    registry = Registry(shared, metrics)
    registry.refresh()
    if not registry.newest and not registry.hindered:
        shared.progress.warn(f"There is no model to serve in {settings.models} yet.")
    config = uvicorn.Config(
        App(settings, registry, metrics),
        interface="asgi3",
        http=IdleClosingProtocol,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    server = uvicorn.Server(config)
    is_main = threading.current_thread() is threading.main_thread()
    # uvicorn raises a signal again once it has drained, and that must not count as a failure.
    handlers = {n: signal.signal(n, server.handle_exit) for n in STOP_SIGNALS if is_main}
    registry.watch(over)
    listener.listen(config.backlog)
    gc.freeze()  # A collection that walks all the libraries would hold up requests.
    on_ready()
    try:
        server.run([listener])
    finally:
        over.set()
        shared.pool.shutdown(wait=False)
        gc.unfreeze()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _main(descriptor: str, copies: str, figures: str) -> None:
    """The settings come on standard input, so that no secret shows among the arguments."""

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    settings = msgspec.json.decode(sys.stdin.readline(), type=ServeSettings)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    listener = socket.socket(fileno=int(descriptor))
    work(settings, listener, Path(copies), Path(figures), lambda: print(flush=True))
    os._exit(0)  # A version may still be loading.


if __name__ == "__main__":
    _main(*sys.argv[1:])
