"""This module describes the machine, and decides whether the speed targets apply to it."""

import json
import re
import sys
from importlib.metadata import distributions

from benchmarks.gpu.bench import Bench, RunError
from benchmarks.gpu.folders import is_in_memory
from benchmarks.gpu.options import TARGET_ROWS
from benchmarks.measure import usable_cores
from clickmill.backends.gpu.environment import ON_HOST, is_simulated

TARGET_CORES, TARGET_CARDS = 16, ("H100", "H200")
LIBRARIES = "numpy", "numba", "pyarrow", "dask", "cupy", "torch", "cudf", "cuml", "duckdb"

# This script launches no kernel, so that a faulty kernel does not prevent timing `train`.
_LIST_GPUS = """
import msgspec
from clickmill.backends.gpu.probe import examine
print("\\n" + msgspec.json.encode(examine(with_trial=False)).decode())
"""


def find_cards(bench: Bench) -> tuple[list[str], str | None]:
    """Returns the models of the GPUs that the contenders see, and the driver's CUDA version."""
    found = json.loads(bench.run([sys.executable, "-c", _LIST_GPUS]).output.splitlines()[-1])
    if found["problem"]:
        raise RunError(f"found no GPU to use, as {found['problem']}")
    return [gpu["model"] for gpu in found["gpus"]], found["driver"]


def library_versions() -> str:
    """Returns the names and versions of those LIBRARIES that are installed, as one line.

    The CUDA suffix of a package name, as in cupy-cuda12x or cudf-cu13, is ignored.
    """
    installed = {
        re.sub(r"-cu(da)?\d+x?$", "", (each.name or "").lower().replace("_", "-")): each.version
        for each in reversed(list(distributions()))
    }
    return ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed)


def reasons_not_to_judge(bench: Bench, cards: list[str]) -> list[str]:
    """Returns how this run differs from the conditions for which the speed targets are defined."""
    if is_simulated():
        return [f"{ON_HOST} is set, so these figures are not a GPU's"]
    reasons = []
    if len(cards) != 1 or not any(name in cards[0] for name in TARGET_CARDS):
        reasons.append(f"they are for one {' or '.join(TARGET_CARDS)}")
    if usable_cores() < TARGET_CORES:
        reasons.append(f"they are for {TARGET_CORES} cores")
    if bench.options.rows < TARGET_ROWS:
        reasons.append(f"they are for {TARGET_ROWS:,} rows or more")
    if not is_in_memory(bench.data):
        reasons.append("they are for files in memory")
    if not bench.options.warm_up:
        reasons.append("they are for kernels that are compiled already")
    return reasons
