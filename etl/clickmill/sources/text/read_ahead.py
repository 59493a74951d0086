"""Reads a stream on a thread of its own, so that one core inflates while another parses."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from clickmill.backends.text import CHUNK_BYTES

Item = TypeVar("Item")


def one_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The next item is made while the caller works on this one."""
    with ThreadPoolExecutor(1, "read-ahead") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class ReadAhead:
    """`readinto` must be given room for a whole chunk."""

    def __init__(self, stream: Any, ahead_bytes: int) -> None:
        self._stream = stream
        self._thread = ThreadPoolExecutor(1, "read-ahead")
        self._chunks: deque[tuple[memoryview, Future[int]]] = deque()
        for _ in range(max(2, ahead_bytes // CHUNK_BYTES)):
            self._refill(memoryview(bytearray(CHUNK_BYTES)))

    def readinto(self, buffer: memoryview) -> int:
        chunk, reading = self._chunks.popleft()
        count = reading.result()
        buffer[:count] = chunk[:count]
        self._refill(chunk)
        return count

    def _refill(self, chunk: memoryview) -> None:
        self._chunks.append((chunk, self._thread.submit(self._stream.readinto, chunk)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
