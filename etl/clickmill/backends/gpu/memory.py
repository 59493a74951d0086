"""This module keeps the jobs of a process within their budget of GPU memory."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from clickmill.backends.gpu.budget import DEFAULT_MEMORY_FRACTION, Budget
from clickmill.backends.gpu.device import Device, DeviceArray


class DeviceMemory:
    """A record of the GPU memory that is reserved, which keeps it within the budget.

    Half of the budget is for running tasks. The other half is for device-resident arrays, which
    hold rows that stay on the GPU between tasks.
    """

    def __init__(self, device: Device, limit: int | None) -> None:
        """Sets the budget to `limit` bytes, or to most of the free memory if there is no limit."""
        free_bytes = device.free_bytes()
        if not limit:
            limit = int(free_bytes * DEFAULT_MEMORY_FRACTION)
        self.device = device
        self.budget = Budget(min(free_bytes, limit))
        self.running_tasks = 0
        self._running_bytes = 0
        self._resident_bytes: dict[object, int] = {}
        self._condition = threading.Condition()

    @contextmanager
    def task(self, part_rows: int) -> Iterator[None]:
        """Waits until one more task fits in the budget, and reserves its memory within the block.

        A worker may have more threads than its GPU has memory for. One task may always run.
        """
        size = Budget.task_bytes(part_rows)
        capacity = self.budget.limit - self.budget.resident_bytes
        with self._condition:
            self._condition.wait_for(
                lambda: self.running_tasks == 0 or self._running_bytes + size <= capacity
            )
            self.running_tasks += 1
            self._running_bytes += size
        try:
            yield
        finally:
            with self._condition:
                self.running_tasks -= 1
                self._running_bytes -= size
                self._condition.notify_all()

    def resident_array(
        self, shape: tuple[int, ...], dtype: DTypeLike, extra_bytes: int
    ) -> DeviceArray | None:
        """Returns an uninitialized array that outlives its task, or None if it does not fit.

        Until it is garbage-collected, the array counts against the budget, and so do `extra_bytes`
        for what the caller keeps beside it.
        """
        size = math.prod(shape) * np.dtype(dtype).itemsize + extra_bytes
        token = object()
        with self._condition:
            # The sum is over a copy, since a finalizer may remove an entry at any moment.
            if sum(self._resident_bytes.copy().values()) + size > self.budget.resident_bytes:
                return None
            self._resident_bytes[token] = size
        try:
            array = self.device.persistent_array(shape, dtype)
        except MemoryError:  # Another program has taken part of the GPU.
            del self._resident_bytes[token]
            return None
        # The finalizer may run in any thread at any time, so it must not take the lock.
        weakref.finalize(array, self._resident_bytes.pop, token)
        return array
