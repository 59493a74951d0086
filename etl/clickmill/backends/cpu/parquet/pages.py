"""This module checks and decompresses the pages of the common kinds of Parquet column chunk.

It exists beside pyarrow because `prepare` of Parquet is measurably slower with pyarrow's decoding.

Any chunk that is unusual or damaged raises an UnsupportedEncodingError. The caller then reads it
with pyarrow, which also reports what is wrong. The kernels run without bounds checks, so every size
that comes from the file is checked before it is used.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from clickmill.arrays import CODE_GROUP, KEY_SPACE, IndexedColumn
from clickmill.backends.cpu.parquet import page_values
from clickmill.backends.cpu.parquet.field_ids import (
    DataPageHeader,
    DataPageHeaderV2,
    DictionaryPageHeader,
    Encoding,
    PageHeader,
    PageType,
)
from clickmill.backends.cpu.parquet.page_headers import ABSENT, BODY_START, NESTED, read_headers
from clickmill.backends.cpu.parquet.page_values import (
    DICTIONARY,
    HASH_RECORD_BYTES,
    INDEXED_DATA,
    INT32_BYTES,
    LENGTH_BYTES,
    PLAIN_DATA,
    SPARE_BYTES,
)
from clickmill.backends.cpu.parquet.thrift import read_varint
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.parquet_chunks import ColumnType
from clickmill.backends.steps import UnsupportedEncodingError

# These bound the memory that pages can ask for. Larger ones are left to pyarrow.
MAX_PAGE_BYTES = 1 << 24
MAX_PAGE_ROWS = 1 << 20
MAX_BYTES_PER_ROW = 16
"""The pages that are decoded together may have this many bytes for each row, and one page more."""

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

_CODECS = {"SNAPPY": pa.Codec("snappy"), "ZSTD": pa.Codec("zstd")}
UNCOMPRESSED = "UNCOMPRESSED"

# Older writers give PLAIN_DICTIONARY as the encoding of both a dictionary and the indices into it.
_DICTIONARY_PAGE_ENCODINGS = Encoding.PLAIN, Encoding.PLAIN_DICTIONARY
_KIND_BY_ENCODING = {
    Encoding.PLAIN: PLAIN_DATA,
    Encoding.PLAIN_DICTIONARY: INDEXED_DATA,
    Encoding.RLE_DICTIONARY: INDEXED_DATA,
}


class Page(NamedTuple):
    """A page as it is stored, whose header has been checked."""

    kind: int
    """This is one of the kinds in page_values.py."""
    count: int  # type: ignore[assignment]
    """The number of rows, or of a dictionary's entries."""
    size: int
    """The size of the body once it is decompressed."""
    body: memoryview
    codec: str
    levels_size: int | None
    """The size of the uncompressed levels that a version 2 page starts with. Otherwise None."""
    has_checksum: bool


def read_pages(data: bytes, codec: str, row_count: int, *, is_optional: bool) -> list[Page]:
    """Returns the pages of a chunk of `row_count` rows. Any checksums are verified."""
    view = memoryview(data)
    pages: list[Page] = []
    for header in read_headers(data):
        start = header[BODY_START]
        body = view[start : start + header[PageHeader.COMPRESSED_PAGE_SIZE]]
        # Thrift's integers are signed, and `crc32` returns an unsigned one.
        checksum = header[PageHeader.CRC]
        require(checksum == ABSENT or checksum % KEY_SPACE == crc32(body))
        page = _page(header, body, codec, is_optional=is_optional)
        require(page.kind != DICTIONARY or not pages)
        pages.append(page)
    require(sum(page.count for page in pages if page.kind != DICTIONARY) == row_count)
    return pages


