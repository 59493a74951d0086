"""Reads tab-separated text, plain or gzip, in bounded memory."""

import io
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal import igzip, isal_zlib

from clickmill.backends import TEXT_PADDING, backend
from clickmill.errors import DataError
from clickmill.schema import CRITEO, Block
from clickmill.sources.problems import MAX_LINE_BYTES, line_error

MOST_HEAD_TEXT_BYTES = 1 << 24
CHUNK_BYTES = 1 << 19
"""Small enough to be still in the cache when it is parsed."""


class ChecksumReader(io.RawIOBase):
    """Reads up to `size` bytes of a file, and keeps their CRC-32."""

    def __init__(self, file: io.RawIOBase, size: int) -> None:
        self._file, self._size = file, size
        self.bytes_read = self.checksum = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._size - self.bytes_read]
        count = self._file.readinto(view) or 0
        self.bytes_read += count
        self.checksum = isal_zlib.crc32(view[:count], self.checksum)
        return count


@contextmanager
def inflated(source: Any, path: Path) -> Iterator[Any]:
    remedy = "Get the file again. If it is no different, the copy at its source is damaged too."
    try:
        with igzip.open(source, "rb") as stream:
            yield stream
    except EOFError:
        raise DataError(f"{path} is cut short: its gzip stream has no end.\n{remedy}") from None
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise DataError(f"{path} is a corrupt gzip file ({error}).\n{remedy}") from None


def inflate_head(head: bytes, path: Path) -> tuple[bytes, int]:
    """Some text from the first bytes of a gzip file, and about how many of them it took."""
    source, text = io.BytesIO(head), bytearray()
    with inflated(source, path) as stream, suppress(EOFError):
        while len(text) < MOST_HEAD_TEXT_BYTES and (chunk := stream.read1(MAX_LINE_BYTES)):
            text += chunk
    return bytes(text), source.tell()


def has_labels(head: bytes) -> bool:
    """Most lines decide, so that a damaged first line is reported as what it is."""
    fields = Counter(line.count(b"\t") + 1 for line in head.split(b"\n"))
    return fields[len(CRITEO.features) + 1] >= fields[len(CRITEO.features)]


def line_start(file: BinaryIO, offset: int) -> int:
    """Where the first line at or after `offset` starts. Neighbouring ranges agree on it."""
    if offset == 0:
        return 0
    file.seek(offset - 1)
    return offset - 1 + len(file.readline(MAX_LINE_BYTES + 1))


def count_lines(path: Path, stop: int) -> int:
    with path.open("rb") as file:
        return sum(
            file.read(min(CHUNK_BYTES, stop - start)).count(b"\n")
            for start in range(0, stop, CHUNK_BYTES)
        )


def parse_text(
    stream: Any, block: Block, place: Callable[[int], str]
) -> Generator[Block, None, None]:
    """Fill `block` again and again from a stream. `place` describes the stream's nth line."""
    buffer = bytearray(MAX_LINE_BYTES + CHUNK_BYTES + TEXT_PADDING)
    text = np.frombuffer(buffer, np.uint8)
    row = lines_before = 0

    def refuse(start: int, end: int) -> DataError:
        line = bytes(buffer[start:end])
        return line_error(place(lines_before + row + 1), line, labelled=block.labelled)

    for stop in _whole_lines(stream, buffer):
        start = 0
        while start < stop:
            start, row = backend().parse_lines(text, start, stop, block, row)
            if row == len(block):
                yield block
                row, lines_before = 0, lines_before + row
            elif start < stop:
                end = buffer.index(b"\n", start)
                if buffer[start:end].removesuffix(b"\r"):
                    raise refuse(start, end)
                start, lines_before = end + 1, lines_before + 1
    if row:
        yield block.head(row)


def _whole_lines(stream: Any, buffer: bytearray) -> Iterator[int]:
    """Refill the buffer, and tell each time where its last whole line ends."""
    kept = 0
    while kept < MAX_LINE_BYTES:
        count = stream.readinto(memoryview(buffer)[kept : kept + CHUNK_BYTES])
        if not count:
            break
        size = kept + count
        stop = buffer.rfind(b"\n", 0, size) + 1
        yield stop
        kept = size - stop
        buffer[:kept] = buffer[stop:size]
    if kept:  # A last line without a newline, or an endless one that the parser will refuse.
        kept = min(kept, MAX_LINE_BYTES)
        buffer[kept] = ord("\n")
        yield kept + 1
