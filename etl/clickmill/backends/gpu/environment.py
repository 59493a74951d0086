"""What the environment says about GPUs. Nothing here loads one of NVIDIA's libraries."""

import os
from importlib.util import find_spec

VISIBLE = "CUDA_VISIBLE_DEVICES"
ON_HOST = "CLICKMILL_CUDA_ON_HOST"
INSTALL = "Install clickmill's extra cupy-cu12 or cupy-cu13, to suit the driver."

_OPTIONAL = {
    "cuDF": ["pylibcudf"],
    "cuML": ["cuml", "raft_dask"],
    "Dask-CUDA": ["dask_cuda"],
    "RMM": ["rmm"],
    "UCX": ["dask_cuda", "distributed_ucxx"],
}


def is_simulated() -> bool:
    """Tells whether the GPU code is to run on the host, where it is only checked."""
    return os.environ.get(ON_HOST, "").strip().lower() not in ("", "0", "false", "no", "off")


def visible_ids() -> list[str] | None:
    """Returns None where every GPU is granted."""
    listed = os.environ.get(VISIBLE)
    return None if listed is None else [each.strip() for each in listed.split(",") if each.strip()]


def index_of(gpu_id: str) -> int | None:
    """Returns the number by which this process knows a granted GPU, if the id tells it."""
    if granted := visible_ids():
        return granted.index(gpu_id)
    return int(gpu_id) if gpu_id.isdigit() else None


def libraries() -> tuple[str, ...]:
    """Returns the optional libraries that are installed. The host build can use none of them."""
    if is_simulated():
        return ()
    return tuple(name for name, modules in _OPTIONAL.items() if all(map(find_spec, modules)))


def obstacle() -> str | None:
    """Returns what rules a GPU out at a glance."""
    if not is_simulated() and not find_spec("cupy"):
        return "CuPy is not installed"
    if visible_ids() == []:
        return f"{VISIBLE} is empty"
    return None


def glance() -> tuple[str | None, str]:
    """Returns the obstacle, and a name for the GPU that this process would take."""
    return obstacle(), f"{os.uname().nodename} {(visible_ids() or ['0'])[0]}"
