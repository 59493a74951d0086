"""This module measures how long two or more of this process's threads have run tasks at once.

The rest of a job's time is serial, and more cores cannot shorten it. The run record reports it.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class ParallelTime:
    """A clock that runs only while at least two threads are working."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._working_threads = 0
        self._changed_at = 0.0
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """Returns the total time so far."""
        self._add_threads(0)
        return self._seconds

    @contextmanager
    def working(self) -> Iterator[None]:
        """Counts the calling thread as working during the block."""
        self._add_threads(1)
        try:
            yield
        finally:
            self._add_threads(-1)

    def _add_threads(self, count: int) -> None:
        with self._lock:
            now = time.monotonic()
            if self._working_threads > 1:
                self._seconds += now - self._changed_at
            self._changed_at = now
            self._working_threads += count


PARALLEL_TIME = ParallelTime()
"""The clock that all task threads of this process share."""
