"""This module chooses between the CPU and the GPU backend, and explains the choice to the user."""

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
from clickmill.backends.gpu import environment, probe
from clickmill.backends.gpu.budget import DEFAULT_MEMORY_FRACTION, Budget
from clickmill.backends.gpu.environment import INSTALL_HINT, ON_HOST, VISIBLE_DEVICES
from clickmill.backends.gpu.probe import Gpu, ProbeResult
from clickmill.errors import ResourceError, UsageError
from clickmill.runtime.preflight import OnEachWorker
from clickmill.runtime.process import child_environment, module_command
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm.gpus import gpu_binding
from clickmill.units import format_bytes, format_count

if TYPE_CHECKING:
    from distributed import Client

PROBE_SECONDS = 300
"""How long a GPU probe may take. It imports CuPy, perhaps from a cold filesystem, and compiles."""
DRIVER_FILE = Path("/dev/nvidiactl")
"""This file exists where NVIDIA's driver is loaded."""

ON_HOST_NOTE = f"The GPU backend ran as its host build, because {ON_HOST} is set. No GPU was used."
_FALLBACK_BY_MISSING_LIBRARY = {
    "Dask-CUDA": "Without Dask-CUDA, plain Dask workers took a GPU each.",
    "RMM": "Without RMM, CuPy kept a memory pool of its own.",
}


@dataclass(frozen=True)
class BackendChoice:
    """The backend that a job runs on, the GPUs that it uses, and the reason for the choice."""

    backend: str
    reason: str
    """A sentence for the user."""
    gpus: tuple[Gpu, ...] = ()
    libraries: tuple[str, ...] = ()
    """The optional GPU libraries that every worker has, such as "cuDF" and "Dask-CUDA"."""
    is_warning: bool = False
    """Whether to show the reason as a warning, because a GPU is present but cannot be used."""
    fallbacks: tuple[str, ...] = ()
    """One sentence for each slower path that this choice implies."""
    in_process_gpu: int | None = None
    """The index of the job's one GPU, if the job runs in this process without a cluster."""

    def __str__(self) -> str:
        return f"Backend: {self.backend}. {self.reason}"

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        """Returns the ids of the GPUs, as CUDA_VISIBLE_DEVICES takes them."""
        return tuple(gpu.id for gpu in self.gpus)

    def budget(self, limit: int | None) -> Budget:
        """Returns the memory budget of the smallest GPU, assuming that nothing else uses it.

        `limit` is the value of --device-memory-limit in bytes, if it was given.
        """
        memory = min(gpu.memory_bytes for gpu in self.gpus)
        return Budget(min(memory, limit or int(memory * DEFAULT_MEMORY_FRACTION)))


_CPU_REQUESTED = BackendChoice(CPU, "It was asked for.")
_HOST_BUILD_NOT_REQUESTED = BackendChoice(
    CPU, f"{ON_HOST} is set, and only --backend gpu uses the host build."
)


def choose_locally(settings: RuntimeSettings, *, allow_in_process: bool = False) -> BackendChoice:
    """Chooses the backend for workers on this machine.

    With `allow_in_process`, a job that gets exactly one GPU runs in this process, unless its
    settings need a Dask-CUDA cluster. If the settings require a GPU and none is usable, this raises
    ResourceError.
    """
    if settings.backend in (None, CPU):
        return _CPU_REQUESTED
    if environment.is_simulated() and settings.backend != GPU:
        return _HOST_BUILD_NOT_REQUESTED
    if settings.needs_cuda_cluster:
        allow_in_process = False

    # The trial is a smoke test in a child process, so that the job can fall back to the CPU if the
    # driver crashes. With --backend gpu there is no fallback, so the trial would only cost time.
    skip_trial = allow_in_process and settings.backend == GPU
    findings = find_local_gpus(settings.gpus, in_process=skip_trial)
    if findings.problem:
        has_gpu = DRIVER_FILE.exists() and environment.visible_ids() != []
        return _fall_back_to_cpu(settings, findings.problem, is_warning=has_gpu)
    if settings.ucx and "UCX" not in findings.libraries:
        raise ResourceError(
            "--ucx needs Dask-CUDA and distributed-ucxx.\n"
            "Install clickmill's extra gpu-cu12 or gpu-cu13, whichever matches the driver."
        )

    choice = _gpu_choice([replace(findings, gpus=findings.gpus[: settings.workers])])
    if allow_in_process and len(choice.gpus) == 1:
        choice = replace(choice, in_process_gpu=environment.index_of(choice.gpus[0].id))
    if choice.in_process_gpu is not None or findings.simulated:
        return choice
    fallbacks = tuple(
        sentence
        for library, sentence in _FALLBACK_BY_MISSING_LIBRARY.items()
        if library not in choice.libraries
    )
    return replace(choice, fallbacks=fallbacks)


def choose_on_cluster(
    client: "Client", settings: RuntimeSettings, on_each_worker: OnEachWorker
) -> BackendChoice:
    """Chooses the backend for a running cluster. The GPU backend needs a GPU on every worker."""
    if settings.backend in (None, CPU):
        return _CPU_REQUESTED
    # The cheap check comes first. It ignores errors, because a worker may just have died.
    quick_checks = client.run(_quick_gpu_check, on_error="ignore")
    for address, (problem, _) in quick_checks.items():
        if problem:
            return _fall_back_to_cpu(settings, f"on worker {address}, {problem}")
    gpu_names = {gpu_name for _, gpu_name in quick_checks.values()}
    if settings.backend != GPU and len(gpu_names) < len(quick_checks):
        return BackendChoice(CPU, "The workers do not each have a GPU of their own.")

    findings_by_worker = on_each_worker(probe.examine)
    for address, findings in findings_by_worker.items():
        if findings.problem:
            return _fall_back_to_cpu(settings, f"on worker {address}, {findings.problem}")
        if findings.simulated and settings.backend != GPU:
            return _HOST_BUILD_NOT_REQUESTED
    # A worker may see several GPUs, and uses the first.
    return _gpu_choice(
        [replace(findings, gpus=findings.gpus[:1]) for findings in findings_by_worker.values()]
    )


