"""This module starts Dask-CUDA's workers, one for each GPU.

On one machine they form a LocalCUDACluster. Under Slurm, each rank runs `dask cuda worker`.

The LocalCUDACluster lives in a child process, `python -m clickmill.runtime.cuda_workers CONFIG`.
If it lived in the client, the processes that Dask's nannies spawn would run the user's script
again, and the nannies would wait for any worker that hangs in the GPU driver.

The child reads the cluster's credentials from standard input, and prints the scheduler's address.
When standard input closes, it kills its whole process group.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from clickmill.errors import ResourceError
from clickmill.runtime import dask_config
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.process import STOP_SECONDS, ChildProcess, child_environment, module_command
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.tls import Credentials

if TYPE_CHECKING:
    from distributed import Client, Security

INITIAL_POOL_FRACTION = 0.25
"""RMM's pool starts at this fraction of a GPU's memory. It can grow, and NCCL needs room too."""
PRELOADS = "clickmill.runtime.affinity", dask_config.WITHOUT_HTTP


@dataclass(frozen=True)
class CudaWorkerConfig:
    """The configuration of the Dask-CUDA workers on one node."""

    gpu_ids: tuple[str, ...]
    threads: int
    """The number of threads in each worker."""
    pool_size: int | float | None
    """The initial size of RMM's pool, in bytes or as a fraction of the GPU. None means no RMM."""
    ucx: tuple[str, ...]
    """The UCX transports to enable. If this is empty, Dask communicates over TLS."""

    @classmethod
    def for_job(
        cls, settings: RuntimeSettings, choice: BackendChoice, slots: int
    ) -> "CudaWorkerConfig":
        """Returns the config that divides `slots` concurrent tasks among the chosen GPUs."""
        pool_size = None
        if "RMM" in choice.libraries:
            pool_size = settings.rmm_pool_size or INITIAL_POOL_FRACTION
        return cls(choice.gpu_ids, slots // len(choice.gpus), pool_size, settings.ucx)

    def security(self, credentials: Credentials) -> "Security | None":
        """Returns Dask's TLS settings, or None with UCX, which has no TLS."""
        from distributed import Security

        return None if self.ucx else Security(**credentials.security_options())

    def cluster_options(self, folder: str, credentials: Credentials) -> dict[str, Any]:
        """Returns the keywords for `LocalCUDACluster`."""
        options = {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpu_ids),
            "threads_per_worker": self.threads,
            "memory_limit": 0,  # Dask would count mapped files as memory.
            "device_memory_limit": "default",
            "local_directory": folder,
            "preload": list(PRELOADS),
            **_transport_options(self.ucx),
            **dask_config.CLUSTER_OPTIONS,
            "protocol": "ucx" if self.ucx else "tls",
            "security": self.security(credentials),
        }
        if self.pool_size:
            options["rmm_pool_size"] = self.pool_size
            options["rmm_allocator_external_lib_list"] = ["cupy"]
        return options

    def worker_command(self, folder: str) -> list[str]:
        """Returns the command that starts a worker for each GPU in CUDA_VISIBLE_DEVICES.

        The caller must append the network options and the scheduler's address.
        """
        command = module_command("dask", "cuda", "worker")
        command += ["--nthreads", str(self.threads), "--memory-limit", "0"]
        command += ["--local-directory", folder]
        command += [f"--preload={module}" for module in PRELOADS]
        if self.pool_size:
            command += ["--rmm-pool-size", str(self.pool_size)]
            command += ["--set-rmm-allocator-for-libs", "cupy"]
        command += [f"--{name.replace('_', '-')}" for name in _transport_options(self.ucx)]
        return command


def initialize_ucx(ucx: tuple[str, ...]) -> None:
    """Sets up UCX, if it is used, in a scheduler or a client. Workers set it up themselves."""
    if ucx:
        from dask_cuda.initialize import initialize

        initialize(create_cuda_context=False, **_transport_options(ucx))


def _transport_options(ucx: tuple[str, ...]) -> dict[str, bool]:
    """Returns Dask-CUDA's keywords for the transports. Without any, UCX chooses its own."""
    return {f"enable_{name}": True for name in ucx if name != "auto"}


class CudaWorkers:
    """A LocalCUDACluster in a child process. The constructor starts it and does not wait."""

    def __init__(self, config: CudaWorkerConfig, log: Path) -> None:
        self._config = config
        self._log = log
        self._stack = contextlib.ExitStack()
        self.process = ChildProcess(
            module_command(__name__, msgspec.json.encode(config).decode()),
            env=child_environment(dask_config.DASK_ENVIRONMENT),
            log=log,
            pipe_stdout=True,
        )
        self._credentials = Credentials.generate()
        self.process.send(msgspec.json.encode(self._credentials))

    def connect(self, timeout: float) -> "Client":
        """Waits up to `timeout` seconds for the cluster to start, and returns a client for it."""
        from distributed import Client

        line = self.process.read_first_line(timeout)
        if not line:
            raise ResourceError(
                f"Dask-CUDA's workers did not start.\nSee {self._log}, or use --backend cpu."
            )
        initialize_ucx(self._config.ucx)
        security = self._config.security(self._credentials)
        client = Client(line.decode().strip(), security=security, set_as_default=False)
        return self._stack.enter_context(client)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Closes the client and stops the cluster."""
        try:
            self._stack.close()
        finally:
            self.process.close_stdin()  # SIGTERM would leave the cluster's temporary folder behind.
            self.process.wait(STOP_SECONDS)
            self.process.kill()


def _run_cluster(config: CudaWorkerConfig) -> None:
    """Runs the cluster in the child process until the parent closes standard input."""
    credentials = msgspec.json.decode(sys.stdin.readline(), type=Credentials)
    folder = tempfile.mkdtemp(prefix="clickmill-")

    def stop() -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop()

    watcher = threading.Thread(target=stop_with_parent)
    watcher.start()
    # Whatever the libraries and the workers print belongs in the log.
    pipe_to_parent = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        import dask
        from dask_cuda import LocalCUDACluster

        dask.config.set(dask_config.scheduler_config(folder))
        cluster = LocalCUDACluster(**config.cluster_options(folder, credentials))
        os.write(pipe_to_parent, f"{cluster.scheduler_address}\n".encode())
        watcher.join()
    except BaseException:
        traceback.print_exc()
        stop()


if __name__ == "__main__":
    _run_cluster(msgspec.json.decode(sys.argv[1], type=CudaWorkerConfig))
