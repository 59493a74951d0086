"""Cuts a text file into input splits and parts at the ends of records, in bounded memory."""

import codecs
import io
import math
import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.steps import Position
from clickmill.backends.text import CHUNK_BYTES, TEXT_PADDING, RecordRules, Records
from clickmill.errors import DataError
from clickmill.sources import compression
from clickmill.sources.file_format import Head, RawFile
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.formats.base import MIN_PART_BYTES, LogFile, RawBatch, part_bytes
from clickmill.sources.readers.base import InputSplit, ReadState, Span
from clickmill.sources.readers.streams import ChecksumStream, open_content
from clickmill.sources.readers.text import locate_line

MAX_RECORD_BYTES = 1 << 24
"""A longer record is refused. Most likely one of its quotes is never closed."""
SPLIT_FILL = 0.95
"""An input split aims at this fraction of a part, so that it seldom spills into a second one."""
SEARCH_BYTES = 1 << 25
"""A thread searches this much of a file for a quote at a time."""
MAX_SEARCH_THREADS = 8
UTF8 = "utf-8"


@dataclass(frozen=True)
class TextChunk:
    """Some whole records. The bytes are valid until the next chunk is read."""

    data: Array
    records: Records
    lines_before: int
    """The number of lines of the input split that come before the chunk."""

    @property
    def starts(self) -> Array:
        """Returns the offset at which each record starts."""
        return np.append(np.int32(0), self.records.ends[:-1])


@dataclass(frozen=True, kw_only=True)
class TextFile(LogFile):
    """A text file of records. Its input splits are ranges of bytes that hold whole records."""

    rules: RecordRules
    encoding: str = UTF8
    head_bytes: int = 0
    """The size of the byte-order mark, titles and header, once they are converted to UTF-8."""
    head_lines: int = 0

    def spans(self, file_size: int, part_rows: int) -> list[Span]:
        if self.is_sequential or not self.expected_rows:
            return super().spans(file_size, part_rows)
        body_bytes = file_size - self.head_bytes
        span_bytes = min(part_bytes(part_rows), part_rows * body_bytes / self.expected_rows)
        span_count = math.ceil(body_bytes / (SPLIT_FILL * span_bytes))
        cuts = [self.head_bytes]
        quote = self.rules.quote if span_count > 1 and self._has_quote(file_size) else b""
        with self.file.opened() as source:
            for number in range(1, span_count):
                target = self.head_bytes + body_bytes * number // span_count
                if target > cuts[-1]:
                    cuts.append(self._record_start(source, cuts[-1], target, file_size, quote))
        bounds = [0, *(cut for cut in cuts[1:] if cut < file_size), file_size]
        rows_per_span = math.ceil(self.expected_rows / (len(bounds) - 1))
        return [Span(start, stop, rows_per_span) for start, stop in pairwise(bounds)]

    def chunks(self, split: InputSplit, state: ReadState) -> Generator[TextChunk, None, None]:
        """Yields the records of each of the split's parts, unless none of them is a row."""
        position = state.position
        if split.start == 0 and position == Position():  # A resumed task is past the header.
            position.offset = self.head_bytes
            position.lines = self.head_lines
        buffer_bytes = part_bytes(split.part_rows)
        if not self.is_sequential:
            buffer_bytes = min(buffer_bytes, split.stop - split.start + 1)
        with (
            self._opened(split, state) as content,
            host().borrowed_bytes(buffer_bytes + TEXT_PADDING) as buffer,
        ):
            compression.drain(ChecksumStream(content, position.offset))
            try:
                chunks = _read_chunks(content, self.rules, split.part_rows, buffer, position)
                yield from (chunk for chunk in chunks if chunk.records.is_row.any())
            except _EndlessRecordError:
                location = locate_line(self.file, split.start, position.lines + 1)
                raise DataError(
                    f"{location}: a quote is never closed, or the row is longer than "
                    f"{MAX_RECORD_BYTES >> 20} MiB.\nCorrect the row. If quotes are ordinary "
                    'characters in this file, set quote = "" under [file] in the schema.'
                ) from None

    def batch(
        self, split: InputSplit, chunk: TextChunk, table: pa.Table, bad_rows: BadRows
    ) -> RawBatch:
        """Returns the batch of a table that has one row for each of the chunk's rows."""
        records = chunk.records
        record_of_row = np.flatnonzero(records.is_row)

        def line_of(row: int) -> int:
            record = record_of_row[row]
            return chunk.lines_before + 1 + (int(records.lines[record - 1]) if record else 0)

        def text_of(row: int) -> str:
            record = record_of_row[row]
            text = chunk.data[records.ends[record - 1] if record else 0 : records.ends[record]]
            return text.tobytes().decode(errors="replace").rstrip("\r\n")

        locate = partial(locate_line, self.file, split.start)
        return RawBatch(table, bad_rows, line_of, text_of, locate)

    @contextmanager
    def _opened(self, split: InputSplit, state: ReadState) -> Iterator[Any]:
        """Opens the split's content as a stream of UTF-8."""
        with self.file.opened() as source:
            limit = []
            if not self.is_sequential:
                source.seek(split.start)
                limit = [split.stop - split.start]
            with open_content(source, split, state, *limit) as content:
                if self.encoding == UTF8:
                    yield content
                    return
                with _explaining_encoding_errors(self.file, self.encoding):
                    unclosed = pa.PythonFile(ChecksumStream(content), "r")
                    yield pa.transcoding_input_stream(unclosed, self.encoding, UTF8)

    def _has_quote(self, file_size: int) -> bool:
        """Searches all rows on several threads, since no task can start before this is known."""
        if not self.rules.quote:
            return False

        def search(start: int) -> bool:
            with self.file.opened() as source:
                return _contains(
                    source, start, min(start + SEARCH_BYTES, file_size), self.rules.quote
                )

        threads = ThreadPoolExecutor(min(MAX_SEARCH_THREADS, os.cpu_count() or 1))
        try:
            return any(threads.map(search, range(self.head_bytes, file_size, SEARCH_BYTES)))
        finally:
            threads.shutdown(cancel_futures=True)

    def _record_start(
        self, source: Any, start: int, target: int, file_size: int, quote: bytes
    ) -> int:
        """Returns where a record starts at or after `target`, given that one starts at `start`.

        A line break may be inside a quoted cell, which only the text before it can tell. So that
        text is searched for a quote, and if it has one, its records are followed one by one.
        `quote` is empty if the file has none.
        """
        source.seek(target - 1)
        line = source.readline(MAX_RECORD_BYTES)
        line_end = target - 1 + len(line)
        if line.endswith(b"\n") and not _contains(source, start, line_end, quote):
            return line_end
        source.seek(start)
        position = Position(offset=start)
        buffer = np.empty(MIN_PART_BYTES + TEXT_PADDING, np.uint8)
        try:
            for chunk in _read_chunks(source, self.rules, MIN_PART_BYTES, buffer, position):
                if position.offset >= target:
                    ends = position.offset - len(chunk.data) + chunk.records.ends.astype(np.int64)
                    return int(ends[ends.searchsorted(target)])
        except _EndlessRecordError:
            pass  # The task that reads the rest of the file reports this.
        return file_size


