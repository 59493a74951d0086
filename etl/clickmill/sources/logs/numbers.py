"""Converts raw cells to numbers, booleans, labels and weights."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array, DistinctColumn
from clickmill.backends import host
from clickmill.log_schema import FileSettings, LogColumn
from clickmill.schema import MISSING_WORDS
from clickmill.sources.logs.cells import Cells, as_mask, is_text, with_nulls
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_values,
    flags_to_arrow,
    numbers_to_arrow,
    text_array,
)

DEFAULT_MISSING = tuple(word.decode() for word in MISSING_WORDS)
"""Outside a category, these words in any letter case stand for a missing cell by default."""
TRUE_WORDS, FALSE_WORDS = ("true", "t", "yes", "y"), ("false", "f", "no", "n")
MAX_NUMBER = float(np.finfo(np.float32).max)

PLAIN_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
POINT_NUMBER = r"^[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?$"
"""This matches a number with commas between its thousands, such as 1,234.5."""
COMMA_NUMBER = r"^[-+]?([0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+)?([eE][-+]?[0-9]+)?$"
"""This matches a number as it is written with a decimal comma, such as 1.234,5."""
INTEGER_TYPES = {
    "integer": (pa.int64(), "a 64-bit integer"),
    "big-integer": (pa.decimal128(38), "an integer of up to 38 digits"),
}
"""The Arrow type and the description of each type of whole numbers in SQL."""

_LONG_INTEGER = r"^-?(9[0-9]{15}|[1-9][0-9]{16,})$"
"""This matches the integers from about 2^53 on."""
_NUMBER_REMEDY = "Correct it, or list it under `missing` in the schema."
_DECIMAL_REMEDY = 'Say which it is in the schema, with decimal = "," or decimal = "." under [file].'
_LABEL_REMEDY = "Correct it, or say which values count with `positive` or `above` in the schema."


def present_texts(cells: Cells, settings: FileSettings, *, whole_numbers: bool = False) -> pa.Array:
    """Returns each value's text, or null if it is empty or a missing word in any letter case."""
    words = DEFAULT_MISSING if settings.missing is None else settings.missing
    texts = cells.texts((), whole_numbers=whole_numbers)
    word_set = text_array(tuple(word.lower() for word in words))
    return with_nulls(texts, as_mask(pc.is_in(pc.utf8_lower(texts), word_set)))


def to_numbers(cells: Cells, settings: FileSettings, *, is_derived: bool = False) -> Array:
    """Returns each value as float64, with NaN for one that is missing or bad.

    An infinite result of SQL (`is_derived`), as from a division by zero, is missing and not bad.
    """
    data_type = cells.values.type
    if is_number(data_type) or pa.types.is_boolean(data_type):
        numbers = _as_floats(cells.values.cast(pa.float64(), safe=False))
    else:
        numbers = _parse_numbers(cells, settings)
    for word in settings.missing or ():
        with suppress(ValueError):
            numbers = np.where(numbers == float(word), np.nan, numbers)
    is_too_large = np.abs(numbers) > MAX_NUMBER
    if not is_derived:
        cells.reject(is_too_large, "is infinite, or too large for float32", _NUMBER_REMEDY)
    return np.where(is_too_large, np.nan, numbers + 0.0)  # Adding 0 turns -0 into 0.


def is_number(data_type: pa.DataType) -> bool:
    """Returns whether the type holds integers, floats or decimals."""
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(check(data_type) for check in checks)


def numeric_column(cells: Cells, numbers: Array) -> DistinctColumn:
    """Returns a numeric feature, given each value's number. Its keys are the sorted numbers."""
    is_present = ~np.isnan(numbers)
    keys, ranks = np.unique(numbers[is_present], return_inverse=True)
    table = np.zeros(len(numbers) + 1, np.uint32)
    table[1:][is_present] = ranks + 1
    return DistinctColumn(keys, None, host().take_indices(table, cells.indices))


def to_integers(cells: Cells, settings: FileSettings, sql_type: str, remedy: str) -> pa.Array:
    """Returns each value in one of `INTEGER_TYPES`, without passing through a float."""
    texts = present_texts(cells, settings, whole_numbers=True)
    data_type, description = INTEGER_TYPES[sql_type]
    return cast_values(cells, texts, data_type, f"is not {description}", remedy)


def reject_inexact_integers(cells: Cells, remedy: str) -> None:
    """Reports the integers that are too long for a float64, since they may be ids."""
    if is_text(cells.values.type) or pa.types.is_integer(cells.values.type):
        is_long = pc.match_substring_regex(cells.trimmed_texts(), _LONG_INTEGER)
        cells.reject(as_mask(is_long), "has more digits than a float can hold", remedy)


def cast_values(
    cells: Cells, values: pa.Array, data_type: pa.DataType, reason: str, remedy: str
) -> pa.Array:
    """Casts one element for each value. Those that cannot be cast are reported, and become null."""
    is_bad = np.zeros(len(values), np.bool_)
    pending = [(0, len(values))]
    while pending:  # Arrow does not say which element failed, so the failing ranges are halved.
        start, stop = pending.pop()
        try:
            cast = values[start:stop].cast(data_type)
            if stop - start == len(values):
                return cast
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            middle = (start + stop) // 2
            if middle > start:
                pending += [(start, middle), (middle, stop)]
            else:
                is_bad[start:stop] = True
    cells.reject(is_bad, reason, remedy)
    if is_bad.all():
        return pa.nulls(len(values), data_type)
    return with_nulls(values, is_bad).cast(data_type)


