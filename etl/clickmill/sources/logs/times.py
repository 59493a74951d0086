"""Converts raw cells to timestamps in UTC, and takes parts such as the hour from them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.log_schema import FileSettings
from clickmill.sources.logs import sql
from clickmill.sources.logs.cells import Cells, as_mask
from clickmill.sources.logs.numbers import present_texts, to_numbers
from clickmill.storage.arrow import arrow_null_mask

ISO = "iso"
MICROSECONDS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
"""The formats of times that count units since 1970."""
SPREADSHEET = "spreadsheet"
"""The format of a spreadsheet's serial dates, which count days since 30 December 1899."""
SPREADSHEET_1970 = 25_569
"""The serial date of 1 January 1970."""
SECONDS_PER_DAY = 86_400
NUMBER_FORMATS = *MICROSECONDS_PER_UNIT, SPREADSHEET
TIMESTAMP = pa.timestamp("us")
"""Times are in UTC throughout, and only the output's type says so."""
OUTPUT_TIMESTAMP = pa.timestamp("us", "UTC")
MAX_MICROSECONDS = 253_402_300_800e6
"""This is the start of the year 10000. A later time most likely has another unit."""
SATURDAY = 5

_SERIAL_DATE = r"^[345][0-9]{4}([.,][0-9]+)?$"
_SERIAL_REMEDY = f'Save the column as dates, or set its format = "{SPREADSHEET}" in the schema.'
# The pattern keeps DuckDB from taking 01/02/03 for the year 1, or "epoch" for a time.
_PARSE_ISO = (
    r"CASE WHEN regexp_matches(cell, '^\d{4}[-/]\d\d?[-/]\d') "
    "THEN TRY_CAST(cell AS TIMESTAMPTZ) END"
)


def to_times(cells: Cells, time_format: str, settings: FileSettings) -> pa.Array:
    """Returns each value as a timestamp. A time without a zone is taken to be in UTC."""
    data_type = cells.values.type
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return cells.values.cast(TIMESTAMP, safe=False)
    time_format = time_format or ISO
    reason = f'is not a time in the format "{time_format}"'
    remedy = "Correct it, or set the column's `format` in the schema."
    if time_format in NUMBER_FORMATS:
        microseconds = to_microseconds(to_numbers(cells, settings), time_format)
        is_valid = np.abs(microseconds) < MAX_MICROSECONDS
        cells.reject(~is_valid & ~np.isnan(microseconds), reason, remedy)
        return pa.array(np.where(is_valid, microseconds, 0).astype(np.int64), TIMESTAMP, ~is_valid)
    texts = present_texts(cells, settings, whole_numbers=True)
    times = parse_times(texts, time_format, or_iso=True)
    is_bad = arrow_null_mask(times) & ~arrow_null_mask(texts)
    if is_bad.any():
        is_serial = is_bad & as_mask(pc.match_substring_regex(texts, _SERIAL_DATE))
        cells.reject(is_serial, f"{reason}, and may be a spreadsheet's serial date", _SERIAL_REMEDY)
    cells.reject(is_bad, reason, remedy)
    return times


def to_microseconds(counts: Array, time_format: str) -> Array:
    """Returns the microseconds since 1970, as floats, for numbers in one of NUMBER_FORMATS."""
    if time_format == SPREADSHEET:
        # A saved serial date may have only five decimals, with which 14:00 would be 13:59:59.7.
        counts, time_format = np.rint((counts - SPREADSHEET_1970) * SECONDS_PER_DAY), "s"
    return np.asarray(np.rint(counts * MICROSECONDS_PER_UNIT[time_format]))


def parse_times(texts: pa.Array, time_format: str, *, or_iso: bool = False) -> pa.Array:
    """Parses texts in ISO 8601 or in a format of strptime. Any other text gives null.

    With `or_iso`, ISO 8601 is accepted beside the format, since it has only one reading.
    """
    expression = f"try_strptime(cell, {sql.quote_text(time_format)})::TIMESTAMPTZ"
    if time_format == ISO:
        expression = _PARSE_ISO
    elif or_iso:
        expression = f"coalesce({expression}, {_PARSE_ISO})"
    return sql.select(expression, pa.table({"cell": texts})).cast(TIMESTAMP)


def time_part(times: pa.Array, part: str) -> pa.Array:
    """Returns one part of each time as an integer. The weekday is 0 for Monday."""
    if part == "weekday":
        return pc.day_of_week(times)
    if part == "weekend":
        return pc.greater_equal(pc.day_of_week(times), SATURDAY).cast(pa.int64())
    return pc.call_function(part, [times])
