"""A Dask cluster on this machine, which listens on loopback and demands its own certificate."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.runtime.tls import Credentials

if TYPE_CHECKING:
    from distributed import Client

LOOPBACK = "127.0.0.1"
STOP_SECONDS = 3
PRELOADED = "clickmill.backends.cpu", "clickmill.jobs.tasks"
WITHOUT_HTTP = "clickmill.runtime.without_http"

CUDA_ENVIRONMENT = {
    # One task runs on each core, so libraries must not start threads of their own.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_LOGGING__DISTRIBUTED": "warning",
}
WORKER_ENVIRONMENT = CUDA_ENVIRONMENT | {
    # One heap that keeps freed memory for the next task: fresh pages cost a fault each.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 23),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 25),
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
}
CLUSTER_OPTIONS: dict[str, Any] = {
    "host": LOOPBACK,
    "protocol": "tls://",
    "scheduler_port": 0,
    "dashboard_address": None,
    "scheduler_kwargs": {
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
        "preload": [WITHOUT_HTTP],
    },
}

_standing_by: list["LocalWorkers"] = []


def scheduler_settings(folder: str) -> dict[str, Any]:
    """Returns Dask's configuration for a scheduler. `folder` must be closed to other users."""
    return {
        # A scheduler imports from a folder in this one. Any user could have made Dask's default.
        "temporary-directory": folder,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.profile.enabled": False,
        # A part that kills this many workers in a row is the cause, not a victim.
        "distributed.scheduler.allowed-failures": 6,
    }


def module_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def supervisor_command() -> list[str]:
    return module_command("clickmill.runtime.supervisor", *PRELOADED)


def same_imports() -> dict[str, str]:
    """Other processes must run this very copy of clickmill, however it was found."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


@contextlib.contextmanager
def standing_by() -> Iterator[None]:
    """Load the workers' libraries on another core, while a command finds out if it has work."""
    _standing_by.append(LocalWorkers())
    try:
        yield
    finally:
        while _standing_by:
            _standing_by.pop().close()


def local_workers() -> "LocalWorkers":
    return _standing_by.pop() if _standing_by else LocalWorkers()


class LocalWorkers:
    """Creating this does not wait, and nothing of Dask runs until `connect`."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._supervisor = subprocess.Popen(
            supervisor_command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | WORKER_ENVIRONMENT | same_imports(),
            start_new_session=True,  # Ctrl-C reaches the client alone, which stops the rest.
        )

    @property
    def alive(self) -> bool:
        return self._supervisor.poll() is None

    def connect(self, gpus: Sequence[str | None], threads: int, log: Path) -> "Client":
        """`gpus` has each worker's, or None."""
        import dask
        from distributed import Client, LocalCluster, Security

        enter = self._stack.enter_context
        folder = enter(tempfile.TemporaryDirectory(prefix="clickmill-"))
        enter(dask.config.set(scheduler_settings(folder)))
        security = Credentials.generate().security_options()
        options = CLUSTER_OPTIONS | {"security": Security(**security)}
        cluster = enter(LocalCluster(n_workers=0, silence_logs=logging.CRITICAL + 1, **options))
        worker = {
            "scheduler_ip": cluster.scheduler_address,
            "host": LOOPBACK,
            "nthreads": threads,
            "security": security,
        }
        orders = {"worker": worker, "gpus": gpus, "log": str(log)}
        assert self._supervisor.stdin
        with contextlib.suppress(BrokenPipeError):  # The wait for workers reports it.
            os.write(self._supervisor.stdin.fileno(), f"{json.dumps(orders)}\n".encode())
        return enter(Client(cluster, set_as_default=False))  # type: ignore[no-any-return]

    def close(self) -> None:
        """Tasks write atomically and hold nothing else of value, so workers are simply killed."""
        with self._stack, self._supervisor:
            self._supervisor.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(STOP_SECONDS)
            if self._supervisor.returncode is None:
                os.killpg(self._supervisor.pid, signal.SIGKILL)
