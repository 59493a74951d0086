"""Chooses between the CPU and the GPU, and puts the reason in words."""

import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from clickmill.backends import CPU, GPU
from clickmill.backends.gpu import probe
from clickmill.backends.gpu.probe import Findings, Gpu
from clickmill.errors import ResourceError, UsageError
from clickmill.runtime.local import module_command, same_imports
from clickmill.runtime.preflight import OnEach
from clickmill.runtime.settings import RuntimeSettings
from clickmill.units import format_bytes, format_count

if TYPE_CHECKING:
    from distributed import Client

PROBE_SECONDS = 300
"""Importing CuPy from a cold shared filesystem, and compiling."""
DRIVER_FILE = Path("/dev/nvidiactl")

_WITHOUT = {
    "cuDF": "Without cuDF, Parquet is read and written on the CPU, with pyarrow.",
    "Dask-CUDA": "Without Dask-CUDA, plain Dask workers take a GPU each, and do not spill.",
    "RMM": "Without RMM, CuPy keeps a memory pool of its own.",
}


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    gpus: tuple[Gpu, ...] = ()
    libraries: tuple[str, ...] = ()
    is_warning: bool = False
    """For a GPU that seems to be there, and cannot be used."""

    def __str__(self) -> str:
        return f"Backend: {self.backend}. {self.reason}"


def choose_locally(settings: RuntimeSettings) -> Choice:
    if settings.backend in (None, CPU):
        return Choice(CPU, "It was asked for.")
    if probe.is_simulated() and settings.backend != GPU:
        return Choice(CPU, "CUDA is only simulated.")
    found = look_here(settings.gpus)
    if found.problem:
        is_there = DRIVER_FILE.exists() and probe.visible_ids() != []
        return _without_gpu(settings, found.problem, is_warning=is_there)
    if settings.ucx and "UCX" not in found.libraries:
        raise ResourceError(f"--ucx needs Dask-CUDA and distributed-ucxx.\n{probe.INSTALL}")
    return _with_gpus([replace(found, gpus=found.gpus[: settings.workers])], _WITHOUT)


def choose_on(client: "Client", settings: RuntimeSettings, on_each: OnEach) -> Choice:
    if settings.backend in (None, CPU):
        return Choice(CPU, "It was asked for.")
    glances = client.run(probe.glance, on_error="ignore")  # A worker may just have died.
    for address, (problem, _) in glances.items():
        if problem:
            return _without_gpu(settings, f"on worker {address}, {problem}")
    if settings.backend != GPU and len({seat for _, seat in glances.values()}) < len(glances):
        return Choice(CPU, "The workers do not each have a GPU of their own.")
    findings = on_each(probe.examine)
    for address, found in findings.items():
        if found.problem:
            return _without_gpu(settings, f"on worker {address}, {found.problem}")
        if found.simulated and settings.backend != GPU:
            return Choice(CPU, "CUDA is only simulated.")
    own = [replace(found, gpus=found.gpus[:1]) for found in findings.values()]
    return _with_gpus(own, {"cuDF": _WITHOUT["cuDF"]})


def look_here(wanted: int | tuple[str, ...] | None = None, *, compare: bool = False) -> Findings:
    """The wanted ones of this machine's GPUs."""
    if problem := probe.obstacle():
        return Findings(problem)
    check_granted(wanted)
    ids = wanted if isinstance(wanted, tuple) else probe.visible_ids()
    found = _probe(",".join(ids or ()), compare)
    count = len(wanted) if isinstance(wanted, tuple) else wanted
    if count and not found.problem and len(found.gpus) < count:
        there = format_count(len(found.gpus), "GPU")
        return Findings(f"--gpus asks for {count}, and CUDA shows {there}")
    return replace(found, gpus=found.gpus[:count])


def check_granted(wanted: int | tuple[str, ...] | None) -> None:
    granted = probe.visible_ids()
    if isinstance(wanted, tuple) and granted is not None and (others := {*wanted} - {*granted}):
        raise UsageError(
            f"--gpus names {min(others)}, and {probe.VISIBLE} grants only "
            f"{','.join(granted) or 'none'}.\nName some of those, or give a number of GPUs."
        )


@cache
def _probe(visible: str, compare: bool) -> Findings:
    command = module_command(probe.__name__, *["--compare"] * compare)
    variables = os.environ | same_imports() | ({probe.VISIBLE: visible} if visible else {})
    try:
        ended = subprocess.run(command, env=variables, capture_output=True, timeout=PROBE_SECONDS)
        return msgspec.json.decode(ended.stdout.rstrip().rpartition(b"\n")[2], type=Findings)
    except subprocess.TimeoutExpired:
        return Findings(f"a trial on the GPU did not end within {PROBE_SECONDS} s")
    except msgspec.DecodeError:
        last = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Findings(f"a trial on the GPU crashed ({last or f'status {ended.returncode}'})")


def _without_gpu(settings: RuntimeSettings, problem: str, *, is_warning: bool = False) -> Choice:
    if settings.backend != GPU:
        return Choice(CPU, f"No GPU can be used: {problem}.", is_warning=is_warning)
    remedy = probe.INSTALL if problem.endswith("not installed") else "See `clickmill doctor`."
    raise ResourceError(
        f"The GPU backend was asked for, and {problem}.\n{remedy} Or use --backend cpu."
    )


def _with_gpus(findings: Sequence[Findings], notes: dict[str, str]) -> Choice:
    gpus = tuple(gpu for found in findings for gpu in found.gpus)
    everywhere = set(findings[0].libraries).intersection(*(found.libraries for found in findings))
    kinds = Counter(f"{gpu.model} ({format_bytes(gpu.memory_bytes)})" for gpu in gpus)
    reason = f"A trial ran on {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}."
    if findings[0].simulated:
        reason = "It runs in numba-cuda's simulator, with NumPy for CuPy: no GPU is used."
    lacks = [note for name, note in notes.items() if name not in everywhere]
    return Choice(GPU, " ".join([reason, *lacks]), gpus, tuple(sorted(everywhere)))
