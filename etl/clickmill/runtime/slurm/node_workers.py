"""This module sizes and starts the Dask workers of one Slurm rank."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from clickmill.backends import CPU
from clickmill.backends.gpu.environment import VISIBLE_DEVICES
from clickmill.runtime import sizing
from clickmill.runtime.backend_choice import choose_locally
from clickmill.runtime.cuda_workers import CudaWorkerConfig
from clickmill.runtime.dask_config import DASK_ENVIRONMENT, LOOPBACK
from clickmill.runtime.executors.slurm import SLOT_BYTES_RESOURCE
from clickmill.runtime.local_workers import Supervisor
from clickmill.runtime.process import ChildProcess, child_environment
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm.gpus import own_gpus
from clickmill.runtime.slurm.network import tls_options
from clickmill.runtime.slurm.rank_info import RankInfo
from clickmill.runtime.slurm.rendezvous import NodeReport, Rendezvous
from clickmill.units import format_bytes, format_count


class NodeWorkers:
    """One rank's workers: one for each of its GPUs, or as many as its cores and memory allow."""

    def __init__(self, info: RankInfo, settings: RuntimeSettings) -> None:
        """Chooses the backend and sizes the workers, without starting them."""
        self._info = info
        self._settings = settings
        self._process: ChildProcess | None = None
        self._temporary_folder: str | None = None

        choice = choose_locally(settings)
        gpus = choice.gpus[own_gpus(info)] if choice.gpus else ()
        self._choice = replace(choice, gpus=gpus)

        # --memory-limit is for the whole node, so the node's ranks divide it.
        requested = (settings.memory_limit or 0) // info.ranks_on_node
        limit = sizing.memory_limit(info.memory(), requested)
        if gpus:
            budget = self._choice.budget(settings.device_memory_limit)
            self._capacity = sizing.gpu_capacity(limit, info.cores(), len(gpus), budget, None)
        else:
            self._capacity = sizing.local_capacity(limit, info.cores(), settings.workers, None)
        # If a node has more ranks than GPUs, some ranks get no GPU and start no workers.
        self._worker_count = len(gpus) if choice.gpus else self._capacity.slots

        workers = format_count(self._worker_count, f"{choice.backend.upper()} worker")
        summary = f"{workers} in {format_bytes(limit)}."
        if settings.backend not in (None, CPU):
            summary += f" {choice.reason}"
        self.report = NodeReport(
            info.node, self._worker_count, summary, is_warning=choice.is_warning
        )
        """The report that tells the client what to expect from this rank."""

    def ensure_running(self, rendezvous: Rendezvous, scheduler_address: str, host: str) -> None:
        """Starts the workers' parent process, unless it is already running.

        The workers listen on `host`. If one of them dies, the parent process replaces it.
        """
        if not self._worker_count or (self._process and self._process.alive):
            return
        self.close()
        log = rendezvous.log(f"workers-{self._info.rank}-{self._info.node}")
        if "Dask-CUDA" in self._choice.libraries:
            self._start_cuda_workers(rendezvous, scheduler_address, host, log)
        else:
            self._start_forked_workers(rendezvous, scheduler_address, host, log)

    def close(self) -> None:
        """Stops the workers, and removes their temporary files."""
        if self._process:
            self._process.close()
            self._process = None
        if self._temporary_folder:
            shutil.rmtree(self._temporary_folder, ignore_errors=True)
            self._temporary_folder = None

    def _start_cuda_workers(
        self, rendezvous: Rendezvous, scheduler_address: str, host: str, log: Path
    ) -> None:
        self._temporary_folder = tempfile.mkdtemp(prefix="clickmill-")
        config = CudaWorkerConfig.for_job(self._settings, self._choice, self._capacity.slots)
        resources = " ".join(f"{name}={amount}" for name, amount in self._resources.items())
        command = config.worker_command(self._temporary_folder)
        command += ["--host", host, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        command += ["--resources", resources]
        if not self._settings.ucx:
            certificate = str(rendezvous.certificate)
            command += ["--tls-ca-file", certificate, "--tls-cert", certificate]
            command += ["--tls-key", str(rendezvous.key)]
        command.append(scheduler_address)
        env = child_environment(DASK_ENVIRONMENT | {VISIBLE_DEVICES: ",".join(config.gpu_ids)})
        self._process = ChildProcess(command, env=env, log=log, under_slurm=True)

    def _start_forked_workers(
        self, rendezvous: Rendezvous, scheduler_address: str, host: str, log: Path
    ) -> None:
        supervisor = Supervisor(self._settings.preload, log, under_slurm=True)
        self._process = supervisor
        worker_options = {
            "scheduler_ip": scheduler_address,
            "host": host,
            "nthreads": self._capacity.slots // self._worker_count,
            "security": tls_options(rendezvous),
            "resources": self._resources,
        }
        gpu_ids = self._choice.gpu_ids or (None,) * self._worker_count
        supervisor.fork_workers(worker_options, gpu_ids, log)

    @property
    def _resources(self) -> dict[str, int]:
        """Returns the Dask resources that tell the client each worker's memory and rank."""
        return {SLOT_BYTES_RESOURCE: self._capacity.slot_bytes, rank_resource(self._info.rank): 1}


def rank_resource(rank: int) -> str:
    """Returns the name of the Dask resource that marks the workers of this rank."""
    return f"clickmill-rank-{rank}"
