"""This module writes dictionary-encoded columns as Parquet.

A staged column is already what Parquet stores: a dictionary and bit-packed indices into it. pyarrow
accepts numbers only as one value for each row, and hashes them all again, which alone costs more
than the rest of `prepare`. Row groups are encoded separately from the footer, so that many tasks
can fill one file.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from clickmill.arrays import CODE_GROUP, Array, Codes
from clickmill.backends.code_compression import compress
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.counting.hash_table import gather, index_column
from clickmill.backends.cpu.counting.merging import INDEX_MASK, sorted_entries
from clickmill.backends.cpu.jit import kernel, reads, writes
from clickmill.backends.cpu.parquet.field_ids import (
    ColumnChunk,
    ColumnMetaData,
    ColumnOrder,
    CompressionCodec,
    ConvertedType,
    DataPageHeader,
    DictionaryPageHeader,
    Encoding,
    FieldRepetitionType,
    FileMetaData,
    IntType,
    KeyValue,
    LogicalType,
    PageHeader,
    PageType,
    RowGroup,
    SchemaElement,
    Statistics,
    Type,
)
from clickmill.backends.cpu.parquet.page_values import LENGTH_BYTES
from clickmill.backends.cpu.parquet.thrift import (
    FALSE,
    Value,
    binary,
    i8,
    i32,
    i64,
    list_of,
    struct,
    varint,
)
from clickmill.backends.parquet_chunks import PARQUET_MAGIC, ChunkMetadata
from clickmill.backends.steps import OutputColumn
from clickmill.schema import Column, Schema

PAGE_ROWS = 1 << 17
"""The number of rows in a data page. The last page of a column chunk may have fewer."""

_PHYSICAL_TYPES = {
    "int32": i32(Type.INT32),
    "uint32": i32(Type.INT32),
    "int64": i32(Type.INT64),
    "float32": i32(Type.FLOAT),
}
_UINT32_LOGICAL_TYPE = struct(
    {LogicalType.INTEGER: struct({IntType.BIT_WIDTH: i8(32), IntType.IS_SIGNED: FALSE})}
)
_PLAIN = i32(Encoding.PLAIN)
_RLE = i32(Encoding.RLE)
_RLE_DICTIONARY = i32(Encoding.RLE_DICTIONARY)
_DATA_PAGE = i32(PageType.DATA_PAGE)
_DICTIONARY_PAGE = i32(PageType.DICTIONARY_PAGE)
_ZSTD = i32(CompressionCodec.ZSTD)

EncodedChunk = tuple[list[Any], ChunkMetadata]
"""The buffers of an encoded column chunk, and the chunk's metadata for the footer."""


class Page(NamedTuple):
    """An encoded page, which is written as its header and then its compressed body."""

    header: bytes
    compressed: Any
    uncompressed_size: int
    is_dictionary: bool = False


def write_parquet(
    codes: Sequence[Codes],
    schema: Schema,
    outputs: Sequence[OutputColumn],
    metadata: Mapping[str, str],
) -> Iterator[Any]:
    """Returns an iterator over the buffers of a Parquet file with one row group.

    Each column is encoded only when the iterator reaches it.
    """

    def encode(output: OutputColumn) -> EncodedChunk:
        dictionary, remap = dictionary_of(output.values, output.value_rows)
        indices = bit_packing.unpack_codes(output.source_codes(codes, schema))
        if not output.is_optional:
            return _encode_chunk(dictionary, remap, indices, None)
        is_present = indices < len(output.values)
        return _encode_chunk(dictionary, remap, indices[is_present], is_present)

    return parquet_file(outputs, map(encode, outputs), metadata)


def dictionary_of(
    values: Array, value_rows: Callable[[], Array] | None = None
) -> tuple[Array, Array]:
    """Returns the distinct 32-bit values, and the index of each of `values` among them.

    Rare categories share one id, so the dictionary shrinks and the codes need fewer bits. The
    values with the most rows come first, which compresses best. `value_rows` returns the
    rows of each of `values`, and is 1 for each by default.
    """
    column = index_column(values.view(np.uint32), np.zeros(len(values), np.bool_))
    rows = value_rows() if value_rows else np.ones(len(values), np.uint32)
    unique_rows = np.zeros(len(column.keys), np.uint32)
    _add_rows(column.indices, rows.astype(np.uint32, copy=False), unique_rows)
    # Index 0 stands for missing cells, of which there are none here.
    order = (sorted_entries(~unique_rows[1:]) & INDEX_MASK).view(np.int64) + 1
    ranks = np.empty(len(column.keys), np.uint32)
    ranks[order] = np.arange(len(order), dtype=np.uint32)
    codes = np.empty(len(values), np.uint32)
    gather(ranks, column.indices, codes)
    return column.keys[order].view(values.dtype), codes


