"""The array module, transfers, streams and launches: on a GPU, or in numba-cuda's simulator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from clickmill.backends.gpu import kernels
from clickmill.backends.gpu.probe import Gpu, first_line, is_simulated, visible_ids
from clickmill.errors import ResourceError
from clickmill.schema import Array

SIMULATED = is_simulated()
if not SIMULATED:
    import cupy
    import cupyx

xp: Any = np if SIMULATED else cupy

BLOCK_THREADS, MOST_BLOCKS = (2, 2) if SIMULATED else (128, 1 << 16)
"""The simulator starts a Python thread for each of CUDA's."""
SIMULATED_BYTES = 1 << 20
_CUDA_PACKAGES = "cupy", "cuda", "numba.cuda", "rmm", "pylibcudf"

_thread = threading.local()
_streams: list[Any] = []
"""Never destroyed: a memory pool still refers to a stream after its thread has ended."""
_compiling = threading.Lock()

cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = 0  # A part's last lines make a small grid.


def cards() -> list[tuple[str, int]]:
    """The model and the memory of each visible GPU."""
    if SIMULATED:
        return [("simulator", SIMULATED_BYTES)] * len(visible_ids() or "0")
    count = cupy.cuda.runtime.getDeviceCount()
    found = [cupy.cuda.runtime.getDeviceProperties(index) for index in range(count)]
    return [(each["name"].decode(), each["totalGlobalMem"]) for each in found]


@cache
def own_gpu() -> Gpu:
    return Gpu("0", *cards()[0])


def driver_version() -> str | None:
    """The newest CUDA that the driver supports."""
    if SIMULATED:
        return None
    version = cupy.cuda.runtime.driverGetVersion()
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def try_out() -> None:
    numbers = xp.sort(to_device(np.array([2, 1], np.int64)))
    launch(kernels.double, len(numbers), numbers)
    if (found := to_host(numbers).tolist()) != [2, 4]:
        raise ArithmeticError(f"twice [1, 2] came out as {found}")


@cache
def _admission() -> threading.Semaphore:
    """A worker may have more threads than its GPU has memory for."""
    return threading.Semaphore(own_gpu().threads)


@contextmanager
def working() -> Iterator[None]:
    """Each thread has a stream of its own, so one task's transfers overlap another's kernels."""
    try:
        with _admission():
            if SIMULATED:
                yield
                return
            with stream():
                yield
                wait()
    except MemoryError as error:
        raise ResourceError(
            f"Memory ran out on a GPU or its node ({first_line(error)}).\n"
            "Free the GPU, lower --part-rows, or go on with --backend cpu."
        ) from None
    except Exception as error:
        if not type(error).__module__.startswith(_CUDA_PACKAGES):
            raise
        raise failure(error) from None


def failure(error: BaseException) -> ResourceError:
    return ResourceError(
        f"The GPU failed ({first_line(error)}).\n"
        "See what `clickmill doctor` says, or go on with --backend cpu."
    )


def stream() -> Any:
    if not hasattr(_thread, "stream"):
        _thread.stream = cupy.cuda.Stream()
        _streams.append(_thread.stream)
    return _thread.stream


def wait() -> None:
    if not SIMULATED:
        cupy.cuda.get_current_stream().synchronize()


def pinned(size: int) -> Array:
    """Host memory that the device reads directly, without a copy by the driver."""
    buffer: Array = np.empty(size, np.uint8) if SIMULATED else cupyx.empty_pinned(size, np.uint8)
    return buffer


def is_on_device(array: Any) -> bool:
    return isinstance(array, xp.ndarray)


def to_device(array: Any) -> Any:
    """Contiguous. A pinned array must stay as it is until this thread next waits for a result."""
    if is_on_device(array) and not SIMULATED:
        return xp.ascontiguousarray(array)
    copy = xp.empty(array.shape, array.dtype)
    if SIMULATED:
        np.copyto(copy, array)
    else:
        copy.set(np.ascontiguousarray(array))
    return copy


def to_host(array: Any) -> Array:
    return np.array(array) if SIMULATED else cupy.asnumpy(array)


def launch(kernel: kernels.Kernel, items: int, *arguments: Any) -> None:
    """Start a thread for each item, on the current stream."""
    # The simulator would take any argument, and Numba would copy a host array there and back.
    for argument, kind in zip(arguments, kernel.signature, strict=True):
        if hasattr(kind, "ndim"):
            assert is_on_device(argument), kernel
            found = argument.dtype.name, argument.ndim, argument.flags.c_contiguous
            assert found == (kind.dtype.name, kind.ndim, True), kernel
        else:
            assert type(argument) is (bool if kind == kernels.FLAG else int), kernel
    blocks = min(MOST_BLOCKS, max(1, -(-items // BLOCK_THREADS)))
    with _compiling:
        compiled = _compiled(kernel)
    if SIMULATED:
        compiled[blocks, BLOCK_THREADS](*arguments)
    else:
        queue = cuda.external_stream(cupy.cuda.get_current_stream().ptr)
        compiled[blocks, BLOCK_THREADS, queue](*arguments)


@cache
def _compiled(kernel: kernels.Kernel) -> Any:
    return cuda.jit(kernel.signature)(kernel.function)
