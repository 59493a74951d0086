"""Guesses the role of a column that is not a label, from its name and its first values."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.log_schema import FileSettings
from clickmill.sources.logs import numbers
from clickmill.sources.logs.categories import is_list
from clickmill.sources.logs.cells import as_mask
from clickmill.sources.logs.inference.guess import Guess, name_words, word_set
from clickmill.sources.logs.inference.measurements import judge_whole_numbers
from clickmill.sources.logs.inference.time_formats import guess_time, with_serial_date_hint
from clickmill.sources.logs.sampling import Sample
from clickmill.sources.logs.value_kinds import PADDED_NUMBER, SampledValues
from clickmill.sources.problems import quote_value
from clickmill.storage.arrow import text_array

PLACEHOLDERS = "?", "-", "--", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"
"""Among numbers, these stand for a missing cell. Elsewhere, only the question mark does."""
MIN_NUMBER_SHARE = 0.99
"""A column is numeric if this share of its cells are numbers. The others are then bad cells."""
MAX_LENGTH = 50
"""The schema keeps this many of a longer list's last items."""
MIN_LIST_SHARE = 0.1
"""This share of a column's cells must have a separator for it to be taken for lists."""
MIN_ID_ROWS = 1000
"""In fewer rows, even a category may happen never to repeat."""
MAX_EXACT_DIGITS = 15
ROW_WORDS = word_set("""
    row request req impression imp event log record transaction instance sample
""")
ID_WORDS = frozenset(["id", "uuid", "guid", "index", "idx", "key"])
SIGNS = "$€£¥₹%"
MIN_FRACTION_SHARE = 0.8
MAX_CODES = 50
"""A column with no more different fractions than this may hold versions or sizes."""

_AMOUNT = rf"^-?([{SIGNS}] ?-?[0-9][0-9,.]*|[0-9][0-9,.]* ?[{SIGNS}])$"
_FRACTION = r"^-?(0|[1-9][0-9]*)[.,][0-9]+$"
_CODE = r"[A-Za-z_]*[0-9][A-Za-z0-9_-]*"
_LIST_PATTERNS = {
    "^": r"^[^^]*(\^[^^]+)*\^?$",
    "|": r"^[^|]*(\|[^|]+)*\|?$",
    ";": r"^[^;()]*(;[^;()]+)*;?$",
    ",": r"^[^, ]+(,[^, ]+)*$",
    " ": rf"^{_CODE}( +{_CODE})*$",
}
"""All cells of a column of lists match the pattern of its separator. Prose matches none of them."""


def guess_column(sample: Sample, name: str, settings: FileSettings, *, is_named: bool) -> Guess:
    """Returns the column's entry. `is_named` says whether the file gave the column its name."""
    column = sample.columns[name]
    if is_list(column.type):
        return _guess_stored_lists(column)
    values = SampledValues(sample.cells(name), settings)
    found = values.texts.filter(pc.is_in(values.texts, text_array(PLACEHOLDERS))).to_pylist()
    placeholders = [word for word in PLACEHOLDERS if word in found]
    if placeholders:
        usual_words = pc.filter(values.cells.texts(()), pc.is_null(values.texts)).drop_null()
        missing = (*placeholders, *usual_words.to_pylist())
        among_numbers = SampledValues(values.cells, FileSettings(missing=missing))
        if among_numbers.number_share >= MIN_NUMBER_SHARE:
            values = among_numbers
        else:
            missing = ("?",) if "?" in placeholders else ()
        guess = _guess_scalars(values, sample, is_named=is_named)
        return replace(guess, entry=guess.entry | {"missing": missing}) if missing else guess
    return _guess_scalars(values, sample, is_named=is_named)


