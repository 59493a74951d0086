"""Parses and checks text on the device, by the same rules as the CPU.

Each buffer is checked whole before any of it is stored. For clean text, only the number of lines
comes back. Otherwise each line's status and start do, and a bad line then costs one launch.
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
class _Text:
    """The whole lines of one buffer. Line numbers count from its first line."""

    content: DeviceArray
    offset: int
    """The index in the host's buffer of the first byte of `content`."""
    starts: DeviceArray
    """The first byte of each line, and then the end of the text."""
    row_starts: DeviceArray
    """The first byte of each of `row_lines`."""
    row_lines: Sequence[int]
    short_lines: Sequence[int] = ()
    bad_lines: Sequence[int] = ()
    host_starts: Array | None = None
    """A copy of `starts`, if any line is not a whole row."""
    line: int = 0
    stopped_at: int = 0
    """`line` is the next line to parse, and it starts at this index of the host's buffer."""


class DeviceLineParser:
    """The GPU's `LineParser`."""

    def __init__(self, device: Device, schema: Schema, rules: LineRules, part_rows: int) -> None:
        self._device, self.buffer = device, device.stream.text_buffer
        self._rows = DeviceRows.empty(device, schema, part_rows, labelled=rules.labelled)
        # These are the fields of `LineRules` in text.cu.
        options = ord(rules.separator), rules.short_hashes, rules.pad_short_rows
        fields = [*options, len(schema.dense), len(rules.roles), *rules.roles]
        self._rules = device.upload(np.array(fields, np.int64))
        self._text: _Text | None = None

    def load(self, start: int, stop: int) -> None:
        device, xp, size = self._device, self._device.xp, stop - start
        self._text = None  # The last buffer's arrays are freed first.
        spans = -(-size // SPAN_BYTES)
        content, totals = xp.empty(spans * SPAN_BYTES, np.uint8), xp.empty(spans, np.int32)
        device.copy_from_pinned(self.buffer[start : start + len(content)], content)
        device.launch(prepare_source(), "count_newlines", spans, content, size, totals)
        totals = xp.cumsum(totals, dtype=np.int32)
        lines = int(device.download(totals[-1:])[0])
        starts, statuses = xp.empty(lines + 1, np.uint32), xp.empty(lines, np.uint8)
        irregular = xp.zeros(1, np.uint32)
        device.launch(prepare_source(), "place_lines", spans, content, size, totals, starts)
        checking = content, starts, lines, self._rules, statuses, irregular
        device.launch(prepare_source(), "check_lines", lines, *checking)
        text = self._text = _Text(content, start, starts, starts, range(lines), stopped_at=start)
        if device.download(irregular)[0]:
            found = device.download(statuses)
            text.row_lines = np.flatnonzero(found <= source.SHORT_LINE).data
            text.short_lines = np.flatnonzero(found == source.SHORT_LINE).data
            text.bad_lines = np.flatnonzero(found == source.BAD_LINE).data
            text.host_starts = device.download(starts)
            text.row_starts = device.upload(text.host_starts[:-1][found <= source.SHORT_LINE])

    def parse(self, start: int, stop: int, row: int) -> tuple[int, int, int, int]:
        assert self._text
        text, lines = self._text, len(self._text.starts) - 1
        first_line = text.line
        if start > text.stopped_at:  # The caller has passed over a bad line.
            first_line += 1
        next_bad = bisect_left(text.bad_lines, first_line)
        end_line = text.bad_lines[next_bad] if next_bad < len(text.bad_lines) else lines
        first, last = (bisect_left(text.row_lines, line) for line in (first_line, end_line))
        if last - first >= len(self._rows) - row:
            last = first + len(self._rows) - row
            end_line = text.row_lines[last - 1] + 1
        if first < last:
            self._store(text.content, text.row_starts[first:last], row)
        if end_line < lines:
            stop = text.offset + self._start_of(text, end_line)
        text.line, text.stopped_at = end_line, stop
        padded = bisect_left(text.short_lines, end_line) - bisect_left(text.short_lines, first_line)
        return stop, row + last - first, end_line - first_line, padded

    def rows(self, count: int) -> DeviceRows:
        return self._rows.between(0, count)

    def _start_of(self, text: _Text, line: int) -> int:
        if text.host_starts is None:
            return int(self._device.download(text.starts[line : line + 1])[0])
        return int(text.host_starts[line])

    def _store(self, content: DeviceArray, starts: DeviceArray, row: int) -> None:
        rows, lines = self._rows, len(starts)
        text = content, starts, lines, self._rules
        block = row, rows.stride, rows.labels, rows.keys, rows.missing
        self._device.launch(prepare_source(), "store_rows", lines, *text, *block)
