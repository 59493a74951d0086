"""Between NumPy and Arrow, by buffers. pyarrow's converters take 0.3 s to import pandas."""

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.backends import host

HASH_BYTES = 8


def values_of(array: pa.Array, dtype: DTypeLike) -> Array:
    """The fixed-width values, null slots included."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def nulls_of(array: pa.Array) -> Array:
    if not array.null_count:
        return np.zeros(len(array), np.bool_)
    null_bits = ~np.frombuffer(array.buffers()[0], np.uint8)
    flags = np.unpackbits(null_bits, count=array.offset + len(array), bitorder="little")
    return flags[array.offset :].view(np.bool_)


def floats_of(array: pa.Array) -> Array:
    """Any numbers as float32, with NaN for null."""
    if not (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        array = array.cast(pa.float32(), safe=False)
    with np.errstate(over="ignore"):
        values = values_of(array, array.type.to_pandas_dtype()).astype(np.float32, copy=False)
    return np.where(nulls_of(array), np.float32("nan"), values) if array.null_count else values


def _validity(missing: Array | None) -> pa.Buffer | None:
    return None if missing is None else pa.py_buffer(np.packbits(~missing, bitorder="little"))


def numbers_array(values: Array, missing: Array | None = None) -> pa.Array:
    buffers = [_validity(missing), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def hashes_array(keys: Array, missing: Array | None = None) -> pa.Array:
    offsets = np.arange(len(keys) + 1, dtype=np.int32) * HASH_BYTES
    text = host().format_hashes(keys)
    buffers = [_validity(missing), pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(keys), buffers)
