"""This module decides how many ranks a node runs, and which GPUs, threads and memory they get."""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Self

from clickmill.backends import CPU, GPU
from clickmill.backends.gpu.environment import VISIBLE_DEVICES, is_simulated, visible_ids
from clickmill.errors import ResourceError
from clickmill.runtime.allocation import node_name
from clickmill.runtime.backend_choice import DRIVER_FILE, PROBE_SECONDS, check_gpus_visible
from clickmill.runtime.settings import RuntimeSettings
from clickmill.units import format_count

TORCH_REMEDY = (
    "Install a build of torch for a CUDA version that the driver supports, as docs/gpu.md "
    "describes, or use --backend cpu."
)
_PRINT_GPU_COUNT = (
    "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
)


@dataclass(frozen=True)
class NodeResources:
    """The ranks and the hardware that one node, or one Slurm task, adds to a process group."""

    node: str
    """The name of the node."""
    rank_count: int
    """The number of ranks that the node runs."""
    gpus: list[int]
    """The CUDA device index of each rank. The list is empty if the ranks use no GPU."""
    threads_per_rank: int
    memory: int
    """The bytes of host memory that the node's ranks may use together."""
    backend: str = CPU
    """If this is the GPU backend and `gpus` is empty, the ranks run the GPU code on the CPU."""
    has_unused_gpu: bool = False
    """True if the backend is `auto` and the node seems to have a GPU, but torch finds none."""

    @classmethod
    def detect(
        cls, settings: RuntimeSettings, cores: int, memory: int, gpu_slice: slice = slice(None)
    ) -> Self:
        """Returns this node's resources: by default one rank per GPU, or one rank if it has none.

        `gpu_slice` selects this process's GPUs from the visible ones, since several Slurm tasks on
        one node may see the same GPUs.
        """
        is_gpu_code_on_cpu = settings.backend == GPU and is_simulated()
        gpu_count = 0 if is_gpu_code_on_cpu else _count_gpus(settings)
        gpus = list(range(gpu_count))[gpu_slice]
        if settings.backend == GPU and not gpus and not is_gpu_code_on_cpu:
            raise ResourceError(
                f"The GPU backend was requested, but torch finds no GPU.\n{TORCH_REMEDY}"
            )
        if gpus and settings.workers and settings.workers > len(gpus):
            raise ResourceError(
                f"--workers asks for {settings.workers} ranks and each needs its own GPU, but "
                f"{node_name()} has {format_count(len(gpus), 'GPU')}.\n"
                "Lower --workers, or use --backend cpu."
            )
        if gpus:
            gpus = gpus[: settings.workers]
            rank_count = len(gpus)
        else:
            rank_count = settings.workers or 1
        expects_gpu = settings.backend != CPU and DRIVER_FILE.exists() and visible_ids() != []
        return cls(
            node_name(),
            rank_count,
            gpus,
            threads_per_rank=max(1, cores // rank_count),
            memory=memory,
            backend=GPU if gpus or is_gpu_code_on_cpu else CPU,
            has_unused_gpu=expects_gpu and gpu_count == 0 and not is_gpu_code_on_cpu,
        )


def visible_gpu_variables(settings: RuntimeSettings) -> dict[str, str]:
    """Returns the environment variables that limit a child process to the GPUs in `--gpus`."""
    check_gpus_visible(settings.gpus)
    if isinstance(settings.gpus, tuple):
        return {VISIBLE_DEVICES: ",".join(settings.gpus)}
    return {}


def _count_gpus(settings: RuntimeSettings) -> int:
    """Returns the number of GPUs that torch can use and the settings allow."""
    if settings.backend == CPU:
        return 0
    if settings.backend != GPU and not DRIVER_FILE.exists():
        return 0
    gpu_count = _ask_torch_for_gpu_count(settings)
    if not isinstance(settings.gpus, int):
        return gpu_count
    if 0 < gpu_count < settings.gpus:
        raise ResourceError(
            f"--gpus asks for {settings.gpus}, but torch finds {format_count(gpu_count, 'GPU')}.\n"
            "Lower --gpus, or leave it out to use them all."
        )
    return min(gpu_count, settings.gpus)


def _ask_torch_for_gpu_count(settings: RuntimeSettings) -> int:
    """Asks in a child process, so that this one never loads torch. A failure counts as no GPU."""
    variables = os.environ | visible_gpu_variables(settings)
    command = [sys.executable, "-P", "-c", _PRINT_GPU_COUNT]
    try:
        probe = subprocess.run(command, env=variables, capture_output=True, timeout=PROBE_SECONDS)
        return int(probe.stdout)
    except (subprocess.SubprocessError, ValueError):
        return 0
