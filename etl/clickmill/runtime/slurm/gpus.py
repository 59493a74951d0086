"""This module divides a node's GPUs among the Slurm tasks on that node."""

import itertools
import os
import re

from clickmill.backends.gpu.environment import visible_ids
from clickmill.errors import ResourceError
from clickmill.runtime.slurm.rank_info import RankInfo


def own_gpus(info: RankInfo) -> slice:
    """Returns the slice of this task's visible GPUs that it may use. No GPU goes to two tasks."""
    binding = gpu_binding()
    round_robin = slice(info.local_rank, None, info.ranks_on_node)
    if not binding or info.ranks_on_node == 1:
        return round_robin
    if _is_exclusive(binding, info.ranks_on_node):
        return slice(None)
    visible_count = len(visible_ids() or ())
    if visible_count >= int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
        return round_robin  # The binding hides nothing, so all tasks see the same GPUs.
    raise ResourceError(
        f"Slurm's GPU binding {binding} may give some of the {info.ranks_on_node} tasks on "
        f"{info.node} the same GPU.\nStart one task on each node, or use srun's --gpus-per-task."
    )


def gpu_binding() -> str | None:
    """Returns how Slurm binds tasks to GPUs, in the syntax of --gpu-bind, or None if it does not.

    The node's daemon tells each task in SLURMD_TRES_BIND. The other variables repeat the options of
    srun or sbatch, and which of them are set depends on Slurm's version.
    """
    env = os.environ
    # An example is "gres/nic:closest+gres/gpu:map:0,1".
    tres_bind = env.get("SLURMD_TRES_BIND") or env.get("SLURM_TRES_BIND", "")
    match = re.search(r"(?:^|\+)(?:gres[/:])?gpu:([^+]+)", tres_bind)
    binding = match[1] if match else env.get("SLURM_GPU_BIND")
    if binding:
        binding = binding.lower().removeprefix("verbose,")
        return None if binding == "none" else binding

    # An example is "cpu=8,gres/gpu:a100=1", in which the count comes last.
    match = re.search(r"(?:^|,)gres[/:]gpu\b[^,]*", env.get("SLURM_TRES_PER_TASK", ""))
    gpus_per_task = match[0] if match else env.get("SLURM_GPUS_PER_TASK")
    if gpus_per_task:
        count = re.split("[:=]", gpus_per_task)[-1]
        return f"per_task:{count}"

    if tasks_per_gpu := env.get("SLURM_NTASKS_PER_GPU"):
        return f"single:{tasks_per_gpu}"
    return None


def _is_exclusive(binding: str, task_count: int) -> bool:
    """Returns whether the binding is certain to give each task of a node GPUs of its own."""
    if binding.startswith("per_task:") or binding == "single:1":
        return True
    if not binding.startswith(("map", "mask")):
        return False
    masks = _gpu_masks(binding)
    # Slurm starts the list again if there are more tasks than entries.
    task_masks = [masks[task % len(masks)] for task in range(task_count)]
    return not any(one & other for one, other in itertools.combinations(task_masks, 2))


def _gpu_masks(binding: str) -> list[int]:
    """Returns a bit mask of GPUs for each entry of a map or mask binding, like "map_gpu:0*2,1"."""
    binding_type, _, entries = binding.partition(":")
    masks = []
    for entry in entries.split(","):
        value, _, repeats = entry.partition("*")
        if binding_type.startswith("mask"):
            mask = int(value, 16)
        else:
            gpu_index = int(value, 16 if value.startswith("0x") else 10)
            mask = 1 << gpu_index
        masks += [mask] * int(repeats or 1)
    return masks