@kernel((reads("uint32"), reads("uint32"), writes("uint32")))
def _add_rows(indices: Array, rows: Array, totals: Array) -> None:
    for position in range(len(indices)):
        totals[indices[position]] += rows[position]


def parquet_file(
    outputs: Sequence[OutputColumn], chunks: Iterable[EncodedChunk], metadata: Mapping[str, str]
) -> Iterator[Any]:
    """Yields the buffers of a file whose only row group consists of these column chunks."""
    yield PARQUET_MAGIC
    row_group = []
    for buffers, summary in chunks:
        yield from buffers
        row_group.append(summary)
    columns = [
        Column(output.name, output.values.dtype.name, is_optional=output.is_optional)
        for output in outputs
    ]
    yield parquet_footer(columns, [row_group], metadata)


def encode_column(values: Array, present: Array | None, dtype: str) -> EncodedChunk:
    """Encodes 32-bit values as a column chunk of `dtype`. Rows that are not present become null."""
    non_null = values if present is None else values[present]
    dictionary, indices = dictionary_of(non_null)
    identity = np.arange(len(dictionary), dtype=np.uint32)
    return _encode_chunk(dictionary.astype(dtype), identity, indices, present)


def parquet_footer(
    columns: Sequence[Column],
    groups: Iterable[Sequence[ChunkMetadata]],
    metadata: Mapping[str, str],
) -> bytes:
    """Returns the footer of a file in which these chunks follow the magic bytes, in order."""
    offset = len(PARQUET_MAGIC)
    row_count = 0
    row_groups = []
    for group in groups:
        row_groups.append(_row_group(columns, group, offset))
        offset += sum(summary.size for summary in group)
        row_count += group[0].rows
    elements = list(map(_schema_element, columns))
    return _footer(elements, len(columns), row_groups, row_count, metadata)


def one_column_file(
    elements: Sequence[Value], chunk: dict[int, Value], pages: Sequence[Page], row_count: int
) -> bytes:
    """Returns a file whose only column has these pages, for `join_columns`.

    `elements` are the column's part of the schema. `chunk` is its `ColumnMetaData`, apart from the
    codec, the sizes and the offsets.
    """
    sizes = [len(page.header) + len(page.compressed) for page in pages]
    uncompressed_size = i64(sum(len(page.header) + page.uncompressed_size for page in pages))
    start = len(PARQUET_MAGIC)
    fields = chunk | {
        ColumnMetaData.CODEC: _ZSTD,
        ColumnMetaData.TOTAL_UNCOMPRESSED_SIZE: uncompressed_size,
        ColumnMetaData.TOTAL_COMPRESSED_SIZE: i64(sum(sizes)),
        ColumnMetaData.DATA_PAGE_OFFSET: i64(start),
    }
    if pages[0].is_dictionary:
        fields[ColumnMetaData.DICTIONARY_PAGE_OFFSET] = i64(start)
        fields[ColumnMetaData.DATA_PAGE_OFFSET] = i64(start + sizes[0])
    chunk_metadata = struct(dict(sorted(fields.items())))
    column = struct({ColumnChunk.FILE_OFFSET: i64(0), ColumnChunk.META_DATA: chunk_metadata})
    row_group = {
        RowGroup.COLUMNS: list_of([column]),
        RowGroup.TOTAL_BYTE_SIZE: uncompressed_size,
        RowGroup.NUM_ROWS: i64(row_count),
    }
    footer = _footer(elements, 1, [struct(row_group)], row_count, {})
    buffers = [buffer for page in pages for buffer in (page.header, page.compressed)]
    return b"".join([PARQUET_MAGIC, *buffers, footer])


def _footer(
    elements: Sequence[Value],
    column_count: int,
    row_groups: Sequence[Value],
    row_count: int,
    metadata: Mapping[str, str],
) -> bytes:
    root = struct(
        {SchemaElement.NAME: binary("schema"), SchemaElement.NUM_CHILDREN: i32(column_count)}
    )
    type_order = struct({ColumnOrder.TYPE_ORDER: struct({})})
    footer = {
        # The format asks every writer for version 1, whatever features it uses.
        FileMetaData.VERSION: i32(1),
        FileMetaData.SCHEMA: list_of([root, *elements]),
        FileMetaData.NUM_ROWS: i64(row_count),
        FileMetaData.ROW_GROUPS: list_of(row_groups),
        **key_value_field(metadata),
        FileMetaData.CREATED_BY: binary("clickmill version 1"),
        FileMetaData.COLUMN_ORDERS: list_of([type_order] * column_count),
    }
    encoded = struct(footer).encoded
    return encoded + len(encoded).to_bytes(LENGTH_BYTES, "little") + PARQUET_MAGIC


