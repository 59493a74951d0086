"""What the GPU backend needs of a device: arrays, launches, streams and copies.

Every byte that passes between the host and the device goes through `upload`, `download` or one of
the two pinned copies here, which count it.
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
"""A CuPy array, or in the host build a NumPy array."""

PINNED_BYTES = 1 << 23
"""Pinning is slow, so buffers have this size, and large copies go through them piece by piece."""
SMALL_UPLOAD_BYTES = 1 << 20
"""Up to this size, CuPy's own pinned pool carries an upload, which then needs no wait."""


@dataclass
class Traffic:
    """The bytes that have crossed in each direction since the process started."""

    uploaded: int = 0
    downloaded: int = 0


class Stream:
    """A CUDA stream with its pinned buffers. A task has one to itself while it runs."""

    def __init__(self, device: "Device") -> None:
        self._device, self.native = device, device.new_stream()

    @cached_property
    def text_buffer(self) -> Array:
        """Files are read straight into this buffer."""
        return self._device.pinned(PINNED_BYTES)

    @cached_property
    def transfer_buffer(self) -> Array:
        """Large uploads and finished pages pass through this buffer."""
        return self._device.pinned(PINNED_BYTES)


class Device(ABC):
    """One GPU, or the host build that stands in for one."""

    xp: Any
    """The array module: CuPy or NumPy."""

    def __init__(self, index: int) -> None:
        """`index` is its position among the GPUs that this process sees."""
        self.index, self.traffic, self._counting = index, Traffic(), threading.Lock()
        self._thread = threading.local()
        # CuPy keeps a memory pool for each stream, so streams outlive their tasks and are reused.
        self._idle_streams: queue.LifoQueue[Stream] = queue.LifoQueue()

    @property
    def stream(self) -> Stream:
        """The stream of the task that this thread runs."""
        stream: Stream = self._thread.stream
        return stream

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Gives this thread a stream, so that its copies overlap the kernels of other threads."""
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
        """Returns an empty array whose size follows that of a part.

        The pool would keep a block for each new largest part, so sizes are rounded up by up to an
        eighth, and parts that are nearly equal reuse one block.
        """
        size = math.prod(shape)
        step = 1 << max(0, size.bit_length() - 4)
        return self.xp.empty(-(-size // step) * step, dtype)[:size].reshape(shape)

    def upload(self, array: Array, target: DeviceArray | None = None) -> DeviceArray:
        """Copies an array into `target` or a new device array. The caller may then reuse it."""
        array = np.ascontiguousarray(array)
        if target is None and array.nbytes <= SMALL_UPLOAD_BYTES:
            self._count(uploaded=array.nbytes)
            return self._upload_small(array)
        if target is None:
            target = self.part_array(array.shape, array.dtype)
        source, room = array.reshape(-1).view(np.uint8), target.reshape(-1).view(np.uint8)
        halves = self.stream.transfer_buffer.reshape(2, -1)
        for turn, first in enumerate(range(0, len(source), halves.shape[1])):
            piece = source[first : first + halves.shape[1]]
            half = halves[turn % 2, : len(piece)]
            half[:] = piece
            self.wait()  # The copy from the other half has run while this one was filled.
            self.copy_from_pinned(half, room[first : first + len(piece)])
        self.wait()
        return target

    def download(self, array: DeviceArray) -> Array:
        """Waits for the stream, and returns a copy of the array."""
        self._count(downloaded=array.nbytes)
        return self._download(array)

    def copy_from_pinned(self, source: Array, target: DeviceArray) -> None:
        """Starts a copy. `source` must stay as it is until this thread next waits."""
        self._count(uploaded=source.nbytes)
        self._copy(source, target)

    def copy_to_pinned(self, source: DeviceArray, target: Array) -> None:
        """Starts a copy. `target` is complete once this thread has waited."""
        self._count(downloaded=source.nbytes)
        self._copy(source, target)

    def _count(self, uploaded: int = 0, downloaded: int = 0) -> None:
        with self._counting:
            self.traffic.uploaded += uploaded
            self.traffic.downloaded += downloaded

    @staticmethod
    @abstractmethod
    def cards() -> list[tuple[str, int]]:
        """Returns the model and the memory of each visible GPU, without taking memory on any."""

    @staticmethod
    @abstractmethod
    def driver_version() -> str | None:
        """Returns the newest CUDA that the driver supports."""

    @abstractmethod
    def launch(self, source: str, name: str, items: int, *arguments: DeviceArray | int) -> None:
        """Starts a kernel of `source` with a thread for each item. A null pointer is given as 0."""

    @abstractmethod
    def wait(self) -> None:
        """Waits until this thread's stream has done all of its work."""

    @abstractmethod
    def address(self, array: DeviceArray) -> int:
        """Returns the address of the array's first element."""

    @abstractmethod
    def lasting_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Returns an empty array that outlives its task, from a memory pool of its own.

        In the tasks' pool, it would take part of a large free block and make the rest useless.
        """

    @abstractmethod
    def free_bytes(self) -> int: ...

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
        """Returns host memory that the device reads and writes without a copy by the driver."""

    @abstractmethod
    def _upload_small(self, array: Array) -> DeviceArray: ...

    @abstractmethod
    def _download(self, array: DeviceArray) -> Array: ...

    @abstractmethod
    def _copy(self, source: Any, target: Any) -> None: ...
