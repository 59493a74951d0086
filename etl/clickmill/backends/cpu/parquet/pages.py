"""This module checks and decompresses the pages of the common kinds of Parquet column chunk.

It exists beside pyarrow because `prepare` of Parquet is measurably slower with pyarrow's decoding.

Any chunk that is unusual or damaged raises an UnsupportedEncodingError. The caller then reads it
with pyarrow, which also reports what is wrong. The kernels run without bounds checks, so every size
that comes from the file is checked before it is used.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal.isal_zlib import crc32

from clickmill.arrays import CODE_GROUP, KEY_SPACE, Array, IndexedColumn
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
from clickmill.backends.cpu.parquet.snappy import COPY_BYTES, decompress_streams
from clickmill.backends.cpu.scratch import scratch
from clickmill.backends.parquet_chunks import ColumnType
from clickmill.backends.steps import UnsupportedEncodingError

# These bound the memory that pages can ask for. Larger ones are left to pyarrow.
MAX_CHUNK_BYTES = 1 << 31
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

# These are pyarrow's names for the codecs.
SNAPPY = "SNAPPY"
ZSTD = "ZSTD"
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
    chunk: Array
    start: int
    """The offset in `chunk` at which the body starts."""
    end: int
    codec: str
    levels_size: int | None
    """The size of the uncompressed levels that a version 2 page starts with. Otherwise None."""
    has_checksum: bool


def read_chunk(file: Any, metadata: pq.ColumnChunkMetaData) -> Array:
    """Returns the stored bytes of a column chunk, and then COPY_BYTES spare ones."""
    start = metadata.dictionary_page_offset or metadata.data_page_offset
    size = metadata.total_compressed_size
    require(start >= 0 and 0 <= size <= MAX_CHUNK_BYTES)
    chunk = np.empty(size + COPY_BYTES, np.uint8)
    file.seek(start)
    require(file.readinto(chunk[:size].data) == size)
    return chunk


def read_pages(chunk: Array, codec: str, row_count: int, *, is_optional: bool) -> list[Page]:
    """Returns the pages in what `read_chunk` returned. Any checksums are verified."""
    view = chunk.data
    pages: list[Page] = []
    for header in read_headers(chunk[:-COPY_BYTES]):
        page = _page(header, chunk, codec, is_optional=is_optional)
        require(page.kind != DICTIONARY or not pages)
        if page.has_checksum:
            # Thrift's integers are signed, and `crc32` returns an unsigned one.
            require(header[PageHeader.CRC] % KEY_SPACE == crc32(view[page.start : page.end]))
        pages.append(page)
    require(sum(page.count for page in pages if page.kind != DICTIONARY) == row_count)
    return pages


def decode_pages(pages: Sequence[Page], column: ColumnType) -> IndexedColumn:
    """Returns the rows of consecutive pages, valid until this thread decodes others.

    The pages may come from several chunks. Each chunk's pages must follow their dictionary.
    """
    page_rows = [page.count for page in pages if page.kind != DICTIONARY]
    size = sum(page.size for page in pages)
    require(max(page_rows) <= MAX_PAGE_ROWS and max(page.size for page in pages) <= MAX_PAGE_BYTES)
    require(size <= MAX_BYTES_PER_ROW * sum(page_rows) + MAX_PAGE_BYTES)
    content = scratch("pages", size + SPARE_BYTES, np.uint8)
    _decompress_pages(pages, content)

    value_bytes = HASH_RECORD_BYTES if column.is_text else INT32_BYTES
    keys = scratch("page keys", size // value_bytes + 1, np.uint32)
    indices = scratch("page indices", sum(page_rows), np.uint32)
    key_count = page_values.decode_pages(
        content,
        _describe_pages(pages, content.data, is_optional=column.is_optional),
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


def decompress(stored: Array, size: int, codec: str) -> Array:
    """Returns the `size` bytes of a page that is compressed with zstd, or not at all."""
    require(0 <= size <= MAX_PAGE_BYTES)
    if codec != UNCOMPRESSED and len(stored):
        require(codec == ZSTD)
        try:
            stored = np.frombuffer(pa.decompress(stored, size, ZSTD), np.uint8)
        except DECODING_ERRORS:
            raise UnsupportedEncodingError from None
    require(len(stored) == size)
    return stored


def require(condition: object) -> None:
    """Leaves the chunk to pyarrow unless the condition holds."""
    if not condition:
        raise UnsupportedEncodingError


def _page(header: list[int], chunk: Array, codec: str, *, is_optional: bool) -> Page:
    start = header[BODY_START]
    end = start + header[PageHeader.COMPRESSED_PAGE_SIZE]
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
        require(0 <= levels_size <= end - start)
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
    has_checksum = header[PageHeader.CRC] != ABSENT
    return Page(kind, count, size, chunk, start, end, codec, levels_size, has_checksum)


def _decompress_pages(pages: Sequence[Page], content: Array) -> None:
    """Decompresses the pages one after another into `content`."""
    others = []
    start = 0
    for _, same_chunk in itertools.groupby(pages, lambda page: id(page.chunk)):
        snappy_streams = []
        for page in same_chunk:
            levels_size = page.levels_size or 0
            values_start = page.start + levels_size
            if levels_size:
                others.append((start, levels_size, page.chunk[page.start : values_start], UNCOMPRESSED))
            target = start + levels_size
            start += page.size
            if page.codec == SNAPPY and values_start < page.end:
                snappy_streams.append((values_start, page.end, target, start))
            else:
                others.append((target, start - target, page.chunk[values_start : page.end], page.codec))
        if snappy_streams:
            require(decompress_streams(page.chunk, np.array(snappy_streams, np.int64), content))
    # These come last, because Snappy's output spills past its end.
    for target, size, stored, codec in others:
        content[target : target + size] = decompress(stored, size, codec)


def _describe_pages(pages: Sequence[Page], content: memoryview, *, is_optional: bool) -> Array:
    """Returns the table that describes the decompressed pages to the kernel."""
    table = []
    start = 0
    for page in pages:
        end = start + page.size
        levels_start = start
        values_start = start + (page.levels_size or 0)
        if is_optional and page.levels_size is None and page.kind != DICTIONARY:
            levels_start += LENGTH_BYTES
            values_start = levels_start + int.from_bytes(content[start:levels_start], "little")
            require(values_start <= end)
        table.append((page.kind, page.count, levels_start, values_start, end))
        start = end
    return np.array(table, np.int64)