def key_value_field(metadata: Mapping[str, str]) -> dict[int, Value]:
    """Returns the footer's field for the key-value metadata, or no field if there is none."""
    key_values = [
        struct({KeyValue.KEY: binary(key), KeyValue.VALUE: binary(value)})
        for key, value in metadata.items()
    ]
    return {FileMetaData.KEY_VALUE_METADATA: list_of(key_values)} if key_values else {}


def _encode_chunk(
    dictionary: Array, remap: Array, indices: Array, is_present: Array | None
) -> EncodedChunk:
    """Encodes a column chunk whose non-null rows hold `dictionary[remap[indices]]`.

    `indices` has an entry for each non-null row. `is_present` is None for a required column.
    """
    row_count = len(indices) if is_present is None else len(is_present)
    width = Codes.width_for(len(dictionary))
    data_pages = []
    if is_present is None:
        # A page has whole groups, so the column is packed at once and then cut.
        packed = bit_packing.pack(indices, remap, width).packed.data
        for first_row in range(0, row_count, PAGE_ROWS):
            page_rows = min(PAGE_ROWS, row_count - first_row)
            codes = packed[
                packed_size(first_row, width) : packed_size(first_row + page_rows, width)
            ]
            data_pages.append(data_page(page_rows, page_prefix(None, page_rows, width) + codes))
        return column_chunk(dictionary, data_pages, row_count, 0)
    first_code = 0
    for first_row in range(0, row_count, PAGE_ROWS):
        flags = is_present[first_row : first_row + PAGE_ROWS]
        code_count = int(np.count_nonzero(flags))
        packed = bit_packing.pack(
            indices[first_code : first_code + code_count], remap, width
        ).packed.data
        first_code += code_count
        prefix = page_prefix(np.packbits(flags, bitorder="little"), code_count, width)
        data_pages.append(data_page(len(flags), prefix + packed[: packed_size(code_count, width)]))
    return column_chunk(dictionary, data_pages, row_count, row_count - len(indices))


def page_prefix(levels: Array | None, code_count: int, width: int) -> bytes:
    """Returns the bytes that come before the packed codes in the body of a data page.

    `levels` holds the definition levels of an optional column, and is None for a required one. It
    has a bit for each row, which is set if the row has a value.
    """
    prefix = bytes([width])
    if code_count:
        prefix += _run_header(_group_count(code_count))
    return prefix if levels is None else encode_levels(levels) + prefix


def encode_levels(levels: Array) -> bytes:
    """Returns levels of one bit each, which are packed already, as a data page stores them."""
    run = _run_header(len(levels)) + levels.data
    return len(run).to_bytes(LENGTH_BYTES, "little") + run


def packed_size(code_count: int, width: int) -> int:
    """Returns the number of bytes that the codes take in a page. Zeros pad the last group."""
    return _group_count(code_count) * width


def data_page(row_count: int, body: Any) -> Page:
    """Compresses the body of a data page, and gives it a header."""
    return _page(_DATA_PAGE, body, {PageHeader.DATA_PAGE_HEADER: _data_page_header(row_count)})


def plain_page(row_count: int, body: Any, compressor: Callable[[Any], bytes]) -> Page:
    """Returns a data page whose body has the values themselves, and not their codes."""
    header = {PageHeader.DATA_PAGE_HEADER: _data_page_header(row_count, _PLAIN)}
    return _page(_DATA_PAGE, body, header, compressor)


def column_chunk(
    dictionary: Array, data_pages: Sequence[Page], row_count: int, null_count: int
) -> EncodedChunk:
    """Returns the column chunk that consists of a dictionary page and these data pages."""
    pages = [dictionary_page(dictionary), *data_pages]
    sizes = [len(page.header) + len(page.compressed) for page in pages]
    uncompressed_size = sum(len(page.header) + page.uncompressed_size for page in pages)
    minimum, maximum = _min_and_max(dictionary)
    summary = ChunkMetadata(
        row_count, null_count, sum(sizes), uncompressed_size, sizes[0], minimum, maximum
    )
    return [buffer for page in pages for buffer in (page.header, page.compressed)], summary


