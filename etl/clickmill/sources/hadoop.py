"""Reads the `.snappy` and `.lz4` text files that Spark and Hive write.

Hadoop frames both codecs in the same way, and without a signature. A block is its unpacked size,
and then chunks until that size is reached. A chunk is its packed size, and then its bytes. Sizes
take four bytes, the highest first.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

SNAPPY, LZ4 = CODECS = "Hadoop Snappy", "Hadoop LZ4"
SIZE_BYTES = 4
MAX_BLOCK_BYTES = (1 << 24) - 1
"""Hadoop's default is 256 KB."""
TEXT_SAMPLE_BYTES = 256

_EMPTY_FILE = bytes(SIZE_BYTES)
_TEXT_WITH_NUL = re.compile(rb"[\0\t\r\n -~]*")


def codec_of(head: bytes) -> str | None:
    """Returns the codec of a file that starts with these bytes, if it has Hadoop's framing."""
    if head == _EMPTY_FILE:
        return SNAPPY
    size, packed = int.from_bytes(head[:SIZE_BYTES]), int.from_bytes(head[SIZE_BYTES:8])
    if len(head) <= 8 or not 0 < size < 1 << 21 or not 0 < packed < 2 * size + 32:
        return None
    if _snappy_size(head[8:]) == size:
        return SNAPPY
    # UTF-16, or rows that are separated by NUL, can start with bytes that pass for two sizes.
    return None if _TEXT_WITH_NUL.fullmatch(head[:TEXT_SAMPLE_BYTES]) else LZ4


class BlockReader(io.RawIOBase):
    """A stream of the unpacked bytes. Damage raises an OSError, and a cut an EOFError."""

    def __init__(self, source: Any, codec: str) -> None:
        self._chunks, self._unread = _chunks(source, codec), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count


def _chunks(source: Any, codec: str) -> Iterator[bytes]:
    while first := source.read(1):
        left = _checked(int.from_bytes(first + _read_exactly(source, SIZE_BYTES - 1)))
        while left:
            packed_size = _checked(int.from_bytes(_read_exactly(source, SIZE_BYTES)))
            packed = _read_exactly(source, packed_size)
            chunk = _unpack_snappy(packed, left) if codec == SNAPPY else _unpack_lz4(packed, left)
            left -= len(chunk)
            yield chunk


def _unpack_snappy(packed: bytes, room: int) -> bytes:
    if not 0 < (size := _snappy_size(packed)) <= room:
        raise OSError("a chunk does not fit its block")
    return bytes(pa.decompress(packed, size, "snappy"))


def _unpack_lz4(packed: bytes, size: int) -> bytes:
    """An LZ4 chunk does not tell its size, but writers of lines put one chunk in each block."""
    try:
        pa.decompress(packed, size - 1, "lz4_raw")
    except OSError:
        return bytes(pa.decompress(packed, size, "lz4_raw"))
    # pyarrow would fill up a shorter chunk with arbitrary bytes.
    raise OSError("a chunk does not fill its block")


def _snappy_size(packed: bytes) -> int:
    """Returns the unpacked size, with which a Snappy chunk starts, seven bits to a byte."""
    size = 0
    for place, byte in enumerate(packed[:SIZE_BYTES]):
        size |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return size
    return 0


def _checked(size: int) -> int:
    if size > MAX_BLOCK_BYTES:
        raise OSError("a block is too large")
    return size


def _read_exactly(source: Any, size: int) -> bytes:
    content = b""
    while len(content) < size:
        if not (more := source.read(size - len(content))):
            raise EOFError
        content += more
    return content
