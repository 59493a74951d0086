"""Chooses between the CPU and the GPU, and puts the reason in words."""

import os
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from clickmill.backends import CPU, GPU, host
from clickmill.backends.gpu import environment, probe
from clickmill.backends.gpu.budget import DEFAULT_SHARE, Budget
from clickmill.backends.gpu.environment import INSTALL, ON_HOST, VISIBLE
from clickmill.backends.gpu.probe import Findings, Gpu
from clickmill.errors import ResourceError, UsageError
from clickmill.runtime.executors.local import module_command, same_imports
from clickmill.runtime.executors.threads import ThreadPool
from clickmill.runtime.preflight import OnEach
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm.gpus import gpu_binding
from clickmill.units import format_bytes, format_count

if TYPE_CHECKING:
    from distributed import Client

PROBE_SECONDS = 300
"""Importing CuPy from a cold shared filesystem, and compiling."""
DRIVER_FILE = Path("/dev/nvidiactl")

ON_HOST_NOTE = f"The GPU backend ran as its host build, because {ON_HOST} is set. No GPU was used."
_WITHOUT = {
    "Dask-CUDA": "Without Dask-CUDA, plain Dask workers took a GPU each.",
    "RMM": "Without RMM, CuPy kept a memory pool of its own.",
}


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    gpus: tuple[Gpu, ...] = ()
    libraries: tuple[str, ...] = ()
    is_warning: bool = False
    """For a GPU that seems to be there, and cannot be used."""
    fallbacks: tuple[str, ...] = ()
    own_gpu: int | None = None
    """If the job runs in this process, with no cluster, this is the index of its one GPU."""

    def __str__(self) -> str:
        return f"Backend: {self.backend}. {self.reason}"

    def budget(self, limit: int | None) -> Budget:
        """Returns that of the smallest GPU, as long as no other program is using it."""
        memory = min(gpu.memory_bytes for gpu in self.gpus)
        return Budget(min(memory, limit or int(memory * DEFAULT_SHARE)))


def choose_locally(settings: RuntimeSettings, *, may_run_here: bool = False) -> Choice:
    """With `may_run_here`, a job on one GPU is to run in this process."""
    if settings.backend in (None, CPU):
        return Choice(CPU, "It was asked for.")
    if environment.is_simulated() and settings.backend != GPU:
        return Choice(CPU, f"{ON_HOST} is set, and only --backend gpu takes the host build.")
    may_run_here = may_run_here and not settings.needs_cuda_cluster
    # Where the job cannot go on without a GPU, a trial in another process would only cost time.
    look = partial(look_here, settings.gpus, in_process=may_run_here and settings.backend == GPU)
    is_likely = may_run_here and DRIVER_FILE.exists() and not environment.obstacle()
    found = _while_loading_kernels(look) if is_likely else look()
    if found.problem:
        is_there = DRIVER_FILE.exists() and environment.visible_ids() != []
        return _without_gpu(settings, found.problem, is_warning=is_there)
    if settings.ucx and "UCX" not in found.libraries:
        raise ResourceError(
            "--ucx needs Dask-CUDA and distributed-ucxx.\n"
            "Install clickmill's extra gpu-cu12 or gpu-cu13, to suit the driver."
        )
    choice = _with_gpus([replace(found, gpus=found.gpus[: settings.workers])])
    if may_run_here and len(choice.gpus) == 1:
        choice = replace(choice, own_gpu=environment.index_of(choice.gpus[0].id))
    if choice.own_gpu is not None or found.simulated:
        return choice
    lacking = (note for name, note in _WITHOUT.items() if name not in choice.libraries)
    return replace(choice, fallbacks=tuple(lacking))


def choose_on(client: "Client", settings: RuntimeSettings, on_each: OnEach) -> Choice:
    if settings.backend in (None, CPU):
        return Choice(CPU, "It was asked for.")
    glances = client.run(_glance, on_error="ignore")  # A worker may just have died.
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
            return Choice(CPU, f"{ON_HOST} is set, and only --backend gpu takes the host build.")
    return _with_gpus([replace(found, gpus=found.gpus[:1]) for found in findings.values()])


def _glance() -> tuple[str | None, str]:
    """Slurm may number each task's own GPUs from 0, so the task is part of a GPU's name."""
    problem, gpu = environment.glance()
    return problem, f"{gpu} {os.environ.get('SLURM_PROCID')}" if gpu_binding() else gpu


def look_here(
    wanted: int | tuple[str, ...] | None = None, *, compare: bool = False, in_process: bool = False
) -> Findings:
    """Returns the wanted ones of this machine's GPUs. `in_process` lists them without a trial."""
    if problem := environment.obstacle():
        return Findings(problem)
    check_granted(wanted)
    ids = wanted if isinstance(wanted, tuple) else environment.visible_ids()
    found = probe.examine(with_trial=False) if in_process else None
    if found and not found.problem and isinstance(wanted, tuple):
        known = {gpu.id: gpu for gpu in found.gpus}
        is_known = known.keys() >= set(wanted)  # A GPU may be named by its UUID.
        found = replace(found, gpus=tuple(map(known.__getitem__, wanted))) if is_known else None
    found = found or _probe(",".join(ids or ()), compare, environment.is_simulated())
    count = len(wanted) if isinstance(wanted, tuple) else wanted
    if count and not found.problem and len(found.gpus) < count:
        there = format_count(len(found.gpus), "GPU")
        return Findings(f"--gpus asks for {count}, and CUDA shows {there}")
    return replace(found, gpus=found.gpus[:count])


def _while_loading_kernels(look: Callable[[], Findings]) -> Findings:
    """A job in this process needs the CPU's kernels too, and the driver is slow to start."""
    with closing(ThreadPool(1)) as pool:
        looking = pool.submit(look)
        host()
        found: Findings = looking.result()
    return found


def check_granted(wanted: int | tuple[str, ...] | None) -> None:
    granted = environment.visible_ids()
    if isinstance(wanted, tuple) and granted is not None and (others := {*wanted} - {*granted}):
        raise UsageError(
            f"--gpus names {min(others)}, and {VISIBLE} grants only "
            f"{','.join(granted) or 'none'}.\nName some of those, or give a number of GPUs."
        )


@cache
def _probe(visible: str, compare: bool, on_host: bool) -> Findings:
    """The child inherits `on_host` with the environment. Here it keeps the answers apart."""
    command = module_command(probe.__name__, *["--compare"] * compare)
    variables = os.environ | same_imports() | ({VISIBLE: visible} if visible else {})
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
    remedy = INSTALL if problem.endswith("not installed") else "See `clickmill doctor`."
    raise ResourceError(
        f"The GPU backend was asked for, and {problem}.\n{remedy} Or use --backend cpu."
    )


def _with_gpus(findings: Sequence[Findings]) -> Choice:
    gpus = tuple(gpu for found in findings for gpu in found.gpus)
    everywhere = set(findings[0].libraries).intersection(*(found.libraries for found in findings))
    if any(found.simulated for found in findings):
        reason = f"{ON_HOST} is set, so the CUDA kernels run on the host, and no GPU is used."
        return Choice(GPU, reason, gpus, fallbacks=(ON_HOST_NOTE,))
    kinds = Counter(f"{gpu.model} ({format_bytes(gpu.memory_bytes)})" for gpu in gpus)
    reason = f"It runs on {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}."
    return Choice(GPU, reason, gpus, tuple(sorted(everywhere)))