def _group_count(code_count: int) -> int:
    return -(-code_count // CODE_GROUP)


def _run_header(group_count: int) -> bytes:
    """Returns the header of a run of bit-packed groups. The lowest bit says that it is not RLE."""
    return varint(group_count << 1 | 1)


@lru_cache(maxsize=64)
def _data_page_header(row_count: int, encoding: Value = _RLE_DICTIONARY) -> Value:
    return struct(
        {
            DataPageHeader.NUM_VALUES: i32(row_count),
            DataPageHeader.ENCODING: encoding,
            DataPageHeader.DEFINITION_LEVEL_ENCODING: _RLE,
            DataPageHeader.REPETITION_LEVEL_ENCODING: _RLE,
        }
    )


def dictionary_page(dictionary: Array) -> Page:
    """Returns the page that holds a column chunk's distinct numbers."""
    header = struct(
        {
            DictionaryPageHeader.NUM_VALUES: i32(len(dictionary)),
            DictionaryPageHeader.ENCODING: _PLAIN,
        }
    )
    body = dictionary.tobytes()
    return _page(_DICTIONARY_PAGE, body, {PageHeader.DICTIONARY_PAGE_HEADER: header})


def _page(
    page_type: Value,
    body: Any,
    nested_header: dict[int, Value],
    compressor: Callable[[Any], bytes] = compress,
) -> Page:
    compressed = compressor(body)
    header = {
        PageHeader.TYPE: page_type,
        PageHeader.UNCOMPRESSED_PAGE_SIZE: i32(len(body)),
        PageHeader.COMPRESSED_PAGE_SIZE: i32(len(compressed)),
        **nested_header,
    }
    return Page(struct(header).encoded, compressed, len(body), page_type == _DICTIONARY_PAGE)


def _min_and_max(values: Array) -> tuple[bytes, bytes]:
    """Returns the minimum and maximum as PLAIN bytes. Both are empty if there are no values."""
    if not len(values):
        return b"", b""
    minimum, maximum = values.min(), values.max()
    # For floats, the format asks for a minimum of zero as -0.0, and a maximum of zero as +0.0.
    if minimum == 0:
        minimum = -abs(minimum)
    if maximum == 0:
        maximum = abs(maximum)
    return minimum.tobytes(), maximum.tobytes()


def _row_group(columns: Sequence[Column], summaries: Sequence[ChunkMetadata], offset: int) -> Value:
    """Returns the metadata of a row group that starts at byte `offset` of the file."""
    chunks = []
    for column, summary in zip(columns, summaries, strict=True):
        metadata = _column_metadata(column, summary, offset)
        chunks.append(struct({ColumnChunk.FILE_OFFSET: i64(0), ColumnChunk.META_DATA: metadata}))
        offset += summary.size
    return struct(
        {
            RowGroup.COLUMNS: list_of(chunks),
            RowGroup.TOTAL_BYTE_SIZE: i64(sum(summary.uncompressed_size for summary in summaries)),
            RowGroup.NUM_ROWS: i64(summaries[0].rows),
        }
    )


def _column_metadata(column: Column, summary: ChunkMetadata, offset: int) -> Value:
    encodings = [_PLAIN, _RLE_DICTIONARY]
    if column.is_optional:
        encodings.append(_RLE)  # The definition levels use it.
    return struct(
        {
            ColumnMetaData.TYPE: _PHYSICAL_TYPES[column.dtype],
            ColumnMetaData.ENCODINGS: list_of(encodings),
            ColumnMetaData.PATH_IN_SCHEMA: list_of([binary(column.name)]),
            ColumnMetaData.CODEC: _ZSTD,
            ColumnMetaData.NUM_VALUES: i64(summary.rows),
            ColumnMetaData.TOTAL_UNCOMPRESSED_SIZE: i64(summary.uncompressed_size),
            ColumnMetaData.TOTAL_COMPRESSED_SIZE: i64(summary.size),
            ColumnMetaData.DATA_PAGE_OFFSET: i64(offset + summary.dictionary_size),
            ColumnMetaData.DICTIONARY_PAGE_OFFSET: i64(offset),
            ColumnMetaData.STATISTICS: _statistics(column, summary),
        }
    )


def _statistics(column: Column, summary: ChunkMetadata) -> Value:
    fields = {Statistics.NULL_COUNT: i64(summary.nulls)}
    if summary.min_value:
        fields[Statistics.MAX_VALUE] = binary(summary.max_value)
        fields[Statistics.MIN_VALUE] = binary(summary.min_value)
    if column.dtype == "float32":
        # No step of a recipe gives NaN: a missing cell is either filled or written as a null.
        fields[Statistics.NAN_COUNT] = i64(0)
    return struct(fields)


def _schema_element(column: Column) -> Value:
    repetition = FieldRepetitionType.REQUIRED
    if column.is_optional:
        repetition = FieldRepetitionType.OPTIONAL
    fields = {
        SchemaElement.TYPE: _PHYSICAL_TYPES[column.dtype],
        SchemaElement.REPETITION_TYPE: i32(repetition),
        SchemaElement.NAME: binary(column.name),
    }
    if column.dtype == "uint32":
        # Older readers know only the converted type, so both are written.
        fields[SchemaElement.CONVERTED_TYPE] = i32(ConvertedType.UINT_32)
        fields[SchemaElement.LOGICAL_TYPE] = _UINT32_LOGICAL_TYPE
    return struct(fields)
