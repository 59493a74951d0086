"""Checks the cells of raw Arrow columns, and converts them to the 32-bit keys of a block."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache

import numpy as np
import pyarrow as pa

from clickmill.arrays import DENSE_ZERO_KEY, KEY_SPACE, Array, Block
from clickmill.backends import host
from clickmill.errors import DataError
from clickmill.schema import IGNORED_ROLE, LABEL_ROLE, Schema
from clickmill.sources.problems import Problem, cell_problem
from clickmill.sources.text.cells import is_missing, parse_integer, strip_cell, zeros_were_dropped
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_to_float32,
    arrow_values,
    numbers_to_arrow,
)

NamesByRole = Mapping[int, str]
"""The stored name of the column that has each role."""

BadCells = dict[int, Array]
"""For each role that has bad cells, a boolean mask of the rows that they are in."""

_NONE_BAD = np.zeros(1, np.bool_)
"""A mask without bad cells, which broadcasts to any number of rows."""


def check_column_types(
    arrow_schema: pa.Schema,
    roles: Sequence[int],
    location: str,
    schema: Schema,
    is_empty: Callable[[str], bool] = lambda _: False,
) -> NamesByRole:
    """Returns the name of each role's column, or raises a DataError if its type is unsuitable.

    `roles` has the role of each field of `arrow_schema`. A column for which `is_empty` returns True
    may have any type.
    """
    fields = {
        role: field for role, field in zip(roles, arrow_schema, strict=True) if role != IGNORED_ROLE
    }
    for role, field in fields.items():
        if not _is_readable(role, field.type, schema) and not is_empty(field.name):
            expected = "hex strings or integers" if schema.is_categorical(role) else "integers"
            raise DataError(
                f"{location}, column {schema.role_name(role)}: its type is {field.type}.\n"
                f"Store it as {expected}."
            )
    return {role: fields[role].name for role in sorted(fields)}


def fill_rows(
    block: Block,
    start_row: int,
    batch: pa.RecordBatch,
    names: NamesByRole,
    schema: Schema,
    *,
    short_hashes: bool = False,
) -> BadCells:
    """Converts the batch into the block from `start_row` on, and returns which cells are bad.

    With `short_hashes`, a hash may lack its leading zeros.
    """
    rows = slice(start_row, start_row + batch.num_rows)
    bad_cells = {}
    for role, name in names.items():
        if role == LABEL_ROLE:
            keys = np.empty(len(batch), np.uint32)
            missing = np.empty(len(batch), np.bool_)
            bad = _convert(role, batch.column(name), keys, missing, short_hashes, schema) | missing
            block.labels[rows] = keys
        else:
            keys = block.keys[role, rows]
            missing = block.missing[role, rows]
            bad = _convert(role, batch.column(name), keys, missing, short_hashes, schema)
        if bad.any():
            bad_cells[role] = bad.copy()
    return bad_cells


def row_problem(
    batch: pa.RecordBatch, names: NamesByRole, bad_cells: BadCells, row: int, schema: Schema
) -> Problem:
    """Explains the first bad cell in a row of the batch."""
    role = next(role for role, bad in bad_cells.items() if bad[row])
    return cell_problem(role, to_cells(batch.column(names[role]).slice(row, 1))[0], schema)


def has_short_hashes(
    batch: pa.RecordBatch, names: NamesByRole, location: str, schema: Schema
) -> bool:
    """Returns whether the hashes in a sample of rows were written without their leading zeros."""
    columns = {
        schema.role_name(role): to_cells(batch.column(name))
        for role, name in names.items()
        if schema.is_categorical(role)
    }
    texts = {
        name: [strip_cell(cell) for cell in cells if isinstance(cell, bytes)]
        for name, cells in columns.items()
    }
    return zeros_were_dropped(texts, location)


def to_cells(array: pa.Array) -> list[object]:
    """Returns the cells as Python objects. Strings become bytes, as they may be invalid UTF-8."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return list((array.cast(pa.binary()) if is_text(array.type) else array).to_pylist())


def is_text(data_type: pa.DataType) -> bool:
    """Returns whether the type is a string or binary type, or a dictionary of one."""
    data_type = _value_type(data_type)
    strings = pa.string(), pa.large_string(), pa.string_view()
    binaries = pa.binary(), pa.large_binary(), pa.binary_view()
    return (
        data_type in strings
        or data_type in binaries
        or bool(pa.types.is_fixed_size_binary(data_type))
    )


def is_number(data_type: pa.DataType) -> bool:
    """Returns whether the type is an integer, float or decimal type, or a dictionary of one."""
    data_type = _value_type(data_type)
    return bool(
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
    )


def is_all_missing(array: pa.Array) -> bool:
    """Returns whether every cell is null or NaN."""
    if array.null_count == len(array):
        return True
    return bool(pa.types.is_floating(array.type) and np.isnan(arrow_to_float32(array)).all())


def _value_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


