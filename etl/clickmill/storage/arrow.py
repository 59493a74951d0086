"""Converts between NumPy and Arrow arrays through their buffers.

pyarrow's own converters import pandas, which takes 0.3 s.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from clickmill.arrays import Array, TextBuffers
from clickmill.backends import host

HASH_BYTES = 8
"""The number of hex digits in a 32-bit key."""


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


def keys_to_arrow_hex(keys: Array, missing: Array | None = None) -> pa.Array:
    """Returns 32-bit keys as an Arrow array of hex strings, null where `missing` is true."""
    offsets = np.arange(len(keys) + 1, dtype=np.int32) * HASH_BYTES
    text = host().format_hashes(keys)
    buffers = [_validity_bitmap(missing), pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(keys), buffers)


def text_buffers(texts: pa.Array) -> TextBuffers:
    """Returns views of the offsets and the bytes of an array of strings."""
    is_large = pa.types.is_large_string(texts.type) or pa.types.is_large_binary(texts.type)
    dtype = np.int64 if is_large else np.int32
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
    return TextBuffers(offsets - offsets[0], data[offsets[0] : offsets[-1]])


def buffers_to_arrow(offsets: Array, data: Array) -> pa.Array:
    """Returns the strings with these int64 offsets into the bytes, without copying them."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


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


def _validity_bitmap(missing: Array | None) -> pa.Buffer | None:
    if missing is None:
        return None
    return pa.py_buffer(np.packbits(~missing, bitorder="little"))
