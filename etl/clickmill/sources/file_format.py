"""Recognises a file's form from its content: how it is packed, and how its rows are written."""

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources import compression
from clickmill.sources.archives import ArchiveMember, open_member
from clickmill.sources.discovery.partitions import Partitions
from clickmill.sources.text.dialects import Dialect, recognise
from clickmill.storage.remote.urls import Location

HEAD_BYTES = 1 << 20
MAX_INFLATED_HEAD_BYTES = 1 << 24
MAX_CODECS = 3


@dataclass(frozen=True)
class RawFile:
    path: Location
    member: ArchiveMember | None = None
    partitions: Partitions = ()
    """The columns that the folders above the file stand for."""

    def __str__(self) -> str:
        return f"{self.member.name} in {self.path}" if self.member else str(self.path)

    @property
    def reading_order(self) -> tuple[str, int]:
        """The key that sorts a compressed tar's members as they are stored. Other files tie."""
        if self.member and len(self.member.layers) > 1:
            return str(self.path), self.member.offset
        return "", 0

    def opened(self) -> AbstractContextManager[Any]:
        return open_member(self.path, self.member, self) if self.member else self.path.open("rb")


@dataclass(frozen=True)
class Head:
    codecs: tuple[str, ...]
    content: bytes
    """The first bytes under all compression."""
    size: int
    """Of all the content: an estimate, if it is compressed."""
    is_whole: bool


@dataclass(frozen=True)
class TextForm:
    codecs: tuple[str, ...]
    dialect: Dialect | None
    """None for a file without rows."""
    expected_rows: int


def is_parquet(file: RawFile) -> bool:
    if file.member:
        return False
    with file.opened() as stream:
        return compression.detect_format(stream.read(compression.SIGNATURE_BYTES)) == "Parquet"


def read_head(file: RawFile, most: int = MAX_INFLATED_HEAD_BYTES) -> Head:
    size = file.member.size if file.member else file.path.stat().st_size
    with file.opened() as stream:
        content = stored = stream.read(HEAD_BYTES)
    codecs: list[str] = []
    is_whole = len(content) >= size
    while (kind := compression.detect_format(content)) in compression.CODECS and len(
        codecs
    ) < MAX_CODECS:
        assert kind
        codecs.append(kind)
        if is_whole:  # So that a small file that is cut or corrupt says so before all else.
            with compression.open_decompressed(io.BytesIO(stored), codecs, file) as text:
                compression.drain(text, most)
        content, taken = compression.decompress_head(content, kind, most, file)
        size, is_whole = size * len(content) // taken, is_whole and len(content) < most
    return Head(tuple(codecs), content, size, is_whole)


def text_form(file: RawFile, schema: Schema) -> TextForm:
    head = read_head(file)
    if kind := compression.detect_format(head.content):
        raise DataError(f"{file} holds a {kind} file, which cannot be read there.\nUnpack it.")
    is_whole = head.is_whole and len(head.content) <= HEAD_BYTES
    sample = head.content[:HEAD_BYTES]
    dialect = recognise(sample, str(file), schema, is_whole=is_whole, partitions=file.partitions)
    if dialect is None:
        return TextForm(head.codecs, None, 0)
    lines = max(head.content.count(b"\n"), head.content.count(b"\r") if dialect.encoding else 0)
    rows = lines * head.size // len(head.content) - dialect.head_lines
    return TextForm(head.codecs, dialect, max(1, rows))


class MemberForms:
    """The forms of an archive's members. When one is asked for, one pass finds all of them.

    All calls on one instance must give the same schema, as those of one job do.
    """

    def __init__(self, files: Sequence[RawFile]) -> None:
        self._files = files
        self._found: dict[ArchiveMember | None, TextForm | DataError] = {}

    def form_of(self, file: RawFile, schema: Schema) -> TextForm:
        if not self._found:
            for each in sorted(self._files, key=lambda each: each.reading_order):
                try:
                    self._found[each.member] = text_form(each, schema)
                except DataError as error:  # It matters only if that member is read.
                    self._found[each.member] = DataError(str(error))
        if isinstance(form := self._found[file.member], DataError):
            raise form
        return form


def may_unpack_to(path: Location, size: int) -> bool:
    """True also for a damaged file, which can prove nothing."""
    with path.open("rb") as file, suppress(DataError):
        kind = compression.detect_format(file.read(compression.SIGNATURE_BYTES))
        # A gzip member ends in the low 32 bits of its size, which settles most cases at once.
        file.seek(max(0, path.stat().st_size - 4))
        if kind in compression.CODECS and int.from_bytes(file.read(), "little") != size % (1 << 32):
            file.seek(0)
            with compression.open_decompressed(file, [str(kind)], path) as stream:
                return compression.drain(stream, size + 1) == size
    return True
