"""This module starts a Dask cluster on this machine, with workers that the supervisor forks.

The cluster listens on loopback and requires its own TLS certificate. Keep the imports here light:
the command line uses this module to start the supervisor before it imports the job, so that the two
processes do their slow imports at the same time.
"""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.runtime import dask_config
from clickmill.runtime.process import ChildProcess, child_environment, module_command
from clickmill.runtime.tls import Credentials

if TYPE_CHECKING:
    from distributed import Client

SUPERVISOR_MODULE = "clickmill.runtime.supervisor"

_started_early: list["LocalWorkers"] = []


class Supervisor(ChildProcess):
    """The parent's handle on a `clickmill.runtime.supervisor` process."""

    def __init__(self, preload: Sequence[str], log: Path, *, under_slurm: bool = False) -> None:
        """Starts the process, which imports Dask, the CPU kernels and `preload`, and then waits."""
        super().__init__(
            module_command(SUPERVISOR_MODULE, *preload),
            env=child_environment(dask_config.FORKED_WORKER_ENVIRONMENT),
            log=log,
            under_slurm=under_slurm,
        )

    def fork_workers(
        self, worker_options: dict[str, Any], gpu_ids: Sequence[str | None], log: Path
    ) -> None:
        """Has the supervisor fork one worker for each entry of `gpu_ids`, where None means no GPU.

        `worker_options` holds keywords for `distributed.Worker`. All further output goes to `log`.
        """
        config = {"worker_options": worker_options, "gpu_ids": gpu_ids, "log": str(log)}
        self.send(json.dumps(config).encode())


class LocalWorkers:
    """A local Dask cluster whose scheduler runs in this process.

    The constructor starts the supervisor and returns at once. Dask does not run until `connect`.
    """

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._stack = contextlib.ExitStack()
        self.process = Supervisor(preload, Path(os.devnull))

    def connect(self, gpu_ids: Sequence[str | None], threads: int, log: Path) -> "Client":
        """Starts the scheduler and the workers, and returns a client without waiting for workers.

        `gpu_ids` has one entry for each worker: the id of its GPU, or None.
        """
        import dask
        from distributed import Client, LocalCluster, Security

        enter = self._stack.enter_context
        folder = enter(tempfile.TemporaryDirectory(prefix="clickmill-"))
        enter(dask.config.set(dask_config.scheduler_config(folder)))
        security = Credentials.generate().security_options()
        options = dask_config.CLUSTER_OPTIONS | {"security": Security(**security)}
        cluster = enter(LocalCluster(n_workers=0, silence_logs=logging.CRITICAL + 1, **options))
        worker_options = {
            "scheduler_ip": cluster.scheduler_address,
            "host": dask_config.LOOPBACK,
            "nthreads": threads,
            "security": security,
        }
        self.process.fork_workers(worker_options, gpu_ids, log)
        return enter(Client(cluster, set_as_default=False))  # type: ignore[no-any-return]

    def close(self) -> None:
        """Kills the workers, then closes the scheduler. Tasks write atomically, so this is safe."""
        with self._stack:
            self.process.close()


@contextlib.contextmanager
def start_workers_early(preload: Sequence[str] = ()) -> Iterator[None]:
    """Starts a supervisor early, so that it imports while the caller finds out if there is work.

    The next `acquire_local_workers` takes it over. If none does, it stops when the block ends.
    """
    _started_early.append(LocalWorkers(preload))
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().close()


def acquire_local_workers(preload: Sequence[str]) -> LocalWorkers:
    """Returns the workers that were started early, or else new ones. The caller must close them."""
    if _started_early:
        return _started_early.pop()
    return LocalWorkers(preload)
