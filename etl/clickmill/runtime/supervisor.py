"""Runs a node's Dask workers: `python -m clickmill.runtime.supervisor MODULE...`.

It loads the libraries and kernels once, while the scheduler is still starting, and then forks. So
workers start in milliseconds and share that memory, and a dead one is replaced as fast. Dask's
Nanny would import everything once for each worker, and would run the user's script again.

Its orders arrive on standard input, as one line of JSON, so no other user sees the key in them.
When that input closes, because the client ended or was killed, every process here exits.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from typing import Any, NoReturn

from clickmill.runtime.executors.local import LOOPBACK, WITHOUT_HTTP

RESTART_PAUSE_SECONDS = 0.1
CERTIFICATES = "SSL_CERT_FILE"


def main(modules: list[str]) -> NoReturn:
    gc.disable()  # Importing makes no garbage, and collections would unshare its pages.
    try:
        for module in "distributed", *modules:
            importlib.import_module(module)
        _skip_system_certificates()
    finally:  # Should that fail, the traceback belongs in the log that the orders name.
        orders = _await_orders()
    gc.freeze()
    gc.enable()
    folder = tempfile.mkdtemp(prefix="clickmill-")
    children: dict[int, int] = {}  # For each process, its place among the workers.

    def stop(*_: object) -> NoReturn:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    while not _client_is_gone():
        for place in set(range(len(orders["gpus"]))) - set(children.values()):
            children[os.fork() or _work(orders["worker"], orders["gpus"][place], folder)] = place
        del children[os.wait()[0]]
        time.sleep(RESTART_PAUSE_SECONDS)
    stop()


def _skip_system_certificates() -> None:
    """Saves each worker the 30 ms that Tornado spends on a default TLS context, unused by Dask.

    Tornado caches that context, so it is made here while there are no certificates to load.
    """
    from tornado import netutil

    before = os.environ.get(CERTIFICATES)
    os.environ[CERTIFICATES] = os.devnull
    if make_context := getattr(netutil, "_client_ssl_defaults", None):
        make_context()
    del os.environ[CERTIFICATES]
    os.environ.update({} if before is None else {CERTIFICATES: before})


def _await_orders() -> Any:
    line = sys.stdin.readline()
    if not line:
        os._exit(0)
    orders = json.loads(line)
    with contextlib.suppress(OSError), open(orders["log"], "ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    return orders


def _client_is_gone() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def _work(options: dict[str, Any], gpu: str | None, folder: str) -> NoReturn:
    import asyncio

    from distributed import Worker

    async def serve() -> None:
        worker = await Worker(
            **options,
            dashboard_address=f"{LOOPBACK}:0",
            preload=[WITHOUT_HTTP],
            local_directory=folder,
            # Dask would count mapped files as memory. clickmill budgets its own.
            memory_limit=0,
            data={},
        )
        await worker.finished()

    def exit_with_client() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    try:
        if gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=exit_with_client, daemon=True).start()
        asyncio.run(serve())
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
