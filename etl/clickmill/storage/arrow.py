"""Converts between NumPy and Arrow arrays through their buffers.

pyarrow's own converters import pandas, which takes 0.3 s.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from clickmill.arrays import Array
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


def _validity_bitmap(missing: Array | None) -> pa.Buffer | None:
    if missing is None:
        return None
    return pa.py_buffer(np.packbits(~missing, bitorder="little"))
