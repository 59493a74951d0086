"""Checks raw Arrow columns and turns them into keys."""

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
from clickmill.sources.text.cells import bare, integer, is_missing, zeros_were_dropped
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_to_float32,
    arrow_values,
    numbers_to_arrow,
)

Names = Mapping[int, str]
"""The stored name of the column that has each role."""

Faults = dict[int, Array]
"""For each role with bad cells, the rows that they are in."""


def typed_columns(
    arrow_schema: pa.Schema,
    roles: Sequence[int],
    where: str,
    schema: Schema,
    is_empty: Callable[[str], bool] = lambda _: False,
) -> Names:
    """Checks each column's type, which may be any for a column that `is_empty`."""
    fields = {
        role: each for role, each in zip(roles, arrow_schema, strict=True) if role != IGNORED_ROLE
    }
    for role, field in fields.items():
        if not _is_readable(role, field.type, schema) and not is_empty(field.name):
            wanted = "hex strings or integers" if schema.is_categorical(role) else "integers"
            raise DataError(
                f"{where}, column {schema.role_name(role)}: its type is {field.type}.\n"
                f"Store it as {wanted}."
            )
    return {role: fields[role].name for role in sorted(fields)}


def fill_rows(
    block: Block,
    row: int,
    batch: pa.RecordBatch,
    names: Names,
    schema: Schema,
    *,
    short_hashes: bool = False,
) -> Faults:
    """Store the batch in the block, from `row` on."""
    rows, faults = slice(row, row + batch.num_rows), {}
    for role, name in names.items():
        if role == LABEL_ROLE:
            keys, missing = np.empty(len(batch), np.uint32), np.empty(len(batch), np.bool_)
            bad = _convert(role, batch.column(name), keys, missing, short_hashes, schema) | missing
            block.labels[rows] = keys
        else:
            column = block.keys[role, rows], block.missing[role, rows]
            bad = _convert(role, batch.column(name), *column, short_hashes, schema)
        if bad.any():
            faults[role] = bad.copy()
    return faults


def row_problem(
    batch: pa.RecordBatch, names: Names, faults: Faults, row: int, schema: Schema
) -> Problem:
    role = next(role for role, bad in faults.items() if bad[row])
    return cell_problem(role, cells_of(batch.column(names[role]).slice(row, 1))[0], schema)


def has_short_hashes(batch: pa.RecordBatch, names: Names, where: str, schema: Schema) -> bool:
    columns = {
        schema.role_name(role): cells_of(batch.column(name))
        for role, name in names.items()
        if schema.is_categorical(role)
    }
    texts = {
        name: [bare(cell) for cell in cells if isinstance(cell, bytes)]
        for name, cells in columns.items()
    }
    return zeros_were_dropped(texts, where)


