"""This module defines what the GPU backend needs of a device: arrays, kernels and copies.

`cuda_device` implements it for a real GPU, and `host_device` simulates one on the CPU. Every byte
that passes between the host and the device goes through `upload`, `download`, `copy_from_pinned` or
`copy_to_pinned`, which count it.
"""

import math
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array

DeviceArray = Any
"""This is a CuPy array on a real GPU, and a NumPy array in the host build."""

PINNED_BYTES = 1 << 23
"""Pinning is slow, so pinned buffers have this size, and large copies reuse them in chunks."""
SMALL_UPLOAD_BYTES = 1 << 20
"""An upload of up to this size goes through CuPy's own pinned pool, and so needs no wait."""
SIZE_CLASS_BITS = 4
"""`part_array` rounds a size up to this many significant bits, which adds at most an eighth."""


@dataclass
class Traffic:
    """A count of the bytes that this process has copied to and from a device."""

    uploaded: int = 0
    downloaded: int = 0


class Stream:
    """A CUDA stream with its pinned buffers. Only one task uses it at a time."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self.native = device.new_stream()

    @cached_property
    def text_buffer(self) -> Array:
        """Returns the pinned buffer that text files are read straight into."""
        return self._device.pinned(PINNED_BYTES)

    @cached_property
    def transfer_buffer(self) -> Array:
        """Returns the pinned buffer that large uploads and finished Parquet pages pass through."""
        return self._device.pinned(PINNED_BYTES)


class Device(ABC):
    """An interface to one GPU, or to the host build that simulates one."""

    xp: Any
    """The module that creates device arrays, which is CuPy or NumPy."""

    def __init__(self, index: int) -> None:
        """Opens the GPU that has this position among those that are visible to the process."""
        self.index = index
        self.traffic = Traffic()
        self._traffic_lock = threading.Lock()
        self._thread = threading.local()
        # CuPy keeps a memory pool for each stream, so streams outlive their tasks and are reused.
        self._idle_streams: queue.LifoQueue[Stream] = queue.LifoQueue()

    @property
    def stream(self) -> Stream:
        """Returns the stream of this thread's task. It exists only within `streaming`."""
        stream: Stream = self._thread.stream
        return stream

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Gives this thread its own stream, and waits for that stream at the end of the block.

        Separate streams let one thread's copies overlap the kernels of other threads.
        """
        self.select()
        try:
            stream = self._idle_streams.get_nowait()
        except queue.Empty:
            stream = Stream(self)
        self._thread.stream = stream
        try:
            with stream.native:
                yield
                self.wait()
        except BaseException:
            # A copy may still be using the buffers. After a CUDA error, waiting fails too.
            with suppress(Exception):
                self.wait()
            raise
        finally:
            del self._thread.stream
            self._idle_streams.put(stream)

    def part_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Returns an uninitialized array, for data whose size depends on the rows in a part.

        The memory pool would keep another block for each new largest part. The allocation is
        therefore rounded up, so that parts of nearly equal size reuse one block.
        """
        size = math.prod(shape)
        step = 1 << max(0, size.bit_length() - SIZE_CLASS_BITS)
        rounded_size = (size + step - 1) // step * step
        return self.xp.empty(rounded_size, dtype)[:size].reshape(shape)

    def upload(self, array: Array, target: DeviceArray | None = None) -> DeviceArray:
        """Copies a host array into `target`, or into a new device array, and returns the copy.

        The caller may overwrite the host array as soon as this returns.
        """
        array = np.ascontiguousarray(array)
        if target is None and array.nbytes <= SMALL_UPLOAD_BYTES:
            self._record_traffic(uploaded=array.nbytes)
            return self._upload_small(array)
        if target is None:
            target = self.part_array(array.shape, array.dtype)
        source_bytes = array.reshape(-1).view(np.uint8)
        target_bytes = target.reshape(-1).view(np.uint8)
        # This is double buffering: the host fills one half while the device reads the other.
        halves = self.stream.transfer_buffer.reshape(2, -1)
        chunk_bytes = halves.shape[1]
        for index, start in enumerate(range(0, len(source_bytes), chunk_bytes)):
            chunk = source_bytes[start : start + chunk_bytes]
            half = halves[index % 2, : len(chunk)]
            half[:] = chunk
            self.wait()
            self.copy_from_pinned(half, target_bytes[start : start + len(chunk)])
        self.wait()
        return target

    def download(self, array: DeviceArray) -> Array:
        """Waits for the stream, and returns a copy of the array in host memory."""
        self._record_traffic(downloaded=array.nbytes)
        return self._download(array)

    def copy_from_pinned(self, source: Array, target: DeviceArray) -> None:
        """Starts an upload. `source` must not change until this thread next calls `wait`."""
        self._record_traffic(uploaded=source.nbytes)
        self._copy(source, target)

    def copy_to_pinned(self, source: DeviceArray, target: Array) -> None:
        """Starts a download. `target` is complete once this thread has called `wait`."""
        self._record_traffic(downloaded=source.nbytes)
        self._copy(source, target)

    def _record_traffic(self, uploaded: int = 0, downloaded: int = 0) -> None:
        with self._traffic_lock:
            self.traffic.uploaded += uploaded
            self.traffic.downloaded += downloaded

    @staticmethod
    @abstractmethod
    def list_gpus() -> list[tuple[str, int]]:
        """Returns each visible GPU's model and bytes of memory, without allocating on any."""

    @staticmethod
    @abstractmethod
    def driver_version() -> str | None:
        """Returns the newest CUDA version that the driver supports, or None for the host build."""

    @abstractmethod
    def launch(self, source: str, name: str, items: int, *arguments: DeviceArray | int) -> None:
        """Queues the kernel `name` of the CUDA code `source`, with about one thread for each item.

        The source is compiled on first use. To pass a null pointer, pass 0.
        """

    @abstractmethod
    def wait(self) -> None:
        """Waits until this thread's stream has done all of its work."""

    @abstractmethod
    def address(self, array: DeviceArray) -> int:
        """Returns the address of the array's first element."""

    @abstractmethod
    def persistent_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Returns an uninitialized array that may outlive its task, from a separate memory pool.

        In the tasks' pool, it would take part of a large free block and make the rest unusable.
        """

    @abstractmethod
    def free_bytes(self) -> int:
        """Returns the number of bytes that the driver reports as free."""

    @abstractmethod
    def free_unused_memory(self) -> None:
        """Gives the memory pools' free blocks back to the driver."""

    @abstractmethod
    def select(self) -> None:
        """Makes this the current device of this thread."""

    @abstractmethod
    def new_stream(self) -> Any:
        """Returns a context manager that makes a new stream the current one."""

    @abstractmethod
    def pinned(self, size: int) -> Array:
        """Returns `size` bytes of pinned host memory, which the device can copy directly."""

    @abstractmethod
    def _upload_small(self, array: Array) -> DeviceArray:
        """Returns a device copy of a small host array, without waiting for the stream."""

    @abstractmethod
    def _download(self, array: DeviceArray) -> Array:
        """Does the work of `download`, without counting the bytes."""

    @abstractmethod
    def _copy(self, source: Any, target: Any) -> None:
        """Starts a copy between pinned memory and the device, in either direction."""
