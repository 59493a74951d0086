"""This program runs a node's Dask workers: `python -m clickmill.runtime.supervisor MODULE...`.

It loads Dask, the named modules and the kernels once, while the scheduler starts, and then forks.
Workers therefore start in milliseconds and share that memory, and a dead one is replaced as fast.
Dask's Nanny would import everything once for each worker, and would run the user's script again.

The worker config arrives on standard input as one line of JSON, so no other user sees the TLS key
in it. When that input closes, because the parent ended or was killed, every process here exits.
`local_workers.Supervisor` is the parent's side.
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

from clickmill.backends import host
from clickmill.runtime.dask_config import LOOPBACK, WITHOUT_HTTP

RESTART_PAUSE_SECONDS = 0.1
CERTIFICATES_VARIABLE = "SSL_CERT_FILE"


def main(modules: list[str]) -> NoReturn:
    """Imports the modules, forks the workers, and replaces any that exit until the parent stops."""
    gc.disable()  # Importing makes little garbage, and a collection would unshare pages.
    try:
        for module in "distributed", *modules:
            importlib.import_module(module)
        host().load_kernels()
        _skip_system_certificates()
    finally:  # If an import failed, its traceback belongs in the log that the config names.
        config = _read_config()
    gc.freeze()
    gc.enable()
    folder = tempfile.mkdtemp(prefix="clickmill-")
    worker_index_by_pid: dict[int, int] = {}

    def stop(*_: object) -> NoReturn:
        for pid in worker_index_by_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # This is raised once no child is left.
            while True:
                os.wait()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    while not _parent_is_gone():
        running = set(worker_index_by_pid.values())
        for index, gpu_id in enumerate(config["gpu_ids"]):
            if index in running:
                continue
            pid = os.fork()
            if pid == 0:
                _run_worker(config["worker_options"], gpu_id, folder)
            worker_index_by_pid[pid] = index
        exited_pid, _ = os.wait()
        del worker_index_by_pid[exited_pid]
        time.sleep(RESTART_PAUSE_SECONDS)
    stop()


def _skip_system_certificates() -> None:
    """Saves each worker the 30 ms that Tornado spends on a default TLS context, unused by Dask.

    Tornado caches that context, so it is made here while there are no certificates to load.
    """
    from tornado import netutil

    original = os.environ.get(CERTIFICATES_VARIABLE)
    os.environ[CERTIFICATES_VARIABLE] = os.devnull
    if make_context := getattr(netutil, "_client_ssl_defaults", None):
        make_context()
    if original is None:
        del os.environ[CERTIFICATES_VARIABLE]
    else:
        os.environ[CERTIFICATES_VARIABLE] = original


def _read_config() -> Any:
    """Waits for the worker config and redirects all output to its log. Exits if none comes."""
    line = sys.stdin.readline()
    if not line:
        os._exit(0)
    config = json.loads(line)
    with contextlib.suppress(OSError), open(config["log"], "ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    return config


def _parent_is_gone() -> bool:
    # The parent sends nothing after the config, so readable input means that it has closed.
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)


def _run_worker(options: dict[str, Any], gpu_id: str | None, folder: str) -> NoReturn:
    import asyncio

    from distributed import Worker

    async def serve() -> None:
        worker = await Worker(
            **options,
            dashboard_address=f"{LOOPBACK}:0",
            preload=[WITHOUT_HTTP],
            local_directory=folder,
            # Dask would count mapped files as memory, so clickmill budgets memory itself.
            memory_limit=0,
            data={},
        )
        await worker.finished()

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    try:
        if gpu_id:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=exit_with_parent, daemon=True).start()
        asyncio.run(serve())
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
