"""Opens a real GPU or the host build, and words the errors of NVIDIA's libraries."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from clickmill.backends.gpu.device import Device
from clickmill.backends.gpu.environment import is_simulated
from clickmill.errors import ResourceError

_CUDA_PACKAGES = "cupy", "cuda", "rmm", "pylibcudf"

_opening = threading.Lock()


def device_class() -> type[Device]:
    if is_simulated():
        from clickmill.backends.gpu.host_device import HostDevice

        return HostDevice
    from clickmill.backends.gpu.cuda_device import CudaDevice

    return CudaDevice


def open_device(index: int) -> Device:
    """Returns the visible GPU with this index. All threads of a process share it."""
    with _opening:
        return _opened(device_class(), index)


@cache
def _opened(kind: type[Device], index: int) -> Device:
    return kind(index)


@contextmanager
def reporting_failures() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise ResourceError(
            f"Memory ran out on a GPU or its node ({first_line(error)}).\nFree the GPU, lower "
            "--device-memory-limit or --part-rows, or go on with --backend cpu."
        ) from None
    except Exception as error:
        if not type(error).__module__.startswith(_CUDA_PACKAGES):
            raise
        raise ResourceError(
            f"The GPU failed ({first_line(error)}).\n"
            "See what `clickmill doctor` says, or go on with --backend cpu."
        ) from None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".rstrip(".: ")
