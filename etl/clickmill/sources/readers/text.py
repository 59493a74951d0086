"""Reads rows from a stream of text, in bounded memory."""

import io
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from isal import isal_zlib

from clickmill.backends.steps import Backend, Position, RefusedLine, Rows
from clickmill.backends.text import CHUNK_BYTES
from clickmill.schema import MAX_LINE_BYTES, LineRules, Schema
from clickmill.sources.problems import (
    Problem,
    Rejection,
    as_text,
    cut_line_problem,
    line_problem,
    long_line,
)
from clickmill.sources.text.cells import BLANKS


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
    backend: Backend,
    stream: Any,
    rules: LineRules,
    part_rows: int,
    position: Position,
    place: Callable[[int], str],
    schema: Schema,
    *,
    skip_bad_rows: bool = False,
) -> Generator[Rows | Rejection, None, None]:
    """Reads parts from `position` on, which is kept up to date.

    `place` describes the stream's nth line.
    """

    def is_cut_short(line: bytes) -> bool:
        return cut_line_problem(line, rules, schema) is not None

    items = backend.read_text(stream, schema, rules, part_rows, position, is_cut_short)
    with closing(items):
        for item in items:
            if not isinstance(item, RefusedLine):
                yield item
            elif len(item.text) >= MAX_LINE_BYTES:
                raise long_line(place(position.lines), schema)
            elif problem := _problem_of(item, rules, schema):
                if not skip_bad_rows:
                    raise problem.at(place(position.lines))
                position.rejected += 1
                yield Rejection(position.lines, problem.column, problem.reason, as_text(item.text))


def _problem_of(line: RefusedLine, rules: LineRules, schema: Schema) -> Problem | None:
    """Returns None for a spreadsheet's empty row."""
    if not line.text.strip(BLANKS + rules.separator):
        return None
    problem = line_problem(line.text, rules, schema)
    if line.is_unfinished and not problem:
        problem = cut_line_problem(line.text, rules, schema)
    assert problem, "the kernel refused a line that the rules allow"
    return problem
