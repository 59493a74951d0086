"""This module reads Parquet row groups one column at a time, without Arrow arrays."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block, IndexedColumn
from clickmill.backends.cpu.counting.hash_table import gather, index_column
from clickmill.backends.cpu.counting.parts import CountedRows, count_while_decoding
from clickmill.backends.cpu.parquet.field_ids import DictionaryPageHeader, PageHeader, PageType
from clickmill.backends.cpu.parquet.page_values import DICTIONARY, HASH_RECORD_BYTES, PLAIN_DATA
from clickmill.backends.cpu.parquet.pages import (
    ChunkPages,
    decode_pages,
    read_chunk,
    read_pages,
    require,
    reread_pages,
)
from clickmill.backends.cpu.parquet.thrift import read_struct
from clickmill.backends.cpu.scratch import scratch_block
from clickmill.backends.parquet_chunks import ColumnType
from clickmill.backends.steps import RowGroups
from clickmill.schema import LABEL_ROLE, Schema

Part = TypeVar("Part")


def read_parquet(
    stored: RowGroups, schema: Schema, block_rows: int, part_rows: int
) -> Iterator[Block | CountedRows]:
    """Yields the rows of the row groups. Each item is valid until the next is requested.

    It raises an UnsupportedEncodingError, perhaps midway, if pyarrow has to read the rest.
    """
    if stored.only_for_counting:
        return _read(stored, schema, block_rows, count_while_decoding)
    return read_blocks(stored, schema, block_rows)


def read_blocks(stored: RowGroups, schema: Schema, block_rows: int) -> Iterator[Block]:
    """Works like `read_parquet`, but always yields blocks."""
    return _read(stored, schema, block_rows, _fill_block)


def verify_checksums(row_groups: RowGroups) -> bool:
    """Returns whether every page has a checksum.

    It raises an UnsupportedEncodingError if a checksum is wrong, if a chunk's pages do not add up
    to its rows, or if a dictionary has long strings, which a decoder would repeat for every row.
    """
    indices = [index for index, _ in _column_indices(row_groups)]
    with row_groups.path.open("rb") as file:
        for group in map(row_groups.metadata.row_group, row_groups.groups):
            for chunk in map(group.column, indices):
                pages = read_pages(read_chunk(file, chunk), group.num_rows, is_optional=False)
                if not pages["has_checksum"].all():
                    return False
                has_short_strings = pages["size"] <= HASH_RECORD_BYTES * pages["count"]
                has_body = pages["start"] < pages["end"]
                require(np.where(pages["kind"] == DICTIONARY, has_short_strings, has_body).all())
    return True


def starts_with_dictionary_of_hashes(head: bytes) -> bool:
    """Returns whether a column chunk starts with a dictionary that has eight bytes per string."""
    try:
        header, _ = read_struct(head, 0)
        if header[PageHeader.TYPE] != PageType.DICTIONARY_PAGE:
            return False
        length = header[PageHeader.DICTIONARY_PAGE_HEADER][DictionaryPageHeader.NUM_VALUES]
        return bool(header[PageHeader.UNCOMPRESSED_PAGE_SIZE] == HASH_RECORD_BYTES * length)
    except (LookupError, TypeError, ValueError):
        return False


class _ColumnReader:
    """A reader that takes a column's rows a part at a time, wherever its pages and chunks end."""

    def __init__(self, file: Any, row_groups: RowGroups, index: int, is_dense: bool) -> None:
        column = row_groups.metadata.schema.column(index)
        self._type = ColumnType(
            is_text=column.physical_type == "BYTE_ARRAY",
            is_optional=column.max_definition_level > 0,
            zero_key=DENSE_ZERO_KEY if is_dense else 0,
        )
        self._file = file
        self._is_local = isinstance(row_groups.path, Path)
        self._index = index
        self._groups = map(row_groups.metadata.row_group, row_groups.groups)
        self._chunk: ChunkPages | None = None
        """The chunk that has the next row, unless that row is the first of its chunk.

        Its bytes are kept only for a remote file, where reading them again would take requests.
        """
        self._metadata: Any = None
        self._rows_taken = 0
        """The rows of that chunk that earlier calls have returned."""

    def take(self, row_count: int) -> IndexedColumn:
        """Returns the next rows. They are valid until this thread decodes or indexes others."""
        first_pages, start, rows_found = self._next_pages(row_count)
        chunks = [first_pages]
        while rows_found < row_count:
            pages, _, page_rows = self._next_pages(row_count - rows_found)
            chunks.append(pages)
            rows_found += page_rows
        column = decode_pages(chunks, self._type)
        indices = column.indices[start : start + row_count]
        if not any((chunk.pages["kind"] == PLAIN_DATA).any() for chunk in chunks):
            return IndexedColumn(column.keys, indices)
        # PLAIN pages repeat their keys. Hashing those costs less than sorting them all later.
        is_missing = np.zeros(len(column.keys), np.bool_)
        is_missing[0] = True
        distinct = index_column(column.keys, is_missing)
        gather(distinct.indices, indices, indices)
        return IndexedColumn(distinct.keys, indices)

    def _next_pages(self, max_rows: int) -> tuple[ChunkPages, int, int]:
        """Moves past up to `max_rows` rows of one chunk.

        It returns the dictionary and the pages that hold those rows, the index of the first of the
        rows within those pages, and their number.
        """
        chunk = self._chunk or self._read_next_chunk()
        is_dictionary = chunk.pages["kind"] == DICTIONARY
        page_rows = np.where(is_dictionary, 0, chunk.pages["count"])
        page_ends = np.cumsum(page_rows)
        start = self._rows_taken
        stop = min(start + max_rows, int(page_ends[-1]))
        is_needed = is_dictionary | ((page_ends > start) & (page_ends - page_rows < stop))
        rows_before = int(page_rows[page_ends <= start].sum())
        needed = chunk._replace(pages=chunk.pages[is_needed])
        if not len(chunk.chunk):
            needed = needed._replace(chunk=reread_pages(self._file, self._metadata, needed.pages))
        # Keeping the chunks of all columns can take more memory than a small part does.
        kept = chunk._replace(chunk=np.empty(0, np.uint8)) if self._is_local else chunk
        self._chunk, self._rows_taken = (kept, stop) if stop < page_ends[-1] else (None, 0)
        return needed, start - rows_before, stop - start

    def _read_next_chunk(self) -> ChunkPages:
        group = next(group for group in self._groups if group.num_rows)
        self._metadata = group.column(self._index)
        chunk = read_chunk(self._file, self._metadata)
        pages = read_pages(chunk, group.num_rows, is_optional=self._type.is_optional)
        # Without a dictionary of its own, a page must not use that of the chunk before.
        require(pages["kind"][0] == DICTIONARY or (pages["kind"] == PLAIN_DATA).all())
        return ChunkPages(chunk, self._metadata.compression, pages)


