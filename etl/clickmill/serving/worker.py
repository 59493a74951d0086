"""A worker loads the models and answers requests with uvicorn, and with grpcio if asked to.

A server with one worker runs it in its own process. Otherwise the supervisor starts each one as
`python -m clickmill.serving.worker`.
"""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import uvicorn

from clickmill.backends import host
from clickmill.errors import ClickmillError
from clickmill.serving.app import App
from clickmill.serving.connections import IdleClosingProtocol
from clickmill.serving.metrics import ServerMetrics
from clickmill.serving.registry import Registry
from clickmill.serving.service import InferenceService
from clickmill.serving.settings import STOP_SIGNALS, ServeSettings
from clickmill.serving.version import WorkerContext

if TYPE_CHECKING:
    from clickmill.serving.grpc.server import GrpcServer

DRAIN_SECONDS = 25
"""After a stop signal, the requests in progress have this long to finish."""
IDLE_SECONDS = 75
"""This is longer than load balancers keep an idle connection, so they are the ones to close it."""
FORCED_EXIT_POLL_SECONDS = 0.1


def run_worker(
    settings: ServeSettings,
    listener: socket.socket,
    copies_folder: Path,
    metrics_folder: Path | None,
    on_ready: Callable[[], None],
) -> None:
    """Serves on `listener` until a stop signal, and then answers the requests in progress.

    It calls `on_ready` once the models are loaded and the ports accept connections. Workers
    exchange their metrics in `metrics_folder`, which is None if this is the only worker.
    """
    host().load_kernels()  # No request should wait for a kernel to be compiled.
    metrics = ServerMetrics(metrics_folder)
    context = WorkerContext(settings, copies_folder)
    registry = Registry(context, metrics)
    registry.refresh()
    if not registry.current and not registry.unavailable:
        context.progress.warn(f"There is no model to serve in {settings.models} yet.")
    service = InferenceService(settings, registry, metrics)
    config = _uvicorn_config(App(service), settings)
    grpc_server = None
    if settings.grpc_port is not None:
        from clickmill.serving.grpc.server import GrpcServer

        grpc_server = GrpcServer(service, IDLE_SECONDS)
    server = _Server(config, grpc_server, on_ready)
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        # uvicorn raises the signal again after its shutdown, and that must not end the process.
        for number in STOP_SIGNALS:
            previous_handlers[number] = signal.signal(number, server.handle_exit)
    stopped = threading.Event()
    registry.start_background_threads(stopped)
    gc.freeze()  # A garbage collection that visits every library's objects would delay requests.
    try:
        server.run([listener])
    finally:
        stopped.set()
        context.pool.shutdown(wait=False)
        gc.unfreeze()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


class _Server(uvicorn.Server):
    """An HTTP server that starts and stops the gRPC server, if any, on its own event loop."""

    def __init__(
        self, config: uvicorn.Config, grpc_server: "GrpcServer | None", on_ready: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._grpc_server = grpc_server
        self._on_ready = on_ready

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        if not self._grpc_server:
            await super().serve(sockets)
            return
        await self._grpc_server.start()
        try:
            await super().serve(sockets)
        finally:
            await self._grpc_server.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self._grpc_server:
            await super().shutdown(sockets)
            return
        draining = asyncio.create_task(self._grpc_server.drain(DRAIN_SECONDS))
        await super().shutdown(sockets)
        while not draining.done() and not self.force_exit:  # A second SIGINT sets this.
            await asyncio.wait([draining], timeout=FORCED_EXIT_POLL_SECONDS)


def _uvicorn_config(app: App, settings: ServeSettings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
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


def _main(listener_fd: str, copies_folder: str, metrics_folder: str) -> None:
    """Runs a supervised worker. Its settings arrive as one line of JSON on standard input."""

    def stop_when_parent_exits() -> None:
        os.read(sys.stdin.fileno(), 1)  # This returns when the parent's end of the pipe closes.
        os.kill(os.getpid(), signal.SIGTERM)

    def report_ready() -> None:
        print(flush=True)

    settings = msgspec.json.decode(sys.stdin.readline(), type=ServeSettings)
    threading.Thread(target=stop_when_parent_exits, daemon=True).start()
    listener = socket.socket(fileno=int(listener_fd))
    try:
        run_worker(settings, listener, Path(copies_folder), Path(metrics_folder), report_ready)
    except ClickmillError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # A normal exit would wait for a thread that is still loading a version.


if __name__ == "__main__":
    _main(*sys.argv[1:])
