"""Fills blocks from Parquet row groups, page by page, without pyarrow's arrays."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.backends.cpu.parquet.pages import (
    DICTIONARY_PAGE,
    HASH_RECORD_BYTES,
    decode_chunk,
    has_checked_pages,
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
    block, rows = (
        scratch_block(schema, block_rows, labelled=LABEL_ROLE in stored.names),
        stored.rows,
    )
    with stored.path.open("rb") as file:
        columns = {
            role: _Column(_pages(file, stored, schema, role, index))
            for index, role in _column_indices(stored)
        }
        for first in range(0, rows, len(block)):
            part = block.head(min(len(block), rows - first))
            for role, column in columns.items():
                for at, keys, missing in column.take(len(part)):
                    if role != LABEL_ROLE:
                        part.keys[role, at], part.missing[role, at] = keys, missing
                    elif missing.any() or keys.max() > 1:
                        raise UnsupportedEncodingError
                    else:
                        part.labels[at] = keys
            yield part


def take_cells(path: Path, names: Sequence[str], rows: Array) -> list[Array]:
    """Returns each named column's cells in these rising rows, of a file that clickmill wrote."""
    with path.open("rb") as file:
        footer = pq.read_metadata(file)
        fields, first = footer.schema.to_arrow_schema(), 0
        taken: list[list[Array]] = [[] for _ in names]
        if any(fields.field(name).nullable for name in names):
            raise UnsupportedEncodingError
        for group in map(footer.row_group, range(footer.num_row_groups)):
            start, stop = rows.searchsorted([first, first + group.num_rows])
            for name, cells in zip(names, taken, strict=True) if start < stop else ():
                data = _read(file, group.column(fields.get_field_index(name)))
                dtype = fields.field(name).type.to_pandas_dtype()
                cells.append(take_values(data, dtype, rows[start:stop] - first))
            first += group.num_rows
    return list(map(np.concatenate, taken))


def verify_checksums(stored: RowGroups) -> bool:
    """Tells whether every page has a checksum. A wrong one raises an UnusualChunkError."""
    indices = [index for index, _ in _column_indices(stored)]
    with stored.path.open("rb") as file:
        return all(
            has_checked_pages(_read(file, group.column(index)), group.num_rows)
            for group in map(stored.metadata.row_group, stored.groups)
            for index in indices
        )


def starts_with_dictionary_of_hashes(head: bytes) -> bool:
    """Tells whether a column chunk's first page is a dictionary of eight bytes to a value."""
    try:
        header, _ = read_struct(head, 0)
        return bool(header[1] == DICTIONARY_PAGE and header[2] == HASH_RECORD_BYTES * header[7][1])
    except (LookupError, TypeError, ValueError):
        return False


def _column_indices(stored: RowGroups) -> list[tuple[int, int]]:
    """Returns each column's index and role. In the file's order, a remote file is one request."""
    fields = stored.metadata.schema.to_arrow_schema()
    return sorted((fields.get_field_index(name), role) for role, name in stored.names.items())


def _pages(
    file: Any, stored: RowGroups, schema: Schema, role: int, index: int
) -> Iterator[tuple[Array, Array]]:
    column = stored.metadata.schema.column(index)
    is_text, is_optional = column.physical_type == "BYTE_ARRAY", column.max_definition_level > 0
    zero_key = DENSE_ZERO_KEY if 0 <= role < len(schema.dense) else 0
    for group in map(stored.metadata.row_group, stored.groups):
        chunk = group.column(index)
        data = _read(file, chunk)
        yield from decode_chunk(
            ColumnChunk(data, chunk.compression, group.num_rows, is_text, is_optional, zero_key)
        )


def _read(file: Any, chunk: pq.ColumnChunkMetaData) -> bytes:
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    if min(start, chunk.total_compressed_size) < 0:
        raise UnsupportedEncodingError
    file.seek(start)
    return file.read(chunk.total_compressed_size)  # type: ignore[no-any-return]


class _Column:
    """Pages and blocks end at different rows."""

    def __init__(self, pages: Iterator[tuple[Array, Array]]) -> None:
        self._pages = pages
        self._rest: tuple[Array, Array] | None = None

    def take(self, rows: int) -> Iterator[tuple[slice, Array, Array]]:
        filled = 0
        while filled < rows:
            keys, missing = self._rest or next(self._pages)
            count = min(len(keys), rows - filled)
            self._rest = (keys[count:], missing[count:]) if count < len(keys) else None
            yield slice(filled, filled + count), keys[:count], missing[:count]
            filled += count
