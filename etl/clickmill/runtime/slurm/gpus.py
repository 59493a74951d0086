"""Which of the GPUs that a Slurm task sees are its own, where a node has several tasks."""

import itertools
import os
import re

from clickmill.backends.gpu.environment import visible_ids
from clickmill.errors import ResourceError
from clickmill.runtime.slurm.rank_info import Place


def own_gpus(place: Place) -> slice:
    """Returns this task's share of the GPUs that it sees. No GPU goes to two tasks."""
    binding, all_seen = gpu_binding(), slice(None)
    in_turn = slice(place.local_rank, None, place.neighbours)
    if not binding or place.neighbours == 1:
        return in_turn
    if binding.startswith("per_task:") or binding == "single:1" or _are_apart(binding, place):
        return all_seen
    seen, on_node = len(visible_ids() or ()), int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if seen >= on_node:
        return in_turn
    raise ResourceError(
        f"Slurm's GPU binding {binding} may give some of the {place.neighbours} tasks on "
        f"{place.node} the same GPU.\nStart one task on each node, or use srun's --gpus-per-task."
    )


def _are_apart(binding: str, place: Place) -> bool:
    """Returns whether the binding is a map or a list of masks in which no tasks share a GPU."""
    kind, _, entries = binding.partition(":")
    if not kind.startswith(("map", "mask")):
        return False
    is_mask, masks = kind.startswith("mask"), []
    for entry in entries.split(","):
        text, _, repeats = entry.partition("*")
        number = int(text, 16 if is_mask or text.startswith("0x") else 10)
        masks += [number if is_mask else 1 << number] * int(repeats or 1)
    of_tasks = [masks[task % len(masks)] for task in range(place.neighbours)]
    return not any(one & other for one, other in itertools.combinations(of_tasks, 2))


def gpu_binding() -> str | None:
    """Returns how Slurm binds tasks to GPUs, in the words of --gpu-bind, or None if it does not.

    The node's daemon tells each task in SLURMD_TRES_BIND. The other variables repeat the options of
    srun or sbatch, and which of them are set depends on Slurm's version.
    """
    variables = os.environ
    bindings = variables.get("SLURMD_TRES_BIND") or variables.get("SLURM_TRES_BIND", "")
    named = re.search(r"(?:^|\+)(?:gres[/:])?gpu:([^+]+)", bindings)
    if binding := named[1] if named else variables.get("SLURM_GPU_BIND"):
        binding = binding.lower().removeprefix("verbose,")
        return None if binding == "none" else binding
    per_task = re.search(r"(?:^|,)gres[/:]gpu\b[^,]*", variables.get("SLURM_TRES_PER_TASK", ""))
    if count := per_task[0] if per_task else variables.get("SLURM_GPUS_PER_TASK"):
        return f"per_task:{re.split('[:=]', count)[-1]}"
    if tasks := variables.get("SLURM_NTASKS_PER_GPU"):
        return f"single:{tasks}"
    return None
