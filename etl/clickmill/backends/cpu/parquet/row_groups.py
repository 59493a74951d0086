"""This module fills blocks from Parquet row groups, page by page, without Arrow arrays."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.backends.cpu.parquet.field_ids import PageHeader, PageType
from clickmill.backends.cpu.parquet.pages import (
    HASH_RECORD_BYTES,
    decode_chunk,
    dictionary_length,
    has_page_checksums,
    take_values,
)
from clickmill.backends.cpu.parquet.thrift import read_struct
from clickmill.backends.cpu.scratch import scratch_block
from clickmill.backends.parquet_chunks import ColumnChunk
from clickmill.backends.steps import RowGroups, UnsupportedEncodingError
from clickmill.schema import LABEL_ROLE, Schema


def read_parquet(
    stored: RowGroups, schema: Schema, block_rows: int, part_rows: int
) -> Iterator[Block]:
    """Yields the row groups as blocks, each of which is valid until the next is requested.

    It raises an UnsupportedEncodingError, perhaps midway, if pyarrow has to read the rest.
    """
    buffer = scratch_block(schema, block_rows, labelled=LABEL_ROLE in stored.names)
    row_count = stored.rows
    with stored.path.open("rb") as file:
        readers = {
            role: _ColumnReader(_decode_column(file, stored, schema, role, index))
            for index, role in _column_indices(stored)
        }
        for first_row in range(0, row_count, len(buffer)):
            block = buffer.head(min(len(buffer), row_count - first_row))
            for role, reader in readers.items():
                for row_slice, keys, missing in reader.take(len(block)):
                    if role != LABEL_ROLE:
                        block.keys[role, row_slice] = keys
                        block.missing[role, row_slice] = missing
                    elif missing.any() or keys.max() > 1:
                        raise UnsupportedEncodingError
                    else:
                        block.labels[row_slice] = keys
            yield block


def take_cells(path: Path, names: Sequence[str], rows: Array) -> list[Array]:
    """Returns each named column's values in some rows of a file that clickmill wrote.

    The row indices must ascend. A nullable column, or a file from another writer, raises an
    UnsupportedEncodingError.
    """
    with path.open("rb") as file:
        footer = pq.read_metadata(file)
        fields = footer.schema.to_arrow_schema()
        if any(fields.field(name).nullable for name in names):
            raise UnsupportedEncodingError
        columns: list[list[Array]] = [[] for _ in names]
        first_row = 0
        for group in map(footer.row_group, range(footer.num_row_groups)):
            start, stop = rows.searchsorted([first_row, first_row + group.num_rows])
            if start < stop:
                for name, chunks in zip(names, columns, strict=True):
                    data = _read_chunk(file, group.column(fields.get_field_index(name)))
                    dtype = fields.field(name).type.to_pandas_dtype()
                    chunks.append(take_values(data, dtype, rows[start:stop] - first_row))
            first_row += group.num_rows
    return [np.concatenate(chunks) for chunks in columns]


def verify_checksums(row_groups: RowGroups) -> bool:
    """Returns whether every page has a checksum. A wrong one raises an UnsupportedEncodingError."""
    indices = [index for index, _ in _column_indices(row_groups)]
    with row_groups.path.open("rb") as file:
        return all(
            has_page_checksums(_read_chunk(file, group.column(index)), group.num_rows)
            for group in map(row_groups.metadata.row_group, row_groups.groups)
            for index in indices
        )


def starts_with_dictionary_of_hashes(head: bytes) -> bool:
    """Returns whether a column chunk starts with a dictionary that has eight bytes per string."""
    try:
        header, _ = read_struct(head, 0)
        if header[PageHeader.TYPE] != PageType.DICTIONARY_PAGE:
            return False
        size = header[PageHeader.UNCOMPRESSED_PAGE_SIZE]
        return bool(size == HASH_RECORD_BYTES * dictionary_length(header))
    except (LookupError, TypeError, ValueError):
        return False


def _column_indices(row_groups: RowGroups) -> list[tuple[int, int]]:
    """Returns each column's index and role, in file order.

    In that order, a remote file can be read with a single request.
    """
    fields = row_groups.metadata.schema.to_arrow_schema()
    return sorted((fields.get_field_index(name), role) for role, name in row_groups.names.items())


def _decode_column(
    file: Any, row_groups: RowGroups, schema: Schema, role: int, index: int
) -> Iterator[tuple[Array, Array]]:
    """Yields the keys and missing flags of each page of one column, across the row groups."""
    column = row_groups.metadata.schema.column(index)
    is_text = column.physical_type == "BYTE_ARRAY"
    is_optional = column.max_definition_level > 0
    zero_key = DENSE_ZERO_KEY if 0 <= role < len(schema.dense) else 0
    for group in map(row_groups.metadata.row_group, row_groups.groups):
        chunk = group.column(index)
        data = _read_chunk(file, chunk)
        yield from decode_chunk(
            ColumnChunk(data, chunk.compression, group.num_rows, is_text, is_optional, zero_key)
        )


def _read_chunk(file: Any, chunk: pq.ColumnChunkMetaData) -> bytes:
    """Returns the bytes of a column chunk, as they are stored."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    if min(start, chunk.total_compressed_size) < 0:
        raise UnsupportedEncodingError
    file.seek(start)
    return file.read(chunk.total_compressed_size)  # type: ignore[no-any-return]


class _ColumnReader:
    """A reader that cuts a column's pages to fit blocks, since the two end at different rows."""

    def __init__(self, pages: Iterator[tuple[Array, Array]]) -> None:
        self._pages = pages
        self._leftover: tuple[Array, Array] | None = None

    def take(self, row_count: int) -> Iterator[tuple[slice, Array, Array]]:
        """Yields the next `row_count` rows as slices of the block, with their keys and flags."""
        filled = 0
        while filled < row_count:
            keys, missing = self._leftover or next(self._pages)
            count = min(len(keys), row_count - filled)
            self._leftover = None
            if count < len(keys):
                self._leftover = keys[count:], missing[count:]
            yield slice(filled, filled + count), keys[:count], missing[:count]
            filled += count
