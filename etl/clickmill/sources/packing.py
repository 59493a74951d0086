"""Compressed streams and archives. Each is known by its first bytes, and read in bounded memory."""

import bz2
import errno
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from isal import igzip, isal_zlib

from clickmill.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SIGNATURE_BYTES = 512
READ_BYTES = 1 << 18
MOST_TAR_READ_BYTES = 1 << 22
SUFFIXES = ".gz", ".zst", ".zstd", ".bz2", ".xz"
ARCHIVES = "zip", "tar"

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\0",
    "zip": rb"PK\x03\x04|PK\x05\x06",
    "Parquet": rb"PAR1",
    "tar": rb".{257}ustar[\0 ]",
}
_DECOMPRESSORS = {
    "zstd": zstd.ZstdDecompressor,
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
CODECS = "gzip", *_DECOMPRESSORS

_CORRUPTION: tuple[Any, ...] = (
    *(isal_zlib.error, zlib.error, zstd.ZstdError, lzma.LZMAError),
    *(tarfile.TarError, zipfile.BadZipFile, UnicodeDecodeError),
    # gzip and bz2 raise a bare OSError, and zip these two for a password or an unknown method.
    *(OSError, RuntimeError, NotImplementedError),
)


def kind_of(head: bytes) -> str | None:
    return next((kind for kind, sign in _SIGNATURES.items() if re.match(sign, head, re.S)), None)


@contextmanager
def reporting_damage(where: object, kind: str) -> Iterator[None]:
    remedy = "Get the file again. If it is no different, the copy at its source is damaged too."
    try:
        yield
    except EOFError:
        raise DataError(f"{where} is cut short: its {kind} stream has no end.\n{remedy}") from None
    except _CORRUPTION as error:
        # A damaged zip may point before its own start, which the system calls invalid.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise DataError(
            f"{where} is a corrupt {kind} file, or one that is cut short ({error}).\n{remedy}"
        ) from None


@contextmanager
def inflated(source: Any, codecs: Sequence[str], where: object) -> Iterator[Any]:
    """`codecs` are the layers of compression, the outermost first."""
    with ExitStack() as stack:
        for codec in codecs:
            stack.enter_context(reporting_damage(where, codec))
            if codec == "gzip":
                source = stack.enter_context(igzip.open(source, "rb"))
            else:
                source = io.BufferedReader(_Streams(source, _DECOMPRESSORS[codec]))
        yield source


def inflate_head(head: bytes, codec: str, most: int, where: object) -> tuple[bytes, int]:
    """Up to about `most` bytes from the start of a stream, and about how much of `head` it took."""
    source, content = io.BytesIO(head), bytearray()
    with inflated(source, [codec], where) as stream, suppress(EOFError):
        while len(content) < most and (chunk := stream.read1(min(most, READ_BYTES // 4))):
            content += chunk
    return bytes(content), source.tell()


def drain(stream: Any, most: int = sys.maxsize) -> int:
    """Checksums come last, so damage shows only once a stream is read. Returns the bytes read."""
    size = 0
    while size < most and (chunk := stream.read(READ_BYTES)):
        size += len(chunk)
    return size


def archive_layers(file: Any, where: object) -> tuple[str, ...]:
    """Such as ("gzip", "tar"), or none for a file that is no archive."""
    kind = kind_of(file.read(SIGNATURE_BYTES))
    file.seek(0)
    if kind not in CODECS:
        return (kind,) if kind in ARCHIVES else ()
    with suppress(DataError), inflated(file, [kind], where) as stream:  # Reading it will say why.
        if kind_of(stream.read(SIGNATURE_BYTES)) == "tar":
            return kind, "tar"
    return ()


def list_members(file: Any, layers: Sequence[str], where: object) -> list[tuple[str, int]]:
    """The name and size of each file. A compressed tar is read, and thus checked, to its end."""
    with _opened(file, layers, where) as (archive, stream):
        if isinstance(archive, zipfile.ZipFile):
            return [(m.filename, m.file_size) for m in archive.infolist() if not m.is_dir()]
        members = [(member.name, member.size) for member in archive if member.isfile()]
        for link in (member for member in archive if member.islnk() or member.issym()):
            raise DataError(
                f"{link.name} in {where} is a link, and clickmill reads only files.\n"
                "Unpack the archive with tar, or pack it again with --dereference."
            )
        # tarfile takes a damaged header for the end, where there should be nothing but zeros.
        if len(layers) == 1:
            stream.seek(archive.offset)
        if not (end := stream.read(READ_BYTES)) and len(layers) == 1:
            raise EOFError
        if end.strip(b"\0"):
            raise tarfile.TarError("a member's header is damaged")
        drain(stream)
        return members


@contextmanager
def open_member(file: Any, layers: Sequence[str], name: str, where: object) -> Iterator[Any]:
    with _opened(file, layers, where) as (archive, _):
        if isinstance(archive, zipfile.ZipFile):
            with archive.open(name) as stream:
                yield stream
            return
        for member in archive:
            if member.name == name and member.isfile():
                yield archive.extractfile(member)
                return
        raise tarfile.TarError("the member is no longer in it")


@contextmanager
def _opened(file: Any, layers: Sequence[str], where: object) -> Iterator[tuple[Any, Any]]:
    *codecs, kind = layers
    file.seek(0)
    with reporting_damage(where, kind), inflated(file, codecs, where) as stream:
        if kind == "zip":
            with zipfile.ZipFile(stream) as zipped:
                yield zipped, stream
        else:
            with tarfile.TarFile(fileobj=_Forwards(stream) if codecs else stream) as tar:  # type: ignore[arg-type]
                yield tar, stream


class _Forwards:
    """As much seeking as tarfile needs. Its own stream mode copies every byte several times."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._position = stream, 0

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False

    def seek(self, position: int) -> None:
        while self._position < position:
            if not self.read(min(READ_BYTES, position - self._position)):
                raise EOFError

    def read(self, size: int) -> bytes:
        if size > MOST_TAR_READ_BYTES:  # tarfile reads a header whole, whatever size it claims.
            raise tarfile.TarError("a member's header is too large")
        data: bytes = self._stream.read(size)
        self._position += len(data)
        return data


class _Streams(io.RawIOBase):
    """One compressed stream after another.

    The standard library's file classes take a damaged second stream for trailing bytes, and end
    without a word. Parallel compressors write thousands of streams.
    """

    def __init__(self, source: Any, decompressor: Callable[[], Any]) -> None:
        self._source, self._new, self._current = source, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._current.eof:
                packed = self._current.unused_data.lstrip(b"\0")  # Padding.
                while not packed and (more := self._source.read(READ_BYTES)):
                    packed = more.lstrip(b"\0")
                if not packed:
                    return 0
                self._current = self._new()
            elif self._current.needs_input and not (packed := self._source.read(READ_BYTES)):
                raise EOFError
            if content := self._current.decompress(packed, len(buffer)):
                buffer[: len(content)] = content
                return len(content)
