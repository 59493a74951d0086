"""A real GPU, through CuPy."""

import threading
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.backends.gpu.device import Device, DeviceArray

BLOCK_THREADS, MAX_BLOCKS = 256, 1 << 16


class CudaDevice(Device):
    """The visible GPU with this index."""

    xp = cupy

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._lasting_pool = cupy.cuda.MemoryPool()
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], Any] = {}
        self._building = threading.Lock()

    @staticmethod
    def cards() -> list[tuple[str, int]]:
        count = cupy.cuda.runtime.getDeviceCount()
        found = [cupy.cuda.runtime.getDeviceProperties(index) for index in range(count)]
        return [(each["name"].decode(), each["totalGlobalMem"]) for each in found]

    @staticmethod
    def driver_version() -> str:
        version = cupy.cuda.runtime.driverGetVersion()
        return f"CUDA {version // 1000}.{version % 1000 // 10}"

    def launch(self, source: str, name: str, items: int, *arguments: DeviceArray | int) -> None:
        blocks = min(MAX_BLOCKS, max(1, -(-items // BLOCK_THREADS)))
        # CuPy passes a Python integer as 64 bits, but a bool or a NumPy integer at its own width.
        words = tuple(each if isinstance(each, cupy.ndarray) else int(each) for each in arguments)
        kernel = self._kernels.get((source, name)) or self._build(source, name)
        kernel((blocks,), (BLOCK_THREADS,), words)

    def _build(self, source: str, name: str) -> Any:
        """NVRTC builds each source once for a kind of GPU, and CuPy keeps the result on disk."""
        with self._building:
            if source not in self._modules:
                self._modules[source] = cupy.RawModule(code=source)
            self._kernels[source, name] = self._modules[source].get_function(name)
            return self._kernels[source, name]

    def wait(self) -> None:
        self.stream.native.synchronize()

    def address(self, array: DeviceArray) -> int:
        return int(array.data.ptr)

    def lasting_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        with cupy.cuda.using_allocator(self._lasting_pool.malloc):
            return cupy.empty(shape, dtype)

    def free_bytes(self) -> int:
        self.select()
        return int(cupy.cuda.runtime.memGetInfo()[0])

    def free_unused_memory(self) -> None:
        self.select()
        self._lasting_pool.free_all_blocks()
        cupy.get_default_memory_pool().free_all_blocks()

    def select(self) -> None:
        # Leaving a `with` block would select GPU 0 again, and so start CUDA on that one too.
        cupy.cuda.Device(self.index).use()

    def new_stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def pinned(self, size: int) -> Array:
        # This is all that `cupyx.empty_pinned` does, and importing that takes a tenth of a second.
        return np.ndarray(size, np.uint8, buffer=cupy.cuda.alloc_pinned_memory(size))

    def _upload_small(self, array: Array) -> DeviceArray:
        return cupy.asarray(array)

    def _download(self, array: DeviceArray) -> Array:
        copy: Array = cupy.asnumpy(array)
        return copy

    def _copy(self, source: Any, target: Any) -> None:
        to, start = (
            each.ctypes.data if isinstance(each, np.ndarray) else each.data.ptr
            for each in (target, source)
        )
        kind, stream = cupy.cuda.runtime.memcpyDefault, self.stream.native.ptr
        cupy.cuda.runtime.memcpyAsync(to, start, source.nbytes, kind, stream)
