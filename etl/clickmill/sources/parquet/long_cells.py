"""Prevents long Parquet cells from exhausting the memory when pyarrow decodes them.

A dictionary or a shared prefix stores a cell once for any number of rows. So a small file can
decode to gigabytes, and its cells have to be measured before a batch of them is decoded.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends import host
from clickmill.backends.steps import RowGroups, UnsupportedEncodingError
from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources.parquet.files import open_parquet

MAX_CELL_BYTES = 1 << 16
MAX_BATCH_BYTES = 1 << 26
"""The maximum size of the strings in one decoded batch."""
NORMAL_CELL_BYTES = 32
"""No Parquet encoding takes more bytes than this for a hash or a number."""
MAX_EXCESS_BYTES = 1 << 26
"""How much an uncompressed row group may take in total, beyond NORMAL_CELL_BYTES per cell."""
PAGE_HEADER_BYTES = 64
"""This many bytes are enough for the header of a dictionary page."""
SMALL_CHUNK_BYTES = 1 << 20
"""A column chunk that cannot decode to more than this is not measured."""


def safe_batch_rows(row_groups: RowGroups, max_rows: int, schema: Schema) -> int:
    """Returns how many rows, up to `max_rows`, can safely be decoded at once.

    It raises a DataError if a cell or a row group exceeds its limit.
    """
    columns = row_groups.metadata.schema
    roles = {name: role for role, name in row_groups.names.items()}
    indices = {
        roles[column.path]: index
        for index, column in enumerate(map(columns.column, range(len(columns))))
        if column.path in roles and column.physical_type.endswith("BYTE_ARRAY")
    }
    longest = dict.fromkeys(indices, 0)
    with row_groups.path.open("rb") as file:
        for group_index in row_groups.groups:
            group = row_groups.metadata.row_group(group_index)
            excess = {role: _excess_bytes(group.column(index)) for role, index in indices.items()}
            if sum(excess.values()) > MAX_EXCESS_BYTES:
                raise _large_chunk_error(row_groups, max(excess, key=excess.__getitem__), schema)
            for role, index in indices.items():
                for length in _cell_lengths(row_groups, file, group_index, index):
                    if length > MAX_CELL_BYTES:
                        raise _long_cell_error(row_groups, role, schema)
                    longest[role] = max(longest[role], length)
    return max(1, min(max_rows, MAX_BATCH_BYTES // max(1, sum(longest.values()))))


def check_cell_lengths(batch: pa.RecordBatch, row_groups: RowGroups, schema: Schema) -> None:
    """Raises a DataError if a decoded cell is too long.

    This covers the cells that are stored one by one, which `safe_batch_rows` does not measure.
    """
    for role, name in row_groups.names.items():
        if _max_length(batch.column(name)) > MAX_CELL_BYTES:
            raise _long_cell_error(row_groups, role, schema)


def is_delta_encoded(chunk: pq.ColumnChunkMetaData) -> bool:
    """Returns whether the strings are delta-encoded, which pyarrow cannot read as a dictionary."""
    return not {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}.isdisjoint(chunk.encodings)


def _cell_lengths(row_groups: RowGroups, file: Any, group: int, index: int) -> Iterator[int]:
    """Yields the longest length of a column chunk's values or prefixes that rows can share."""
    chunk = row_groups.metadata.row_group(group).column(index)
    if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
        yield row_groups.metadata.schema.column(index).length
        return
    if chunk.num_values * chunk.total_uncompressed_size <= SMALL_CHUNK_BYTES:
        return
    name = chunk.path_in_schema
    options = {"metadata": row_groups.metadata, "pre_buffer": False}
    has_dictionary = not {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}.isdisjoint(chunk.encodings)
    if has_dictionary and not _has_dictionary_of_hashes(file, chunk):
        with open_parquet(row_groups.path, read_dictionary=[name], **options) as parquet:
            # The first row comes with the whole dictionary.
            first_row = next(parquet.iter_batches(1, [group], [name], use_threads=False), None)
            if first_row is not None:
                yield _max_length(first_row.column(0))
    if "DELTA_BYTE_ARRAY" not in chunk.encodings:
        return
    is_optional = row_groups.metadata.schema.column(index).max_definition_level > 0
    try:
        yield host().longest_prefix(file, chunk, is_optional=is_optional)
    except UnsupportedEncodingError:
        # Decoding is slow, but safe in batches of this size: no cell is longer than its chunk.
        rows = max(1, MAX_BATCH_BYTES // chunk.total_uncompressed_size)
        with open_parquet(row_groups.path, **options) as parquet:
            for batch in parquet.iter_batches(rows, [group], [name], use_threads=False):
                yield _max_length(batch.column(0))


def _has_dictionary_of_hashes(file: Any, chunk: pq.ColumnChunkMetaData) -> bool:
    """Checks the dictionary page's header, which avoids decoding the dictionary twice."""
    file.seek(max(0, chunk.dictionary_page_offset or chunk.data_page_offset))
    return host().starts_with_dictionary_of_hashes(file.read(PAGE_HEADER_BYTES))


def _excess_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return int(max(0, chunk.total_uncompressed_size - NORMAL_CELL_BYTES * chunk.num_values))


def _max_length(array: pa.Array) -> int:
    """Returns the length of the longest string in bytes, or 0 for another type of array."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary
    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    is_large = array.type in (pa.large_string(), pa.large_binary())
    if not len(array) or not (is_large or array.type in (pa.string(), pa.binary())):
        return 0
    offsets = np.frombuffer(array.buffers()[1], np.int64 if is_large else np.int32)
    return int(np.diff(offsets[array.offset :][: len(array) + 1]).max())


def _long_cell_error(row_groups: RowGroups, role: int, schema: Schema) -> DataError:
    return DataError(
        f"{row_groups.path}, column {schema.role_name(role)}: a cell is over 64 KB long, but a "
        "hash has only 8 bytes.\n"
        "Check that this is a click log, and that the column has the right name."
    )


def _large_chunk_error(row_groups: RowGroups, role: int, schema: Schema) -> DataError:
    return DataError(
        f"{row_groups.path}, column {schema.role_name(role)}: its cells take over 64 MB more "
        "than hashes would.\n"
        "Check that this is a click log, and that the column has the right name."
    )
