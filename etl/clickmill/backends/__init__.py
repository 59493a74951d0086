"""This package holds the kernels, and gives the rest of clickmill two ways to reach them.

`backend()` returns the backend of the running task, which is the CPU's or a GPU's. It offers only
the steps that both implement (steps.py): parsing text, decoding Parquet, counting a part, writing
a prepared part, and the passes of KMeans.

`host()` always returns the CPU backend. It offers the same steps, and also the kernels that only
the CPU has (host_kernels.py). Those merge counts, look up ids, parse and encode the server's
requests, encode exports, format synthetic rows, update embeddings in CPU training, and run DBSCAN.
So not all work on rows goes through `backend()`, and work that goes through `host()` stays on the
CPU even with `--backend gpu`. The calls to cuML and to torch go through neither.

Both are quick. A module of kernels is imported when one of its functions is first used.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from clickmill.backends.host_kernels import Host
from clickmill.backends.steps import Backend
from clickmill.schema import FULL_PART_ROWS

CPU = "cpu"
GPU = "gpu"

_thread_state = threading.local()


@dataclass(frozen=True)
class BackendSettings:
    """The settings that are sent with a task, from which its worker loads the backend."""

    name: str
    """Either `CPU` or `GPU`. The CPU backend ignores the other fields."""
    gpu_index: int = 0
    """The index of the task's GPU among those that its process sees."""
    device_memory_limit: int | None = None
    """The user's limit on GPU memory in bytes, if there is one."""
    job: str = ""
    """An id of the job. Jobs that share a process keep their caches and fallbacks apart by it."""
    part_rows: int = FULL_PART_ROWS
    """The size of a part, which determines how much GPU memory a running task needs."""

    def load(self) -> Backend:
        """Returns the backend, and imports it if this is its first use in the process."""
        if self.name == CPU:
            return host()
        from clickmill.backends.gpu.backend import gpu_backend

        return gpu_backend(self.gpu_index, self.device_memory_limit, self.job, self.part_rows)


def host() -> Host:
    """Returns the CPU backend. Each of its kernels is loaded, or compiled, on its first call."""
    from clickmill.backends import cpu

    return cpu


def backend() -> Backend:
    """Returns the backend that `using` has set for this thread, or else the CPU backend."""
    return getattr(_thread_state, "backend", None) or host()


@contextmanager
def using(task_backend: Backend) -> Iterator[Backend]:
    """Makes this the thread's backend for the length of one task. Calls must not be nested."""
    _thread_state.backend = task_backend
    try:
        with task_backend.task_context():
            yield task_backend
    finally:
        _thread_state.backend = None
