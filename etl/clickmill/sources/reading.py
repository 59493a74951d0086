"""Reads a stretch: its blocks, the rows that it rejects, and its checksums."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zlib import crc32

from clickmill.backends import host
from clickmill.backends.steps import Backend, Position, Rows
from clickmill.errors import DataError
from clickmill.sources import compression
from clickmill.sources.input_splits import InputSplit
from clickmill.sources.parquet.partition_columns import with_constants
from clickmill.sources.problems import Rejection
from clickmill.sources.readers import parquet, text
from clickmill.sources.readers.text import ChecksumReader
from clickmill.sources.text.dialects import Utf8Reader
from clickmill.sources.text.read_ahead import ReadAhead
from clickmill.storage import documents
from clickmill.storage.files import (
    NO_CHECKSUM,
    FileFingerprint,
    concat_fingerprints,
    fingerprint_file,
    stat_times,
)

SHORTEST_LINE_BYTES = 2
READ_AHEAD_CELL_BYTES = 4
"""About this many bytes are inflated in the time that it takes to count one cell."""
DAMAGE_SEARCH_BYTES = 1 << 28
"""How far past a bad line a packed stream is read, to learn if the packing is to blame."""

Items = Generator[Rows | Rejection, None, None]


@dataclass(frozen=True)
class ReadSettings:
    bad_rows: str = "stop"
    pad_short_rows: bool = False


class SplitReader:
    """Reads a stretch once. A part's rows are valid until the next item is taken."""

    def __init__(
        self,
        split: InputSplit,
        settings: ReadSettings,
        *,
        backend: Backend | None = None,
        start: Position | None = None,
        spare_core: bool = False,
    ) -> None:
        """`start` is a position that an earlier reader of this text had after a block.

        The rows are handles of `backend`. Without one, they are the host's blocks.
        """
        self._backend = backend or host()
        self._split, self._settings, self._spare_core = split, settings, spare_core
        self._skip_bad_rows = settings.bad_rows == "skip"
        dialect = split.text.dialect if split.text and split.start == 0 else None
        top = Position(dialect.head_bytes, dialect.head_lines) if dialect else Position()
        self.position = start or top
        self.stored = self.content = FileFingerprint(0, 0)
        """At the end: of this stretch's share of the file, as it is stored and unpacked."""

    @property
    def done(self) -> float:
        """About what share has been read."""
        return min(1, self.position.lines / max(1, self._split.expected_rows))

    def read(self) -> Items:
        split, path = self._split, self._split.file.path
        with closing(self._text_items() if split.text else self._parquet_items()) as items:
            for item in items:
                is_whole = isinstance(item, Rejection) or not split.constants
                yield item if is_whole else with_constants(item, split.constants)
        if split.constants and split.start == 0:  # In another partition, these are other rows.
            values = documents.encode(split.constants)
            self.content = concat_fingerprints(
                FileFingerprint(len(values), crc32(values)), self.content
            )
        status = path.stat() if isinstance(path, Path) else path.refreshed().stat()
        if (status.st_size, stat_times(status)[0]) != (split.file_size, split.file_times[0]):
            raise DataError(
                f"{path} changed while it was being read.\n"
                "Wait until it is complete, then run the command again."
            )

    def _parquet_items(self) -> Items:
        split, path = self._split, self._split.file.path
        is_tagged = not isinstance(path, Path) and split.file_times[0] == split.file_times[1]
        if split.start == 0 and not is_tagged:
            self.stored = self.content = fingerprint_file(path)
        elif split.start == 0:  # A checksum would cost a second transfer.
            self.stored = FileFingerprint(split.file_size, NO_CHECKSUM)
            self.content = FileFingerprint(split.file_size, split.file_times[0])
        if split.expected_rows:
            groups = range(split.start, split.stop)
            yield from parquet.read_row_groups(
                self._backend,
                path,
                split.names,
                groups,
                split.part_rows,
                self.position,
                split.schema,
                skip_bad_rows=self._skip_bad_rows,
                fractional=split.fractional,
            )

    def _text_items(self) -> Items:
        split, file, form = self._split, self._split.file, self._split.text
        assert form
        start, rows = 0, split.part_rows
        with ExitStack() as stack:
            source = stack.enter_context(file.opened())
            if split.is_sequential:
                stored = ChecksumReader(source)
            else:
                start, stop = (text.line_start(source, at) for at in (split.start, split.stop))
                source.seek(start)
                stored = ChecksumReader(source, stop - start)
                rows = min(rows, (stop - start) // SHORTEST_LINE_BYTES + 1)
            content = stored
            if form.codecs:
                inflated = stack.enter_context(
                    compression.open_decompressed(stored, form.codecs, file)
                )
                content = ChecksumReader(inflated)
            try:
                yield from self._parsed(content, rows, start)
            except DataError:
                compression.drain(content, DAMAGE_SEARCH_BYTES if form.codecs or file.member else 0)
                raise
            compression.drain(content)
        self.content = FileFingerprint(content.bytes_read, content.checksum)
        self.stored = FileFingerprint(stored.bytes_read, stored.checksum)
        if file.member:
            self.stored = FileFingerprint(split.file_size, NO_CHECKSUM)

    def _parsed(self, stream: Any, rows: int, start: int) -> Items:
        split, file, form = self._split, self._split.file, self._split.text
        if not form or not form.dialect:
            return

        def place(line: int) -> str:
            with file.path.open("rb") as lines:
                return f"{file}, line {text.count_lines(lines, start) + line:,}"

        rules = replace(form.dialect.rules, pad_short_rows=self._settings.pad_short_rows)
        with ExitStack() as stack:
            if form.dialect.encoding:
                stream = Utf8Reader(stream, form.dialect.encoding)
            if self._spare_core and split.is_sequential:
                ahead_bytes = rows * split.schema.row_bytes(READ_AHEAD_CELL_BYTES)
                stream = stack.enter_context(ReadAhead(stream, ahead_bytes))
            yield from text.parse_text(
                self._backend,
                stream,
                rules,
                rows,
                self.position,
                place,
                split.schema,
                skip_bad_rows=self._skip_bad_rows,
            )
