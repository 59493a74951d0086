"""This module decodes the common kinds of Parquet column chunk straight to keys.

It exists beside pyarrow because `prepare` of Parquet is measurably slower with pyarrow's decoding.

Any chunk that is unusual or damaged raises an UnsupportedEncodingError. The caller then reads it
with pyarrow, which also reports what is wrong. The kernels run without bounds checks, so every size
that comes from the file is checked before it is used, and every page is copied to a buffer that
ends in a spare word.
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
from clickmill.backends.cpu.parquet.field_ids import (
    DataPageHeader,
    DataPageHeaderV2,
    DictionaryPageHeader,
    Encoding,
    PageHeader,
    PageType,
)
from clickmill.backends.cpu.parquet.thrift import (
    VARINT_BITS,
    VARINT_MASK,
    VARINT_MORE,
    read_struct,
    read_varint,
)
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.cpu.text.fields import LOW_HALF, WORD_BYTES, hex_key
from clickmill.backends.parquet_chunks import ColumnChunk
from clickmill.backends.steps import UnsupportedEncodingError

# These bound the memory that a page can ask for. Larger pages are left to pyarrow.
MAX_PAGE_BYTES = 1 << 24
MAX_PAGE_ROWS = 1 << 20

MAX_BIT_WIDTH = 32
"""Parquet allows a bit-packed value to be this wide."""
MAX_RUN_HEADER_SHIFT = 28
"""A run's header is a 32-bit varint, so its last byte is shifted by this much at most."""
INT32_BYTES = 4
LENGTH_BYTES = 4
"""A PLAIN string follows its length, and so do the levels of a version 1 data page."""
HASH_RECORD_BYTES = LENGTH_BYTES + WORD_BYTES
"""A PLAIN string of eight hex digits takes this many bytes."""

DECODING_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    RecursionError,
    OSError,
    pa.ArrowException,
)
"""Damage raises these: a header's fields may be absent, mistyped, huge or endlessly nested."""

_PLAIN_ENCODINGS = Encoding.PLAIN, Encoding.PLAIN_DICTIONARY
"""Older writers give PLAIN_DICTIONARY as the encoding of a dictionary page's plain values."""
_DICTIONARY_ENCODINGS = Encoding.PLAIN_DICTIONARY, Encoding.RLE_DICTIONARY
_IDENTITY_LEVELS = np.arange(2, dtype=np.uint32)
"""This table lets `_unpack_runs` decode definition levels, which have no dictionary."""

Header = dict[int, Any]
"""A decoded `PageHeader` maps field ids to values."""


class _DataPage(NamedTuple):
    """A decompressed data page. Both of its arrays end in a spare word."""

    row_count: int
    encoding: int
    levels: Array
    """The definition levels, still encoded, are 1 for a row with a value and 0 for a null."""
    values: Array


def has_page_checksums(data: bytes, row_count: int) -> bool:
    """Returns whether every page of a column chunk has a checksum.

    It raises an UnsupportedEncodingError if a checksum is wrong, if the pages do not add up to
    `row_count`, or if a dictionary has long strings, which a decoder would repeat for every row.
    """
    position = 0
    rows_left = row_count
    try:
        while position < len(data):
            header, body, position = _next_page(data, position)
            if PageHeader.CRC not in header:
                return False
            if header[PageHeader.TYPE] == PageType.DICTIONARY_PAGE:
                max_size = HASH_RECORD_BYTES * dictionary_length(header)
                _require(header[PageHeader.UNCOMPRESSED_PAGE_SIZE] <= max_size)
                continue
            if header[PageHeader.TYPE] == PageType.DATA_PAGE_V2:
                page_rows = header[PageHeader.DATA_PAGE_HEADER_V2][DataPageHeaderV2.NUM_VALUES]
            else:
                _require(header[PageHeader.TYPE] == PageType.DATA_PAGE)
                page_rows = header[PageHeader.DATA_PAGE_HEADER][DataPageHeader.NUM_VALUES]
            _require(page_rows > 0 and len(body) > 0)
            rows_left -= page_rows
    except DECODING_ERRORS:
        raise UnsupportedEncodingError from None
    _require(rows_left == 0)
    return True


def dictionary_length(header: Header) -> int:
    """Returns the number of values that a dictionary page's header announces."""
    length: int = header[PageHeader.DICTIONARY_PAGE_HEADER][DictionaryPageHeader.NUM_VALUES]
    return length


