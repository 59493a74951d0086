"""Converts between NumPy and Arrow arrays through their buffers.

pyarrow's own converters import pandas, which takes 0.3 s.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from clickmill.arrays import Array, TextBuffers
from clickmill.backends import host

HASH_BYTES = 8
"""The number of hex digits in a 32-bit key."""

_LARGE_TEXT_IDS = pa.large_string().id, pa.large_binary().id


def arrow_values(array: pa.Array, dtype: DTypeLike) -> Array:
    """Returns a NumPy view of a fixed-width array. The value in a null's slot is arbitrary."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def arrow_null_mask(array: pa.Array) -> Array:
    """Returns a boolean array that is true where the Arrow array is null."""
    if not array.null_count:
        return np.zeros(len(array), np.bool_)
    null_bits = ~np.frombuffer(array.buffers()[0], np.uint8)
    flags = np.unpackbits(null_bits, count=array.offset + len(array), bitorder="little")
    return flags[array.offset :].view(np.bool_)


def arrow_to_float32(array: pa.Array) -> Array:
    """Converts an array of any numeric type to float32, with NaN in place of null."""
    if not (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        array = array.cast(pa.float32(), safe=False)
    with np.errstate(over="ignore"):
        values = arrow_values(array, array.type.to_pandas_dtype()).astype(np.float32, copy=False)
    if array.null_count:
        return np.where(arrow_null_mask(array), np.float32("nan"), values)
    return values


def numbers_to_arrow(values: Array, missing: Array | None = None) -> pa.Array:
    """Returns the numbers as an Arrow array, which is null where `missing` is true."""
    buffers = [_validity_bitmap(missing), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def flags_to_arrow(flags: Array, missing: Array | None = None) -> pa.Array:
    """Returns the booleans as an Arrow array, which is null where `missing` is true."""
    buffers = [_validity_bitmap(missing), pa.py_buffer(np.packbits(flags, bitorder="little"))]
    return pa.Array.from_buffers(pa.bool_(), len(flags), buffers)


def keys_to_arrow_hex(keys: Array, missing: Array | None = None) -> pa.Array:
    """Returns 32-bit keys as an Arrow array of hex strings, null where `missing` is true."""
    offsets = np.arange(len(keys) + 1, dtype=np.int32) * HASH_BYTES
    text = host().format_hashes(keys)
    buffers = [_validity_bitmap(missing), pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(keys), buffers)


def text_buffers(texts: pa.Array) -> TextBuffers:
    """Returns views of the offsets and the bytes of an array of strings."""
    dtype = np.int64 if texts.type.id in _LARGE_TEXT_IDS else np.int32
    if not len(texts):
        return TextBuffers(np.zeros(1, dtype), np.empty(0, np.uint8))
    _, offsets, data = texts.buffers()
    return TextBuffers(
        np.frombuffer(offsets, dtype, texts.offset + len(texts) + 1)[texts.offset :],
        np.frombuffer(data or b"", np.uint8),
    )


def compact_buffers(texts: pa.Array) -> TextBuffers:
    """Returns `text_buffers` with offsets from 0, and with no bytes but those of these strings."""
    offsets, data = text_buffers(texts)
    start = offsets[0]
    return TextBuffers(offsets - start if start else offsets, data[start : offsets[-1]])


def buffers_to_arrow(offsets: Array, data: Array) -> pa.Array:
    """Returns the strings with these int64 offsets into the bytes, without copying them."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


@lru_cache(maxsize=64)
def text_array(words: tuple[str, ...]) -> pa.Array:
    """Returns a few words as an array of large strings."""
    encoded = [word.encode() for word in words]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return buffers_to_arrow(offsets, np.frombuffer(b"".join(encoded), np.uint8))


def take_texts(texts: pa.Array, rows: Array) -> pa.Array:
    """Returns `texts.take(rows)` for large strings without nulls, in about a third of the time."""
    rows = rows.astype(np.uint32, copy=False)
    return buffers_to_arrow(*host().take_texts(text_buffers(texts), rows))


def table_to_bytes(table: pa.Table) -> Array:
    """Returns the table as an Arrow IPC stream."""
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(stream.getvalue(), np.uint8)


def bytes_to_table(data: Array) -> pa.Table:
    """Returns the table in an Arrow IPC stream, without copying it."""
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def parquet_bytes(table: pa.Table, metadata: Mapping[str, str]) -> pa.Buffer:
    """Returns a Parquet file with one row group, which `join_columns` and `join_footers` take."""
    import pyarrow.parquet as pq

    stream = pa.BufferOutputStream()
    options = {
        "use_dictionary": False,
        "store_schema": False,
        "write_page_index": False,
        "write_statistics": [field.name for field in table.schema if not field.type.num_fields],
    }
    with pq.ParquetWriter(stream, table.schema, compression="zstd", **options) as writer:
        if len(table):
            writer.write_table(table, row_group_size=len(table))
        writer.add_key_value_metadata(dict(metadata))
    return stream.getvalue()


def column_file(name: str, column: pa.Array) -> Any:
    """Returns a Parquet file with one column that may hold nulls, for `join_columns`."""
    if column.type in (pa.string(), pa.large_string()):
        return host().string_file(name, text_buffers(column), ~arrow_null_mask(column))
    return parquet_bytes(pa.table({name: column}), {})


def _validity_bitmap(missing: Array | None) -> pa.Buffer | None:
    if missing is None:
        return None
    return pa.py_buffer(np.packbits(~missing, bitorder="little"))
