"""This module joins Parquet files without decoding their pages, by rewriting their footers.

The backend writes a part's 32-bit scalars as one file. The other columns of a user's log, such as
ids, times and lists, are written as files of their own, and all are joined column by column. An
export's row groups, which different tasks write, are joined in the same way.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from clickmill.backends.cpu.parquet.field_ids import (
    ColumnChunk,
    ColumnMetaData,
    FileMetaData,
    RowGroup,
    SchemaElement,
)
from clickmill.backends.cpu.parquet.page_values import LENGTH_BYTES
from clickmill.backends.cpu.parquet.thrift import (
    Value,
    as_integer,
    i32,
    i64,
    list_of,
    split_list,
    split_struct,
    struct,
)
from clickmill.backends.cpu.parquet.writer import key_value_field
from clickmill.backends.parquet_chunks import PARQUET_MAGIC

_Fields = dict[int, Value]
_OFFSETS = ColumnMetaData.DATA_PAGE_OFFSET, ColumnMetaData.DICTIONARY_PAGE_OFFSET
_TAIL_BYTES = LENGTH_BYTES + len(PARQUET_MAGIC)


class _Column(NamedTuple):
    """A column of a file that has one row group. It may be a list, but has a single leaf."""

    elements: list[Value]
    """The column's part of the file's schema."""
    metadata: _Fields
    pages: memoryview


def join_columns(
    files: Sequence[Any], sources: Sequence[int], metadata: Mapping[str, str]
) -> Iterator[Any]:
    """Yields the buffers of one file with the columns of several, each of which has one row group.

    For each column in turn, `sources` has the index of the file whose next column it is. `metadata`
    is the new file's key-value metadata.
    """
    footers = [_read_footer(split_file(file)[1]) for file in files]
    remaining = [_columns(file, footer) for file, footer in zip(files, footers, strict=True)]
    columns = [next(remaining[source]) for source in sources]
    yield PARQUET_MAGIC
    yield from (column.pages for column in columns)

    footer = footers[0]
    root = split_struct(split_list(footer[FileMetaData.SCHEMA])[0])
    root[SchemaElement.NUM_CHILDREN] = i32(len(columns))
    elements = [struct(root), *(element for column in columns for element in column.elements)]
    chunks = [column.metadata for column in columns]
    row_group, _ = _row_group(chunks, footer[FileMetaData.NUM_ROWS], len(PARQUET_MAGIC))
    order = split_list(footer[FileMetaData.COLUMN_ORDERS])[0]
    changes = {
        FileMetaData.SCHEMA: list_of(elements),
        FileMetaData.ROW_GROUPS: list_of([row_group]),
        FileMetaData.COLUMN_ORDERS: list_of([order] * len(columns)),
        **key_value_field(metadata),
    }
    yield _encode_footer(footer | changes)


def split_file(file: Any) -> tuple[memoryview, bytes]:
    """Returns the pages of a Parquet file in memory, and its footer without the final length."""
    view = memoryview(file).cast("B")
    length = int.from_bytes(view[-_TAIL_BYTES : -len(PARQUET_MAGIC)], "little")
    footer_start = len(view) - _TAIL_BYTES - length
    return view[len(PARQUET_MAGIC) : footer_start], bytes(view[footer_start:-_TAIL_BYTES])


def join_footers(footers: Sequence[bytes]) -> bytes:
    """Returns the end of a file in which the pages of several follow the magic bytes, in order.

    The files must have the same schema, and `footers` are as `split_file` returns them.
    """
    offset = len(PARQUET_MAGIC)
    row_count = 0
    row_groups = []
    for footer in map(_read_footer, footers):
        for group in map(split_struct, split_list(footer[FileMetaData.ROW_GROUPS])):
            row_group, offset = _row_group(_chunk_metadata(group), group[RowGroup.NUM_ROWS], offset)
            row_groups.append(row_group)
            row_count += as_integer(group[RowGroup.NUM_ROWS])
    changes = {FileMetaData.NUM_ROWS: i64(row_count)}
    if row_groups:
        changes[FileMetaData.ROW_GROUPS] = list_of(row_groups)
    return _encode_footer(_read_footer(footers[0]) | changes)


def _read_footer(footer: bytes) -> _Fields:
    return split_struct(Value(struct({}).type_id, footer))


def _encode_footer(fields: _Fields) -> bytes:
    encoded = struct(dict(sorted(fields.items()))).encoded
    return encoded + len(encoded).to_bytes(LENGTH_BYTES, "little") + PARQUET_MAGIC


def _chunk_metadata(row_group: Mapping[int, Value]) -> list[_Fields]:
    chunks = map(split_struct, split_list(row_group[RowGroup.COLUMNS]))
    return [split_struct(chunk[ColumnChunk.META_DATA]) for chunk in chunks]


def _columns(file: Any, footer: _Fields) -> Iterator[_Column]:
    [row_group] = split_list(footer[FileMetaData.ROW_GROUPS])
    elements = iter(split_list(footer[FileMetaData.SCHEMA])[1:])
    for metadata in _chunk_metadata(split_struct(row_group)):
        path = [next(elements)]
        while SchemaElement.NUM_CHILDREN in split_struct(path[-1]):
            path.append(next(elements))
        start = _first_page(metadata)
        size = as_integer(metadata[ColumnMetaData.TOTAL_COMPRESSED_SIZE])
        yield _Column(path, metadata, memoryview(file).cast("B")[start : start + size])


def _first_page(metadata: _Fields) -> int:
    return min(as_integer(metadata[field]) for field in _OFFSETS if field in metadata)


def _row_group(chunks: Sequence[_Fields], row_count: Value, offset: int) -> tuple[Value, int]:
    """Returns a row group whose chunks follow each other from `offset` on, and where it ends."""
    columns = []
    for metadata in chunks:
        shift = offset - _first_page(metadata)
        moved = {
            field: i64(as_integer(value) + shift) if field in _OFFSETS else value
            for field, value in metadata.items()
        }
        columns.append(
            struct({ColumnChunk.FILE_OFFSET: i64(0), ColumnChunk.META_DATA: struct(moved)})
        )
        offset += as_integer(metadata[ColumnMetaData.TOTAL_COMPRESSED_SIZE])
    size = sum(as_integer(chunk[ColumnMetaData.TOTAL_UNCOMPRESSED_SIZE]) for chunk in chunks)
    fields = {
        RowGroup.COLUMNS: list_of(columns),
        RowGroup.TOTAL_BYTE_SIZE: i64(size),
        RowGroup.NUM_ROWS: row_count,
    }
    return struct(fields), offset
