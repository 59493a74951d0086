"""This module fits the number of workers and the size of a part to the memory limit.

The constants are measured peaks plus a margin, except where noted. docs/scale.md has the
measurements.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from clickmill.backends.gpu.budget import MIN_LIMIT, Budget
from clickmill.errors import ResourceError
from clickmill.runtime.allocation import allocated_cores, allocated_memory
from clickmill.runtime.settings import RuntimeSettings
from clickmill.schema import FULL_PART_ROWS
from clickmill.units import format_bytes, format_count

if TYPE_CHECKING:
    from clickmill.runtime.backend_choice import BackendChoice

CLIENT_BYTES = 120_000_000
"""The memory of the command's own process, including the scheduler."""
SHARED_BYTES = 80_000_000
"""The memory of the libraries and kernels, which all workers of a node share."""
WORKER_BYTES = 60_000_000
"""The memory of a CPU worker, apart from its task's data."""
BYTES_PER_PART_ROW = 420
"""The memory that a task needs for each row of its part."""
GPU_WORKER_BYTES = 1_000_000_000
"""The host memory of a CUDA context and its libraries. This is an estimate."""
GPU_THREAD_BYTES = 30_000_000
"""The pinned host buffers of each thread of a GPU worker. This is an estimate."""
SMALL_BYTES = 10_000_000
"""Memory checks assume that a task always has room for this much data, whatever the limit."""

EFFICIENT_PART_ROWS = 200_000
"""Unless --workers is given, a job starts fewer workers rather than use parts smaller than this."""
MIN_PART_ROWS = 25_000
MIN_THREADS_PER_GPU = 2
"""Even on one core, a second task can read while the first waits for the GPU."""

DEFAULT_MEMORY_FRACTION = 0.8
"""The fraction of the allocated memory that a job uses without --memory-limit."""


