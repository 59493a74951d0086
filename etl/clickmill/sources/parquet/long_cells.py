"""Keeps long cells of Parquet from filling the memory when pyarrow decodes them.

A dictionary or a shared prefix stores a cell once for any number of rows. So a small file can
decode to gigabytes, and its cells have to be measured before a batch of them is decoded.
"""

from collections.abc import Iterator
from itertools import islice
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
ROW_BYTES = 32
"""No encoding takes more than this for a hash or a number."""
MAX_EXCESS_BYTES = 1 << 26
"""The cells of a row group may take this much more than `ROW_BYTES` each, before compression."""
PAGE_HEADER_BYTES = 64
SMALL_CHUNK_BYTES = 1 << 20
"""A column chunk that cannot decode to more than this is not measured."""


def safe_batch_rows(stored: RowGroups, wanted: int, schema: Schema) -> int:
    """Returns how many rows can be decoded at once. A cell past the limit raises a DataError."""
    columns = stored.metadata.schema
    roles = {name: role for role, name in stored.names.items()}
    indices = {
        roles[column.path]: index
        for index, column in enumerate(map(columns.column, range(len(columns))))
        if column.path in roles and column.physical_type.endswith("BYTE_ARRAY")
    }
    longest = dict.fromkeys(indices, 0)
    with stored.path.open("rb") as file:
        for number in stored.groups:
            group = stored.metadata.row_group(number)
            excess = {role: _excess_bytes(group.column(index)) for role, index in indices.items()}
            if sum(excess.values()) > MAX_EXCESS_BYTES:
                raise _too_large(stored, max(excess, key=excess.__getitem__), schema)
            for role, index in indices.items():
                for length in _cell_lengths(stored, file, number, index):
                    if length > MAX_CELL_BYTES:
                        raise _too_long(stored, role, schema)
                    longest[role] = max(longest[role], length)
    return max(1, min(wanted, MAX_BATCH_BYTES // max(1, sum(longest.values()))))


def checked(batch: pa.RecordBatch, stored: RowGroups, schema: Schema) -> pa.RecordBatch:
    """Applies the limit also to the cells that are stored one by one, and were not measured."""
    for role, name in stored.names.items():
        if _longest(batch.column(name)) > MAX_CELL_BYTES:
            raise _too_long(stored, role, schema)
    return batch


def is_delta_encoded(chunk: pq.ColumnChunkMetaData) -> bool:
    """pyarrow cannot read such strings as a dictionary."""
    return not {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}.isdisjoint(chunk.encodings)


def _cell_lengths(stored: RowGroups, file: Any, group: int, index: int) -> Iterator[int]:
    """Yields the lengths of those cells of a chunk that may be long and stand for many rows."""
    chunk = stored.metadata.row_group(group).column(index)
    if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
        yield stored.metadata.schema.column(index).length
        return
    if chunk.num_values * chunk.total_uncompressed_size <= SMALL_CHUNK_BYTES:
        return
    name, options = chunk.path_in_schema, {"metadata": stored.metadata, "pre_buffer": False}
    has_dictionary = not {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}.isdisjoint(chunk.encodings)
    if has_dictionary and not _has_dictionary_of_hashes(file, chunk):
        with open_parquet(stored.path, read_dictionary=[name], **options) as parquet:
            # The first row comes with the whole dictionary.
            for batch in islice(parquet.iter_batches(1, [group], [name], use_threads=False), 1):
                yield _longest(batch.column(0))
    if "DELTA_BYTE_ARRAY" not in chunk.encodings:
        return
    is_optional = stored.metadata.schema.column(index).max_definition_level > 0
    try:
        yield host().longest_prefix(file, chunk, is_optional=is_optional)
    except (
        UnsupportedEncodingError
    ):  # This way is slow, but no cell is longer than its whole chunk.
        rows = max(1, MAX_BATCH_BYTES // chunk.total_uncompressed_size)
        with open_parquet(stored.path, **options) as parquet:
            for batch in parquet.iter_batches(rows, [group], [name], use_threads=False):
                yield _longest(batch.column(0))


def _has_dictionary_of_hashes(file: Any, chunk: pq.ColumnChunkMetaData) -> bool:
    """The header of the dictionary's page tells this, and spares decoding it twice."""
    file.seek(max(0, chunk.dictionary_page_offset or chunk.data_page_offset))
    return host().starts_with_dictionary_of_hashes(file.read(PAGE_HEADER_BYTES))


def _excess_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return int(max(0, chunk.total_uncompressed_size - ROW_BYTES * chunk.num_values))


def _longest(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary
    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    is_large = array.type in (pa.large_string(), pa.large_binary())
    if not len(array) or not (is_large or array.type in (pa.string(), pa.binary())):
        return 0
    offsets = np.frombuffer(array.buffers()[1], np.int64 if is_large else np.int32)
    return int(np.diff(offsets[array.offset :][: len(array) + 1]).max())


def _too_long(stored: RowGroups, role: int, schema: Schema) -> DataError:
    return DataError(
        f"{stored.path}, column {schema.role_name(role)}: a cell is over 64 KB long, where a hash "
        "has 8 bytes.\nCheck that this is a click log, and that the column has the right name."
    )


def _too_large(stored: RowGroups, role: int, schema: Schema) -> DataError:
    return DataError(
        f"{stored.path}, column {schema.role_name(role)}: its cells take over 64 MB more than "
        "hashes would.\nCheck that this is a click log, and that the column has the right name."
    )