def decode_chunk(chunk: ColumnChunk) -> Iterator[tuple[Array, Array]]:
    """Yields the keys and the missing flags of each data page in a column chunk."""
    dictionary = np.empty(0, np.uint32)
    position = 0
    rows_left = chunk.rows
    try:
        while rows_left:
            header, body, position = _next_page(chunk.data, position)
            if header[PageHeader.TYPE] == PageType.DICTIONARY_PAGE:
                dictionary = _decode_dictionary(chunk, header, body)
                continue
            if header[PageHeader.TYPE] == PageType.DATA_PAGE_V2:
                page = _open_data_page_v2(chunk, header, body)
            else:
                page = _open_data_page_v1(chunk, header, body)
            _require(0 < page.row_count <= min(rows_left, MAX_PAGE_ROWS))
            rows_left -= page.row_count
            yield _decode_page(chunk, page, dictionary)
    except DECODING_ERRORS:
        raise UnsupportedEncodingError from None


def take_values(data: bytes, dtype: DTypeLike, rows: Array) -> Array:
    """Returns the values in some rows of a column chunk that clickmill wrote.

    The row indices must ascend, and the column must have no nulls. Each of its pages is a single
    bit-packed run of dictionary indices, so one row can be read without unpacking the others.
    """
    indices = np.empty(len(rows), np.int64)
    first_row = 0
    try:
        header, body, position = _next_page(data, 0)
        _require(header[PageHeader.TYPE] == PageType.DICTIONARY_PAGE)
        size = header[PageHeader.UNCOMPRESSED_PAGE_SIZE]
        dictionary = np.frombuffer(pa.decompress(body, size, "ZSTD"), dtype)
        _require(len(dictionary) == dictionary_length(header))
        while len(rows) and first_row <= rows[-1]:
            header, body, position = _next_page(data, position)
            _require(header[PageHeader.TYPE] == PageType.DATA_PAGE)
            data_header = header[PageHeader.DATA_PAGE_HEADER]
            _require(data_header[DataPageHeader.ENCODING] == Encoding.RLE_DICTIONARY)
            end_row = first_row + data_header[DataPageHeader.NUM_VALUES]
            start, stop = rows.searchsorted([first_row, end_row])
            if start < stop:
                page = _decompress(body, header[PageHeader.UNCOMPRESSED_PAGE_SIZE], "ZSTD")
                indices[start:stop] = _take_codes(page, rows[start:stop] - first_row)
            first_row = end_row
        return dictionary[indices]
    except DECODING_ERRORS:
        raise UnsupportedEncodingError from None


def _take_codes(page: Array, rows: Array) -> Array:
    """Returns the codes in some rows of a page that holds a single bit-packed run.

    The page has the codes' bit width, the run's header, the codes, and a spare word.
    """
    width = int(page[0])
    run_header, codes_start = read_varint(page.data, 1)  # type: ignore[arg-type]
    group_count, is_bit_packed = divmod(run_header, 2)
    _require(is_bit_packed and width <= MAX_BIT_WIDTH and rows[-1] < CODE_GROUP * group_count)
    codes_size = group_count * width
    _require(codes_start + codes_size + WORD_BYTES == len(page))
    # In this view a word starts at every byte, and it holds any code that starts in that byte.
    words: Array = np.ndarray(codes_size + 1, "<i8", page, codes_start, strides=1)
    bits = rows * width
    mask = (1 << width) - 1
    return np.asarray((words[bits >> 3] >> (bits & 7)) & mask)


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedEncodingError


def _next_page(data: bytes, position: int) -> tuple[Header, memoryview, int]:
    """Returns a page's header, its body as stored, and its end. Any checksum is verified."""
    header, start = read_struct(data, position)
    size = header[PageHeader.COMPRESSED_PAGE_SIZE]
    body = memoryview(data)[start : start + size]
    _require(len(body) == size)
    if PageHeader.CRC in header:
        # Thrift's integers are signed, and `crc32` returns an unsigned one.
        _require(header[PageHeader.CRC] % KEY_SPACE == crc32(body))
    return header, body, start + size