def decode_pages(pages: Sequence[Page], column: ColumnType) -> IndexedColumn:
    """Returns the rows of consecutive pages, valid until this thread decodes others.

    The pages may come from several chunks. Each chunk's pages must follow their dictionary.
    """
    page_rows = [page.count for page in pages if page.kind != DICTIONARY]
    size = sum(page.size for page in pages)
    require(size <= MAX_BYTES_PER_ROW * sum(page_rows) + MAX_PAGE_BYTES)
    content = scratch("pages", size + SPARE_BYTES, np.uint8)
    layout = _decompress_pages(pages, content.data, is_optional=column.is_optional)

    value_bytes = HASH_RECORD_BYTES if column.is_text else INT32_BYTES
    keys = scratch("page keys", size // value_bytes + 1, np.uint32)
    indices = scratch("page indices", sum(page_rows), np.uint32)
    key_count = page_values.decode_pages(
        content,
        np.array(layout, np.int64),
        column.is_optional,
        column.is_text,
        column.zero_key,
        keys,
        indices,
        scratch("page levels", max(page_rows) + CODE_GROUP, np.uint32),
        scratch("page codes", max(page_rows) + CODE_GROUP, np.uint32),
    )
    require(key_count != page_values.DAMAGED)
    return IndexedColumn(keys[:key_count], indices)


def decompress(body: Any, size: int, codec: str) -> Any:
    """Returns a buffer of exactly `size` decompressed bytes."""
    require(0 <= size <= MAX_PAGE_BYTES)
    if codec != UNCOMPRESSED and len(body):
        try:
            # pyarrow checks zstd's size, but would leave the rest of a short Snappy page unwritten.
            require(codec != "SNAPPY" or read_varint(body, 0)[0] == size)
            body = _CODECS[codec].decompress(body, size)
        except DECODING_ERRORS:
            raise UnsupportedEncodingError from None
    require(len(body) == size)
    return body


def require(condition: object) -> None:
    """Leaves the chunk to pyarrow unless the condition holds."""
    if not condition:
        raise UnsupportedEncodingError


def _page(header: list[int], body: memoryview, codec: str, *, is_optional: bool) -> Page:
    fields = header[NESTED:]
    page_type = header[PageHeader.TYPE], fields[0]
    levels_size = None
    if page_type == (PageType.DATA_PAGE, PageHeader.DATA_PAGE_HEADER):
        count = fields[DataPageHeader.NUM_VALUES]
        kind = _KIND_BY_ENCODING.get(fields[DataPageHeader.ENCODING])
        level_encoding = fields[DataPageHeader.DEFINITION_LEVEL_ENCODING]
        require(level_encoding == Encoding.RLE if is_optional else level_encoding != ABSENT)
    elif page_type == (PageType.DATA_PAGE_V2, PageHeader.DATA_PAGE_HEADER_V2):
        count = fields[DataPageHeaderV2.NUM_ROWS]
        kind = _KIND_BY_ENCODING.get(fields[DataPageHeaderV2.ENCODING])
        levels_size = fields[DataPageHeaderV2.DEFINITION_LEVELS_BYTE_LENGTH]
        require(0 <= levels_size <= len(body))
        # A flat column has one value for each row, and no repetition levels.
        require(fields[DataPageHeaderV2.NUM_VALUES] == count)
        require(fields[DataPageHeaderV2.REPETITION_LEVELS_BYTE_LENGTH] == 0)
        if not fields[DataPageHeaderV2.IS_COMPRESSED]:  # It is compressed if the field is absent.
            codec = UNCOMPRESSED
    else:
        require(page_type == (PageType.DICTIONARY_PAGE, PageHeader.DICTIONARY_PAGE_HEADER))
        require(fields[DictionaryPageHeader.ENCODING] in _DICTIONARY_PAGE_ENCODINGS)
        count = fields[DictionaryPageHeader.NUM_VALUES]
        kind = DICTIONARY
    size = header[PageHeader.UNCOMPRESSED_PAGE_SIZE]
    has_valid_count = count >= 0 if kind == DICTIONARY else count > 0
    if kind is None or not has_valid_count or size < (levels_size or 0):
        raise UnsupportedEncodingError
    return Page(kind, count, size, body, codec, levels_size, header[PageHeader.CRC] != ABSENT)


def _decompress_pages(
    pages: Sequence[Page], content: memoryview, *, is_optional: bool
) -> list[tuple[int, int, int, int, int]]:
    """Decompresses the pages one after another into `content`, and describes them to the kernel."""
    layout = []
    start = 0
    for kind, count, size, body, codec, levels_size, _ in pages:
        require(kind == DICTIONARY or count <= MAX_PAGE_ROWS)
        end = start + size
        levels_start = start
        values_start = start + (levels_size or 0)
        if levels_size:
            content[start:values_start] = body[:levels_size]
        decompressed = decompress(body[levels_size:], end - values_start, codec)
        content[values_start:end] = memoryview(decompressed).cast("B") if size else b""
        if is_optional and levels_size is None and kind != DICTIONARY:
            levels_start += LENGTH_BYTES
            values_start = levels_start + int.from_bytes(content[start:levels_start], "little")
            require(values_start <= end)
        layout.append((kind, count, levels_start, values_start, end))
        start = end
    return layout
