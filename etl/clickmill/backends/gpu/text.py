"""This module parses and validates text on the device, by the same rules as the CPU.

Each buffer is validated whole before any of it is stored. For clean text, only the number of lines
comes back to the host. Otherwise each line's status and start come back too, and each bad line then
costs one more launch.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.gpu import source
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.rows import DeviceRows
from clickmill.backends.gpu.source import SPAN_BYTES, prepare_source
from clickmill.schema import LineRules, Schema


@dataclass
class _LoadedText:
    """The lines of one buffer, on the device. Line numbers count from the buffer's first line."""

    content: DeviceArray
    offset: int
    """The first byte of `content` has this index in the host's buffer."""
    starts: DeviceArray
    """This has the first byte of each line, and then the end of the text."""
    row_starts: DeviceArray
    """This has the first byte of each line in `row_lines`."""
    row_lines: Sequence[int]
    """These lines become rows. Like the next two fields, the numbers are in ascending order."""
    short_lines: Sequence[int] = ()
    bad_lines: Sequence[int] = ()
    host_starts: Array | None = None
    """This is a copy of `starts`, which is made only if some line is short, blank or bad."""
    next_line: int = 0
    next_byte: int = 0
    """`next_line` is the next line to parse, and it starts at this index of the host's buffer."""


class DeviceLineParser:
    """A `LineParser` that fills a block in device memory."""

    def __init__(self, device: Device, schema: Schema, rules: LineRules, part_rows: int) -> None:
        self._device = device
        self.buffer = device.stream.text_buffer
        self._rows = DeviceRows.empty(device, schema, part_rows, labelled=rules.labelled)
        # These are the fields of `LineRules` in text.cu.
        options = ord(rules.separator), rules.short_hashes, rules.pad_short_rows
        fields = [*options, len(schema.dense), len(rules.roles), *rules.roles]
        self._rules = device.upload(np.array(fields, np.int64))
        self._text: _LoadedText | None = None

    def load(self, start: int, stop: int) -> None:
        """Uploads `buffer[start:stop]`, finds its lines, and validates every one of them."""
        device = self._device
        xp = device.xp
        self._text = None  # This frees the previous buffer's arrays before new ones are allocated.

        size = stop - start
        span_count = -(-size // SPAN_BYTES)
        content = xp.empty(span_count * SPAN_BYTES, np.uint8)
        newlines = xp.empty(span_count, np.int32)
        device.copy_from_pinned(self.buffer[start : start + len(content)], content)
        device.launch(prepare_source(), "count_newlines", span_count, content, size, newlines)
        newlines = xp.cumsum(newlines, dtype=np.int32)
        line_count = int(device.download(newlines[-1:])[0])

        starts = xp.empty(line_count + 1, np.uint32)
        statuses = xp.empty(line_count, np.uint8)
        irregular_count = xp.zeros(1, np.uint32)
        device.launch(
            prepare_source(), "find_line_starts", span_count, content, size, newlines, starts
        )
        arguments = content, starts, line_count, self._rules, statuses, irregular_count
        device.launch(prepare_source(), "check_lines", line_count, *arguments)

        text = _LoadedText(content, start, starts, starts, range(line_count), next_byte=start)
        self._text = text
        if device.download(irregular_count)[0]:
            host_statuses = device.download(statuses)
            is_row = host_statuses <= source.SHORT_LINE
            # A memoryview yields Python integers, without the cost of building a list.
            text.row_lines = np.flatnonzero(is_row).data
            text.short_lines = np.flatnonzero(host_statuses == source.SHORT_LINE).data
            text.bad_lines = np.flatnonzero(host_statuses == source.BAD_LINE).data
            text.host_starts = device.download(starts)
            text.row_starts = device.upload(text.host_starts[:-1][is_row])

    def parse(self, start: int, stop: int, row: int) -> tuple[int, int, int, int]:
        assert self._text
        text = self._text
        line_count = len(text.starts) - 1
        first_line = text.next_line
        if start > text.next_byte:  # The caller has skipped a bad line.
            first_line += 1

        # Stop at the next bad line, or earlier if the block fills up.
        next_bad = bisect_left(text.bad_lines, first_line)
        end_line = text.bad_lines[next_bad] if next_bad < len(text.bad_lines) else line_count
        first_row = bisect_left(text.row_lines, first_line)
        end_row = bisect_left(text.row_lines, end_line)
        free_rows = len(self._rows) - row
        if end_row - first_row >= free_rows:
            end_row = first_row + free_rows
            end_line = text.row_lines[end_row - 1] + 1

        if first_row < end_row:
            self._store(text.content, text.row_starts[first_row:end_row], row)
        if end_line < line_count:
            stop = text.offset + self._start_of(text, end_line)
        text.next_line = end_line
        text.next_byte = stop
        padded = bisect_left(text.short_lines, end_line) - bisect_left(text.short_lines, first_line)
        return stop, row + end_row - first_row, end_line - first_line, padded

    def rows(self, count: int) -> DeviceRows:
        return self._rows.between(0, count)

    def _start_of(self, text: _LoadedText, line: int) -> int:
        """Returns the index in `text.content` at which a line starts."""
        if text.host_starts is None:
            return int(self._device.download(text.starts[line : line + 1])[0])
        return int(text.host_starts[line])

    def _store(self, content: DeviceArray, starts: DeviceArray, row: int) -> None:
        """Converts the lines that begin at `starts`, and writes them to the block from `row` on."""
        rows = self._rows
        line_count = len(starts)
        text = content, starts, line_count, self._rules
        block = row, rows.stride, rows.labels, rows.keys, rows.missing
        self._device.launch(prepare_source(), "store_rows", line_count, *text, *block)
