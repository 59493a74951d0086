"""Decompresses the `.snappy` and `.lz4` text files that Spark and Hive write.

Hadoop uses the same framing for both codecs, and it has no signature. A block starts with its
decompressed size, and chunks follow until that size is reached. A chunk is its compressed size and
then its bytes. Each size is a 4-byte big-endian integer.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

SNAPPY = "Hadoop Snappy"
LZ4 = "Hadoop LZ4"
CODECS = SNAPPY, LZ4
SIZE_BYTES = 4
MAX_BLOCK_BYTES = (1 << 24) - 1
"""A larger block is taken for damage. Hadoop's default block size is 256 KB."""
FIRST_BLOCK_LIMIT_BYTES = 1 << 21
"""A file is recognized as Hadoop's only if its first block is smaller than this."""
TEXT_SAMPLE_BYTES = 256

_CHUNK_OVERHEAD_BYTES = 32
"""A chunk is assumed to take less than twice its decompressed size plus this."""
_EMPTY_FILE = bytes(SIZE_BYTES)
_ASCII_WITH_NUL = re.compile(rb"[\0\t\r\n -~]*")


def detect_codec(head: bytes) -> str | None:
    """Returns the codec of a file that starts with these bytes, or None if it is not Hadoop's."""
    if head == _EMPTY_FILE:
        return SNAPPY
    block_size = int.from_bytes(head[:SIZE_BYTES])
    chunk_size = int.from_bytes(head[SIZE_BYTES : 2 * SIZE_BYTES])
    chunk = head[2 * SIZE_BYTES :]
    if not chunk or not 0 < block_size < FIRST_BLOCK_LIMIT_BYTES:
        return None
    if not 0 < chunk_size < 2 * block_size + _CHUNK_OVERHEAD_BYTES:
        return None
    if _snappy_size(chunk) == block_size:
        return SNAPPY
    # UTF-16 text, or rows that are separated by NUL, can start with what looks like two sizes.
    if _ASCII_WITH_NUL.fullmatch(head[:TEXT_SAMPLE_BYTES]):
        return None
    return LZ4


class BlockReader(io.RawIOBase):
    """A stream of decompressed bytes. Corruption raises an OSError, and truncation an EOFError."""

    def __init__(self, source: Any, codec: str) -> None:
        self._chunks = _decompressed_chunks(source, codec)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count


def _decompressed_chunks(source: Any, codec: str) -> Iterator[bytes]:
    decompress = _decompress_snappy if codec == SNAPPY else _decompress_lz4
    while first_byte := source.read(1):  # The file may end only between two blocks.
        remaining_bytes = _parse_size(first_byte + _read_exactly(source, SIZE_BYTES - 1))
        while remaining_bytes:
            compressed_size = _parse_size(_read_exactly(source, SIZE_BYTES))
            chunk = decompress(_read_exactly(source, compressed_size), remaining_bytes)
            remaining_bytes -= len(chunk)
            yield chunk


def _decompress_snappy(compressed: bytes, max_size: int) -> bytes:
    size = _snappy_size(compressed)
    if not 0 < size <= max_size:
        raise OSError("a chunk does not fit its block")
    return bytes(pa.decompress(compressed, size, "snappy"))


def _decompress_lz4(compressed: bytes, size: int) -> bytes:
    """Decompresses a chunk that must fill the rest of its block.

    An LZ4 chunk does not store its decompressed size, but writers of text lines put exactly one
    chunk in each block.
    """
    # pyarrow would pad a shorter chunk with arbitrary bytes. A chunk of the right size is one that
    # does not fit into one byte less.
    try:
        pa.decompress(compressed, size - 1, "lz4_raw")
    except OSError:
        return bytes(pa.decompress(compressed, size, "lz4_raw"))
    raise OSError("a chunk does not fill its block")


def _snappy_size(compressed: bytes) -> int:
    """Returns the decompressed size that starts a Snappy chunk as a varint, or 0 if invalid."""
    size = 0
    for index, byte in enumerate(compressed[:SIZE_BYTES]):
        size |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:  # The top bit is clear in a varint's last byte.
            return size
    return 0


def _parse_size(data: bytes) -> int:
    size = int.from_bytes(data)
    if size > MAX_BLOCK_BYTES:
        raise OSError("a block is too large")
    return size


def _read_exactly(source: Any, size: int) -> bytes:
    content = b""
    while len(content) < size:
        chunk = source.read(size - len(content))
        if not chunk:
            raise EOFError
        content += chunk
    return content
