"""Decodes the usual kind of Parquet column chunk straight to keys.

pyarrow builds nullable strings first, which takes longer than all the counting. Only a chunk that
is ordinary and faultless is decoded here. pyarrow reads any other, and words the errors.
Field numbers and constants are those of parquet.thrift.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32
from numpy import uint64
from numpy.typing import DTypeLike

from clickmill.arrays import CODE_GROUP, KEY_SPACE, Array
from clickmill.backends.cpu.intrinsics import load_word
from clickmill.backends.cpu.jit import INT, kernel, reads, writes
from clickmill.backends.cpu.parquet.thrift import read_struct, read_varint
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.cpu.text.fields import LOW_HALF, WORD_BYTES, hex_key
from clickmill.backends.parquet_chunks import ColumnChunk
from clickmill.backends.steps import UnsupportedEncodingError

MAX_PAGE_BYTES, MAX_PAGE_ROWS = 1 << 24, 1 << 20
LENGTH_BYTES = 4
HASH_RECORD_BYTES = LENGTH_BYTES + WORD_BYTES

DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8
_LEVELS = np.arange(2, dtype=np.uint32)


class _Page(NamedTuple):
    rows: int
    encoding: int
    levels: Array
    """Encoded: 1 for each row with a value, and 0 for the others."""
    values: Array


def has_checked_pages(data: bytes, rows: int) -> bool:
    """Tells whether every page of a column chunk has a checksum.

    It raises an UnusualChunkError if a checksum is wrong, if the pages do not add up to `rows`, or
    if a dictionary has long cells, which a decoder would repeat for every row.
    """
    at = 0
    try:
        while at < len(data):
            header, stored, at = _next_page(data, at)
            if 4 not in header:
                return False
            if header[1] == DICTIONARY_PAGE:
                _require(header[2] <= HASH_RECORD_BYTES * header[7][1])
                continue
            facts = header[8] if header[1] == DATA_PAGE_V2 else header[5]
            _require(header[1] in (DATA_PAGE, DATA_PAGE_V2) and facts[1] > 0 and len(stored))
            rows -= facts[1]
    except (LookupError, TypeError, ValueError, RecursionError):
        raise UnsupportedEncodingError from None
    _require(rows == 0)
    return True


def _next_page(data: bytes, at: int) -> tuple[dict[int, Any], memoryview, int]:
    """Returns a page's header, its stored bytes and its end. Any checksum is verified."""
    header, at = read_struct(data, at)
    stored = memoryview(data)[at : at + header[3]]
    _require(len(stored) == header[3])
    _require(4 not in header or header[4] % KEY_SPACE == crc32(stored))
    return header, stored, at + header[3]


def decode_chunk(chunk: ColumnChunk) -> Iterator[tuple[Array, Array]]:
    dictionary, at, rows_left = np.empty(0, np.uint32), 0, chunk.rows
    try:
        while rows_left:
            header, stored, at = _next_page(chunk.data, at)
            if header[1] == DICTIONARY_PAGE and header[7][2] in (PLAIN, PLAIN_DICTIONARY):
                values = _unpacked(stored, header[2], chunk.codec)
                dictionary = _plain_keys(chunk, values, header[7][1])
                continue
            page = _data_page(chunk, header, stored)
            _require(0 < page.rows <= min(rows_left, MAX_PAGE_ROWS))
            rows_left -= page.rows
            yield _decode_page(chunk, page, dictionary)
    except (LookupError, TypeError, ValueError, RecursionError, OSError, pa.ArrowException):
        raise UnsupportedEncodingError from None


def take_values(data: bytes, dtype: DTypeLike, rows: Array) -> Array:
    """Returns the values in these rising rows of a column chunk that clickmill wrote.

    The column has no nulls. Each of its pages is one bit-packed run of places in the dictionary,
    so a row's place is found without unpacking the others.
    """
    places, first = np.empty(len(rows), np.int64), 0
    try:
        header, stored, at = _next_page(data, 0)
        _require(header[1] == DICTIONARY_PAGE)
        dictionary = np.frombuffer(pa.decompress(stored, header[2], "ZSTD"), dtype)
        _require(len(dictionary) == header[7][1])
        while len(rows) and first <= rows[-1]:
            header, stored, at = _next_page(data, at)
            _require(header[1] == DATA_PAGE and header[5][2] == RLE_DICTIONARY)
            start, stop = rows.searchsorted([first, first + header[5][1]])
            if start < stop:
                page = _unpacked(stored, header[2], "ZSTD")
                places[start:stop] = _take_codes(page, rows[start:stop] - first)
            first += header[5][1]
        return dictionary[places]
    except (LookupError, TypeError, ValueError, RecursionError, OSError, pa.ArrowException):
        raise UnsupportedEncodingError from None


def _take_codes(page: Array, rows: Array) -> Array:
    """The page has the codes' width, the header of a run, the codes, and a spare word."""
    width, (head, at) = int(page[0]), read_varint(page.data, 1)  # type: ignore[arg-type]
    groups, is_packed = divmod(head, 2)
    _require(is_packed and width <= 32 and rows[-1] < CODE_GROUP * groups)
    _require(at + groups * width + WORD_BYTES == len(page))
    # A word starts at every byte, and holds any code that starts in that byte.
    words: Array = np.ndarray(groups * width + 1, "<i8", page, at, strides=1)
    bits = rows * width
    return np.asarray(words[bits >> 3] >> (bits & 7) & (1 << width) - 1)


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedEncodingError


