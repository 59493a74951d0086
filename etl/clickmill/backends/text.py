"""This module feeds a stream of text to either backend's parser, in bounded memory."""

import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from clickmill.arrays import Array
from clickmill.backends.steps import Position, RejectedLine, Rows
from clickmill.schema import MAX_LINE_BYTES

TEXT_PADDING = 64
"""A parser may read this many bytes past the end of the text."""
CHUNK_BYTES = 1 << 19
"""Text is read in multiples of this size. One chunk is still in the CPU cache when it is parsed."""
SEARCH_BYTES = 1 << 12
"""The search for a buffer's last newline goes backwards in steps of this size."""

_LINE = re.compile(rb"[^\n]*")


@dataclass(frozen=True)
class RecordRules:
    """What it takes to find the records in a text file of a user's log."""

    separator: bytes
    quote: bytes
    """The quote character, or no bytes if cells are never quoted."""
    comment: bytes = b""
    """A record that starts with these bytes is not a row, unless there are none."""
    header: bytes = b""
    """Nor is a record with exactly these bytes, as where files were concatenated."""

    @property
    def skips_spaces(self) -> bool:
        """Returns whether a quote opens a cell after spaces too, as it does in `1, "a"`."""
        return self.separator in (b",", b";", b"|")


class Records(NamedTuple):
    """Consecutive records of a text. A record is one line, unless a quoted cell has line breaks."""

    ends: Array
    """The offset after each record's line break."""
    lines: Array
    """The number of lines up to the end of each record."""
    is_row: Array
    """Whether each record is a row, and not empty, a comment or a header."""
    has_quotes: bool
    """Whether a cell may be quoted. If this is false, none is."""
    has_spaced_quotes: bool
    """Whether spaces may come before the quote that opens a cell."""


class LineParser(Protocol):
    """A parser that owns a buffer of text and a block of rows, and reuses both."""

    buffer: Array
    """The bytes in host memory that the stream is read into."""

    def load(self, start: int, stop: int) -> None:
        """Tells the parser that `buffer[start:stop]` holds new, whole lines."""

    def parse(self, start: int, stop: int, row: int) -> tuple[int, int, int, int]:
        """Fills the block from `row` on, with the loaded lines from byte `start` on.

        It stops early when the block is full, or before a line that is neither a row nor blank.
        It returns the offset of the next byte, the index of the next row, the number of lines
        that it consumed, and the number of rows that it padded.
        """

    def rows(self, count: int) -> Rows:
        """Returns the first `count` rows of the block."""


def read_text(
    stream: Any,
    parser: LineParser,
    part_rows: int,
    position: Position,
    is_cut_short: Callable[[bytes], bool],
) -> Generator[Rows | RejectedLine, None, None]:
    """Implements `Backend.read_text` with a parser whose block has `part_rows` rows."""
    buffer = parser.buffer
    row = 0
    for start, stop, is_unfinished in _whole_lines(stream, buffer, position.offset):
        is_truncated = is_unfinished and is_cut_short(buffer[: stop - 1].tobytes())
        if start < stop and not is_truncated:
            parser.load(start, stop)
        while start < stop:
            if not is_truncated:
                next_start, next_row, line_count, padded_count = parser.parse(start, stop, row)
                position.parsed += next_row - row
                position.offset += next_start - start
                position.lines += line_count
                position.padded += padded_count
                start = next_start
                row = next_row
            if row == part_rows:
                yield parser.rows(row)
                row = 0
            elif start < stop:  # The block has room, so the line at `start` is a bad one.
                line = next(_LINE.finditer(buffer.data, start))[0]
                start += len(line) + 1
                position.offset += len(line) + 1
                position.lines += 1
                yield RejectedLine(line, is_unfinished)
    if row:
        yield parser.rows(row)


def _whole_lines(stream: Any, buffer: Array, skip_bytes: int) -> Iterator[tuple[int, int, bool]]:
    """Refills the buffer until the stream ends, and yields (start, stop, is_unfinished) each time.

    `buffer[start:stop]` holds whole lines. If the last line has no newline, or a line is so long
    that reading gives up, that line gets a newline and is yielded alone, as unfinished.
    """
    partial_line = buffer[:0]
    while True:
        buffer[: len(partial_line)] = partial_line
        size = _fill(stream, buffer, len(partial_line))
        if size == len(partial_line):  # Nothing more was read.
            if size:
                buffer[size] = ord("\n")
                yield 0, size + 1, True
            return
        start = min(skip_bytes, size)
        skip_bytes -= start
        stop = _after_last_newline(buffer, start, size)
        partial_line = buffer[stop:size][:MAX_LINE_BYTES]
        yield start, stop, False


def _fill(stream: Any, buffer: Array, partial_bytes: int) -> int:
    """Reads into the buffer after the partial line at its start, and returns the bytes it holds.

    It reads nothing if that line is already too long.
    """
    if partial_bytes >= MAX_LINE_BYTES:
        return partial_bytes
    size = partial_bytes
    capacity = len(buffer) - TEXT_PADDING
    while free_chunks := (capacity - size) // CHUNK_BYTES:
        bytes_read = stream.readinto(buffer[size : size + free_chunks * CHUNK_BYTES].data)
        if not bytes_read:
            break
        size += bytes_read
    return size


def _after_last_newline(buffer: Array, start: int, stop: int) -> int:
    """Returns the offset after the last newline in `buffer[start:stop]`, or else `start`."""
    for window_stop in range(stop, start, -SEARCH_BYTES):
        window_start = max(start, window_stop - SEARCH_BYTES)
        index = buffer[window_start:window_stop].tobytes().rfind(b"\n")
        if index >= 0:
            return window_start + index + 1
    return start
