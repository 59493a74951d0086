"""Defines the tasks of an export, which load some rows and write them as segments of files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from isal.isal_zlib import crc32

from clickmill.errors import WorkspaceError
from clickmill.jobs.export import shuffle
from clickmill.jobs.export.encodings import Encoding, RowGroupMetadata
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.row_matrix import Rows, read_rows, take_rows
from clickmill.prepared.splits import Split
from clickmill.schema import Column
from clickmill.storage.files import (
    READ_BYTES,
    FileFingerprint,
    find_intact_files,
    write_at,
    write_file,
)


@dataclass(frozen=True)
class OutputSpan:
    """Rows of one split that go to consecutive output positions."""

    split_index: int
    """The index of the split in SPLIT_NAMES."""
    start: int
    """The output position of the first row."""
    rows: int

    @property
    def stop(self) -> int:
        """The output position after the last row."""
        return self.start + self.rows


SpanReader = Callable[[OutputSpan], Rows]
"""A function that returns the rows of a span, as a row matrix."""


@dataclass(frozen=True)
class FileRows:
    """The rows that one prepared file contributes to some of the splits, with a span for each."""

    path: Path
    columns: Sequence[Column]
    first_row: int
    """The number of the file's first row, counted through all days."""
    split: Split
    spans: Sequence[OutputSpan]

    def load(self) -> SpanReader:
        """Reads the file, and returns a function that selects the rows of one of `spans`."""
        rows = read_rows(self.path, self.columns)
        split_indices = cache(lambda: self.split.assign(self.first_row, len(rows)))

        def read_span(span: OutputSpan) -> Rows:
            if span.rows == len(rows):
                return rows
            return take_rows(rows, np.flatnonzero(split_indices() == span.split_index))

        return read_span

    def write_sorted_run(self, permutation: Permutation, path: Path) -> FileFingerprint:
        """Writes the rows of the only span to a file, sorted by their shuffled positions."""
        [span] = self.spans
        positions = permutation.positions(span.start, span.rows)
        read_span = self.load()
        return shuffle.write_chunk(path, read_span(span), positions)


@dataclass(frozen=True)
class ShuffledRows:
    """The training rows that the shuffle sends to one span of output positions."""

    chunk_paths: Sequence[Path]
    """The files of the external sort that may hold some of those rows."""
    row_words: int
    """The number of 32-bit words in a row."""
    spans: Sequence[OutputSpan]

    def load(self) -> SpanReader:
        """Returns a function that gathers a span's rows from the sorted files."""
        return lambda span: shuffle.gather(self.chunk_paths, span.start, span.stop, self.row_words)


RowSource = FileRows | ShuffledRows
"""The rows that one task loads and writes."""


@dataclass(frozen=True)
class Segment:
    """The bytes of a data file that hold the rows from output position `start` up to `stop`."""

    file_index: int
    encoding: Encoding
    span: OutputSpan
    """The span that those rows are part of."""
    start: int
    stop: int

    @property
    def rows(self) -> int:
        """The number of rows in the segment."""
        return self.stop - self.start


class EncodedSegment(msgspec.Struct, frozen=True):
    """The result of encoding a segment. The task journal stores it under the pinned names."""

    fingerprint: FileFingerprint = msgspec.field(name="stamp")
    column_chunks: RowGroupMetadata = msgspec.field(name="facts")
    """What a Parquet footer says about each column of the segment. It is empty for CSV."""


@dataclass(frozen=True)
class SegmentTarget:
    """The staged file and the byte offset that a segment is written to."""

    path: Path
    offset: int
    expected: FileFingerprint | None
    """The segment's fingerprint, if it has been encoded or written before."""
    spill_path: Path
    """The file in which the encoded segment may be waiting."""
    may_be_on_other_node: bool
    """Whether the task may run on a node whose writes the command's own node cannot flush."""

    def write(self, buffers: Iterable[Any]) -> FileFingerprint:
        """Writes the segment's bytes, and returns their fingerprint."""
        return write_at(self.path, self.offset, buffers, durable=self.may_be_on_other_node)


@dataclass(frozen=True)
class SegmentGroup:
    """The segments that one task writes, for which it loads its source at most once."""

    source: RowSource
    segments: Sequence[Segment]

    @property
    def rows(self) -> int:
        """The number of rows that the source contributes."""
        return sum(span.rows for span in self.source.spans)

    def encode(self, spill_paths: Sequence[Path]) -> list[EncodedSegment]:
        """Encodes each segment into its own spill file, to learn its size."""
        encoder = _SegmentEncoder(self.source)
        results = []
        for segment, path in zip(self.segments, spill_paths, strict=True):
            column_chunks: RowGroupMetadata = []
            fingerprint = write_file(path, encoder.encode(segment, column_chunks))
            results.append(EncodedSegment(fingerprint, column_chunks))
        return results

    def write(self, targets: Sequence[SegmentTarget]) -> list[FileFingerprint]:
        """Writes each segment to its target, deletes its spill file, and returns fingerprints."""
        encoder = _SegmentEncoder(self.source)
        fingerprints = []
        for segment, target in zip(self.segments, targets, strict=True):
            fingerprints.append(_write_segment(segment, target, encoder))
            target.spill_path.unlink(missing_ok=True)
        return fingerprints


def is_written(target: SegmentTarget) -> bool:
    """Returns whether the staged file holds the expected segment at the target's offset."""
    if target.expected is None:
        return False
    buffers = _read_range(target.path, target.offset, target.expected.size)
    return _fingerprint(buffers) == target.expected


class _SegmentEncoder:
    """Encodes the segments of one source, and loads the source only when rows are first needed."""

    def __init__(self, source: RowSource) -> None:
        load = cache(source.load)
        self._read_span = cache(lambda span: load()(span))

    def encode(self, segment: Segment, column_chunks: RowGroupMetadata) -> Iterator[Any]:
        """Returns the segment's bytes, as an iterator of buffers."""
        first = segment.start - segment.span.start
        rows = self._read_span(segment.span)[first : first + segment.rows]
        return segment.encoding.encode(rows, column_chunks)


def _write_segment(
    segment: Segment, target: SegmentTarget, encoder: _SegmentEncoder
) -> FileFingerprint:
    """Copies the segment from its spill file, keeps it if it is intact, or else encodes it."""
    expected = target.expected
    if expected is not None:
        if find_intact_files({target.spill_path: expected}):
            target.write(_read_range(target.spill_path, 0, expected.size))
            return expected
        if is_written(target):
            return expected

    fingerprint = target.write(encoder.encode(segment, []))
    # Where sizes vary, the later offsets and the footer were computed from the expected bytes.
    if segment.encoding.row_bytes is None and expected is not None and fingerprint != expected:
        raise WorkspaceError(
            f"Cannot resume {target.path}: it was begun with other versions of the libraries.\n"
            f"Delete {target.path.parent}, and run the command again."
        )
    return fingerprint


def _read_range(path: Path, offset: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while size and (buffer := file.read(min(size, READ_BYTES))):
            size -= len(buffer)
            yield buffer


def _fingerprint(buffers: Iterable[bytes]) -> FileFingerprint:
    size = checksum = 0
    for buffer in buffers:
        size += len(buffer)
        checksum = crc32(buffer, checksum)
    return FileFingerprint(size, checksum)