def _data_page(chunk: ColumnChunk, header: dict[int, Any], stored: memoryview) -> _Page:
    if header[1] == DATA_PAGE_V2:  # Its levels are never compressed.
        facts = header[8]
        levels, codec = facts[5], chunk.codec if facts.get(7, True) else "UNCOMPRESSED"
        _require(facts[1] == facts[3] and facts[6] == 0 and 0 <= levels <= len(stored))
        values = _unpacked(stored[levels:], header[2] - levels, codec)
        return _Page(facts[1], facts[4], _padded("page levels", stored[:levels]), values)
    facts, page = header[5], _unpacked(stored, header[2], chunk.codec)
    start = end = 0
    if chunk.is_optional:
        start = LENGTH_BYTES
        end = start + int.from_bytes(page[:start].tobytes(), "little")
    _require(header[1] == DATA_PAGE and end <= len(page) - WORD_BYTES)
    _require(facts[3] == RLE or not chunk.is_optional)
    return _Page(facts[1], facts[2], page[start : end + WORD_BYTES], page[end:])


def _unpacked(stored: Any, size: int, codec: str) -> Array:
    _require(0 <= size <= MAX_PAGE_BYTES)
    if codec != "UNCOMPRESSED" and len(stored):
        # pyarrow checks zstd's size, but would leave the rest of a short Snappy page unwritten.
        _require(codec == "ZSTD" or (codec == "SNAPPY" and read_varint(stored, 0)[0] == size))
        stored = pa.decompress(stored, size, codec)
    _require(len(stored) == size)
    return _padded("page", stored)


def _padded(name: str, content: Any) -> Array:
    """With a spare word at the end, since whole words are read."""
    array = scratch(name, len(content) + WORD_BYTES, np.uint8)
    array[:-WORD_BYTES] = np.frombuffer(content, np.uint8)
    return array


def _plain_keys(chunk: ColumnChunk, page: Array, count: int) -> Array:
    _require(0 <= count * (HASH_RECORD_BYTES if chunk.is_text else 4) == len(page) - WORD_BYTES)
    if not chunk.is_text:
        return page[:-WORD_BYTES].view(np.uint32) ^ np.uint32(chunk.zero_key)
    keys = np.empty(count, np.uint32)
    _require(_read_hashes(page, keys))
    return keys


def _decode_page(chunk: ColumnChunk, page: _Page, dictionary: Array) -> tuple[Array, Array]:
    rows = filled = page.rows
    levels = scratch("levels", rows, np.uint32)
    if chunk.is_optional:
        _require(_unpack_runs(page.levels, 0, 1, _LEVELS, levels))
        filled = int(np.count_nonzero(levels))
    if page.encoding == PLAIN:
        values = _plain_keys(chunk, page.values, filled)
    else:
        values, width = np.empty(filled, np.uint32), int(page.values[0]) if filled else 0
        _require(page.encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY) and width <= 32)
        _require(_unpack_runs(page.values, 1, width, dictionary, values))
    if filled in (0, rows):
        return values if filled else np.zeros(rows, np.uint32), np.full(rows, not filled)
    keys, missing = np.empty(rows, np.uint32), np.empty(rows, np.bool_)
    _spread(values, levels, keys, missing)
    return keys, missing


@kernel((reads("uint8"), writes("uint32")))
def _read_hashes(page: Array, keys: Array) -> bool:
    all_valid = True
    for row in range(len(keys)):
        length = load_word(page, row * HASH_RECORD_BYTES) & LOW_HALF
        keys[row], valid = hex_key(load_word(page, row * HASH_RECORD_BYTES + LENGTH_BYTES))
        all_valid &= valid & (length == uint64(WORD_BYTES))
    return all_valid


@kernel((reads("uint8"), INT, INT, reads("uint32"), writes("uint32")))
def _unpack_runs(page: Array, at: int, width: int, table: Array, out: Array) -> bool:
    """Fill `out` from `table`, by codes in Parquet's mix of repeated and bit-packed runs."""
    mask, last = (uint64(1) << width) - uint64(1), uint64(len(table) - 1)
    filled, greatest, end = 0, uint64(0), len(page) - WORD_BYTES
    while filled < len(out):
        head = shift = 0
        while shift == 0 or page[at - 1] >= 0x80:
            if at >= end or shift > 28:
                return False
            head, shift, at = head | (page[at] & 0x7F) << shift, shift + 7, at + 1
        count = min(len(out) - filled, (head >> 1) * 8 if head & 1 else head >> 1)
        needed = (count * width + 7) >> 3 if head & 1 else (width + 7) >> 3
        if count == 0 or at + needed > end or len(table) == 0:
            return False
        run = out[filled : filled + count]
        if head & 1:
            for index in range(count):
                bit = index * width
                code = (load_word(page, at + (bit >> 3)) >> (bit & 7)) & mask
                run[uint64(index)], greatest = table[min(code, last)], max(greatest, code)
        else:
            code = load_word(page, at) & ((uint64(1) << (8 * needed)) - uint64(1))
            run[:], greatest = table[min(code, last)], max(greatest, code)
        filled, at = filled + count, at + needed
    return bool(filled == 0 or greatest <= last)


@kernel((reads("uint32"), reads("uint32"), writes("uint32"), writes("boolean")))
def _spread(values: Array, levels: Array, keys: Array, missing: Array) -> None:
    """A missing row takes the next value too, which spares a branch."""
    place, last = uint64(0), uint64(len(values) - 1)
    for row in range(len(keys)):
        keys[row], missing[row] = values[min(place, last)], levels[row] == 0
        place += uint64(levels[row])
