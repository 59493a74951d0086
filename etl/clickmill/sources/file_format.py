"""Opens a raw file, and examines its first bytes, from which its format is recognized."""

import io
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources import compression
from clickmill.sources.archives import ArchiveMember, open_member
from clickmill.sources.discovery.partitions import Partitions
from clickmill.sources.text.dialects import Dialect, detect_dialect
from clickmill.storage.cached_io import cached_io
from clickmill.storage.remote.urls import Location

HEAD_BYTES = 1 << 20
"""The number of stored bytes that `read_head` takes from the start of a file."""
MAX_DECOMPRESSED_HEAD_BYTES = 1 << 24
MAX_CODECS = 3
"""The maximum number of layers of compression around one file."""
GZIP_SIZE_BYTES = 4
"""A gzip stream ends in the size of its content, modulo 2^32."""

Result = TypeVar("Result")


@dataclass(frozen=True)
class RawFile:
    """An input file, or a member of an archive."""

    path: Location
    """The file's path or URL. For a member, it is that of the archive."""
    member: ArchiveMember | None = None
    partitions: Partitions = ()
    """The keys and values of the `KEY=VALUE` folders above the file."""

    def __str__(self) -> str:
        return f"{self.member.name} in {self.path}" if self.member else str(self.path)

    @property
    def reading_order(self) -> tuple[str, int]:
        """Returns a key that sorts a compressed tar's members in stored order. Other files tie."""
        if self.member and len(self.member.layers) > 1:
            return str(self.path), self.member.offset
        return "", 0

    def opened(self) -> AbstractContextManager[Any]:
        """Opens the file or member as a binary stream, without decompressing its content."""
        return open_member(self.path, self.member, self) if self.member else self.path.open("rb")


@dataclass(frozen=True)
class Head:
    """The decompressed start of a file."""

    codecs: tuple[str, ...]
    """The compression around the file, outermost first."""
    content: bytes
    size: int
    """The size of the file's whole content in bytes. For a compressed file, it is an estimate."""
    is_whole: bool
    """Whether `content` is all of the file's content."""


@dataclass(frozen=True)
class FileProbe:
    """A file whose format is to be recognized. It reads only what is asked for, and keeps that."""

    file: RawFile
    may_be_prepared: bool = False
    """Whether the file is in another tool's crit_parquet/, where prepared rows are expected."""

    @cached_io
    def head(self) -> Head:
        """Returns the file's first megabyte, decompressed."""
        return read_head(self.file)

    @property
    def first_bytes(self) -> bytes:
        """Returns up to 512 decompressed bytes from the start of the file."""
        if self.is_wrapped:
            return self.head.content[: compression.SIGNATURE_BYTES]
        return self._first_stored_bytes

    @property
    def is_wrapped(self) -> bool:
        """Returns whether the file is compressed as a whole, or is inside an archive."""
        if self.file.member:
            return True
        return compression.detect_format(self._first_stored_bytes) in compression.CODECS

    @cached_io
    def _first_stored_bytes(self) -> bytes:
        with self.file.opened() as stream:
            return bytes(stream.read(compression.SIGNATURE_BYTES))


@dataclass(frozen=True)
class TextFormat:
    """The compression and dialect of a delimited text file."""

    codecs: tuple[str, ...]
    """The compression around the file, outermost first."""
    dialect: Dialect | None
    """How the rows are written, or None if the file has no rows."""
    expected_rows: int
    """An estimate of the number of rows, from the length of the first lines."""


