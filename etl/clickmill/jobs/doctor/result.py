"""The result that `doctor` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GpuReport:
    """One GPU, and how its results compare with the CPU's."""

    id: str
    """The GPU's id, as in CUDA_VISIBLE_DEVICES."""
    model: str
    """The GPU's product name."""
    memory_bytes: int
    """The size of the GPU's memory."""
    differences: dict[str, str | None]
    """For each step, how its result differs from the CPU's, or None if it is the same."""


@dataclass(frozen=True, kw_only=True)
class DoctorResult:
    """The outcome of `doctor`."""

    cores: int
    """The number of cores that are allocated to this process."""
    memory_bytes: int
    """The memory that is allocated to this process."""
    free_disk_bytes: int
    """The free space on the workspace's filesystem."""
    versions: dict[str, str | None]
    """The version of each library that matters, or None if it is not installed."""
    driver: str | None
    """The version of the GPU driver, or None if none is in use."""
    gpus: tuple[GpuReport, ...]
    """A report on each usable GPU."""
    gpu_problem: str | None
    """Why no GPU can be used, or None if one can."""
    simulated: bool
    """Whether the GPU backend's host build stood in for a real GPU."""
    healthy: bool
    """This is False if a GPU differs from the CPU, or if --backend gpu found no usable GPU."""
