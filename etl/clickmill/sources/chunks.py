"""Fills blocks from Parquet that is laid out as Criteo publishes it, without pyarrow's arrays."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends import UnusualChunkError, backend, host
from clickmill.remote.urls import Place
from clickmill.schema import DENSE_ZERO_KEY, LABEL_ROLE, Array, Block, ColumnChunk
from clickmill.sources.cells import is_category
from clickmill.sources.columns import Names

MOST_GROUP_BYTES_PER_PART_ROW = 150
"""A row group is held whole, as it is stored. This admits the published parts of double size."""
MOST_WHOLE_PARTS = 4
"""A device holds row groups decoded, which a group of repetitive rows could far outgrow."""

_TEXTS = pa.string(), pa.large_string(), pa.string_view()
_CATEGORY_TYPES = *_TEXTS, pa.int32(), pa.uint32()


def decoded_blocks(
    path: Place,
    metadata: pq.FileMetaData,
    groups: range,
    names: Names,
    block: Block,
    part_rows: int,
) -> Iterator[Block]:
    """Blocks of the size of `block`. Raises an UnusualChunkError where pyarrow has to go on."""
    schema, stored = metadata.schema.to_arrow_schema(), list(map(metadata.row_group, groups))
    for group in stored:
        size = sum(group.column(at).total_compressed_size for at in range(group.num_columns))
        if size > MOST_GROUP_BYTES_PER_PART_ROW * part_rows or group.num_columns != len(schema):
            raise UnusualChunkError
    for role, name in names.items():
        if schema.field(name).type not in (_CATEGORY_TYPES if is_category(role) else [pa.int32()]):
            raise UnusualChunkError
    rows = sum(group.num_rows for group in stored)
    is_small = rows <= MOST_WHOLE_PARTS * part_rows
    if (
        is_small
        and isinstance(path, Path)
        and (whole := backend().read_groups(path, groups, names))
    ):
        yield from (whole[first : first + len(block)] for first in range(0, rows, len(block)))
        return
    with path.open("rb") as file:
        yield from _paged_blocks(file, schema, stored, names, block)


def _paged_blocks(
    file: Any, schema: pa.Schema, stored: list[pq.RowGroupMetaData], names: Names, block: Block
) -> Iterator[Block]:
    def pages(role: int, place: int) -> Iterator[tuple[Array, Array]]:
        field = schema.field(place)
        zero_key = 0 if role == LABEL_ROLE or is_category(role) else DENSE_ZERO_KEY
        for group in stored:
            chunk = group.column(place)
            data, facts = _read(file, chunk), (field.type in _TEXTS, field.nullable, zero_key)
            yield from host().decode_chunk(
                ColumnChunk(data, chunk.compression, group.num_rows, *facts)
            )

    # In the file's order, so that a remote file is one request.
    places = sorted((schema.get_field_index(name), role) for role, name in names.items())
    columns = {role: _Column(pages(role, place)) for place, role in places}
    rows = sum(group.num_rows for group in stored)
    for first in range(0, rows, len(block)):
        part = block.head(min(len(block), rows - first))
        for role, column in columns.items():
            for at, keys, missing in column.take(len(part)):
                if role != LABEL_ROLE:
                    part.keys[role, at], part.missing[role, at] = keys, missing
                elif missing.any() or keys.max() > 1:
                    raise UnusualChunkError
                else:
                    part.labels[at] = keys
        yield part


def _read(file: Any, chunk: pq.ColumnChunkMetaData) -> bytes:
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    if min(start, chunk.total_compressed_size) < 0:
        raise UnusualChunkError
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
