"""This module measures Parquet's prefix-coded strings (DELTA_BYTE_ARRAY) without building them.

Each cell is stored as the number of bytes that it shares with the previous cell, and its remaining
bytes, so a small page can expand enormously. A page starts with all of the prefix lengths, encoded
as DELTA_BINARY_PACKED. Encodings.md in Parquet's repository describes both layouts.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import load_word
from clickmill.backends.cpu.jit import helper, kernel, reads
from clickmill.backends.cpu.parquet.field_ids import (
    DataPageHeader,
    DataPageHeaderV2,
    Encoding,
    PageHeader,
    PageType,
)
from clickmill.backends.cpu.parquet.page_values import LENGTH_BYTES, MAX_BIT_WIDTH
from clickmill.backends.cpu.parquet.pages import DECODING_ERRORS
from clickmill.backends.cpu.parquet.thrift import VARINT_BITS, VARINT_MASK, VARINT_MORE, read_struct
from clickmill.backends.cpu.text.fields import WORD_BYTES
from clickmill.backends.steps import UnsupportedEncodingError

MAX_HEADER_BYTES = 1 << 16
"""A page header must fit in this many bytes."""
MAX_BLOCK_VALUES = 1 << 20
"""Writers put 128 to 2,048 values in a block. The limit keeps the kernel's products in range."""
MAX_VARINT_SHIFT = 35
"""Capping the shift keeps an overlong varint from overflowing."""
UINT32_MASK = 0xFFFFFFFF
"""The format defines its sums to wrap round, and prefix lengths have 32 bits."""
DAMAGED = -1
"""The kernel returns this in place of a length."""

Header = dict[int, Any]
"""A decoded `PageHeader` maps field ids to values."""


def longest_prefix(file: Any, chunk: pq.ColumnChunkMetaData, *, is_optional: bool) -> int:
    """Returns the length of the longest prefix that a cell shares with the previous cell.

    Pages in other encodings count as 0. A damaged page raises an UnsupportedEncodingError.
    """
    codec = "LZ4_RAW" if chunk.compression == "LZ4" else chunk.compression
    longest = 0
    try:
        for header, body in _pages(file, chunk):
            values = _prefix_coded_values(header, body, codec, is_optional=is_optional)
            if not values:
                continue
            page_longest = _max_delta_packed(np.frombuffer(values + bytes(WORD_BYTES), np.uint8))
            if page_longest < 0:
                raise UnsupportedEncodingError
            longest = max(longest, page_longest)
    except DECODING_ERRORS:
        raise UnsupportedEncodingError from None
    return longest


def _pages(file: Any, chunk: pq.ColumnChunkMetaData) -> Iterator[tuple[Header, bytes]]:
    """Yields each page's header and body in turn, since a whole chunk might not fit in memory."""
    file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
    data = b""
    bytes_left = chunk.total_compressed_size
    while bytes_left > 0:
        data += file.read(max(0, min(bytes_left, MAX_HEADER_BYTES) - len(data)))
        header, start = read_struct(data, 0)
        stop = start + header[PageHeader.COMPRESSED_PAGE_SIZE]
        size = header[PageHeader.UNCOMPRESSED_PAGE_SIZE]
        if not (start <= stop <= bytes_left and 0 <= size <= chunk.total_uncompressed_size):
            raise UnsupportedEncodingError
        data += file.read(max(0, stop - len(data)))
        yield header, data[start:stop]
        data = data[stop:]
        bytes_left -= stop


def _prefix_coded_values(header: Header, body: bytes, codec: str, *, is_optional: bool) -> bytes:
    """Returns a DELTA_BYTE_ARRAY page without its levels, or no bytes for any other page."""
    size = header[PageHeader.UNCOMPRESSED_PAGE_SIZE]
    if header[PageHeader.TYPE] == PageType.DATA_PAGE_V2:
        data_header = header[PageHeader.DATA_PAGE_HEADER_V2]
        if data_header[DataPageHeaderV2.ENCODING] != Encoding.DELTA_BYTE_ARRAY:
            return b""
        levels_size = (
            data_header[DataPageHeaderV2.DEFINITION_LEVELS_BYTE_LENGTH]
            + data_header[DataPageHeaderV2.REPETITION_LEVELS_BYTE_LENGTH]
        )
        if not data_header.get(DataPageHeaderV2.IS_COMPRESSED, True):
            codec = "UNCOMPRESSED"
        return _decompress(body[levels_size:], size - levels_size, codec)

    if header[PageHeader.TYPE] != PageType.DATA_PAGE:
        return b""
    data_header = header[PageHeader.DATA_PAGE_HEADER]
    if data_header[DataPageHeader.ENCODING] != Encoding.DELTA_BYTE_ARRAY:
        return b""
    page = _decompress(body, size, codec)
    if not is_optional:
        return page
    if data_header[DataPageHeader.DEFINITION_LEVEL_ENCODING] != Encoding.RLE:
        raise UnsupportedEncodingError
    levels_size = int.from_bytes(page[:LENGTH_BYTES], "little")
    return page[LENGTH_BYTES + levels_size :]


def _decompress(body: bytes, size: int, codec: str) -> bytes:
    if codec == "UNCOMPRESSED" or not body:
        return body
    return bytes(pa.decompress(body, size, codec, asbytes=True))


@helper
def _read_varint(page: Array, position: int) -> tuple[int, int]:
    """Returns a varint and the position after it. The page's spare zeros end any varint."""
    number = shift = 0
    while position < len(page):
        number = number | (page[position] & VARINT_MASK) << min(shift, MAX_VARINT_SHIFT)
        shift += VARINT_BITS
        position += 1
        if page[position - 1] < VARINT_MORE:
            break
    return number, position


@helper
def _unzigzag(zigzag: int) -> int:
    return (zigzag >> 1) ^ -(zigzag & 1)


@kernel((reads("uint8"),))
def _max_delta_packed(page: Array) -> int:
    """Returns the largest of the DELTA_BINARY_PACKED values that start the page, or DAMAGED.

    The differences between neighbouring values come in blocks. A block holds its smallest
    difference, a bit width for each of its miniblocks, and then the miniblocks. Those hold the
    amount by which each difference exceeds the smallest.
    """
    end = len(page) - WORD_BYTES
    block_values, position = _read_varint(page, 0)
    miniblock_count, position = _read_varint(page, position)
    values_left, position = _read_varint(page, position)
    first_value, position = _read_varint(page, position)
    if not 0 < miniblock_count <= block_values <= MAX_BLOCK_VALUES or position > end:
        return DAMAGED
    miniblock_values = block_values // miniblock_count
    values_left -= 1  # The first value is in the header.
    value = max_value = _unzigzag(first_value)
    while values_left > 0:
        min_delta, widths_start = _read_varint(page, position)
        position = widths_start + miniblock_count
        if position > end:
            return DAMAGED
        for miniblock in range(miniblock_count):
            count = min(miniblock_values, values_left)
            width = int(np.int64(page[widths_start + miniblock]))
            if count and (width > MAX_BIT_WIDTH or position + ((count * width + 7) >> 3) > end):
                return DAMAGED
            for index in range(count):
                bit = index * width
                word = np.int64(load_word(page, position + (bit >> 3))) >> (bit & 7)
                value = (value + _unzigzag(min_delta) + int(word & (1 << width) - 1)) & UINT32_MASK
                max_value = max(max_value, value)
            values_left -= count
            position += miniblock_values * width >> 3
    return max_value
