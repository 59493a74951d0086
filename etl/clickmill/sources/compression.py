"""Detects a file's compression from its first bytes, and decompresses it in bounded memory."""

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
"""This many bytes from the start of a file are enough for `detect_format`."""
READ_BYTES = 1 << 18
HEAD_READ_BYTES = 1 << 16
SUFFIXES = ".gz", ".zst", ".zstd", ".bz2", ".xz", ".deflate", ".snappy", ".lz4"
"""The extensions of compressed files. The codec itself is always detected from the content."""

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # A normal or a skippable frame
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\0",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "zip": rb"PK\x03\x04|PK\x05\x06",  # A member, or the end of an empty archive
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
"""The formats that `open_codec` can decompress."""

_CORRUPTION_ERRORS: tuple[Any, ...] = (
    isal_zlib.error,
    zlib.error,
    zstd.ZstdError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    UnicodeDecodeError,
    OSError,  # gzip and bz2 raise this, without an errno.
    RuntimeError,  # zipfile raises this for a member that needs a password.
    NotImplementedError,  # zipfile raises this for an unknown compression method.
)


def detect_format(head: bytes) -> str | None:
    """Returns the format of a file that starts with these bytes, or None if it has no signature.

    The format is one of CODECS, or "zip", "tar" or "Parquet".
    """
    for file_format, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return file_format
    return hadoop.detect_codec(head)


@contextmanager
def translate_corruption_errors(display_name: object, file_format: str) -> Iterator[None]:
    """Turns a library's error about a truncated or corrupt stream into a DataError.

    An I/O error from the operating system passes through unchanged.
    """
    remedy = "Get the file again. If that does not help, the copy at its source is damaged too."
    try:
        yield
    except EOFError:
        raise DataError(
            f"{display_name} is cut short: its {file_format} stream ends too early.\n{remedy}"
        ) from None
    except _CORRUPTION_ERRORS as error:
        # A damaged zip may point before its own start, and seeking there fails with EINVAL.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise DataError(
            f"{display_name} is a corrupt {file_format} file, or one that is cut short "
            f"({error}).\n{remedy}"
        ) from None


@contextmanager
def open_decompressed(source: Any, codecs: Sequence[str], display_name: object) -> Iterator[Any]:
    """Yields a stream of the content under all the codecs, which are listed outermost first.

    Reading damaged data raises a DataError that refers to the file as `display_name`.
    """
    with ExitStack() as stack:
        for codec in codecs:
            stack.enter_context(translate_corruption_errors(display_name, codec))
            source = stack.enter_context(open_codec(source, codec))
        yield source


def open_codec(source: Any, codec: str) -> Any:
    """Returns a stream of the decompressed bytes. Closing it leaves `source` open."""
    if codec == "gzip":
        return igzip.open(source, "rb")
    if codec in hadoop.CODECS:
        return io.BufferedReader(hadoop.BlockReader(source, codec))
    return io.BufferedReader(_MultiStreamReader(source, _DECOMPRESSORS[codec]))


def decompress_head(
    head: bytes, codec: str, max_bytes: int, display_name: object
) -> tuple[bytes, int]:
    """Decompresses the first bytes of a file, and stops at their end or soon after `max_bytes`.

    It returns the content, and approximately how many bytes of `head` that content took.
    """
    source = io.BytesIO(head)
    content = bytearray()
    with open_decompressed(source, [codec], display_name) as stream, suppress(EOFError):
        while len(content) < max_bytes and (chunk := stream.read1(min(max_bytes, HEAD_READ_BYTES))):
            content += chunk
    return bytes(content), source.tell()


def drain(stream: Any, max_bytes: int = sys.maxsize) -> int:
    """Reads and discards the rest of the stream, or about `max_bytes`, and returns the byte count.

    A stream's checksum is at its end, so some damage is detected only by reading that far.
    """
    size = 0
    while size < max_bytes and (chunk := stream.read(READ_BYTES)):
        size += len(chunk)
    return size


class _MultiStreamReader(io.RawIOBase):
    """A reader for a file of concatenated compressed streams.

    Parallel compressors write thousands of streams into one file. The standard library's file
    classes mistake a damaged later stream for trailing garbage, and stop without an error.
    """

    def __init__(self, source: Any, new_decompressor: Callable[[], Any]) -> None:
        self._source = source
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._start_of_next_stream()
                if not compressed:
                    return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._source.read(READ_BYTES)
                if not compressed:
                    raise EOFError
            if content := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(content)] = content
                return len(content)

    def _start_of_next_stream(self) -> bytes:
        """Skips any zero padding, and returns the bytes after it, or b"" at the end of the file."""
        compressed: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not compressed and (chunk := self._source.read(READ_BYTES)):
            compressed = chunk.lstrip(b"\0")
        return compressed