def _guess_scalars(values: SampledValues, sample: Sample, *, is_named: bool) -> Guess:
    name = values.cells.name
    if not values.row_count:
        evidence = f"It has no usable value in the first {sample.row_count:,} rows."
        return Guess({"role": "category"}, evidence, is_left_out=True, needs_attention=True)
    if guess := guess_time(values, is_named=is_named):
        return guess
    if values.is_boolean:
        return Guess({"role": "category"}, "It is true or false.")

    is_numeric = values.number_share >= MIN_NUMBER_SHARE and not values.share_matching(
        PADDED_NUMBER
    )
    if is_numeric and values.share_matching("[.,]") > values.share_matching(r"\.0+$"):
        return with_serial_date_hint(_guess_fractions(values), values)
    if not is_numeric and (guess := _guess_impure_numbers(values)):
        return guess
    if guess := _guess_id(values, is_numeric=is_numeric):
        return guess
    is_text_in_file = not pa.types.is_integer(sample.types[name])
    if is_numeric and not (is_text_in_file and values.share_matching("^[0-9]+[eE][0-9]+$")):
        return with_serial_date_hint(_guess_whole_numbers(values), values)
    return _guess_text_lists(values) or _guess_text(values)


def _guess_impure_numbers(values: SampledValues) -> Guess | None:
    """Recognizes amounts with a currency or a percent sign, and fractions among odd cells."""
    if values.share_matching(_AMOUNT) >= MIN_NUMBER_SHARE:
        quoted_name = '"' + values.cells.name.replace('"', '""') + '"'
        entry = {"role": "numeric", "sql": f"regexp_replace({quoted_name}, '[{SIGNS} ]', '', 'g')"}
        return Guess(entry, f"{_describe_values(values)}. They are amounts, so the unit is cut.")
    is_fraction = as_mask(pc.match_substring_regex(values.texts, _FRACTION))
    if values.share(is_fraction) > MIN_FRACTION_SHARE and is_fraction.sum() > MAX_CODES:
        evidence = (
            f"{_describe_values(values)}. Most have fractions, so they are measurements. Correct "
            "the cells that are not numbers, or list them under `missing`."
        )
        return Guess({"role": "numeric"}, evidence)
    return None


def _describe_values(values: SampledValues) -> str:
    example = quote_value(values.texts[int(values.rows.argmax())].as_py())
    if values.distinct_count == 1:
        return f"Its only value is {example}"
    return (
        f"It has {values.distinct_count:,} values in {values.row_count:,} rows, such as {example}"
    )


def _guess_id(values: SampledValues, *, is_numeric: bool) -> Guess | None:
    if values.distinct_count < values.row_count or values.row_count < len(values.cells.indices):
        return None
    words = name_words(values.cells.name)
    has_id_word = bool(ID_WORDS.intersection(words[-1:]))
    names_the_row = bool(words) and (ROW_WORDS | ID_WORDS).issuperset(words)
    is_id = names_the_row and values.row_count > 1
    if is_numeric and values.row_count > MAX_LENGTH:
        steps = np.diff(numbers.to_numbers(values.cells, values.settings)[values.cells.indices - 1])
        is_id |= bool(np.mean(steps == 1) > MIN_NUMBER_SHARE)
    if values.row_count >= MIN_ID_ROWS:
        is_token = values.share_matching(r"[\s^|;,]") == 0
        is_huge = values.share_matching(f"[0-9]{{{MAX_EXACT_DIGITS + 1}}}") > 0
        is_id |= is_token and (has_id_word or is_huge or not is_numeric)
    if not is_id:
        return None
    return Guess(
        {"role": "id"}, f"None of its {values.row_count:,} values repeats, so it is an id."
    )


def _guess_fractions(values: SampledValues) -> Guess:
    evidence = f"{_describe_values(values)}. They have fractions, so they are measurements."
    if values.share_matching(",") and (guess := _guess_commas(values, evidence)):
        return guess
    if name_words(values.cells.name)[-2:] == ["sample", "weight"]:
        return Guess({"role": "weight"}, "Its name says that it is each row's weight.")
    return Guess({"role": "numeric"}, evidence)


