"""The result that `doctor` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GpuReport:
    id: str
    model: str
    memory_bytes: int
    differences: dict[str, str | None]
    """For each step, how its outcome differs from the CPU's, or None."""


@dataclass(frozen=True, kw_only=True)
class DoctorResult:
    cores: int
    memory_bytes: int
    free_disk_bytes: int
    versions: dict[str, str | None]
    driver: str | None
    gpus: tuple[GpuReport, ...]
    gpu_problem: str | None
    simulated: bool
    healthy: bool
