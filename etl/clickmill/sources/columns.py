"""Checks raw Arrow columns and turns them into keys."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from clickmill.backends import backend
from clickmill.errors import DataError
from clickmill.schema import CRITEO, DENSE_ZERO_KEY, KEY_SPACE, Array, Block
from clickmill.sources.problems import cell_error
from clickmill.storage.arrow import nulls_of, values_of

Place = Callable[[int], str]
"""Describes where a row is, given its index."""


def match_columns(schema: pa.Schema, where: str) -> dict[str, str]:
    """For each of our columns, the schema's name for it. Only the label may be absent."""
    spellings = {CRITEO.label: CRITEO.label}
    spellings.update(zip(CRITEO.features, CRITEO.published_names, strict=True))
    found = {}
    for name, published in spellings.items():
        matches = [each for each in schema if each.name.lower() in (name.lower(), published)]
        if not matches and name == CRITEO.label:
            continue
        if len(matches) != 1:
            raise DataError(
                f"{where} has {'more than one' if matches else 'no'} column {name} or {published}."
                "\nGive raw click logs, with each integer and each categorical column once."
            )
        if not _is_readable(name, matches[0].type):
            wanted = "hex strings or integers" if name in CRITEO.categorical else "integers"
            raise DataError(
                f"{where}, column {name}: its type is {matches[0].type}.\nStore it as {wanted}."
            )
        found[name] = matches[0].name
    return found


def fill_column(block: Block, row: int, name: str, array: pa.Array, place: Place) -> None:
    """Store `array` as the column `name`, from `row` on."""
    rows = slice(row, row + len(array))
    if name == CRITEO.label:
        keys, missing = np.empty(len(array), np.uint32), np.empty(len(array), np.bool_)
        bad = _convert(name, array, keys, missing)
        bad = min(bad, _first(missing, len(array)))
        block.labels[rows] = keys
    else:
        column = CRITEO.features.index(name)
        bad = _convert(name, array, block.keys[column, rows], block.missing[column, rows])
    if bad < len(array):
        raise cell_error(place(bad), name, _shown(array, bad))


def fill_chunks(block: Block, name: str, chunks: Sequence[pa.Array], place: Place) -> None:
    row = 0
    for chunk in chunks:
        fill_column(block, row, name, chunk, lambda index, first=row: place(first + index))  # type: ignore[misc]
        row += len(chunk)


def _is_text(kind: pa.DataType) -> bool:
    kinds = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()
    return kind in kinds


def _is_readable(name: str, kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if pa.types.is_integer(kind) or pa.types.is_null(kind) or kind == pa.float64():
        return True
    if name in CRITEO.categorical:  # float32 cannot hold a hash.
        return _is_text(kind)
    return kind == pa.float32() or (name == CRITEO.label and kind == pa.bool_())


def _convert(name: str, array: pa.Array, keys: Array, missing: Array) -> int:
    """Returns the index of the first bad cell, or the length."""
    if pa.types.is_null(array.type) or array.null_count == len(array):
        keys[:], missing[:] = 0, True
        return len(array)
    if pa.types.is_dictionary(array.type):
        return _convert_dictionary(name, array, keys, missing)
    if _is_text(array.type):
        return _convert_hashes(array, keys, missing)
    return _convert_numbers(name, array, keys, missing)


def _convert_dictionary(name: str, array: pa.Array, keys: Array, missing: Array) -> int:
    size = len(array.dictionary)
    known, absent = np.empty(size, np.uint32), np.empty(size, np.bool_)
    if _convert(name, array.dictionary, known, absent) < size:
        return _convert(name, array.dictionary_decode(), keys, missing)
    places = values_of(array.indices, array.indices.type.to_pandas_dtype())
    # The index of a null is arbitrary.
    np.take(known, places, out=keys, mode="clip")
    missing[:] = nulls_of(array.indices)
    if absent.any():
        missing |= np.take(absent, places, mode="clip")
    return len(array)


def _convert_hashes(array: pa.Array, keys: Array, missing: Array) -> int:
    if array.type not in (pa.string(), pa.binary()):
        array = array.cast(pa.binary())
    _, offset_buffer, text_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[array.offset :][: len(array) + 1]
    text = np.frombuffer(text_buffer or b"", np.uint8)
    bad = backend().parse_hashes(offsets, text, keys, missing)
    nulls = nulls_of(array)
    if bad < len(array) and nulls[bad]:  # Arrow lets a null keep any text.
        return _convert_hashes(array.fill_null(""), keys, missing)
    missing |= nulls
    return bad


def _convert_numbers(name: str, array: pa.Array, keys: Array, missing: Array) -> int:
    if array.type == pa.bool_():
        array = array.cast(pa.int32())
    values = values_of(array, array.type.to_pandas_dtype())
    missing[:] = nulls_of(array)
    if name == CRITEO.label:
        low, high, zero_key = 0, 2, 0
    elif name in CRITEO.dense:
        low, high, zero_key = -DENSE_ZERO_KEY, DENSE_ZERO_KEY, DENSE_ZERO_KEY
    else:  # Some tools store hashes as signed, some as unsigned.
        low, high, zero_key = -DENSE_ZERO_KEY, KEY_SPACE, 0
    bad = len(array)
    if values.dtype != np.int32 or name == CRITEO.label:
        valid = (values >= low) & (values < high)
        if values.dtype.kind == "f":
            missing |= np.isnan(values)
            valid &= values == np.floor(values)
        bad = _first(~(valid | missing), bad)
        values = np.where(valid, values, 0).astype(np.int64).astype(np.int32)
    np.bitwise_xor(values.view(np.uint32), np.uint32(zero_key), out=keys)
    return bad


def _first(flags: Array, otherwise: int) -> int:
    return int(flags.argmax()) if flags.any() else otherwise


def _shown(array: pa.Array, index: int) -> object:
    cell = array.slice(index, 1)
    if pa.types.is_dictionary(cell.type):
        cell = cell.dictionary_decode()
    if _is_text(cell.type):
        return cell.cast(pa.binary())[0].as_py().decode(errors="backslashreplace")
    return cell[0].as_py()