def _guess_commas(values: SampledValues, evidence: str) -> Guess | None:
    """Returns the entry of a numeric column whose commas settle the decimal mark, or cannot."""
    entry = {"role": "numeric"}
    is_plain, is_point, is_comma = (
        as_mask(pc.match_substring_regex(values.texts, pattern))
        for pattern in (numbers.PLAIN_NUMBER, numbers.POINT_NUMBER, numbers.COMMA_NUMBER)
    )
    only_comma = values.share(is_comma & ~is_plain & ~is_point) > 0
    only_point = values.share((is_plain | is_point) & ~is_comma) > 0
    is_either = is_point & is_comma & ~is_plain
    if only_comma and not only_point:
        return Guess(
            entry, f"{evidence} They have a decimal comma.", file_settings={"decimal": ","}
        )
    if values.share(is_either) and not only_point:
        example = quote_value(values.texts[int(is_either.argmax())].as_py())
        return Guess(
            entry,
            f"It is ambiguous whether {example} has a decimal comma, or a comma between its "
            'thousands. Settle it under [file], with decimal = "," or decimal = ".".',
            is_ambiguous=True,
        )
    if values.share(is_either):
        return Guess(entry, evidence, file_settings={"decimal": "."})
    return None


def _guess_whole_numbers(values: SampledValues) -> Guess:
    name = values.cells.name
    if name_words(name)[-2:] == ["sample", "weight"]:
        return Guess({"role": "weight"}, "Its name says that it is each row's weight.")
    all_numbers = numbers.to_numbers(values.cells, values.settings)
    is_present = (values.rows > 0) & ~np.isnan(all_numbers)
    distinct, positions = np.unique(all_numbers[is_present], return_inverse=True)
    if not len(distinct):
        return _guess_text(values)
    rows = np.bincount(positions, values.rows[is_present])
    is_measured, reason = judge_whole_numbers(name, distinct, rows)
    span = f"It has {len(distinct):,} whole numbers from {distinct[0]:.0f} to {distinct[-1]:.0f}"
    if len(distinct) == 1:
        span = f"Its only value is {distinct[0]:.0f}"
    return Guess({"role": "numeric" if is_measured else "category"}, f"{span}, and {reason}.")


def _list_entry(separator: str | bool) -> dict[str, Any]:
    # Later rows may have far longer lists, so the limit is set in any case.
    return {"role": "category", "list": separator, "max_length": MAX_LENGTH}


def _guess_stored_lists(column: pa.Array) -> Guess:
    longest = pc.max(pc.list_value_length(column)).as_py() or 0
    items = pc.list_flatten(column)
    entry = _list_entry(True)
    if column.null_count == len(column):
        return Guess(
            entry, "Its lists do not hold plain values.", is_left_out=True, needs_attention=True
        )
    if as_mask(pc.match_substring_regex(items, r"^-?[0-9]*\.[0-9]*[1-9]|^[\[{]")).any():
        evidence = "Its lists hold fractions or other lists, and only categories can be in a list."
        return Guess(entry, evidence, is_left_out=True, needs_attention=True)
    return Guess(entry, f"It holds lists of up to {longest:,} items.")


def _guess_text_lists(values: SampledValues) -> Guess | None:
    if values.share_matching(r"^\[.*\]$") == 1:
        return Guess(_list_entry(True), "It holds lists in square brackets.")
    for separator, pattern in _LIST_PATTERNS.items():
        lengths = pc.count_substring(values.texts, separator).fill_null(0).to_numpy() + 1
        has_separator = values.share(lengths > 1) >= MIN_LIST_SHARE
        # If every cell has as many items, they are more likely the parts of one value.
        varies = len(np.unique(lengths[values.rows > 0])) > 1 or separator == "^"
        if has_separator and varies and values.share_matching(pattern) == 1:
            longest = int(lengths.max())
            evidence = (
                f'It holds lists of up to {longest:,} items, with "{separator}" between them.'
            )
            return Guess(_list_entry(separator), evidence)
    return None


def _guess_text(values: SampledValues) -> Guess:
    is_prose = values.share_matching(r"\S+ \S+ \S+ \S") > 0.5
    if (
        is_prose
        and values.row_count >= MIN_ID_ROWS
        and values.distinct_count > 0.9 * values.row_count
    ):
        evidence = "It holds free text that seldom repeats, from which a category learns nothing."
        return Guess({"role": "category"}, evidence, is_left_out=True)
    return Guess({"role": "category"}, f"{_describe_values(values)}.")
