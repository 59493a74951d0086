"""This module reads what environment variables and installed packages say about GPUs.

It loads none of NVIDIA's libraries, so it is fast, and safe on a machine without a driver.
"""

import os
from importlib.util import find_spec

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
ON_HOST = "CLICKMILL_CUDA_ON_HOST"
"""Setting this variable runs the CUDA kernels on the CPU. See `host_device`."""
INSTALL_HINT = "Install clickmill's extra cupy-cu12 or cupy-cu13, whichever matches the driver."

_OPTIONAL_LIBRARIES = {
    "cuDF": ["pylibcudf"],
    "cuML": ["cuml", "raft_dask"],
    "Dask-CUDA": ["dask_cuda"],
    "RMM": ["rmm"],
    "UCX": ["dask_cuda", "distributed_ucxx"],
}
"""Each optional library counts as installed if all of these modules are."""


def is_simulated() -> bool:
    """Returns whether the GPU code runs as the host build, which is only for checking it."""
    return os.environ.get(ON_HOST, "").strip().lower() not in ("", "0", "false", "no", "off")


def visible_ids() -> list[str] | None:
    """Returns the ids in CUDA_VISIBLE_DEVICES, or None if it is unset and all GPUs are visible."""
    value = os.environ.get(VISIBLE_DEVICES)
    if value is None:
        return None
    return [gpu_id.strip() for gpu_id in value.split(",") if gpu_id.strip()]


def index_of(gpu_id: str) -> int | None:
    """Returns a visible GPU's CUDA index in this process.

    It returns None if CUDA_VISIBLE_DEVICES lists no GPUs and the id is not a number, as for a UUID.
    """
    if ids := visible_ids():
        return ids.index(gpu_id)
    return int(gpu_id) if gpu_id.isdigit() else None


def libraries() -> tuple[str, ...]:
    """Returns the optional libraries that are installed. The host build can use none of them."""
    if is_simulated():
        return ()
    return tuple(
        name for name, modules in _OPTIONAL_LIBRARIES.items() if all(map(find_spec, modules))
    )


def obstacle() -> str | None:
    """Returns why no GPU can be used, if the environment alone shows that, and otherwise None."""
    if not is_simulated() and not find_spec("cupy"):
        return "CuPy is not installed"
    if visible_ids() == []:
        return f"{VISIBLE_DEVICES} is empty"
    return None


def quick_check() -> tuple[str | None, str]:
    """Returns the result of `obstacle`, and the host name and id of the GPU that would be used.

    Two workers that return the same name would share a GPU.
    """
    ids = visible_ids()
    gpu_id = ids[0] if ids else "0"
    return obstacle(), f"{os.uname().nodename} {gpu_id}"
