"""Compressed streams. Each is known by its first bytes, and read in bounded memory."""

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
from functools import partial
from typing import Any

from isal import igzip, igzip_lib, isal_zlib

from clickmill.errors import DataError
from clickmill.sources import hadoop

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SIGNATURE_BYTES = 512
READ_BYTES = 1 << 18
SUFFIXES = ".gz", ".zst", ".zstd", ".bz2", ".xz", ".deflate", ".snappy", ".lz4"

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\0",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "zip": rb"PK\x03\x04|PK\x05\x06",
    "Parquet": rb"PAR1",
    "tar": rb".{257}ustar[\0 ]",
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zlib": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_ZLIB),
}
CODECS = "gzip", *_DECOMPRESSORS, *hadoop.CODECS

_CORRUPTION: tuple[Any, ...] = (
    *(isal_zlib.error, zlib.error, zstd.ZstdError, lzma.LZMAError),
    *(tarfile.TarError, zipfile.BadZipFile, UnicodeDecodeError),
    # gzip and bz2 raise a bare OSError, and zip these two for a password or an unknown method.
    *(OSError, RuntimeError, NotImplementedError),
)


def kind_of(head: bytes) -> str | None:
    kinds = (kind for kind, sign in _SIGNATURES.items() if re.match(sign, head, re.S))
    return next(kinds, None) or hadoop.codec_of(head)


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
            source = stack.enter_context(open_codec(source, codec))
        yield source


def open_codec(source: Any, codec: str) -> Any:
    """Returns a stream of the inflated bytes. Closing it leaves `source` open."""
    if codec == "gzip":
        return igzip.open(source, "rb")
    if codec in hadoop.CODECS:
        return io.BufferedReader(hadoop.BlockReader(source, codec))
    return io.BufferedReader(_Streams(source, _DECOMPRESSORS[codec]))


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
