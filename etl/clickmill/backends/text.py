"""Feeds a stream of text to a backend's parser, in bounded memory."""

import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from clickmill.arrays import Array
from clickmill.backends.steps import Position, RefusedLine, Rows
from clickmill.schema import MAX_LINE_BYTES

TEXT_PADDING = 64
"""A parser may read this many bytes past the end of the text."""
CHUNK_BYTES = 1 << 19
"""Text is read in multiples of this. One is small enough to be in the cache when it is parsed."""
SEARCH_BYTES = 1 << 12

_LINE = re.compile(rb"[^\n]*")


class LineParser(Protocol):
    """Fills one block of rows again and again, from the text in its buffer."""

    buffer: Array

    def load(self, start: int, stop: int) -> None:
        """Announces that `buffer[start:stop]` holds new, whole lines."""

    def parse(self, start: int, stop: int, row: int) -> tuple[int, int, int, int]:
        """Fills the block from `row` on, with the loaded lines from byte `start` on.

        Returns the next byte, the next row, the lines passed and the rows padded. It stops early
        at a full block, or at a line that is neither a row nor blank.
        """

    def rows(self, count: int) -> Rows:
        """Returns the first rows of the block."""


def read_text(
    stream: Any,
    parser: LineParser,
    part_rows: int,
    position: Position,
    is_cut_short: Callable[[bytes], bool],
) -> Generator[Rows | RefusedLine, None, None]:
    """Carries out `Backend.read_text`. The parser's block has `part_rows` rows."""
    row, buffer = 0, parser.buffer
    for start, stop, is_unfinished in _whole_lines(stream, buffer, position.offset):
        is_refused = is_unfinished and is_cut_short(buffer[: stop - 1].tobytes())
        if start < stop and not is_refused:
            parser.load(start, stop)
        while start < stop:
            if not is_refused:
                position.parsed -= row
                after, row, lines, padded = parser.parse(start, stop, row)
                position.parsed += row
                position.offset += after - start
                position.lines += lines
                position.padded += padded
                start = after
            if row == part_rows:
                yield parser.rows(row)
                row = 0
            elif start < stop:
                line = next(_LINE.finditer(buffer.data, start))[0]
                start += len(line) + 1
                position.offset += len(line) + 1
                position.lines += 1
                yield RefusedLine(line, is_unfinished)
    if row:
        yield parser.rows(row)


def _whole_lines(stream: Any, buffer: Array, skip: int) -> Iterator[tuple[int, int, bool]]:
    """Fills the buffer again and again, and tells each time where the whole lines start and stop.

    A last line without a newline, or an endless one, is given one and marked as unfinished.
    """
    kept = buffer[:0]
    while True:
        buffer[: len(kept)] = kept
        size = _fill(stream, buffer, len(kept))
        if size == len(kept):
            if size:
                buffer[size] = ord("\n")
                yield 0, size + 1, True
            return
        start = min(skip, size)
        stop, skip = _after_last_line(buffer, start, size), skip - start
        kept = buffer[stop:size][:MAX_LINE_BYTES]
        yield start, stop, False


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