def cells_of(array: pa.Array) -> list[object]:
    """Text comes as bytes, since it may be no valid UTF-8."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return list((array.cast(pa.binary()) if is_text(array.type) else array).to_pylist())


def is_text(kind: pa.DataType) -> bool:
    """Tells whether the type holds strings or bytes, also as a dictionary."""
    kind = _value_type(kind)
    strings = pa.string(), pa.large_string(), pa.string_view()
    binaries = pa.binary(), pa.large_binary(), pa.binary_view()
    return kind in strings or kind in binaries or bool(pa.types.is_fixed_size_binary(kind))


def is_number(kind: pa.DataType) -> bool:
    kind = _value_type(kind)
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def is_all_missing(array: pa.Array) -> bool:
    if array.null_count == len(array):
        return True
    return bool(pa.types.is_floating(array.type) and np.isnan(arrow_to_float32(array)).all())


def _value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


@lru_cache(maxsize=1024)
def _is_readable(role: int, kind: pa.DataType, schema: Schema) -> bool:
    kind = _value_type(kind)
    if schema.is_categorical(role) and kind in (
        pa.float16(),
        pa.float32(),
    ):  # These cannot hold a hash.
        return False
    is_flag = role == LABEL_ROLE and kind == pa.bool_()
    return is_flag or is_number(kind) or is_text(kind) or bool(pa.types.is_null(kind))


_NONE_BAD = np.zeros(1, np.bool_)
"""Broadcasts to any number of rows."""


def _convert(
    role: int, array: pa.Array, keys: Array, missing: Array, short_hashes: bool, schema: Schema
) -> Array:
    """Returns which cells are bad."""
    if pa.types.is_null(array.type) or array.null_count == len(array):
        keys[:], missing[:] = 0, True
        return _NONE_BAD
    if pa.types.is_dictionary(array.type):
        return _convert_dictionary(role, array, keys, missing, short_hashes, schema)
    if is_text(array.type) and schema.is_categorical(role):
        return _convert_hashes(array, keys, missing, short_hashes)
    if is_text(array.type) or pa.types.is_decimal(array.type):
        array = _parsed_numbers(array)
    return _convert_numbers(role, array, keys, missing, schema)


def _convert_dictionary(
    role: int, array: pa.Array, keys: Array, missing: Array, short_hashes: bool, schema: Schema
) -> Array:
    size = len(array.dictionary)
    known, absent = np.empty(size, np.uint32), np.empty(size, np.bool_)
    if _convert(role, array.dictionary, known, absent, short_hashes, schema).any():
        return _convert(role, array.dictionary_decode(), keys, missing, short_hashes, schema)
    places = arrow_values(array.indices, array.indices.type.to_pandas_dtype())
    # The index of a null is arbitrary.
    np.take(known, places, out=keys, mode="clip")
    missing[:] = arrow_null_mask(array.indices)
    if absent.any():
        missing |= np.take(absent, places, mode="clip")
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
    return bad & ~nulls  # Arrow lets a null keep any text.


def _parsed_numbers(array: pa.Array) -> pa.Array:
    """Returns text or decimals as float64, with infinity for a cell that is no whole number."""
    coded = (array.cast(pa.binary()) if is_text(array.type) else array).dictionary_encode()
    values = np.array(list(map(_parsed_number, coded.dictionary.to_pylist())), np.float64)
    places = arrow_values(coded.indices, np.int32)
    return numbers_to_arrow(np.take(values, places, mode="clip"), arrow_null_mask(coded.indices))


def _parsed_number(cell: bytes | Decimal) -> float:
    if isinstance(cell, Decimal):
        return float(cell) if cell == int(cell) else np.inf
    if is_missing(cell := bare(cell)):
        return np.nan
    return np.inf if (value := integer(cell)) is None else value


def _convert_numbers(
    role: int, array: pa.Array, keys: Array, missing: Array, schema: Schema
) -> Array:
    if array.type == pa.bool_():
        array = array.cast(pa.int32())
    values = arrow_values(array, array.type.to_pandas_dtype())
    if values.dtype == np.float16:  # The limits below are beyond its range.
        values = values.astype(np.float32)
    missing[:] = arrow_null_mask(array)
    if role == LABEL_ROLE:
        low, high, zero_key = 0, 2, 0
    elif schema.is_categorical(role):  # Some tools store hashes as signed, some as unsigned.
        low, high, zero_key = -DENSE_ZERO_KEY, KEY_SPACE, 0
    else:
        low, high, zero_key = -DENSE_ZERO_KEY, DENSE_ZERO_KEY, DENSE_ZERO_KEY
    bad = _NONE_BAD
    if values.dtype != np.int32 or role == LABEL_ROLE:
        valid = (values >= low) & (values < high)
        if values.dtype.kind == "f":
            missing |= np.isnan(values)
            valid &= values == np.floor(values)
        bad = ~(valid | missing)
        values = np.where(valid, values, 0).astype(np.int64).astype(np.int32)
    np.bitwise_xor(values.view(np.uint32), np.uint32(zero_key), out=keys)
    return bad