def _decode_dictionary(chunk: ColumnChunk, header: Header, body: memoryview) -> Array:
    encoding = header[PageHeader.DICTIONARY_PAGE_HEADER][DictionaryPageHeader.ENCODING]
    _require(encoding in _PLAIN_ENCODINGS)
    values = _decompress(body, header[PageHeader.UNCOMPRESSED_PAGE_SIZE], chunk.codec)
    return _plain_keys(chunk, values, dictionary_length(header))


def _open_data_page_v1(chunk: ColumnChunk, header: Header, body: memoryview) -> _DataPage:
    """Decompresses a page, and then splits it into levels and values."""
    _require(header[PageHeader.TYPE] == PageType.DATA_PAGE)
    data_header = header[PageHeader.DATA_PAGE_HEADER]
    page = _decompress(body, header[PageHeader.UNCOMPRESSED_PAGE_SIZE], chunk.codec)
    levels_start = levels_end = 0
    level_encoding = data_header[DataPageHeader.DEFINITION_LEVEL_ENCODING]
    if chunk.is_optional:
        _require(level_encoding == Encoding.RLE)
        levels_start = LENGTH_BYTES
        levels_end = levels_start + int.from_bytes(page[:LENGTH_BYTES].tobytes(), "little")
    _require(levels_end <= len(page) - WORD_BYTES)
    return _DataPage(
        row_count=data_header[DataPageHeader.NUM_VALUES],
        encoding=data_header[DataPageHeader.ENCODING],
        levels=page[levels_start : levels_end + WORD_BYTES],
        values=page[levels_end:],
    )


def _open_data_page_v2(chunk: ColumnChunk, header: Header, body: memoryview) -> _DataPage:
    """Splits a page into levels and values, and then decompresses only the values."""
    data_header = header[PageHeader.DATA_PAGE_HEADER_V2]
    row_count = data_header[DataPageHeaderV2.NUM_ROWS]
    levels_size = data_header[DataPageHeaderV2.DEFINITION_LEVELS_BYTE_LENGTH]
    _require(0 <= levels_size <= len(body))
    # A flat column has one value for each row, and no repetition levels.
    _require(data_header[DataPageHeaderV2.NUM_VALUES] == row_count)
    _require(data_header[DataPageHeaderV2.REPETITION_LEVELS_BYTE_LENGTH] == 0)
    codec = chunk.codec if data_header.get(DataPageHeaderV2.IS_COMPRESSED, True) else "UNCOMPRESSED"
    values_size = header[PageHeader.UNCOMPRESSED_PAGE_SIZE] - levels_size
    return _DataPage(
        row_count=row_count,
        encoding=data_header[DataPageHeaderV2.ENCODING],
        levels=_copy_with_spare_word("page levels", body[:levels_size]),
        values=_decompress(body[levels_size:], values_size, codec),
    )


def _decompress(body: Any, size: int, codec: str) -> Array:
    """Returns exactly `size` decompressed bytes and a spare word, valid until the next call."""
    _require(0 <= size <= MAX_PAGE_BYTES)
    if codec != "UNCOMPRESSED" and len(body):
        _require(codec in ("ZSTD", "SNAPPY"))
        if codec == "SNAPPY":
            # pyarrow checks zstd's size, but would leave the rest of a short Snappy page unwritten.
            declared_size, _ = read_varint(body, 0)
            _require(declared_size == size)
        body = pa.decompress(body, size, codec)
    _require(len(body) == size)
    return _copy_with_spare_word("page", body)


def _copy_with_spare_word(name: str, content: Any) -> Array:
    """Copies bytes to a scratch array with a spare word at the end, as kernels load whole words."""
    array = scratch(name, len(content) + WORD_BYTES, np.uint8)
    array[:-WORD_BYTES] = np.frombuffer(content, np.uint8)
    return array


def _plain_keys(chunk: ColumnChunk, page: Array, count: int) -> Array:
    """Returns the keys of `count` PLAIN values, which must fill the page exactly."""
    value_bytes = HASH_RECORD_BYTES if chunk.is_text else INT32_BYTES
    _require(count >= 0 and count * value_bytes == len(page) - WORD_BYTES)
    if not chunk.is_text:
        # The zero key is 0 or 2^31, so XOR adds it modulo 2^32.
        return page[:-WORD_BYTES].view(np.uint32) ^ np.uint32(chunk.zero_key)
    keys = np.empty(count, np.uint32)
    _require(_read_hashes(page, keys))
    return keys


