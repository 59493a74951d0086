"""Dask-CUDA's workers, one for each GPU: as a LocalCUDACluster, or by their own command.

`python -m clickmill.runtime.executors.cuda ORDERS` holds a LocalCUDACluster. It reads the cluster's
credentials from standard input, prints the scheduler's address, and ends with all its processes
when that input closes. Were the cluster in the client, its nannies would run the user's script
again, and wait for workers that hang in a driver.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from clickmill.errors import ResourceError
from clickmill.runtime.backend_choice import Choice
from clickmill.runtime.executors import local
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.tls import Credentials

if TYPE_CHECKING:
    from distributed import Client, Security

UCX_TRANSPORTS = "auto", "nvlink", "infiniband"
FIRST_POOL_SHARE = 0.25
"""Of a GPU's memory. The pool grows as it must, and NCCL needs room outside it."""
PRELOADS = "clickmill.runtime.affinity", local.WITHOUT_HTTP


@dataclass(frozen=True)
class CudaOrders:
    gpus: tuple[str, ...]
    threads: int
    pool_size: int | float | None
    """Bytes, or a share of the GPU. None where RMM is not installed."""
    ucx: tuple[str, ...]

    def security(self, credentials: Credentials) -> "Security | None":
        """Returns None for UCX, which has no TLS."""
        from distributed import Security

        return None if self.ucx else Security(**credentials.security_options())

    def cluster_options(self, folder: str, credentials: Credentials) -> dict[str, Any]:
        pool = {"rmm_pool_size": self.pool_size, "rmm_allocator_external_lib_list": ["cupy"]}
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
            "threads_per_worker": self.threads,
            "memory_limit": 0,  # Dask would count mapped files as memory.
            "device_memory_limit": "default",
            "local_directory": folder,
            "preload": list(PRELOADS),
            **(pool if self.pool_size else {}),
            **_transports(self.ucx),
            **local.CLUSTER_OPTIONS,
            "protocol": "ucx" if self.ucx else "tls",
            "security": self.security(credentials),
        }

    def worker_command(self, folder: str) -> list[str]:
        """Starts a worker for each GPU in CUDA_VISIBLE_DEVICES. It lacks only the connection."""
        pool = ["--rmm-pool-size", str(self.pool_size), "--set-rmm-allocator-for-libs", "cupy"]
        return [
            *local.module_command("dask", "cuda", "worker"),
            *("--nthreads", str(self.threads), "--memory-limit", "0"),
            *("--local-directory", folder),
            *(f"--preload={module}" for module in PRELOADS),
            *(pool if self.pool_size else []),
            *(f"--{name.replace('_', '-')}" for name in _transports(self.ucx)),
        ]


def prepare_ucx(ucx: tuple[str, ...]) -> None:
    """For a scheduler or a client. Dask-CUDA's workers do it themselves."""
    if ucx:
        from dask_cuda.initialize import initialize

        initialize(create_cuda_context=False, **_transports(ucx))


def _transports(ucx: tuple[str, ...]) -> dict[str, bool]:
    """With none named, UCX chooses its own."""
    return {f"enable_{name}": True for name in ucx if name != "auto"}


def cuda_orders(settings: RuntimeSettings, choice: Choice, slots: int) -> CudaOrders:
    pool_size = (settings.rmm_pool_size or FIRST_POOL_SHARE) if "RMM" in choice.libraries else None
    ids = tuple(gpu.id for gpu in choice.gpus)
    return CudaOrders(ids, slots // len(ids), pool_size, settings.ucx)


class CudaWorkers:
    def __init__(self, orders: CudaOrders, log: Path) -> None:
        self._orders, self._log, self._stack = orders, log, contextlib.ExitStack()
        with log.open("ab") as errors:
            self._holder = subprocess.Popen(
                local.module_command(__name__, msgspec.json.encode(orders).decode()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | local.CUDA_ENVIRONMENT | local.same_imports(),
                start_new_session=True,
            )
        self._credentials = Credentials.generate()
        assert self._holder.stdin
        with contextlib.suppress(BrokenPipeError):  # `connect` reports it.
            os.write(self._holder.stdin.fileno(), msgspec.json.encode(self._credentials) + b"\n")

    @property
    def alive(self) -> bool:
        return self._holder.poll() is None

    def connect(self, seconds: float) -> "Client":
        from distributed import Client

        assert self._holder.stdout
        has_spoken = select.select([self._holder.stdout], [], [], seconds)[0]
        address = self._holder.stdout.readline().decode().strip() if has_spoken else ""
        if not address:
            raise ResourceError(
                f"Dask-CUDA's workers did not start.\nSee {self._log}, or use --backend cpu."
            )
        prepare_ucx(self._orders.ucx)
        security = self._orders.security(self._credentials)
        client = Client(address, security=security, set_as_default=False)
        return self._stack.enter_context(client)  # type: ignore[no-any-return]

    def close(self) -> None:
        with self._holder:
            self._stack.close()
            assert self._holder.stdin
            self._holder.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._holder.wait(local.STOP_SECONDS)
            if self._holder.returncode is None:
                os.killpg(self._holder.pid, signal.SIGKILL)


def _hold_cluster(orders: CudaOrders) -> None:
    credentials = msgspec.json.decode(sys.stdin.readline(), type=Credentials)
    folder = tempfile.mkdtemp(prefix="clickmill-")

    def end() -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    def end_with_client() -> None:
        os.read(sys.stdin.fileno(), 1)
        end()

    watcher = threading.Thread(target=end_with_client)
    watcher.start()
    # Whatever the libraries and the workers print belongs in the log.
    to_client = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        import dask
        from dask_cuda import LocalCUDACluster

        dask.config.set(local.scheduler_settings(folder))
        cluster = LocalCUDACluster(**orders.cluster_options(folder, credentials))
        os.write(to_client, f"{cluster.scheduler_address}\n".encode())
        watcher.join()
    except BaseException:
        traceback.print_exc()
        end()


if __name__ == "__main__":
    _hold_cluster(msgspec.json.decode(sys.argv[1], type=CudaOrders))
