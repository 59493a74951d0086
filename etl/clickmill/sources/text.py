"""Reads rows from a stream of text, in bounded memory."""

import io
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import isal_zlib

from clickmill.backends import TEXT_PADDING, backend
from clickmill.schema import Block, LineRules
from clickmill.sources.cells import BLANKS
from clickmill.sources.problems import (
    MAX_LINE_BYTES,
    Rejection,
    as_text,
    cut_line_problem,
    line_problem,
    long_line,
)

CHUNK_BYTES = 1 << 19
"""Small enough to be still in the cache when it is parsed."""


@dataclass
class Position:
    """How far a stretch has been read. Reading can go on from any such position."""

    offset: int = 0
    """Bytes of text."""
    lines: int = 0
    rejected: int = 0
    padded: int = 0


class ChecksumReader(io.RawIOBase):
    """Reads up to `size` bytes of a stream, and keeps their CRC-32."""

    def __init__(self, stream: Any, size: int = 1 << 62) -> None:
        self._stream, self._size = stream, size
        self.bytes_read = self.checksum = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._size - self.bytes_read]
        count: int = self._stream.readinto(view)
        self.bytes_read += count
        self.checksum = isal_zlib.crc32(view[:count], self.checksum)
        return count


def line_start(file: Any, offset: int) -> int:
    """Where the first line at or after `offset` starts. Neighbouring ranges agree on it."""
    if offset == 0:
        return 0
    file.seek(offset - 1)
    return offset - 1 + len(file.readline(MAX_LINE_BYTES + 1))


def count_lines(file: Any, stop: int) -> int:
    file.seek(0)
    starts = range(0, stop, CHUNK_BYTES)
    return sum(file.read(min(CHUNK_BYTES, stop - start)).count(b"\n") for start in starts)


def parse_text(
    stream: Any,
    rules: LineRules,
    block: Block,
    position: Position,
    place: Callable[[int], str],
    *,
    skip_bad_rows: bool = False,
) -> Generator[Block | Rejection, None, None]:
    """Fill `block` again and again, from `position` on, which is kept up to date.

    `place` describes the stream's nth line.
    """
    buffer = bytearray(MAX_LINE_BYTES + CHUNK_BYTES + TEXT_PADDING)
    text, row = np.frombuffer(buffer, np.uint8), 0
    for start, stop, is_unfinished in _whole_lines(stream, buffer, position.offset):
        cut = cut_line_problem(bytes(buffer[start : stop - 1]), rules) if is_unfinished else None
        while start < stop:
            if not cut:
                after, row, lines, padded = backend().parse_lines(
                    text, start, stop, rules, block, row
                )
                position.offset += after - start
                position.lines += lines
                position.padded += padded
                start = after
            if row == len(block):
                yield block
                row = 0
            elif start < stop:
                line = bytes(buffer[start : buffer.index(b"\n", start)])
                start += len(line) + 1
                position.offset += len(line) + 1
                position.lines += 1
                if len(line) >= MAX_LINE_BYTES:
                    raise long_line(place(position.lines))
                if not line.strip(BLANKS + rules.separator):  # A spreadsheet's empty row.
                    continue
                problem = line_problem(line, rules) or cut
                assert problem, "the kernel refused a line that the rules allow"
                if not skip_bad_rows:
                    raise problem.at(place(position.lines))
                position.rejected += 1
                yield Rejection(position.lines, problem.column, problem.reason, as_text(line))
    if row:
        yield block.head(row)


def _whole_lines(stream: Any, buffer: bytearray, skip: int) -> Iterator[tuple[int, int, bool]]:
    """Refill the buffer, and tell each time where its whole lines are.

    A last line without a newline, or an endless one, is given one and marked as unfinished.
    """
    kept = 0
    while kept < MAX_LINE_BYTES:
        size = kept + stream.readinto(memoryview(buffer)[kept : kept + CHUNK_BYTES])
        if size == kept:
            break
        start = min(skip, size)
        stop, skip = buffer.rfind(b"\n", start, size) + 1 or start, skip - start
        yield start, stop, False
        kept = size - stop
        buffer[:kept] = buffer[stop:size]
    if kept:
        kept = min(kept, MAX_LINE_BYTES)
        buffer[kept] = ord("\n")
        yield 0, kept + 1, True
