"""Runs `doctor`: finds the GPUs, compares each with the CPU, and lists resources and versions."""

import platform
import re
from importlib.metadata import distributions

from clickmill import __version__
from clickmill.backends import GPU
from clickmill.jobs.command import Invocation
from clickmill.jobs.doctor.result import DoctorResult, GpuReport
from clickmill.jobs.options import BackendOptions
from clickmill.jobs.requirements import free_bytes
from clickmill.runtime.allocation import allocated_cores, allocated_memory
from clickmill.runtime.backend_choice import find_local_gpus
from clickmill.workspace.layout import Layout

_CORE_PACKAGES = "dask", "distributed", "numba", "numpy", "pyarrow"
_GPU_PACKAGES = "cupy", "cudf", "cuml", "raft-dask", "dask-cuda", "rmm", "distributed-ucxx"
_CUDA_SUFFIX = re.compile(r"-cu(da)?\d+x?$")
"""The name of a wheel for GPUs ends with its CUDA version, as in cupy-cuda12x and cudf-cu13."""


def execute(invocation: Invocation[BackendOptions]) -> DoctorResult:
    """Describes this machine, and compares each of its GPUs with the CPU."""
    options = invocation.options
    probe = find_local_gpus(options.gpus)
    reports = tuple(
        GpuReport(
            id=gpu.id,
            model=gpu.model,
            memory_bytes=gpu.memory_bytes,
            differences=_compare_with_cpu(gpu.id),
        )
        for gpu in probe.gpus
    )
    lacks_requested_gpu = bool(probe.problem) and options.backend == GPU
    has_differences = any(any(report.differences.values()) for report in reports)
    return DoctorResult(
        cores=allocated_cores(),
        memory_bytes=allocated_memory(),
        free_disk_bytes=free_bytes(Layout.from_base_dir(invocation.base_dir).root),
        versions=_versions(),
        driver=probe.driver,
        gpus=reports,
        gpu_problem=probe.problem,
        simulated=probe.simulated,
        healthy=not lacks_requested_gpu and not has_differences,
    )


def _compare_with_cpu(gpu_id: str) -> dict[str, str | None]:
    """Returns how each step differs on this GPU. If none could run, "start" says why."""
    probe = find_local_gpus((gpu_id,), compare=True)
    return probe.differences or {"start": probe.problem}


def _versions() -> dict[str, str | None]:
    """Returns the versions of clickmill, Python and the main libraries, without importing those."""
    installed: dict[str, str] = {}
    for distribution in distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        # If a package is installed twice, Python imports the first one on its path.
        installed.setdefault(_CUDA_SUFFIX.sub("", name), distribution.version)
    return {
        "clickmill": __version__,
        "python": platform.python_version(),
        **{name: installed.get(name) for name in (*_CORE_PACKAGES, *_GPU_PACKAGES)},
    }