class MemberFormatCache:
    """A cache of the formats of an archive's members.

    A compressed tar can only be read from its start. So the first request inspects all members, in
    one pass.
    """

    def __init__(self, files: Sequence[RawFile]) -> None:
        self._files = files
        self._results: dict[ArchiveMember | None, Any] = {}

    def get(self, file: RawFile, inspect: Callable[[RawFile], Result]) -> Result:
        """Returns `inspect(file)`. All calls on one cache must give an equivalent function."""
        if not self._results:
            for member_file in sorted(self._files, key=lambda raw_file: raw_file.reading_order):
                try:
                    self._results[member_file.member] = inspect(member_file)
                except DataError as error:  # It matters only if that member is read.
                    self._results[member_file.member] = DataError(str(error))
        result: Result | DataError = self._results[file.member]
        if isinstance(result, DataError):
            raise result
        return result


def read_head(file: RawFile, max_bytes: int = MAX_DECOMPRESSED_HEAD_BYTES) -> Head:
    """Reads the file's first megabyte, and decompresses it to at most about `max_bytes`."""
    size = file.member.size if file.member else file.path.stat().st_size
    with file.opened() as stream:
        stored = stream.read(HEAD_BYTES)
    content = stored
    codecs: list[str] = []
    is_whole = len(content) >= size
    while len(codecs) < MAX_CODECS:
        codec = compression.detect_format(content)
        if codec is None or codec not in compression.CODECS:
            break
        codecs.append(codec)
        if is_whole:  # If a small file is truncated or corrupt, that is the first error to report.
            with compression.open_decompressed(io.BytesIO(stored), codecs, file) as decompressed:
                compression.drain(decompressed, max_bytes)
        content, compressed_bytes = compression.decompress_head(content, codec, max_bytes, file)
        size = size * len(content) // compressed_bytes
        is_whole = is_whole and len(content) < max_bytes
    return Head(tuple(codecs), content, size, is_whole)


def is_parquet(file: RawFile) -> bool:
    """Returns whether the file is Parquet that is neither compressed whole nor in an archive."""
    probe = FileProbe(file)
    return not probe.is_wrapped and compression.detect_format(probe.first_bytes) == "Parquet"


def detect_text_format(file: RawFile, schema: Schema) -> TextFormat:
    """Detects the format of a text file, and raises a DataError if it is not a click log."""
    return text_format_from_head(file, read_head(file), schema)


def text_format_from_head(file: RawFile, head: Head, schema: Schema) -> TextFormat:
    """Detects the format of a text file whose head has already been read."""
    if inner_format := compression.detect_format(head.content):
        raise nested_format_error(file, inner_format)
    is_whole = head.is_whole and len(head.content) <= HEAD_BYTES
    sample = head.content[:HEAD_BYTES]
    dialect = detect_dialect(
        sample, str(file), schema, is_whole=is_whole, partitions=file.partitions
    )
    if dialect is None:
        return TextFormat(head.codecs, None, 0)
    line_count = head.content.count(b"\n")
    if dialect.encoding:  # The lines may end in a bare CR.
        line_count = max(line_count, head.content.count(b"\r"))
    expected_rows = line_count * head.size // len(head.content) - dialect.head_lines
    return TextFormat(head.codecs, dialect, max(1, expected_rows))


def nested_format_error(file: RawFile, inner_format: str) -> DataError:
    """Returns the error to raise for a format that cannot be read inside another file."""
    return DataError(
        f"{file} holds a {inner_format} file, which clickmill cannot read inside a compressed file "
        "or an archive.\nDecompress or extract it first."
    )


def may_decompress_to(path: Location, size: int) -> bool:
    """Returns False only if the file is known to decompress to another size than `size` bytes.

    A damaged file proves nothing, so it gives True.
    """
    with path.open("rb") as file, suppress(DataError):
        codec = compression.detect_format(file.read(compression.SIGNATURE_BYTES))
        if codec is None or codec not in compression.CODECS:
            return True
        # The size at the end of a gzip file settles most cases without decompressing it.
        file.seek(max(0, path.stat().st_size - GZIP_SIZE_BYTES))
        if int.from_bytes(file.read(), "little") != size % (1 << 32):
            file.seek(0)
            with compression.open_decompressed(file, [codec], path) as stream:
                return compression.drain(stream, size + 1) == size
    return True
