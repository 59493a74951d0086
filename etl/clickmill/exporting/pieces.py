"""What the workers of an export do: get some rows, and encode and place their pieces."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from clickmill.errors import WorkspaceError
from clickmill.exporting import shuffling
from clickmill.exporting.encodings import Encoding
from clickmill.exporting.permutation import Permutation
from clickmill.exporting.rows import picked, read_rows
from clickmill.exporting.splits import Split
from clickmill.schema import Array, ChunkFacts, Column
from clickmill.storage.files import READ_BYTES, Stamp, intact, write_at, write_file


@dataclass(frozen=True)
class Stretch:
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
    stretches: Sequence[Stretch]

    def load(self) -> Callable[[Stretch], Array]:
        rows = read_rows(self.path, self.columns)
        splits = cache(lambda: self.split.of(self.first_row, len(rows)))

        def of(stretch: Stretch) -> Array:
            is_all = stretch.rows == len(rows)
            return rows if is_all else picked(rows, np.flatnonzero(splits() == stretch.split))

        return of

    def scatter(self, permutation: Permutation, path: Path) -> Stamp:
        [stretch] = self.stretches
        places = permutation.of(stretch.start, stretch.rows)
        return shuffling.write_chunk(path, self.load()(stretch), places)


@dataclass(frozen=True)
class ShuffledRows:
    sources: Sequence[Path]
    width: int
    stretches: Sequence[Stretch]

    def load(self) -> Callable[[Stretch], Array]:
        return lambda at: shuffling.gather(self.sources, at.start, at.start + at.rows, self.width)


@dataclass(frozen=True)
class Piece:
    """The part of a file that holds the rows at some places."""

    file: int
    encoding: Encoding
    stretch: Stretch
    start: int
    stop: int


@dataclass(frozen=True)
class Encoded:
    stamp: Stamp
    facts: list[ChunkFacts]


@dataclass(frozen=True)
class Target:
    draft: Path
    offset: int
    expected: Stamp | None
    """Of the piece, if it was encoded before."""
    blob: Path


def is_in_place(target: Target) -> bool:
    """Returns whether the draft holds the expected piece."""
    stamp = target.expected
    return stamp is not None and _stamp(_read(target.draft, target.offset, stamp.size)) == stamp


@dataclass(frozen=True)
class Batch:
    """One task's pieces, which come from one reading of rows."""

    origin: FileRows | ShuffledRows
    pieces: Sequence[Piece]

    @property
    def rows(self) -> int:
        return sum(stretch.rows for stretch in self.origin.stretches)

    def encode(self, blobs: Sequence[Path]) -> list[Encoded]:
        """Where a piece's size cannot be told beforehand, it waits in a file of its own."""
        buffers_of, found = self._encoder(), []
        for piece, blob in zip(self.pieces, blobs, strict=True):
            facts: list[ChunkFacts] = []
            found.append(Encoded(write_file(blob, buffers_of(piece, facts)), facts))
        return found

    def place(self, targets: Sequence[Target]) -> list[Stamp]:
        """A piece that is in place stays. Any other comes from its blob, or else from the rows."""
        buffers_of, stamps = self._encoder(), []
        for piece, target in zip(self.pieces, targets, strict=True):
            stamp = target.expected
            if stamp and intact({target.blob: stamp}):
                write_at(target.draft, target.offset, _read(target.blob, 0, stamp.size))
            elif not stamp or not is_in_place(target):
                stamp = write_at(target.draft, target.offset, buffers_of(piece, []))
                if target.expected not in (None, stamp) and piece.encoding.row_bytes is None:
                    raise WorkspaceError(
                        f"{target.draft} was begun with other versions of the libraries.\n"
                        f"Delete {target.draft.parent}, and run the command again."
                    )
            target.blob.unlink(missing_ok=True)
            stamps.append(stamp)
        return stamps

    def _encoder(self) -> Callable[[Piece, list[ChunkFacts]], Iterator[Any]]:
        loaded = cache(self.origin.load)
        rows_of = cache(lambda stretch: loaded()(stretch))

        def buffers_of(piece: Piece, facts: list[ChunkFacts]) -> Iterator[Any]:
            first, last = piece.start - piece.stretch.start, piece.stop - piece.stretch.start
            return piece.encoding.encode(rows_of(piece.stretch)[first:last], facts)

        return buffers_of


def _read(path: Path, offset: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while size and (chunk := file.read(min(size, READ_BYTES))):
            size -= len(chunk)
            yield chunk


def _stamp(buffers: Iterable[bytes]) -> Stamp:
    size = checksum = 0
    for buffer in buffers:
        size, checksum = size + len(buffer), crc32(buffer, checksum)
    return Stamp(size, checksum)
