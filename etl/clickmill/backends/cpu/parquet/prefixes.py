"""Measures Parquet's prefix-coded strings (DELTA_BYTE_ARRAY) without building them.

Each cell is stored as the number of bytes that it shares with the cell before it, and its other
bytes. A page starts with all of those numbers, as DELTA_BINARY_PACKED. The layouts are those of
Encodings.md and parquet.thrift in Parquet's repository.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import load_word
from clickmill.backends.cpu.jit import helper, kernel, reads
from clickmill.backends.cpu.parquet.pages import DATA_PAGE, DATA_PAGE_V2, LENGTH_BYTES, RLE
from clickmill.backends.cpu.parquet.thrift import read_struct
from clickmill.backends.cpu.text.fields import WORD_BYTES
from clickmill.backends.steps import UnsupportedEncodingError

DELTA_BYTE_ARRAY = 7
MAX_HEADER_BYTES = 1 << 16
MAX_BLOCK_VALUES = 1 << 20
"""Writers put 128 to 2,048 values in a block. The limit keeps the kernel's products in range."""


def longest_prefix(file: Any, chunk: pq.ColumnChunkMetaData, *, is_optional: bool) -> int:
    """Returns the most bytes that a cell of the column chunk takes over from the one before it."""
    codec, longest = {"LZ4": "LZ4_RAW"}.get(chunk.compression, chunk.compression), 0
    try:
        for header, stored in _pages(file, chunk):
            if header[1] == DATA_PAGE_V2 and header[8][4] == DELTA_BYTE_ARRAY:
                levels = header[8][5] + header[8][6]  # These are never compressed.
                own_codec = codec if header[8].get(7, True) else "UNCOMPRESSED"
                values = _unpacked(stored[levels:], header[2] - levels, own_codec)
            elif header[1] == DATA_PAGE and header[5][2] == DELTA_BYTE_ARRAY:
                values = _unpacked(stored, header[2], codec)
                if is_optional:
                    if header[5][3] != RLE:
                        raise UnsupportedEncodingError
                    levels = int.from_bytes(values[:LENGTH_BYTES], "little")
                    values = values[LENGTH_BYTES + levels :]
            else:
                continue
            greatest = _greatest(np.frombuffer(values + bytes(WORD_BYTES), np.uint8))
            if values and greatest < 0:
                raise UnsupportedEncodingError
            longest = max(longest, greatest)
    except (LookupError, TypeError, ValueError, RecursionError, OSError, pa.ArrowException):
        raise UnsupportedEncodingError from None
    return longest


def _pages(file: Any, chunk: pq.ColumnChunkMetaData) -> Iterator[tuple[dict[int, Any], bytes]]:
    """Yields each page's header and stored bytes. A whole chunk might not fit in memory."""
    file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
    data, left = b"", chunk.total_compressed_size
    while left > 0:
        data += file.read(max(0, min(left, MAX_HEADER_BYTES) - len(data)))
        header, start = read_struct(data, 0)
        stop = start + header[3]
        if not (start <= stop <= left and 0 <= header[2] <= chunk.total_uncompressed_size):
            raise UnsupportedEncodingError
        data += file.read(max(0, stop - len(data)))
        yield header, data[start:stop]
        data, left = data[stop:], left - stop


def _unpacked(stored: bytes, size: int, codec: str) -> bytes:
    if codec == "UNCOMPRESSED" or not stored:
        return stored
    return bytes(pa.decompress(stored, size, codec, asbytes=True))


@helper
def _varint(page: Array, at: int) -> tuple[int, int]:
    """Returns the number and where it ends. The page's spare zeros end any number."""
    number = shift = 0
    while at < len(page):
        number, shift, at = number | (page[at] & 0x7F) << min(shift, 35), shift + 7, at + 1
        if page[at - 1] < 0x80:
            break
    return number, at


@helper
def _signed(zigzag: int) -> int:
    return (zigzag >> 1) ^ -(zigzag & 1)


@kernel((reads("uint8"),))
def _greatest(page: Array) -> int:
    """Returns the greatest of the numbers that the page starts with, or -1 if they are damaged.

    They come in blocks. A block has the least difference between neighbours, a bit width for each
    of its miniblocks, and then the miniblocks, with what each difference has more than the least.
    """
    end = len(page) - WORD_BYTES
    block_values, at = _varint(page, 0)
    miniblocks, at = _varint(page, at)
    left, at = _varint(page, at)
    first, at = _varint(page, at)
    if not 0 < miniblocks <= block_values <= MAX_BLOCK_VALUES or at > end:
        return -1
    size, left = block_values // miniblocks, left - 1
    value = greatest = _signed(first)
    while left > 0:
        least, widths = _varint(page, at)
        at = widths + miniblocks
        if at > end:
            return -1
        for miniblock in range(miniblocks):
            count, width = min(size, left), int(np.int64(page[widths + miniblock]))
            if count and (width > 32 or at + ((count * width + 7) >> 3) > end):
                return -1
            for index in range(count):
                bit = index * width
                word = np.int64(load_word(page, at + (bit >> 3))) >> (bit & 7)
                value = (value + _signed(least) + int(word & (1 << width) - 1)) & 0xFFFFFFFF
                greatest = max(greatest, value)
            left, at = left - count, at + (size * width >> 3)
    return greatest
