"""Checks raw Arrow columns and turns them into keys."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from clickmill.backends import host
from clickmill.errors import DataError
from clickmill.schema import (
    CRITEO,
    DENSE_ZERO_KEY,
    IGNORED_ROLE,
    KEY_SPACE,
    LABEL_ROLE,
    Array,
    Block,
)
from clickmill.sources.cells import bare, is_category, zeros_were_dropped
from clickmill.sources.problems import Problem, cell_problem
from clickmill.storage.arrow import nulls_of, values_of

Names = Mapping[int, str]
"""The stored name of the column that has each role."""

Faults = dict[int, Array]
"""For each role with bad cells, the rows that they are in."""


def typed_columns(schema: pa.Schema, roles: Sequence[int], where: str) -> Names:
    fields = {role: each for role, each in zip(roles, schema, strict=True) if role != IGNORED_ROLE}
    for role, field in fields.items():
        if not _is_readable(role, field.type):
            wanted = "hex strings or integers" if is_category(role) else "integers"
            raise DataError(
                f"{where}, column {CRITEO.role_name(role)}: its type is {field.type}.\n"
                f"Store it as {wanted}."
            )
    return {role: fields[role].name for role in sorted(fields)}


def fill_rows(
    block: Block, row: int, batch: pa.RecordBatch, names: Names, *, short_hashes: bool = False
) -> Faults:
    """Store the batch in the block, from `row` on."""
    rows, faults = slice(row, row + batch.num_rows), {}
    for role, name in names.items():
        if role == LABEL_ROLE:
            keys, missing = np.empty(len(batch), np.uint32), np.empty(len(batch), np.bool_)
            bad = _convert(role, batch.column(name), keys, missing, short_hashes) | missing
            block.labels[rows] = keys
        else:
            column = block.keys[role, rows], block.missing[role, rows]
            bad = _convert(role, batch.column(name), *column, short_hashes)
        if bad.any():
            faults[role] = bad.copy()
    return faults


def row_problem(batch: pa.RecordBatch, names: Names, faults: Faults, row: int) -> Problem:
    role = next(role for role, bad in faults.items() if bad[row])
    return cell_problem(role, cells_of(batch.column(names[role]).slice(row, 1))[0])


def has_short_hashes(batch: pa.RecordBatch, names: Names, where: str) -> bool:
    columns = {
        CRITEO.role_name(role): cells_of(batch.column(name))
        for role, name in names.items()
        if is_category(role)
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
    return list((array.cast(pa.binary()) if _is_text(array.type) else array).to_pylist())


def _is_text(kind: pa.DataType) -> bool:
    kinds = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()
    return kind in kinds or bool(pa.types.is_fixed_size_binary(kind))


def _is_readable(role: int, kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if pa.types.is_integer(kind) or pa.types.is_null(kind) or kind == pa.float64():
        return True
    if is_category(role):  # float32 cannot hold a hash.
        return _is_text(kind)
    return kind == pa.float32() or (role == LABEL_ROLE and kind == pa.bool_())


_NONE_BAD = np.zeros(1, np.bool_)
"""Broadcasts to any number of rows."""


def _convert(role: int, array: pa.Array, keys: Array, missing: Array, short_hashes: bool) -> Array:
    """Returns which cells are bad."""
    if pa.types.is_null(array.type) or array.null_count == len(array):
        keys[:], missing[:] = 0, True
        return _NONE_BAD
    if pa.types.is_dictionary(array.type):
        return _convert_dictionary(role, array, keys, missing, short_hashes)
    if _is_text(array.type):
        return _convert_hashes(array, keys, missing, short_hashes)
    return _convert_numbers(role, array, keys, missing)


def _convert_dictionary(
    role: int, array: pa.Array, keys: Array, missing: Array, short_hashes: bool
) -> Array:
    size = len(array.dictionary)
    known, absent = np.empty(size, np.uint32), np.empty(size, np.bool_)
    if _convert(role, array.dictionary, known, absent, short_hashes).any():
        return _convert(role, array.dictionary_decode(), keys, missing, short_hashes)
    places = values_of(array.indices, array.indices.type.to_pandas_dtype())
    # The index of a null is arbitrary.
    np.take(known, places, out=keys, mode="clip")
    missing[:] = nulls_of(array.indices)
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
    nulls = nulls_of(array)
    missing |= nulls
    return bad & ~nulls  # Arrow lets a null keep any text.


def _convert_numbers(role: int, array: pa.Array, keys: Array, missing: Array) -> Array:
    if array.type == pa.bool_():
        array = array.cast(pa.int32())
    values = values_of(array, array.type.to_pandas_dtype())
    missing[:] = nulls_of(array)
    if role == LABEL_ROLE:
        low, high, zero_key = 0, 2, 0
    elif is_category(role):  # Some tools store hashes as signed, some as unsigned.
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