@dataclass(frozen=True)
class TextHead:
    """The start of a text file as UTF-8."""

    text: bytes
    encoding: str
    mark_bytes: int
    """The size of the byte-order mark with which `text` starts, or 0."""
    is_whole: bool
    fraction: float
    """The estimated fraction of the file that `text` holds."""

    @classmethod
    def of(cls, file: RawFile, head: Head, encoding: str) -> "TextHead":
        """Converts a file's head. A byte-order mark overrides the given encoding."""
        content = head.content
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif content.startswith(codecs.BOM_UTF8) or not encoding:
            encoding = UTF8
        encoding = codecs.lookup(encoding).name
        fraction = len(content) / max(1, head.size)
        if encoding != UTF8:
            with _explaining_encoding_errors(file, encoding):
                content = codecs.getincrementaldecoder(encoding)().decode(content).encode()
        mark_bytes = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
        return cls(content, encoding, mark_bytes, head.is_whole, fraction)

    def records(self, rules: RecordRules, max_records: int) -> Records:
        """Returns the first records after the byte-order mark. Their offsets include the mark."""
        text = np.frombuffer(self.text + bytes(TEXT_PADDING), np.uint8)[self.mark_bytes :]
        size = len(self.text) - self.mark_bytes
        records = host().find_records(text, size, rules, max_records, is_last=self.is_whole)
        return records._replace(ends=records.ends + self.mark_bytes)

    def expected_rows(self, rules: RecordRules, head_bytes: int) -> int:
        """Estimates the rows after the first `head_bytes`. It is 0 only if there are none."""
        records = self.records(rules, len(self.text))
        row_count = int(np.count_nonzero(records.is_row & (records.ends > head_bytes)))
        has_rest = self.text[max(head_bytes, records.ends.max(initial=0)) :].strip()
        if self.is_whole and not has_rest:
            return row_count
        return max(1, round(row_count / min(1, self.fraction)))


class _EndlessRecordError(Exception):
    """The text has no end of a record where one must be."""


def _read_chunks(
    stream: Any, rules: RecordRules, max_records: int, buffer: Array, position: Position
) -> Iterator[TextChunk]:
    """Yields chunks, and moves `position` past each. A chunk depends only on where it starts."""
    capacity = buffer_bytes = len(buffer) - TEXT_PADDING
    size = 0
    is_at_end = False
    while True:
        while size < capacity and not is_at_end:
            count = stream.readinto(buffer[size : min(capacity, size + CHUNK_BYTES)].data)
            size += count
            is_at_end = not count
        if not size:
            return
        is_last = is_at_end and size < capacity
        records = host().find_records(
            buffer, min(size, capacity), rules, max_records, is_last=is_last
        )
        if not len(records.ends):
            if is_last or capacity >= MAX_RECORD_BYTES:
                raise _EndlessRecordError
            capacity = min(2 * capacity, MAX_RECORD_BYTES)
            if len(buffer) < capacity + TEXT_PADDING:
                buffer = np.resize(buffer, capacity + TEXT_PADDING)
            continue
        used = int(records.ends[-1])
        chunk = TextChunk(buffer[:used], records, position.lines)
        position.offset += used
        position.lines += int(records.lines[-1])
        yield chunk
        buffer[: size - used] = buffer[used:size]
        size -= used
        capacity = buffer_bytes


def _contains(source: io.BufferedIOBase, start: int, stop: int, character: bytes) -> bool:
    """Returns whether this range of the file has the character, which may be empty for none."""
    buffer = bytearray(min(CHUNK_BYTES, stop - start))
    source.seek(start)
    while character and start < stop and (count := source.readinto(buffer)):
        if buffer.find(character, 0, min(count, stop - start)) >= 0:
            return True
        start += count
    return False


@contextmanager
def _explaining_encoding_errors(file: RawFile, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise DataError(
            f"{file} is not text in the encoding {encoding} ({error}).\n"
            "Name its encoding under [file] in the schema, or save it as UTF-8."
        ) from None