@dataclass(frozen=True)
class Capacity:
    """The amount of work that a job's workers can take at once."""

    slots: int
    """The number of tasks that run at the same time."""
    slot_bytes: int
    """The host memory for each task's data."""
    device_bytes: int = 0
    """The memory of all GPUs together that can cache rows between tasks."""
    max_part_rows: int = FULL_PART_ROWS
    """The rows of the largest part that a GPU has room for."""

    @property
    def part_rows(self) -> int:
        """Returns the number of rows in a part that fits one task's memory.

        FULL_PART_ROWS is halved until it fits or reaches MIN_PART_ROWS. Because the steps are so
        large, a slightly different memory limit usually gives the same parts.
        """
        rows_that_fit = min(self.slot_bytes // BYTES_PER_PART_ROW, self.max_part_rows)
        rows = FULL_PART_ROWS
        while rows > max(MIN_PART_ROWS, rows_that_fit):
            rows //= 2
        return rows


def memory_limit(allocated: int, requested: int | None) -> int:
    """Returns the bytes that a job may use, given its allocation and any --memory-limit."""
    if requested:
        return min(allocated, requested)
    return int(allocated * DEFAULT_MEMORY_FRACTION)


def machine_capacity(
    settings: RuntimeSettings,
    choice: "BackendChoice",
    part_rows: int | None,
    started: Capacity | None = None,
) -> Capacity:
    """Returns this machine's capacity with the chosen backend.

    If the workers are already running, `started` is the capacity that they were started with. The
    number of slots then stays as it is.
    """
    limit = memory_limit(allocated_memory(), settings.memory_limit)
    if not choice.gpus:
        workers = started.slots if started else settings.workers
        return local_capacity(limit, allocated_cores(), workers, part_rows)
    budget = choice.budget(settings.device_memory_limit)
    if started:
        return with_gpus(started, len(choice.gpus), budget, part_rows)
    return gpu_capacity(limit, allocated_cores(), len(choice.gpus), budget, part_rows)


def local_capacity(limit: int, cores: int, workers: int | None, part_rows: int | None) -> Capacity:
    """Returns the capacity of CPU workers within `limit` bytes. Raises if they do not fit.

    If `workers` is None, there is one worker for each core, or fewer if memory is short.
    `part_rows` is the size of the largest part, if the input has already been divided into parts.
    """
    if workers is None:
        bytes_per_worker = WORKER_BYTES + (part_rows or EFFICIENT_PART_ROWS) * BYTES_PER_PART_ROW
        workers_that_fit = (limit - CLIENT_BYTES - SHARED_BYTES) // bytes_per_worker
        workers = max(1, min(cores, workers_that_fit))
    needed = CLIENT_BYTES + workers_bytes(workers, part_rows or MIN_PART_ROWS)
    if needed > limit:
        subject = format_count(workers, "worker")
        remedy = "Raise --memory-limit"
        if workers > 1:
            remedy += ", or lower --workers"
        if part_rows:
            subject += f" with parts of {part_rows:,} rows"
            remedy += ", or lower --part-rows"
        raise ResourceError(
            f"{subject} would need {format_bytes(needed)} of memory, and the limit is "
            f"{format_bytes(limit)}.\n{remedy}."
        )
    data_bytes = limit - CLIENT_BYTES - workers_bytes(workers, 0)
    return Capacity(workers, data_bytes // workers)


def workers_bytes(workers: int, part_rows: int) -> int:
    """Returns the memory of a node's CPU workers while each works on a part of this size."""
    return SHARED_BYTES + workers * (WORKER_BYTES + part_rows * BYTES_PER_PART_ROW)


def gpu_capacity(
    limit: int, cores: int, gpus: int, budget: Budget, part_rows: int | None
) -> Capacity:
    """Returns the capacity of one worker for each GPU, within `limit` bytes of host memory.

    Reading and compressing on the host are the bottleneck, so there is one task for each core, or
    fewer if host or GPU memory is short. Raises ResourceError if not even one task per GPU fits.
    """
    task_bytes = limit - CLIENT_BYTES - gpus * GPU_WORKER_BYTES
    min_task_bytes = gpus * (GPU_THREAD_BYTES + (part_rows or MIN_PART_ROWS) * BYTES_PER_PART_ROW)
    if min_task_bytes > task_bytes:
        needed = limit - task_bytes + min_task_bytes
        raise ResourceError(
            f"Workers for {format_count(gpus, 'GPU')} would need {format_bytes(needed)} of memory, "
            f"and the limit is {format_bytes(limit)}.\n"
            "Raise --memory-limit, lower --gpus, or use --backend cpu."
        )
    bytes_per_thread = GPU_THREAD_BYTES + (part_rows or FULL_PART_ROWS) * BYTES_PER_PART_ROW
    threads_by_host_memory = task_bytes // gpus // bytes_per_thread
    threads_by_gpu_memory = budget.max_tasks(max(part_rows or 0, FULL_PART_ROWS))
    threads_by_cores = max(MIN_THREADS_PER_GPU, cores // gpus)
    threads = max(1, min(threads_by_host_memory, threads_by_gpu_memory, threads_by_cores))
    slots = gpus * threads
    capacity = Capacity(slots, task_bytes // slots - GPU_THREAD_BYTES)
    return with_gpus(capacity, gpus, budget, part_rows)


def with_gpus(capacity: Capacity, gpus: int, budget: Budget, part_rows: int | None) -> Capacity:
    """Returns the capacity with the limits of the GPUs' memory filled in.

    Raises ResourceError if the budget is too small for any job, or for parts of `part_rows` rows.
    """
    if budget.limit < MIN_LIMIT:
        raise ResourceError(
            f"A job needs {format_bytes(MIN_LIMIT)} of a GPU's memory, and the limit is "
            f"{format_bytes(budget.limit)}.\nRaise --device-memory-limit, or use --backend cpu."
        )
    if part_rows and part_rows > budget.max_part_rows:
        raise ResourceError(
            f"Parts of {part_rows:,} rows would need "
            f"{format_bytes(Budget.min_limit_for(part_rows))} "
            f"of a GPU's memory, and the limit is {format_bytes(budget.limit)}.\n"
            "Raise --device-memory-limit, lower --part-rows, or use --backend cpu."
        )
    return replace(
        capacity, device_bytes=gpus * budget.resident_bytes, max_part_rows=budget.max_part_rows
    )
