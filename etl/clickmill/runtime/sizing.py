"""Fits the number of workers and the size of a part to the memory limit.

The constants are measured peaks with a margin; docs/scale.md has the measurements.
"""

from dataclasses import dataclass, replace

from clickmill.backends.gpu.budget import MIN_LIMIT, Budget
from clickmill.errors import ResourceError
from clickmill.schema import FULL_PART_ROWS
from clickmill.units import format_bytes, format_count

CLIENT_BYTES = 120_000_000
"""The command itself, with the scheduler."""
SHARED_BYTES = 80_000_000
"""Libraries and kernels, which all workers of a node share."""
WORKER_BYTES = 60_000_000
BYTES_PER_PART_ROW = 420
GPU_WORKER_BYTES, GPU_THREAD_BYTES = 1_000_000_000, 30_000_000
"""Estimates, unlike the others: a CUDA context with its libraries, and pinned buffers."""
SMALL_BYTES = 10_000_000
"""Data that any worker has room for."""

EFFICIENT_PART_ROWS = 200_000
"""Rather than go below this, a run that may choose uses fewer workers."""
MIN_PART_ROWS = 25_000

DEFAULT_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Capacity:
    slots: int
    """Tasks that run at once."""
    slot_bytes: int
    """Memory for each task's data."""
    device_bytes: int = 0
    """The memory of all GPUs together in which rows can wait."""
    max_part_rows: int = FULL_PART_ROWS
    """The largest part that a GPU has room for."""

    @property
    def part_rows(self) -> int:
        """Halvings of the full size, so that a slightly different limit cuts the same parts."""
        rows, room = FULL_PART_ROWS, min(self.slot_bytes // BYTES_PER_PART_ROW, self.max_part_rows)
        while rows > max(MIN_PART_ROWS, room):
            rows //= 2
        return rows


def local_capacity(limit: int, cores: int, workers: int | None, part_rows: int | None) -> Capacity:
    """`part_rows` is the largest part that must fit, if parts are already cut."""
    if workers is None:
        each = WORKER_BYTES + (part_rows or EFFICIENT_PART_ROWS) * BYTES_PER_PART_ROW
        workers = max(1, min(cores, (limit - CLIENT_BYTES - SHARED_BYTES) // each))
    least = CLIENT_BYTES + workers_bytes(workers, part_rows or MIN_PART_ROWS)
    if least > limit:
        parts = f" with parts of {part_rows:,} rows" if part_rows else ""
        raise ResourceError(
            f"{workers} worker{'s' * (workers > 1)}{parts} would need {format_bytes(least)} of "
            f"memory, and the limit is {format_bytes(limit)}.\nRaise --memory-limit"
            f"{', or lower --workers' * (workers > 1)}{', or lower --part-rows' * bool(parts)}."
        )
    return Capacity(workers, (limit - CLIENT_BYTES - workers_bytes(workers, 0)) // workers)


def workers_bytes(workers: int, part_rows: int) -> int:
    return SHARED_BYTES + workers * (WORKER_BYTES + part_rows * BYTES_PER_PART_ROW)


def gpu_capacity(
    limit: int, cores: int, gpus: int, budget: Budget, part_rows: int | None
) -> Capacity:
    """Every core gets a task, since the host's reading and compressing set the pace.

    Even on one core, a second task can read while the first waits for the GPU.
    """
    room = limit - CLIENT_BYTES - gpus * GPU_WORKER_BYTES
    each = GPU_THREAD_BYTES + (part_rows or FULL_PART_ROWS) * BYTES_PER_PART_ROW
    admitted = budget.tasks(max(part_rows or 0, FULL_PART_ROWS))
    threads = max(1, min(admitted, max(2, cores // gpus), room // gpus // each))
    least = gpus * (GPU_THREAD_BYTES + (part_rows or MIN_PART_ROWS) * BYTES_PER_PART_ROW)
    if least > room:
        needed = format_bytes(limit - room + least)
        raise ResourceError(
            f"Workers for {format_count(gpus, 'GPU')} would need {needed} of memory, and the limit "
            f"is {format_bytes(limit)}.\n"
            "Raise --memory-limit, lower --gpus, or use --backend cpu."
        )
    capacity = Capacity(gpus * threads, room // (gpus * threads) - GPU_THREAD_BYTES)
    return with_gpus(capacity, gpus, budget, part_rows)


def with_gpus(capacity: Capacity, gpus: int, budget: Budget, part_rows: int | None) -> Capacity:
    """Adds what the GPUs' memory allows. `part_rows` is the largest part that must fit."""
    if budget.limit < MIN_LIMIT:
        raise ResourceError(
            f"A job needs {format_bytes(MIN_LIMIT)} of a GPU's memory, and the limit is "
            f"{format_bytes(budget.limit)}.\nRaise --device-memory-limit, or use --backend cpu."
        )
    if part_rows and part_rows > budget.max_part_rows:
        raise ResourceError(
            f"Parts of {part_rows:,} rows would need {format_bytes(Budget.least_for(part_rows))} "
            f"of a GPU's memory, and the limit is {format_bytes(budget.limit)}.\n"
            "Raise --device-memory-limit, lower --part-rows, or use --backend cpu."
        )
    return replace(
        capacity, device_bytes=gpus * budget.held_bytes, max_part_rows=budget.max_part_rows
    )
