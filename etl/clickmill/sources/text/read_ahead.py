"""Prefetches on a second thread, so that one core can decompress while another parses."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from clickmill.backends.text import CHUNK_BYTES

Item = TypeVar("Item")


def prefetch_one(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yields the items, and fetches the next while the caller works on one. None ends them."""
    with ThreadPoolExecutor(1, "read-ahead") as thread:
        next_item = thread.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = thread.submit(next, items, None)
            yield item


class ReadAhead:
    """A stream that reads about `ahead_bytes` of another in advance, on a thread of its own."""

    def __init__(self, stream: Any, ahead_bytes: int) -> None:
        self._stream = stream
        self._thread = ThreadPoolExecutor(1, "read-ahead")
        self._chunks: deque[tuple[memoryview, Future[int]]] = deque()
        for _ in range(max(2, ahead_bytes // CHUNK_BYTES)):
            self._refill(memoryview(bytearray(CHUNK_BYTES)))

    def readinto(self, buffer: memoryview) -> int:
        """Writes the next chunk to a buffer of at least CHUNK_BYTES, and returns its size."""
        chunk, pending_read = self._chunks.popleft()
        count = pending_read.result()
        buffer[:count] = chunk[:count]
        self._refill(chunk)
        return count

    def _refill(self, chunk: memoryview) -> None:
        self._chunks.append((chunk, self._thread.submit(self._stream.readinto, chunk)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