def _decode_page(chunk: ColumnChunk, page: _DataPage, dictionary: Array) -> tuple[Array, Array]:
    """Returns a key and a missing flag for each row. The page stores no values for its nulls."""
    row_count = value_count = page.row_count
    levels = scratch("levels", row_count, np.uint32)
    if chunk.is_optional:
        _require(_unpack_runs(page.levels, 0, 1, _IDENTITY_LEVELS, levels))
        value_count = int(np.count_nonzero(levels))

    if page.encoding == Encoding.PLAIN:
        values = _plain_keys(chunk, page.values, value_count)
    else:
        # The first byte is the bit width of the dictionary indices, which follow it.
        width = int(page.values[0]) if value_count else 0
        _require(page.encoding in _DICTIONARY_ENCODINGS and width <= MAX_BIT_WIDTH)
        values = np.empty(value_count, np.uint32)
        _require(_unpack_runs(page.values, 1, width, dictionary, values))

    if value_count == row_count:
        return values, np.zeros(row_count, np.bool_)
    if value_count == 0:
        return np.zeros(row_count, np.uint32), np.ones(row_count, np.bool_)
    keys = np.empty(row_count, np.uint32)
    missing = np.empty(row_count, np.bool_)
    _spread(values, levels, keys, missing)
    return keys, missing


@kernel((reads("uint8"), writes("uint32")))
def _read_hashes(page: Array, keys: Array) -> bool:
    """Converts PLAIN strings to keys, and returns whether every one is eight hex digits."""
    all_valid = True
    for row in range(len(keys)):
        length = load_word(page, row * HASH_RECORD_BYTES) & LOW_HALF
        keys[row], valid = hex_key(load_word(page, row * HASH_RECORD_BYTES + LENGTH_BYTES))
        all_valid &= valid & (length == uint64(WORD_BYTES))
    return all_valid


@kernel((reads("uint8"), INT, INT, reads("uint32"), writes("uint32")))
def _unpack_runs(page: Array, position: int, width: int, table: Array, output: Array) -> bool:
    """Fills `output` with `table[code]` for each code, and returns False if the page is damaged.

    The codes are in Parquet's hybrid of run-length encoding and bit packing. Each run starts with a
    varint. If its lowest bit is set, the other bits count groups of eight bit-packed codes.
    Otherwise they count the repeats of a single code, which is stored in whole bytes.

    Codes are clamped to the table and checked once at the end, which keeps a branch out of the
    loop.
    """
    mask = (uint64(1) << width) - uint64(1)
    last_index = uint64(len(table) - 1)
    filled = 0
    max_code = uint64(0)
    end = len(page) - WORD_BYTES
    while filled < len(output):
        run_header = shift = 0
        while shift == 0 or page[position - 1] >= VARINT_MORE:
            if position >= end or shift > MAX_RUN_HEADER_SHIFT:
                return False
            run_header = run_header | (page[position] & VARINT_MASK) << shift
            shift += VARINT_BITS
            position += 1
        count = min(
            len(output) - filled,
            (run_header >> 1) * CODE_GROUP if run_header & 1 else run_header >> 1,
        )
        run_bytes = (count * width + 7) >> 3 if run_header & 1 else (width + 7) >> 3
        if count == 0 or position + run_bytes > end or len(table) == 0:
            return False
        run = output[filled : filled + count]
        if run_header & 1:
            for index in range(count):
                bit = index * width
                code = (load_word(page, position + (bit >> 3)) >> (bit & 7)) & mask
                run[uint64(index)] = table[min(code, last_index)]
                max_code = max(max_code, code)
        else:
            code = load_word(page, position) & ((uint64(1) << (8 * run_bytes)) - uint64(1))
            run[:] = table[min(code, last_index)]
            max_code = max(max_code, code)
        filled += count
        position += run_bytes
    return bool(filled == 0 or max_code <= last_index)


@kernel((reads("uint32"), reads("uint32"), writes("uint32"), writes("boolean")))
def _spread(values: Array, levels: Array, keys: Array, missing: Array) -> None:
    """Distributes the values to the rows whose level is 1, and flags the other rows as missing.

    A missing row also gets a copy of the next value, which saves a branch.
    """
    index = uint64(0)
    last_index = uint64(len(values) - 1)
    for row in range(len(keys)):
        keys[row], missing[row] = values[min(index, last_index)], levels[row] == 0
        index += uint64(levels[row])