def to_booleans(cells: Cells, settings: FileSettings, remedy: str) -> pa.Array:
    """Returns each value as a boolean. It may be 0 or 1, or a word such as true or no."""
    return _match(cells, settings, ("1", *TRUE_WORDS), ("0", *FALSE_WORDS), "is not 0 or 1", remedy)


def to_labels(cells: Cells, column: LogColumn, settings: FileSettings) -> Array:
    """Returns each row's label as uint8. A row without one is bad."""
    if column.above is not None:
        numbers = to_numbers(cells, settings)
        flags = flags_to_arrow(numbers > column.above, np.isnan(numbers))
    elif column.positive:
        # A word that the schema lists, such as "None", is a value even if it usually means missing.
        listed = {value.lower() for value in (*column.positive, *column.negative)}
        words = DEFAULT_MISSING if settings.missing is None else settings.missing
        unlisted = FileSettings(missing=tuple(word for word in words if word.lower() not in listed))
        reason = "is in neither `positive` nor `negative`"
        remedy = "Correct it, or add it to one of them in the schema."
        flags = _match(cells, unlisted, column.positive, column.negative, reason, remedy)
    else:
        flags = to_booleans(cells, settings, _LABEL_REMEDY)
    cells.reject_missing(flags, "Give the row a label, or leave such rows out with `where`.")
    return np.append(False, as_mask(flags)).view(np.uint8).take(cells.indices)


def to_weights(cells: Cells, settings: FileSettings) -> pa.Array:
    """Returns each row's weight as float32. It must be present, and not negative."""
    numbers = to_numbers(cells, settings)
    cells.reject(numbers < 0, "is a negative weight", "Correct it.")
    weights = numbers_to_arrow(numbers.astype(np.float32), np.isnan(numbers))
    cells.reject_missing(weights, "Give the row a weight, or derive one with sql and coalesce.")
    return cells.expand(weights)


def _match(
    cells: Cells,
    settings: FileSettings,
    positive: Sequence[str],
    negative: Sequence[str],
    reason: str,
    remedy: str,
) -> pa.Array:
    """Returns whether each value is positive. Without `negative`, no value is bad."""
    texts = pc.utf8_lower(present_texts(cells, settings, whole_numbers=True))

    def is_among(values: Sequence[str]) -> Array:
        listed = Cells(cells.name, text_array(tuple(values)), cells.indices, cells.bad_rows)
        return as_mask(pc.is_in(texts, pc.utf8_lower(listed.trimmed_texts(whole_numbers=True))))

    is_positive = is_among(positive)
    is_unknown = arrow_null_mask(texts)
    if negative:
        is_bad = ~(is_positive | is_among(negative) | is_unknown)
        cells.reject(is_bad, reason, remedy)
        is_unknown = is_unknown | is_bad
    return flags_to_arrow(is_positive, is_unknown)


def _parse_numbers(cells: Cells, settings: FileSettings) -> Array:
    if settings.decimal != "," and settings.missing is None:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Most columns are this plain.
            return _as_floats(cells.texts(()).cast(pa.float64()))

    texts = present_texts(cells, settings)
    is_plain, is_point, is_comma = (
        as_mask(pc.match_substring_regex(texts, pattern))
        for pattern in (PLAIN_NUMBER, POINT_NUMBER, COMMA_NUMBER)
    )
    if settings.decimal == ",":
        is_point[:] = False
    elif settings.decimal == ".":
        is_comma[:] = False
    else:
        has_two_readings = is_plain & is_comma & as_mask(pc.match_substring(texts, "."))
        is_comma &= ~is_plain
        if (is_comma & ~is_point).any():
            reason = "may have a point between its thousands, as other cells have a decimal comma"
            cells.reject(has_two_readings, reason, _DECIMAL_REMEDY)
        reason = "may have a decimal comma, or a comma between its thousands"
        cells.reject(is_point & is_comma, reason, _DECIMAL_REMEDY)
    with_point = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
    cleaned = pc.if_else(is_comma, with_point, pc.replace_substring(texts, ",", ""))
    is_number_text = is_plain | is_point | is_comma
    numbers = _as_floats(with_nulls(cleaned, ~is_number_text).cast(pa.float64()))

    lower_texts = pc.utf8_lower(texts)
    is_true, is_false = (as_mask(pc.equal(lower_texts, word)) for word in ("true", "false"))
    is_bad = ~(is_number_text | is_true | is_false | arrow_null_mask(texts))
    cells.reject(is_bad, "is not a number", _NUMBER_REMEDY)
    return np.where(is_true | is_false, is_true, numbers)


def _as_floats(values: pa.Array) -> Array:
    numbers = arrow_values(values, np.float64)
    return np.where(arrow_null_mask(values), np.nan, numbers) if values.null_count else numbers
