"""Cuts a day into stretches: the pieces of its files that can be read independently.

A stretch is a byte range of text, some Parquet row groups, or a whole gzip file. Reading it gives
one block for each of its parts.
"""

import os
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from clickmill.backends import backend
from clickmill.errors import DataError
from clickmill.schema import Block
from clickmill.sources import parquet, text
from clickmill.sources.days import Day
from clickmill.sources.read_ahead import ReadAhead
from clickmill.storage.files import Stamp, stamp_of, times_of

Form = Literal["text", "gzip", "parquet"]

HEAD_BYTES = 1 << 20
SHORT_ROW_BYTES = 230
"""Real rows average 243 to 254 bytes, so a range of this many bytes a row fits one part."""
SHORTEST_ROW_BYTES = 39

_SIGNATURES: dict[bytes, Form] = {b"\x1f\x8b": "gzip", b"PAR1": "parquet"}


@dataclass(frozen=True)
class Stretch:
    path: Path
    form: Form
    labelled: bool
    start: int
    stop: int
    """Bytes, or for Parquet row groups."""
    expected_rows: int
    part_rows: int
    file_size: int
    file_times: tuple[int, int]


def cut_day(day: Day, part_rows: int) -> list[Stretch]:
    stretches = [stretch for path in day.files for stretch in _cut_file(path, part_rows)]
    with_rows = [stretch for stretch in stretches if stretch.expected_rows]
    if not with_rows:
        for stretch in stretches:  # A gzip file that is cut before its first row says so.
            for _ in StretchReader(stretch).blocks():
                pass
        raise no_rows(day)
    for stretch in with_rows:
        if stretch.labelled != with_rows[0].labelled:
            raise DataError(
                f"Of {with_rows[0].path} and {stretch.path}, only one has labels.\n"
                "Move the parts without labels to a folder of their own."
            )
    return stretches


def no_rows(day: Day) -> DataError:
    return DataError(f"{day.location} is empty: it holds no rows.\nRemove it, or get it again.")


def _cut_file(path: Path, part_rows: int) -> list[Stretch]:
    with path.open("rb") as file:
        status, head = os.fstat(file.fileno()), file.read(HEAD_BYTES)
        size, sampled = status.st_size, len(head)
        form: Form = next(
            (form for magic, form in _SIGNATURES.items() if head.startswith(magic)), "text"
        )
        if form == "gzip":
            head, sampled = text.inflate_head(head, path)
    if form == "parquet":
        labelled, group_rows = parquet.describe_parquet(path)
        spans = _join_groups(group_rows, part_rows)
    else:
        labelled = text.has_labels(head[: HEAD_BYTES // 16])
        rows = max(head.count(b"\n") * size // max(1, sampled), bool(head))
        count = 1 if form == "gzip" else max(1, -(-size // (part_rows * SHORT_ROW_BYTES)))
        cuts = [size * index // count for index in range(count + 1)]
        spans = [(start, stop, -(-rows // count)) for start, stop in pairwise(cuts)]
    return [
        Stretch(path, form, labelled, *span, part_rows, size, times_of(status)) for span in spans
    ]


def _join_groups(group_rows: list[int], part_rows: int) -> list[tuple[int, int, int]]:
    spans = [(0, 0, 0)]
    for group, rows in enumerate(group_rows):
        start, _, so_far = spans[-1]
        if so_far and so_far + rows > part_rows:
            spans.append((group, group + 1, rows))
        else:
            spans[-1] = (start, group + 1, so_far + rows)
    return spans


class StretchReader:
    """Reads a stretch once. A block is valid until the next one is taken."""

    def __init__(self, stretch: Stretch, *, spare_core: bool = False) -> None:
        self._stretch, self._spare_core = stretch, spare_core
        self.stamp = Stamp(0, 0)
        """At the end, the stamp of this stretch's share of the file. The shares tile the file."""
        self.done = 0.0
        """The share read so far."""

    def blocks(self) -> Generator[Block, None, None]:
        stretch = self._stretch
        yield from self._parquet_blocks() if stretch.form == "parquet" else self._text_blocks()
        status = stretch.path.stat()
        if (status.st_size, status.st_mtime_ns) != (stretch.file_size, stretch.file_times[0]):
            raise DataError(
                f"{stretch.path} changed while it was being read.\n"
                "Wait until it is complete, then run the command again."
            )

    def _parquet_blocks(self) -> Generator[Block, None, None]:
        stretch = self._stretch
        if stretch.start == 0:
            self.stamp = stamp_of(stretch.path)
        if stretch.expected_rows:
            groups = range(stretch.start, stretch.stop)
            for block in parquet.read_row_groups(stretch.path, groups, stretch.part_rows):
                self.done += len(block) / stretch.expected_rows
                yield block

    def _text_blocks(self) -> Generator[Block, None, None]:
        stretch, path = self._stretch, self._stretch.path
        start, stop, rows = stretch.start, stretch.stop, stretch.part_rows
        if stretch.form == "text":
            with path.open("rb") as lines:
                start, stop = text.line_start(lines, start), text.line_start(lines, stop)
            rows = min(rows, (stop - start) // SHORTEST_ROW_BYTES + 1)

        def place(line: int) -> str:
            return f"{path}, line {text.count_lines(path, start) + line:,}"

        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb", buffering=0))
            file.seek(start)
            source = text.ChecksumReader(file, stop - start)
            stream: Any = source
            if stretch.form == "gzip":
                stream = stack.enter_context(text.inflated(source, path))
                if self._spare_core:
                    stream = stack.enter_context(ReadAhead(stream, rows * SHORT_ROW_BYTES // 3))
            empty = backend().scratch_block(rows, labelled=stretch.labelled)
            for block in text.parse_text(stream, empty, place):
                self.done = source.bytes_read / (stop - start)
                yield block
        self.stamp = Stamp(source.bytes_read, source.checksum)
