"""One rank's workers: one for each granted GPU, or as many as its cores and memory allow."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from clickmill.backends.gpu.environment import VISIBLE
from clickmill.runtime import sizing
from clickmill.runtime.backend_choice import choose_locally
from clickmill.runtime.executors import external, local
from clickmill.runtime.executors.cuda import cuda_orders
from clickmill.runtime.process import Child
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm.gpus import own_gpus
from clickmill.runtime.slurm.network import tls_options
from clickmill.runtime.slurm.rank_info import Place
from clickmill.runtime.slurm.rendezvous import Arrival, Meeting
from clickmill.units import format_bytes, format_count


class Crew:
    def __init__(self, place: Place, settings: RuntimeSettings) -> None:
        self._place, self._settings = place, settings
        choice = choose_locally(settings)
        gpus = choice.gpus[own_gpus(place)] if choice.gpus else ()
        self._choice = replace(choice, gpus=gpus)
        memory = place.memory()
        asked = (settings.memory_limit or 0) // place.neighbours
        limit = min(memory, asked or int(memory * sizing.DEFAULT_MEMORY_SHARE))
        if gpus:
            budget = self._choice.budget(settings.device_memory_limit)
            self._capacity = sizing.gpu_capacity(limit, place.cores(), len(gpus), budget, None)
        else:
            self._capacity = sizing.local_capacity(limit, place.cores(), settings.workers, None)
        self._workers = len(gpus) if choice.gpus else self._capacity.slots
        workers = format_count(self._workers, f"{choice.backend.upper()} worker")
        reason = f" {choice.reason}" * (settings.backend not in (None, "cpu"))
        summary = f"{workers} in {format_bytes(limit)}.{reason}"
        self.arrival = Arrival(place.node, self._workers, summary, is_warning=choice.is_warning)
        self._child: Child | None = None
        self._folder = ""

    def keep_running(self, meeting: Meeting, address: str, host: str) -> None:
        """Start the workers' parent, or start it again. It replaces single workers by itself."""
        if not self._workers or (self._child and self._child.alive):
            return
        self.close()
        log = meeting.log(f"workers-{self._place.rank}-{self._place.node}")
        if "Dask-CUDA" in self._choice.libraries:
            self._folder = tempfile.mkdtemp(prefix="clickmill-")
            ids = {VISIBLE: ",".join(gpu.id for gpu in self._choice.gpus)}
            self._child = Child(
                self.command(meeting, address, host), local.CUDA_ENVIRONMENT | ids, log
            )
        else:
            self._child = Child(local.supervisor_command(), local.WORKER_ENVIRONMENT, log)
            self._child.tell(json.dumps(self._orders(meeting, address, host, log)))

    def command(self, meeting: Meeting, address: str, host: str) -> list[str]:
        orders = cuda_orders(self._settings, self._choice, self._capacity.slots)
        certificate, key = str(meeting.certificate), str(meeting.key)
        tls = "--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key
        return [
            *orders.worker_command(self._folder),
            *("--host", host, "--no-dashboard", "--dashboard-address", f"{local.LOOPBACK}:0"),
            *("--resources", " ".join(f"{name}={n}" for name, n in self._resources.items())),
            *(() if self._settings.ucx else tls),
            address,
        ]

    def _orders(self, meeting: Meeting, address: str, host: str, log: Path) -> dict[str, object]:
        worker = {
            "scheduler_ip": address,
            "host": host,
            "nthreads": self._capacity.slots // self._workers,
            "security": tls_options(meeting),
            "resources": self._resources,
        }
        gpus = tuple(gpu.id for gpu in self._choice.gpus) or (None,) * self._workers
        return {"worker": worker, "gpus": gpus, "log": str(log)}

    @property
    def _resources(self) -> dict[str, int]:
        return {external.SLOT_BYTES: self._capacity.slot_bytes, rank_mark(self._place.rank): 1}

    def close(self) -> None:
        if self._child:
            self._child.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._child, self._folder = None, ""


def rank_mark(rank: int) -> str:
    """Among a worker's Dask resources, this tells which rank started it."""
    return f"clickmill-rank-{rank}"
