"""Gives a reader the decompressed bytes of an input split, and checksums them on the way."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from isal import isal_zlib

from clickmill.errors import DataError
from clickmill.sources import compression
from clickmill.sources.readers.base import InputSplit, ReadState
from clickmill.storage.files import NO_CHECKSUM, FileFingerprint

DAMAGE_SEARCH_BYTES = 1 << 28
"""How far a compressed stream is read past a bad row, to find out whether it is corrupt."""


class ChecksumStream(io.RawIOBase):
    """A stream that passes on up to `max_bytes` of another, and keeps their CRC-32."""

    def __init__(self, stream: Any, max_bytes: int = sys.maxsize) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._bytes_read = 0
        self._checksum = 0

    @property
    def fingerprint(self) -> FileFingerprint:
        """Returns the size and checksum of the bytes that have been read so far."""
        return FileFingerprint(self._bytes_read, self._checksum)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._max_bytes - self._bytes_read]
        count: int = self._stream.readinto(view)
        self._bytes_read += count
        self._checksum = isal_zlib.crc32(view[:count], self._checksum)
        return count


@contextmanager
def open_content(
    source: Any, split: InputSplit, state: ReadState, max_bytes: int = sys.maxsize
) -> Iterator[ChecksumStream]:
    """Yields an unbuffered stream of the decompressed content, and then sets the fingerprints.

    `source` is the open file, positioned at the split's first byte. At most `max_bytes` are taken
    from it.
    """
    file = split.file
    codecs = split.info.codecs
    stored = ChecksumStream(source, max_bytes)
    with compression.open_decompressed(stored, codecs, file) as decompressed:
        content = ChecksumStream(decompressed) if codecs else stored
        try:
            yield content
        except DataError:
            # A corrupt stream can produce bad rows long before its checksum fails. If it does fail,
            # that is the more useful error.
            if codecs or file.member:
                compression.drain(content, DAMAGE_SEARCH_BYTES)
            raise
        compression.drain(content)
    state.content = content.fingerprint
    if file.member:  # The stored file is the whole archive, of which only this member was read.
        state.stored = FileFingerprint(split.file_size, NO_CHECKSUM)
    else:
        state.stored = stored.fingerprint
