"""Chooses the backend that a task runs on. steps.py describes what a backend does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from clickmill.backends.host_kernels import Host
from clickmill.backends.steps import Backend
from clickmill.schema import FULL_PART_ROWS

CPU, GPU = "cpu", "gpu"

_thread = threading.local()


@dataclass(frozen=True)
class BackendSettings:
    """What a task is told about its backend."""

    name: str
    gpu_index: int = 0
    """The position of its GPU among those that its process sees."""
    device_memory_limit: int | None = None
    job: str = ""
    """Keeps apart what the jobs that share a process hold and report."""
    part_rows: int = FULL_PART_ROWS

    def load(self) -> Backend:
        if self.name == CPU:
            return host()
        from clickmill.backends.gpu.backend import gpu_backend

        return gpu_backend(self.gpu_index, self.device_memory_limit, self.job, self.part_rows)


def host() -> Host:
    """Loads the kernels on first use, so that a process that only schedules never pays for them."""
    from clickmill.backends import cpu

    return cpu


def backend() -> Backend:
    """Returns the one that this thread is `using`, and otherwise the host."""
    return getattr(_thread, "backend", None) or host()


@contextmanager
def using(chosen: Backend) -> Iterator[Backend]:
    """Runs a task on this backend. Tasks do not nest."""
    _thread.backend = chosen
    try:
        with chosen.working():
            yield chosen
    finally:
        _thread.backend = None
