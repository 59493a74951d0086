"""Converts text to the form that the parsers read, which is UTF-8 with LF or CRLF line ends.

Text is UTF-8 unless a byte-order mark says that it is UTF-16. No other encoding is ever tried.
"""

import codecs
import io
import re
from typing import Any

from clickmill.errors import DataError
from clickmill.schema import MAX_LINE_BYTES

MAX_GROWTH = 4
"""A byte becomes at most three in UTF-8. The fourth is room for what the decoder held back."""

_BARE_CR = re.compile(rb"\r[^\r\n]")
# Even where NUL is the separator, a row never has this many one-character cells in a run.
_WIDE_CHARACTERS = re.compile(rb"(?:[\t -~]\0{1,3}){32}")


class Utf8Stream:
    """A stream that converts another to UTF-8, with LF for every kind of line end."""

    def __init__(self, stream: Any, encoding: str) -> None:
        self._stream = stream
        self._decoder = _new_decoder(encoding)

    def readinto(self, buffer: memoryview) -> int:
        """Writes the next bytes to the buffer, and returns their number, which is 0 at the end."""
        while True:
            raw = self._stream.read(len(buffer) // MAX_GROWTH)
            text = self._decoder.decode(raw, final=not raw).encode()
            if text or not raw:
                buffer[: len(text)] = text
                return len(text)


def encoding_to_convert(head: bytes) -> str | None:
    """Returns the encoding to convert a file from, or None if the parsers can read it as it is."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # UTF-8 needs the decoder only to turn a bare CR into a newline.
    return "utf-8" if _BARE_CR.search(head) else None


def to_utf8(head: bytes, encoding: str, *, is_whole: bool) -> bytes:
    """Converts the start of a file in the same way as `Utf8Stream`."""
    return _new_decoder(encoding).decode(head, final=is_whole).encode()


def check_no_wide_characters(text: bytes, file_name: str) -> None:
    """Raises a DataError if NUL bytes pad the characters, so they are not taken for separators."""
    if b"\0" in text and _WIDE_CHARACTERS.search(text, 0, MAX_LINE_BYTES):
        raise DataError(
            f"{file_name} has NUL bytes between its characters, just as UTF-16 without a "
            "byte-order mark and UTF-32 do.\nSave it as UTF-8. For UTF-16, use "
            "`iconv -f UTF-16LE -t UTF-8`, or UTF-16BE if the first byte is a NUL."
        )


def _new_decoder(encoding: str) -> io.IncrementalNewlineDecoder:
    # An invalid byte becomes U+FFFD, so that its cell is reported as bad, with its line and column.
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    return io.IncrementalNewlineDecoder(decoder, translate=True)
