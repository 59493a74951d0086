"""This module implements `Device` for a real GPU, through CuPy."""

import threading
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.backends.gpu.device import Device, DeviceArray

BLOCK_THREADS = 256
MAX_BLOCKS = 1 << 16
"""A launch has at most this many blocks. Kernels loop over any items beyond them."""


class CudaDevice(Device):
    """A GPU that is visible to this process."""

    xp = cupy

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._persistent_pool = cupy.cuda.MemoryPool()
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], Any] = {}
        self._compile_lock = threading.Lock()

    @staticmethod
    def list_gpus() -> list[tuple[str, int]]:
        count = cupy.cuda.runtime.getDeviceCount()
        properties = [cupy.cuda.runtime.getDeviceProperties(index) for index in range(count)]
        return [(gpu["name"].decode(), gpu["totalGlobalMem"]) for gpu in properties]

    @staticmethod
    def driver_version() -> str:
        version = cupy.cuda.runtime.driverGetVersion()  # This is 1000 * major + 10 * minor.
        return f"CUDA {version // 1000}.{version % 1000 // 10}"

    def launch(self, source: str, name: str, items: int, *arguments: DeviceArray | int) -> None:
        blocks = min(MAX_BLOCKS, max(1, (items + BLOCK_THREADS - 1) // BLOCK_THREADS))
        # CuPy passes a Python integer as 64 bits, but a bool or a NumPy integer at its own width.
        values = tuple(arg if isinstance(arg, cupy.ndarray) else int(arg) for arg in arguments)
        kernel = self._kernels.get((source, name))
        if kernel is None:
            kernel = self._compile(source, name)
        kernel((blocks,), (BLOCK_THREADS,), values)

    def _compile(self, source: str, name: str) -> Any:
        """Compiles the source if necessary, and returns its kernel of this name.

        CuPy caches the compiled code on disk, so NVRTC runs only once for each type of GPU.
        """
        with self._compile_lock:
            if source not in self._modules:
                self._modules[source] = cupy.RawModule(code=source)
            self._kernels[source, name] = self._modules[source].get_function(name)
            return self._kernels[source, name]

    def wait(self) -> None:
        self.stream.native.synchronize()

    def address(self, array: DeviceArray) -> int:
        return int(array.data.ptr)

    def persistent_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        with cupy.cuda.using_allocator(self._persistent_pool.malloc):
            return cupy.empty(shape, dtype)

    def free_bytes(self) -> int:
        self.select()
        return int(cupy.cuda.runtime.memGetInfo()[0])

    def free_unused_memory(self) -> None:
        self.select()
        self._persistent_pool.free_all_blocks()
        cupy.get_default_memory_pool().free_all_blocks()

    def select(self) -> None:
        # A `with` block would select GPU 0 again at its end, and so initialize CUDA there too.
        cupy.cuda.Device(self.index).use()

    def new_stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def pinned(self, size: int) -> Array:
        # `cupyx.empty_pinned` does the same, but importing cupyx takes a tenth of a second.
        return np.ndarray(size, np.uint8, buffer=cupy.cuda.alloc_pinned_memory(size))

    def _upload_small(self, array: Array) -> DeviceArray:
        return cupy.asarray(array)

    def _download(self, array: DeviceArray) -> Array:
        copy: Array = cupy.asnumpy(array)
        return copy

    def _copy(self, source: Any, target: Any) -> None:
        direction = cupy.cuda.runtime.memcpyDefault  # CUDA infers it from the addresses.
        stream = self.stream.native.ptr
        cupy.cuda.runtime.memcpyAsync(
            _pointer(target), _pointer(source), source.nbytes, direction, stream
        )


def _pointer(array: Any) -> int:
    """Returns the address of a NumPy or CuPy array's first element."""
    address: int = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address
