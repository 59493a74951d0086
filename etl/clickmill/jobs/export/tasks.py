"""What the workers of an export do: get some rows, and encode and place their pieces."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from clickmill.arrays import Array
from clickmill.backends.parquet_chunks import ChunkFacts
from clickmill.errors import WorkspaceError
from clickmill.jobs.export import shuffle
from clickmill.jobs.export.encodings import Encoding
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.row_matrix import read_rows, take_rows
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
class InputSplit:
    """Rows that go to consecutive places."""

    split: int
    start: int
    rows: int


@dataclass(frozen=True)
class FileRows:
    """The rows that a prepared file gives to some of the splits."""

    path: Path
    columns: Sequence[Column]
    first_row: int
    split: Split
    spans: Sequence[InputSplit]

    def load(self) -> Callable[[InputSplit], Array]:
        rows = read_rows(self.path, self.columns)
        splits = cache(lambda: self.split.assign(self.first_row, len(rows)))

        def of(span: InputSplit) -> Array:
            is_all = span.rows == len(rows)
            return rows if is_all else take_rows(rows, np.flatnonzero(splits() == span.split))

        return of

    def scatter(self, permutation: Permutation, path: Path) -> FileFingerprint:
        [span] = self.spans
        places = permutation.positions(span.start, span.rows)
        return shuffle.write_chunk(path, self.load()(span), places)


@dataclass(frozen=True)
class ShuffledRows:
    sources: Sequence[Path]
    width: int
    spans: Sequence[InputSplit]

    def load(self) -> Callable[[InputSplit], Array]:
        return lambda at: shuffle.gather(self.sources, at.start, at.start + at.rows, self.width)


@dataclass(frozen=True)
class Piece:
    """The part of a file that holds the rows at some places."""

    file: int
    encoding: Encoding
    span: InputSplit
    start: int
    stop: int


@dataclass(frozen=True)
class Encoded:
    stamp: FileFingerprint
    facts: list[ChunkFacts]


@dataclass(frozen=True)
class Target:
    draft: Path
    offset: int
    expected: FileFingerprint | None
    """Of the piece, if it was encoded before."""
    blob: Path


def is_in_place(target: Target) -> bool:
    """Returns whether the draft holds the expected piece."""
    file_fingerprint = target.expected
    return (
        file_fingerprint is not None
        and _file_fingerprint(_read(target.draft, target.offset, file_fingerprint.size))
        == file_fingerprint
    )


@dataclass(frozen=True)
class Batch:
    """One task's pieces, which come from one reading of rows."""

    origin: FileRows | ShuffledRows
    pieces: Sequence[Piece]

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.origin.spans)

    def encode(self, blobs: Sequence[Path]) -> list[Encoded]:
        """Where a piece's size cannot be told beforehand, it waits in a file of its own."""
        buffers_of, found = self._encoder(), []
        for piece, blob in zip(self.pieces, blobs, strict=True):
            facts: list[ChunkFacts] = []
            found.append(Encoded(write_file(blob, buffers_of(piece, facts)), facts))
        return found

    def place(self, targets: Sequence[Target]) -> list[FileFingerprint]:
        """A piece that is in place stays. Any other comes from its blob, or else from the rows."""
        buffers_of, file_fingerprints = self._encoder(), []
        for piece, target in zip(self.pieces, targets, strict=True):
            file_fingerprint = target.expected
            if file_fingerprint and find_intact_files({target.blob: file_fingerprint}):
                write_at(target.draft, target.offset, _read(target.blob, 0, file_fingerprint.size))
            elif not file_fingerprint or not is_in_place(target):
                file_fingerprint = write_at(target.draft, target.offset, buffers_of(piece, []))
                if (
                    target.expected not in (None, file_fingerprint)
                    and piece.encoding.row_bytes is None
                ):
                    raise WorkspaceError(
                        f"{target.draft} was begun with other versions of the libraries.\n"
                        f"Delete {target.draft.parent}, and run the command again."
                    )
            target.blob.unlink(missing_ok=True)
            file_fingerprints.append(file_fingerprint)
        return file_fingerprints

    def _encoder(self) -> Callable[[Piece, list[ChunkFacts]], Iterator[Any]]:
        loaded = cache(self.origin.load)
        rows_of = cache(lambda span: loaded()(span))

        def buffers_of(piece: Piece, facts: list[ChunkFacts]) -> Iterator[Any]:
            first, last = piece.start - piece.span.start, piece.stop - piece.span.start
            return piece.encoding.encode(rows_of(piece.span)[first:last], facts)

        return buffers_of


def _read(path: Path, offset: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while size and (chunk := file.read(min(size, READ_BYTES))):
            size -= len(chunk)
            yield chunk


def _file_fingerprint(buffers: Iterable[bytes]) -> FileFingerprint:
    size = checksum = 0
    for buffer in buffers:
        size, checksum = size + len(buffer), crc32(buffer, checksum)
    return FileFingerprint(size, checksum)
