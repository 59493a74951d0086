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
import pyarrow.parquet as pq
from isal.isal_zlib import crc32

from clickmill.arrays import CODE_GROUP, KEY_SPACE, Array, IndexedColumn
from clickmill.backends.cpu.parquet import page_values
from clickmill.backends.cpu.parquet.field_ids import (
    DataPageHeader,
    DataPageHeaderV2,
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
    LEVELS_IN_BODY,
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

PAGE = np.dtype(
    [
        ("kind", np.int64),  # This is one of the kinds in page_values.py.
        ("count", np.int64),  # This counts the rows, or else a dictionary's entries.
        ("size", np.int64),  # The body has this size once it is decompressed.
        ("levels_size", np.int64),  # A version 2 page starts with levels that are not compressed.
        ("start", np.int64),  # The body lies between these two offsets in the chunk.
        ("end", np.int64),
        ("is_compressed", np.int64),
        ("has_checksum", np.int64),
    ]
)
"""A page whose header has been checked. Code for whole arrays of these holds the GIL less."""


class ChunkPages(NamedTuple):
    """Some or all pages of a column chunk, as they are stored."""

    chunk: Array
    """The bytes that `read_chunk` returned."""
    codec: str
    pages: Array
    """An array of `PAGE`, which starts with the dictionary if the chunk has one."""


def read_chunk(file: Any, metadata: pq.ColumnChunkMetaData) -> Array:
    """Returns the stored bytes of a column chunk, and then COPY_BYTES spare ones."""
    start = metadata.dictionary_page_offset or metadata.data_page_offset
    size = metadata.total_compressed_size
    require(start >= 0 and 0 <= size <= MAX_CHUNK_BYTES)
    chunk = np.empty(size + COPY_BYTES, np.uint8)
    file.seek(start)
    require(file.readinto(chunk[:size].data) == size)
    return chunk


def reread_pages(file: Any, metadata: pq.ColumnChunkMetaData, pages: Array) -> Array:
    """Works like `read_chunk`, but fills in only some pages that `read_pages` has returned.

    They must be consecutive, apart from the first, which may be the dictionary.
    """
    chunk = np.empty(metadata.total_compressed_size + COPY_BYTES, np.uint8)
    for consecutive in pages[:1], pages[1:]:
        if len(consecutive):
            start, end = int(consecutive["start"][0]), int(consecutive["end"][-1])
            file.seek((metadata.dictionary_page_offset or metadata.data_page_offset) + start)
            require(file.readinto(chunk[start:end].data) == end - start)
    return chunk


def read_pages(chunk: Array, row_count: int, *, is_optional: bool) -> Array:
    """Returns a `PAGE` for each page in what `read_chunk` returned. Checksums are verified."""
    headers = read_headers(chunk[:-COPY_BYTES])
    pages = _check_headers(headers.T, is_optional=is_optional)
    is_data = pages["kind"] != DICTIONARY
    require(is_data[1:].all() and pages["count"][is_data].sum() == row_count)
    view = chunk.data
    # Thrift's integers are signed, and `crc32` returns an unsigned one.
    checks = np.array([pages["start"], pages["end"], headers[:, PageHeader.CRC] % KEY_SPACE])
    for start, end, checksum in checks.T[pages["has_checksum"] == 1].tolist():
        require(crc32(view[start:end]) == checksum)
    return pages


def decode_pages(chunks: Sequence[ChunkPages], column: ColumnType) -> IndexedColumn:
    """Returns the rows of consecutive pages, valid until this thread decodes others."""
    pages = np.concatenate([chunk.pages for chunk in chunks])
    page_rows = pages["count"][pages["kind"] != DICTIONARY]
    row_count = int(page_rows.sum())
    max_page_rows = int(page_rows.max())
    size = int(pages["size"].sum())
    require(max_page_rows <= MAX_PAGE_ROWS and pages["size"].max() <= MAX_PAGE_BYTES)
    require(size <= MAX_BYTES_PER_ROW * row_count + MAX_PAGE_BYTES)
    content = scratch("pages", size + SPARE_BYTES, np.uint8)
    offset = 0
    for chunk in chunks:
        offset = _decompress_pages(chunk, content, offset)

    value_bytes = HASH_RECORD_BYTES if column.is_text else INT32_BYTES
    keys = scratch("page keys", size // value_bytes + 1, np.uint32)
    indices = scratch("page indices", row_count, np.uint32)
    key_count = page_values.decode_pages(
        content,
        np.array([pages["kind"], pages["count"], pages["size"], pages["levels_size"]]),
        column.is_optional,
        column.is_text,
        column.zero_key,
        keys,
        indices,
        scratch("page levels", max_page_rows + CODE_GROUP, np.uint32),
        scratch("page codes", max_page_rows + CODE_GROUP, np.uint32),
    )
    require(key_count != page_values.DAMAGED)
    return IndexedColumn(keys[:key_count], indices)


def decompress(stored: Array, size: int, codec: str) -> Array:
    """Returns the `size` bytes of a page that is compressed with zstd, or not at all."""
    require(0 <= size <= MAX_PAGE_BYTES)
    if codec != UNCOMPRESSED:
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


def _check_headers(header: Array, *, is_optional: bool) -> Array:
    """Returns a `PAGE` for each header. `header[field]` has that field's value for all pages."""
    nested = header[NESTED:]

    def has_type(page_type: int, nested_struct: int) -> Array:
        return (header[PageHeader.TYPE] == page_type) & (nested[0] == nested_struct)  # type: ignore[no-any-return]

    is_dictionary = has_type(PageType.DICTIONARY_PAGE, PageHeader.DICTIONARY_PAGE_HEADER)
    is_v1 = has_type(PageType.DATA_PAGE, PageHeader.DATA_PAGE_HEADER)
    is_v2 = has_type(PageType.DATA_PAGE_V2, PageHeader.DATA_PAGE_HEADER_V2)
    # A dictionary's header has its count and its encoding in the same fields as a version 1 page.
    count = nested[DataPageHeader.NUM_VALUES]
    encoding = np.where(is_v2, nested[DataPageHeaderV2.ENCODING], nested[DataPageHeader.ENCODING])
    is_plain = encoding == Encoding.PLAIN
    # Older writers give this encoding to both a dictionary and the indices into it.
    is_old_dictionary = encoding == Encoding.PLAIN_DICTIONARY
    is_indexed = is_old_dictionary | (encoding == Encoding.RLE_DICTIONARY)
    size = header[PageHeader.UNCOMPRESSED_PAGE_SIZE]
    stored_size = header[PageHeader.COMPRESSED_PAGE_SIZE]
    levels_size = nested[DataPageHeaderV2.DEFINITION_LEVELS_BYTE_LENGTH]

    if is_optional:
        is_v1 &= nested[DataPageHeader.DEFINITION_LEVEL_ENCODING] == Encoding.RLE
    # A flat column has one value for each row, and no repetition levels.
    is_v2 &= nested[DataPageHeaderV2.NUM_ROWS] == count
    is_v2 &= nested[DataPageHeaderV2.REPETITION_LEVELS_BYTE_LENGTH] == 0
    is_v2 &= (levels_size >= 0) & (levels_size <= np.minimum(size, stored_size))
    is_valid = is_dictionary & (count >= 0) & (is_plain | is_old_dictionary)
    is_valid |= (is_v1 | is_v2) & (count > 0) & (is_plain | is_indexed)
    require((is_valid & (size >= 0)).all())

    pages = np.empty(len(count), PAGE)
    pages["kind"] = np.where(
        is_dictionary, DICTIONARY, np.where(is_plain, PLAIN_DATA, INDEXED_DATA)
    )
    pages["count"] = count
    pages["size"] = size
    pages["levels_size"] = np.where(is_v2, levels_size, LEVELS_IN_BODY)
    pages["start"] = header[BODY_START]
    pages["end"] = header[BODY_START] + stored_size
    # A version 2 page is compressed unless the field is present and false.
    pages["is_compressed"] = ~is_v2 | (nested[DataPageHeaderV2.IS_COMPRESSED] != 0)
    pages["has_checksum"] = header[PageHeader.CRC] != ABSENT
    return pages


def _decompress_pages(stored: ChunkPages, content: Array, offset: int) -> int:
    """Decompresses the pages one after another to `content[offset:]`, and returns their end."""
    chunk, codec, pages = stored
    levels_size = np.maximum(pages["levels_size"], 0)
    ends = offset + np.cumsum(pages["size"])
    # This has the start and the end of each page's values, in the chunk and then in the content.
    spans = np.stack(
        [pages["start"] + levels_size, pages["end"], ends - pages["size"] + levels_size, ends], 1
    )
    is_compressed = (pages["is_compressed"] == 1) & (spans[:, 0] < spans[:, 1])
    is_snappy = is_compressed & (codec == SNAPPY)
    require(decompress_streams(chunk, spans[is_snappy], content))
    # The rest comes afterwards, because Snappy's output spills past its end.
    for page in np.flatnonzero(~is_snappy | (levels_size > 0)):
        start, end, target, target_end = spans[page]
        content[target - levels_size[page] : target] = chunk[start - levels_size[page] : start]
        if not is_snappy[page]:
            page_codec = codec if is_compressed[page] else UNCOMPRESSED
            content[target:target_end] = decompress(
                chunk[start:end], target_end - target, page_codec
            )
    return int(ends[-1])
