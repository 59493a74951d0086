"""Recognizes a column of times, and the format in which they are written."""

from dataclasses import replace

import pyarrow.compute as pc

from clickmill.sources.logs import numbers, times
from clickmill.sources.logs.inference.guess import Guess, name_words, word_set
from clickmill.sources.logs.value_kinds import SampledValues
from clickmill.sources.problems import quote_value

MIN_SHARE = 0.99
YEARS = range(1970, 2100)
"""Digits that would give a time outside these years are taken for something else."""
SECONDS_RANGE = 7.8e8, 2.3e9
"""A count of seconds since 1970 is from about 1995 to 2042."""
TIME_WORDS = word_set("""
    time timestamp ts date datetime dt ds day hour epoch at
""")

_CLOCKS = "", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"
_DIGIT_FORMATS = {
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
_WORD_FORMATS = (
    *(f"{date}{clock}" for date in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y") for clock in _CLOCKS),
    "%d/%b/%Y:%H:%M:%S %z",
    "%a, %d %b %Y %H:%M:%S %Z",
)


def guess_time(values: SampledValues, *, is_named: bool) -> Guess | None:
    """Returns the entry of a column of times, or None for any other column.

    `is_named` says whether the column has a name of its own, which digits need in order to count.
    """
    example = str(values.texts[int(values.rows.argmax())])
    if values.number_share == 1:
        name = values.cells.name
        has_hint = bool(TIME_WORDS.intersection(name_words(name))) or name.lower().endswith("time")
        return _guess_digits(values, example, has_hint=has_hint, is_named=is_named)
    if values.share_matching(r"^[0-9]{4}[-/][0-9]") >= MIN_SHARE:
        return _with_format(values, times.ISO, example)
    if values.share_matching(r"^[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2}") >= MIN_SHARE:
        return _guess_day_and_month(values, example)
    if values.share_matching(r"[A-Za-z]{3}.*[0-9]{4}") >= MIN_SHARE and len(example) < 40:
        guesses = (_with_format(values, time_format, example) for time_format in _WORD_FORMATS)
        return next(filter(None, guesses), None)
    return None


def _with_format(values: SampledValues, time_format: str, example: str) -> Guess | None:
    parsed = values.times(time_format)
    years = pc.year(parsed).fill_null(0).to_numpy()
    min_year = YEARS.start if example.isdigit() else 1000
    if values.share((years >= min_year) & (years < YEARS.stop)) < MIN_SHARE:
        return None
    has_clock = pc.any(pc.not_equal(pc.hour(parsed), 0)).as_py() or "%H" in time_format
    return _entry(time_format, example, has_clock=has_clock or ":" in example)


def _entry(time_format: str, example: str, *, has_clock: bool) -> Guess:
    parts = ["hour", "weekday"] if has_clock else ["weekday"]
    entry = {"role": "time", "format": time_format, "parts": parts}
    return Guess(entry, f"Its values are times, such as {quote_value(example)}.")


def _guess_digits(
    values: SampledValues, example: str, *, has_hint: bool, is_named: bool
) -> Guess | None:
    if has_hint and values.share_matching(f"^[0-9]{{{len(example)}}}$") == 1:
        formats = _DIGIT_FORMATS.get(len(example), ())
        if "hour" in name_words(values.cells.name):
            formats = formats[::-1]
        for time_format in formats:
            if guess := _with_format(values, time_format, example):
                return guess
    if has_hint or not is_named:
        for unit in times.MICROSECONDS_PER_UNIT:
            if _are_recent(values, unit):
                return _entry(unit, example, has_clock=True)
    if has_hint and _are_recent(values, times.SPREADSHEET):
        guess = _entry(times.SPREADSHEET, example, has_clock=not values.is_whole)
        evidence = f"Its values are a spreadsheet's serial dates, such as {quote_value(example)}."
        return replace(guess, evidence=evidence)
    return None


def with_serial_date_hint(guess: Guess, values: SampledValues) -> Guess:
    """Points out numbers that may be serial dates, in a column whose name does not suggest it."""
    if not _are_recent(values, times.SPREADSHEET):
        return guess
    hint = (
        "They may also be a spreadsheet's serial dates. If so, give it "
        f'role = "time" and format = "{times.SPREADSHEET}".'
    )
    return replace(guess, evidence=f"{guess.evidence} {hint}")


def _are_recent(values: SampledValues, time_format: str) -> bool:
    """Returns whether nearly all values are within SECONDS_RANGE in a format of numbers."""
    counts = numbers.to_numbers(values.cells, values.settings)
    seconds = times.to_microseconds(counts, time_format) / 1e6
    return values.share((seconds > SECONDS_RANGE[0]) & (seconds < SECONDS_RANGE[1])) >= MIN_SHARE


def _guess_day_and_month(values: SampledValues, example: str) -> Guess | None:
    mark = next(character for character in example if not character.isdigit())
    for year in "%Y", "%y":
        for clock in _CLOCKS:
            formats = [mark.join([*order, year]) + clock for order in (("%d", "%m"), ("%m", "%d"))]
            day_first, month_first = (_with_format(values, each, example) for each in formats)
            if day_first and month_first and mark != ".":  # Dots always put the day first.
                return Guess(
                    day_first.entry,
                    f"It is ambiguous whether times such as {quote_value(example)} have the day or "
                    f'the month first. Settle it with the key `format`: "{formats[0]}" for the '
                    f'day, or "{formats[1]}" for the month.',
                    is_ambiguous=True,
                )
            if day_first or month_first:
                return day_first or month_first
    return None
