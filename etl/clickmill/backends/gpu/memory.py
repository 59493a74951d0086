"""Keeps the jobs of a process within their share of a GPU's memory."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from clickmill.backends.gpu.budget import DEFAULT_SHARE, Budget
from clickmill.backends.gpu.device import Device, DeviceArray


class DeviceMemory:
    """Admits tasks and arrays of waiting rows, each up to their half of the budget."""

    def __init__(self, device: Device, limit: int | None) -> None:
        free = device.free_bytes()
        self.device, self.budget = device, Budget(min(free, limit or int(free * DEFAULT_SHARE)))
        self._lock = threading.Condition()
        self._held: dict[object, int] = {}
        self.running_tasks = self._running_bytes = 0

    @contextmanager
    def task(self, part_rows: int) -> Iterator[None]:
        """Waits for room, since a worker may have more threads than its GPU has memory for."""
        size, room = Budget.task_bytes(part_rows), self.budget.limit - self.budget.held_bytes
        with self._lock:
            self._lock.wait_for(
                lambda: not self.running_tasks or self._running_bytes + size <= room
            )
            self.running_tasks += 1
            self._running_bytes += size
        try:
            yield
        finally:
            with self._lock:
                self.running_tasks -= 1
                self._running_bytes -= size
                self._lock.notify_all()

    def held_array(
        self, shape: tuple[int, ...], dtype: DTypeLike, extra_bytes: int
    ) -> DeviceArray | None:
        """Returns an empty array that counts until it is dropped, or None if there is no room."""
        size, token = math.prod(shape) * np.dtype(dtype).itemsize + extra_bytes, object()
        with self._lock:
            if sum(self._held.copy().values()) + size > self.budget.held_bytes:
                return None
            self._held[token] = size
        try:
            array = self.device.lasting_array(shape, dtype)
        except MemoryError:  # Another program has taken part of the GPU.
            del self._held[token]
            return None
        # The finalizer may run in any thread at any time, so it must not take the lock.
        weakref.finalize(array, self._held.pop, token)
        return array
