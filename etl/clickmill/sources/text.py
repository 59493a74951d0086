"""Reads rows from a stream of text, in bounded memory."""

import io
import itertools
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from isal import isal_zlib

from clickmill.backends import CHUNK_BYTES, TEXT_PADDING, backend
from clickmill.schema import MAX_LINE_BYTES, Array, Block, LineRules
from clickmill.sources.cells import BLANKS
from clickmill.sources.problems import (
    Problem,
    Rejection,
    as_text,
    cut_line_problem,
    line_problem,
    long_line,
)
from clickmill.sources.read_ahead import one_ahead

SEARCH_BYTES = 1 << 12
_LINE = re.compile(rb"[^\n]*")

Chunks = Generator[tuple[Array, int, int, bool], None, None]
"""A buffer, where its whole lines start and stop, and whether the last one is unfinished."""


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
    row = 0
    with closing(_chunks(stream, position.offset)) as chunks:
        for buffer, start, stop, is_unfinished in chunks:
            cut = cut_line_problem(buffer[: stop - 1].tobytes(), rules) if is_unfinished else None
            text = backend().load_text(buffer, start, stop) if start < stop else None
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
                    line = next(_LINE.finditer(buffer.data, start))[0]
                    start += len(line) + 1
                    yield from _set_aside(line, rules, cut, position, place, skip_bad_rows)
    if row:
        yield block.head(row)


def _set_aside(
    line: bytes,
    rules: LineRules,
    cut: Problem | None,
    position: Position,
    place: Callable[[int], str],
    skip_bad_rows: bool,
) -> Iterator[Rejection]:
    """Pass a line that no kernel took, or raise its error."""
    position.offset += len(line) + 1
    position.lines += 1
    if len(line) >= MAX_LINE_BYTES:
        raise long_line(place(position.lines))
    if not line.strip(BLANKS + rules.separator):  # A spreadsheet's empty row.
        return
    problem = line_problem(line, rules) or cut
    assert problem, "the kernel refused a line that the rules allow"
    if not skip_bad_rows:
        raise problem.at(place(position.lines))
    position.rejected += 1
    yield Rejection(position.lines, problem.column, problem.reason, as_text(line))


def _chunks(stream: Any, skip: int) -> Chunks:
    buffers = backend().text_buffers()
    chunks = _whole_lines(stream, buffers, skip)
    return one_ahead(chunks) if len(buffers) > 1 else chunks


def _whole_lines(stream: Any, buffers: Sequence[Array], skip: int) -> Chunks:
    """Fill the buffers in turn, and tell each time where the whole lines are.

    A last line without a newline, or an endless one, is given one and marked as unfinished.
    """
    kept = buffers[0][:0]
    for buffer in itertools.cycle(buffers):
        buffer[: len(kept)] = kept
        size = _fill(stream, buffer, len(kept))
        if size == len(kept):
            if size:
                buffer[size] = ord("\n")
                yield buffer, 0, size + 1, True
            return
        start = min(skip, size)
        stop, skip = _after_last_line(buffer, start, size), skip - start
        kept = buffer[stop:size][:MAX_LINE_BYTES]
        yield buffer, start, stop, False


def _fill(stream: Any, buffer: Array, kept: int) -> int:
    """Returns the bytes in the buffer. Nothing is read after a line that is too long already."""
    size, end = kept, len(buffer) - TEXT_PADDING
    while kept < MAX_LINE_BYTES and (room := (end - size) // CHUNK_BYTES * CHUNK_BYTES):
        if not (count := stream.readinto(buffer[size : size + room].data)):
            break
        size += count
    return size


def _after_last_line(buffer: Array, start: int, stop: int) -> int:
    for end in range(stop, start, -SEARCH_BYTES):
        first = max(start, end - SEARCH_BYTES)
        if length := buffer[first:end].tobytes().rfind(b"\n") + 1:
            return first + length
    return start