def _read(
    stored: RowGroups, schema: Schema, block_rows: int, collect: Callable[..., Part]
) -> Iterator[Part]:
    """Yields what `collect` makes of each part's columns."""
    total_rows = stored.rows
    labelled = LABEL_ROLE in stored.names
    with stored.path.open("rb") as file:
        readers = {
            role: _ColumnReader(file, stored, index, schema.is_dense(role))
            for index, role in _column_indices(stored)
        }
        features = [role for role in readers if role != LABEL_ROLE]
        for first_row in range(0, total_rows, block_rows):
            row_count = min(block_rows, total_rows - first_row)
            take = partial(_take_column, readers, row_count)
            labels = _labels(take(LABEL_ROLE)) if labelled else np.zeros(row_count, np.uint8)
            yield collect(take, features, labels, schema, labelled=labelled)


def _take_column(readers: dict[int, _ColumnReader], row_count: int, role: int) -> IndexedColumn:
    return readers[role].take(row_count)


def _labels(column: IndexedColumn) -> Array:
    """Returns the labels as uint8. A missing or invalid one is left for pyarrow to report."""
    require(column.indices.all())
    gather(column.keys, column.indices, column.indices)
    require(column.indices.max() <= 1)
    return column.indices.astype(np.uint8)


def _fill_block(
    take: Callable[[int], IndexedColumn],
    features: list[int],
    labels: Array,
    schema: Schema,
    *,
    labelled: bool,
) -> Block:
    block = scratch_block(schema, len(labels), labelled=labelled)
    block.labels[:] = labels
    for role in features:
        column = take(role)
        gather(column.keys, column.indices, block.keys[role])
        np.equal(column.indices, 0, out=block.missing[role])
    return block


def _column_indices(row_groups: RowGroups) -> list[tuple[int, int]]:
    """Returns each column's index and role, in file order.

    In that order, a remote file can be read with a single request.
    """
    fields = row_groups.metadata.schema.to_arrow_schema()
    return sorted((fields.get_field_index(name), role) for role, name in row_groups.names.items())