@lru_cache(maxsize=1024)
def _is_readable(role: int, data_type: pa.DataType, schema: Schema) -> bool:
    data_type = _value_type(data_type)
    if schema.is_categorical(role) and data_type in (pa.float16(), pa.float32()):
        return False  # These types cannot hold 32 bits exactly.
    is_bool_label = role == LABEL_ROLE and data_type == pa.bool_()
    return (
        is_bool_label
        or is_number(data_type)
        or is_text(data_type)
        or bool(pa.types.is_null(data_type))
    )


def _convert(
    role: int, array: pa.Array, keys: Array, missing: Array, short_hashes: bool, schema: Schema
) -> Array:
    """Writes a column into `keys` and `missing`, and returns a mask of its bad cells."""
    if pa.types.is_null(array.type) or array.null_count == len(array):
        keys[:] = 0
        missing[:] = True
        return _NONE_BAD
    if pa.types.is_dictionary(array.type):
        return _convert_dictionary(role, array, keys, missing, short_hashes, schema)
    if is_text(array.type) and schema.is_categorical(role):
        return _convert_hashes(array, keys, missing, short_hashes)
    if is_text(array.type) or pa.types.is_decimal(array.type):
        array = _parse_numbers(array)
    return _convert_numbers(role, array, keys, missing, schema)


def _convert_dictionary(
    role: int, array: pa.Array, keys: Array, missing: Array, short_hashes: bool, schema: Schema
) -> Array:
    """Converts only the distinct values, unless one of them is bad."""
    value_keys = np.empty(len(array.dictionary), np.uint32)
    value_missing = np.empty(len(array.dictionary), np.bool_)
    if _convert(role, array.dictionary, value_keys, value_missing, short_hashes, schema).any():
        return _convert(role, array.dictionary_decode(), keys, missing, short_hashes, schema)
    indices = arrow_values(array.indices, array.indices.type.to_pandas_dtype())
    # The index of a null is arbitrary, so it must be clipped.
    np.take(value_keys, indices, out=keys, mode="clip")
    missing[:] = arrow_null_mask(array.indices)
    if value_missing.any():
        missing |= np.take(value_missing, indices, mode="clip")
    return _NONE_BAD


def _convert_hashes(array: pa.Array, keys: Array, missing: Array, short_hashes: bool) -> Array:
    if array.type not in (pa.string(), pa.binary()):
        array = array.cast(pa.binary())
    _, offset_buffer, text_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[array.offset :][: len(array) + 1]
    text = np.frombuffer(text_buffer or b"", np.uint8)
    bad = host().parse_hashes(offsets, text, keys, missing, short_hashes=short_hashes)
    if not array.null_count:
        return bad
    nulls = arrow_null_mask(array)
    missing |= nulls
    return bad & ~nulls  # Arrow allows any bytes in the slot of a null.


def _parse_numbers(array: pa.Array) -> pa.Array:
    """Converts strings or decimals to float64, with infinity for what is not a whole number."""
    encoded = (array.cast(pa.binary()) if is_text(array.type) else array).dictionary_encode()
    values = np.array(list(map(_parse_number, encoded.dictionary.to_pylist())), np.float64)
    indices = arrow_values(encoded.indices, np.int32)
    return numbers_to_arrow(np.take(values, indices, mode="clip"), arrow_null_mask(encoded.indices))


def _parse_number(cell: bytes | Decimal) -> float:
    if isinstance(cell, Decimal):
        return float(cell) if cell == int(cell) else np.inf
    if is_missing(cell := strip_cell(cell)):
        return np.nan
    return np.inf if (value := parse_integer(cell)) is None else value


def _convert_numbers(
    role: int, array: pa.Array, keys: Array, missing: Array, schema: Schema
) -> Array:
    if array.type == pa.bool_():
        array = array.cast(pa.int32())
    values = arrow_values(array, array.type.to_pandas_dtype())
    if values.dtype == np.float16:  # The limits below do not fit in float16.
        values = values.astype(np.float32)
    missing[:] = arrow_null_mask(array)
    if role == LABEL_ROLE:
        low, high = 0, 2
    elif schema.is_categorical(role):  # Some tools store hashes as signed, some as unsigned.
        low, high = -DENSE_ZERO_KEY, KEY_SPACE
    else:
        low, high = -DENSE_ZERO_KEY, DENSE_ZERO_KEY
    bad = _NONE_BAD
    if values.dtype != np.int32 or role == LABEL_ROLE:
        valid = (values >= low) & (values < high)
        if values.dtype.kind == "f":
            missing |= np.isnan(values)
            valid &= values == np.floor(values)
        bad = ~(valid | missing)
        values = np.where(valid, values, 0).astype(np.int64).astype(np.int32)
    # Flipping the sign bit of a dense value gives an unsigned key that sorts as the value does.
    zero_key = DENSE_ZERO_KEY if schema.is_dense(role) else 0
    np.bitwise_xor(values.view(np.uint32), np.uint32(zero_key), out=keys)
    return bad