def _quick_gpu_check() -> tuple[str | None, str]:
    """Returns the reason why this worker cannot use a GPU, or None, and a name for its GPU.

    Two workers that return the same name would share a GPU.
    """
    problem, gpu_name = environment.quick_check()
    if gpu_binding():  # Slurm may number each task's GPUs from 0, so the name includes the task.
        gpu_name = f"{gpu_name} {os.environ.get('SLURM_PROCID')}"
    return problem, gpu_name


def find_local_gpus(
    requested: int | tuple[str, ...] | None = None,
    *,
    compare: bool = False,
    in_process: bool = False,
) -> ProbeResult:
    """Returns this machine's usable GPUs, or the reason why there are none.

    `requested` is a number of GPUs or their ids. By default, a child process runs a smoke test on
    the first GPU, so that a broken driver cannot crash this process. With `compare`, the child also
    compares the GPU's results with the CPU's. With `in_process`, this process lists the GPUs itself
    and tests none. It then starts the child only if a requested id is not in that list.
    """
    if problem := environment.obstacle():
        return ProbeResult(problem)
    check_gpus_visible(requested)
    findings = _list_in_process(requested) if in_process else None
    if findings is None:
        ids = requested if isinstance(requested, tuple) else environment.visible_ids()
        findings = _probe(",".join(ids or ()), compare, environment.is_simulated())
    count = len(requested) if isinstance(requested, tuple) else requested
    if count and not findings.problem and len(findings.gpus) < count:
        available = format_count(len(findings.gpus), "GPU")
        return ProbeResult(f"--gpus asks for {count}, and CUDA shows {available}")
    return replace(findings, gpus=findings.gpus[:count])


def check_gpus_visible(requested: int | tuple[str, ...] | None) -> None:
    """Raises UsageError if --gpus names a GPU that CUDA_VISIBLE_DEVICES does not include."""
    visible = environment.visible_ids()
    if not isinstance(requested, tuple) or visible is None:
        return
    if hidden := set(requested) - set(visible):
        raise UsageError(
            f"--gpus names {min(hidden)}, and {VISIBLE_DEVICES} grants only "
            f"{','.join(visible) or 'none'}.\nName some of those, or give a number of GPUs."
        )


def _list_in_process(requested: int | tuple[str, ...] | None) -> ProbeResult | None:
    """Lists the GPUs without a trial. Returns None if a requested id is not in that list."""
    findings = probe.examine(with_trial=False)
    if findings.problem or not isinstance(requested, tuple):
        return findings
    gpu_by_id = {gpu.id: gpu for gpu in findings.gpus}
    if not gpu_by_id.keys() >= set(requested):  # The user may have named a GPU by its UUID.
        return None
    return replace(findings, gpus=tuple(gpu_by_id[gpu_id] for gpu_id in requested))


@cache
def _probe(visible_ids: str, compare: bool, on_host: bool) -> ProbeResult:
    """Examines the GPUs in a child process.

    The child inherits `on_host` through the environment. Here it is only part of the cache key.
    """
    command = module_command(probe.__name__)
    if compare:
        command.append("--compare")
    env = child_environment({VISIBLE_DEVICES: visible_ids} if visible_ids else {})
    try:
        result = subprocess.run(command, env=env, capture_output=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return ProbeResult(f"a trial on the GPU did not finish within {PROBE_SECONDS} s")
    try:
        last_line = result.stdout.rstrip().rpartition(b"\n")[2]
        return msgspec.json.decode(last_line, type=ProbeResult)
    except msgspec.DecodeError:
        last_error = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_error or f"status {result.returncode}"
        return ProbeResult(f"a trial on the GPU crashed ({cause})")


def _fall_back_to_cpu(
    settings: RuntimeSettings, problem: str, *, is_warning: bool = False
) -> BackendChoice:
    """Returns the CPU backend, or raises ResourceError if the user asked for the GPU backend."""
    if settings.backend != GPU:
        return BackendChoice(CPU, f"No GPU can be used: {problem}.", is_warning=is_warning)
    remedy = INSTALL_HINT if problem.endswith("not installed") else "See `clickmill doctor`."
    raise ResourceError(
        f"The GPU backend was asked for, but {problem}.\n{remedy} Or use --backend cpu."
    )


def _gpu_choice(all_findings: Sequence[ProbeResult]) -> BackendChoice:
    """Returns the GPU backend on all of these GPUs, with the libraries that all workers have."""
    gpus = tuple(gpu for findings in all_findings for gpu in findings.gpus)
    libraries = set.intersection(*(set(findings.libraries) for findings in all_findings))
    if any(findings.simulated for findings in all_findings):
        reason = f"{ON_HOST} is set, so the CUDA kernels run on the host, and no GPU is used."
        return BackendChoice(GPU, reason, gpus, fallbacks=(ON_HOST_NOTE,))
    models = Counter(f"{gpu.model} ({format_bytes(gpu.memory_bytes)})" for gpu in gpus)
    summary = ", ".join(f"{count} x {model}" for model, count in models.items())
    return BackendChoice(GPU, f"It runs on {summary}.", gpus, tuple(sorted(libraries)))
