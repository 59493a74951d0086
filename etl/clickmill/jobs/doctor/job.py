"""`doctor`: what this machine offers, and whether its GPUs agree with its CPU."""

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

_CORE = "dask", "distributed", "numba", "numpy", "pyarrow"
_GPU = "cupy", "cudf", "cuml", "raft-dask", "dask-cuda", "rmm", "distributed-ucxx"


def execute(invocation: Invocation[BackendOptions]) -> DoctorResult:
    """Describes this machine, and compares each of its GPUs with the CPU."""
    options = invocation.options
    found = find_local_gpus(options.gpus)
    reports = []
    for gpu in found.gpus:
        own = find_local_gpus((gpu.id,), compare=True)
        steps = own.differences or {"start": own.problem}
        reports.append(
            GpuReport(id=gpu.id, model=gpu.model, memory_bytes=gpu.memory_bytes, differences=steps)
        )
    lacks_gpu = bool(found.problem) and options.backend == GPU
    return DoctorResult(
        cores=allocated_cores(),
        memory_bytes=allocated_memory(),
        free_disk_bytes=free_bytes(Layout.from_base_dir(invocation.base_dir).root),
        versions=_versions(),
        driver=found.driver,
        gpus=tuple(reports),
        gpu_problem=found.problem,
        simulated=found.simulated,
        healthy=not lacks_gpu and not any(any(each.differences.values()) for each in reports),
    )


def _versions() -> dict[str, str | None]:
    """Wheels for a GPU have the CUDA version in their name, as cupy-cuda12x and cudf-cu13 do."""
    installed = {
        re.sub(r"-cu(da)?\d+x?$", "", (each.name or "").lower().replace("_", "-")): each.version
        for each in reversed(list(distributions()))
    }
    ours: dict[str, str | None] = {"clickmill": __version__, "python": platform.python_version()}
    return ours | {name: installed.get(name) for name in (*_CORE, *_GPU)}
