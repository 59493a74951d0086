"""This module opens a real GPU or the host build, and translates errors of NVIDIA's libraries."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from clickmill.backends.gpu.device import Device
from clickmill.backends.gpu.environment import is_simulated
from clickmill.errors import ResourceError

_CUDA_PACKAGES = "cupy", "cuda", "rmm", "pylibcudf"

_open_lock = threading.Lock()


def device_class() -> type[Device]:
    """Returns the class of this process's devices. For a real GPU, this imports CuPy."""
    if is_simulated():
        from clickmill.backends.gpu.host_device import HostDevice

        return HostDevice
    from clickmill.backends.gpu.cuda_device import CudaDevice

    return CudaDevice


def open_device(index: int) -> Device:
    """Returns the visible GPU with this index. All threads of a process share it."""
    with _open_lock:
        return _cached_device(device_class(), index)


@cache
def _cached_device(device_type: type[Device], index: int) -> Device:
    return device_type(index)


@contextmanager
def reporting_failures() -> Iterator[None]:
    """Turns out-of-memory and CUDA errors into a ResourceError that says what to do next."""
    try:
        yield
    except MemoryError as error:
        raise ResourceError(
            f"Memory ran out on a GPU or its node ({first_line(error)}).\nFree the GPU, lower "
            "--device-memory-limit or --part-rows, or rerun with --backend cpu."
        ) from None
    except Exception as error:
        if not type(error).__module__.startswith(_CUDA_PACKAGES):
            raise
        raise ResourceError(
            f"The GPU failed ({first_line(error)}).\n"
            "Run `clickmill doctor` to check it, or rerun with --backend cpu."
        ) from None


def first_line(error: BaseException) -> str:
    """Returns the error's type and the first line of its message, to quote within a sentence."""
    message, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {message}".rstrip(".: ")
