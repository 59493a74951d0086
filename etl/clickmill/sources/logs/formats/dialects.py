"""Finds a delimited file's separator, its header, and any titles above that.

With a schema, the header is the row that has the schema's names. Without one, the separator is the
one that gives the most rows the same number of cells, and the header is told from the rows below.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from clickmill.backends.text import RecordRules
from clickmill.errors import DataError
from clickmill.log_schema import FileSettings
from clickmill.sources.logs.formats.base import fold
from clickmill.sources.logs.formats.records import TextHead
from clickmill.sources.logs.numbers import COMMA_NUMBER, DEFAULT_MISSING, PLAIN_NUMBER, POINT_NUMBER
from clickmill.sources.problems import quote_value

SEPARATORS = "\t", "\x01", "::", ";", ",", "|", " "
"""The candidates. Those that are least likely to occur within a cell come first, and win ties."""
STAND_IN = "\x1f"
"""This replaces a separator of several bytes, since the parsers take only one."""
SAMPLE_RECORDS = 200
MIN_REGULAR_SHARE = 0.6
"""A guessed separator must give this share of the rows the same number of cells."""

_NUMBER = re.compile(f"{PLAIN_NUMBER}|{COMMA_NUMBER}")
_DECIMAL_COMMA = re.compile(f"(?!{POINT_NUMBER}){COMMA_NUMBER}")
_DECIMAL_POINT = re.compile(f"(?!{COMMA_NUMBER})({PLAIN_NUMBER}|{POINT_NUMBER})")


class Dialect(NamedTuple):
    """The way in which a file is written."""

    rules: RecordRules
    columns: tuple[str, ...]
    has_header: bool
    head_bytes: int
    """The size of everything before the first row."""
    head_lines: int
    decimal_commas: frozenset[int]
    """The indices of the columns whose first rows have a number with a clear decimal comma."""


class _Row(NamedTuple):
    cells: list[str]
    text: bytes
    end: int
    lines: int
    """The number of lines up to the row's end."""


@dataclass(frozen=True)
class _Reading:
    """The first rows of a file, as one separator divides them."""

    head: TextHead
    rules: RecordRules

    @cached_property
    def rows(self) -> list[_Row]:
        records = self.head.records(self.rules, SAMPLE_RECORDS)
        starts = [self.head.mark_bytes, *records.ends.tolist()]
        rows = []
        fields = records.ends, records.lines, records.is_row
        for start, end, lines, is_row in zip(starts, *fields, strict=False):
            if is_row:
                text = self.head.text[start:end].rstrip(b"\r\n")
                rows.append(_Row(self._split(text), text, int(end), int(lines)))
        return rows

    @cached_property
    def width(self) -> int:
        """Returns the most common number of cells in a row. On a tie, the larger number wins."""
        widths = Counter(len(row.cells) for row in self.rows)
        return max(widths, key=lambda width: (widths[width], width), default=0)

    @property
    def regular_share(self) -> float:
        return sum(len(row.cells) == self.width for row in self.rows) / max(1, len(self.rows))

    def with_header(self, index: int) -> Dialect:
        header = self.rows[index]
        names = [cell.strip() for cell in header.cells]
        names += self._trailing_blanks(self.rows[index + 1 :], len(names))
        later_widths = {len(row.cells) for row in self.rows[index + 1 :]}
        if not names[-1] and later_widths == {len(names) - 1}:  # Only the header ends in one.
            names.pop()
        # In a single column, a row that equals the header may well be a value.
        rules = replace(self.rules, header=header.text if len(names) > 1 else b"")
        commas = self._decimal_commas(self.rows[index + 1 :])
        return Dialect(rules, _name_blanks(names), True, header.end, header.lines, commas)

    def without_header(self, names: Sequence[str]) -> Dialect:
        """Returns the dialect of a file whose only titles are lines without any separator."""
        head_bytes, head_lines = self.head.mark_bytes, 0
        for row in self.rows:
            if len(row.cells) > 1 or len(names) == 1 or self.width == 1:
                break
            head_bytes, head_lines = row.end, row.lines
        columns = _name_blanks([*names, *self._trailing_blanks(self.rows, len(names))])
        commas = self._decimal_commas(self.rows)
        return Dialect(self.rules, columns, False, head_bytes, head_lines, commas)

    @staticmethod
    def _decimal_commas(rows: Sequence[_Row]) -> frozenset[int]:
        def columns_with(mark: str, pattern: re.Pattern[str]) -> frozenset[int]:
            return frozenset(
                index
                for index, cells in enumerate(columns)
                if any(mark in cell and pattern.match(cell.strip()) for cell in cells)
            )

        columns = list(map(set, zip_longest(*(row.cells for row in rows), fillvalue="")))
        return columns_with(",", _DECIMAL_COMMA) - columns_with(".", _DECIMAL_POINT)

    @staticmethod
    def _trailing_blanks(rows: Sequence[_Row], width: int) -> list[str]:
        """Returns one empty name if every row ends in a separator that follows its last cell."""
        has_extra = (len(row.cells) == width + 1 and not row.cells[-1].strip() for row in rows)
        return [""] if rows and all(has_extra) else []

    def _split(self, record: bytes) -> list[str]:
        text = record.decode(errors="replace")
        separator = self.rules.separator.decode()
        quote = self.rules.quote.decode()
        if not quote or quote not in text:
            return text.split(separator)
        try:
            reader = csv.reader(
                [text.replace(separator, STAND_IN)],
                delimiter=STAND_IN,
                quotechar=quote,
                skipinitialspace=self.rules.skips_spaces,
            )
            return [cell.replace(STAND_IN, separator) for cell in next(reader)]
        except csv.Error:  # A cell is longer than this module allows.
            return [text]


def find_dialect(
    head: TextHead,
    settings: FileSettings,
    wanted: Collection[str],
    optional: Collection[str],
    source: str,
) -> Dialect:
    """Returns the dialect in which the file has the most of the wanted columns.

    `optional` are the columns that a file without a header may lack, which are the labels.
    """
    folded = {fold(name) for name in (*wanted, *settings.names)}
    readings = list(_readings(head, settings, first=settings.separator or ","))
    best_count, best = 0, None
    for reading in readings:
        for index, row in enumerate(reading.rows):
            count = len(folded.intersection(map(fold, row.cells)))
            if not count or not _may_be_header(reading, index, count, len(folded), settings):
                continue
            if count > best_count:
                best_count, best = count, (reading, index)
            if count == len(folded):
                return reading.with_header(index)
    # Without a header, a cell may happen to equal a column's name.
    if best and (not settings.names or 2 * best_count > len(folded)):
        return best[0].with_header(best[1])
    if not any(reading.rows for reading in readings):
        return readings[0].without_header(tuple(wanted))
    if not settings.names:
        first_row = next(reading.rows[0] for reading in readings if reading.rows)
        raise DataError(
            f"{source} has no header with the schema's columns. It starts with "
            f"{quote_value(first_row.text.decode(errors='replace'))}.\nIf the file has no header, "
            "list its columns with `names` under [file] in the schema."
        )
    optional_names = set(map(fold, optional))
    without_optional = [name for name in settings.names if fold(name) not in optional_names]
    for names in settings.names, without_optional:
        for reading in readings:
            dialect = reading.without_header(names)
            if reading.width == len(dialect.columns):
                return dialect
    return readings[0].without_header(settings.names)  # Reading it reports its first bad row.


def guess_dialect(head: TextHead, settings: FileSettings, known: Collection[str]) -> Dialect:
    """Returns the likeliest dialect. A row with one of the `known` names is the header.

    The columns of a file without a header are named column_1, column_2 and so on.
    """
    if settings.names:
        return find_dialect(head, settings, settings.names, (), "")
    regular = [
        reading
        for reading in _readings(head, settings, first="")
        if reading.width > 1 and reading.regular_share >= MIN_REGULAR_SHARE
    ]
    # Text cells and times have spaces in them, so a space is the last resort.
    regular = [reading for reading in regular if reading.rules.separator != b" "] or regular
    reading = next(_readings(head, settings, first=settings.separator or ","))
    if regular and not settings.separator:
        reading = max(regular, key=lambda candidate: candidate.regular_share)

    folded = {fold(name) for name in known if not _NUMBER.match(name)}  # A number may be a cell.
    full_rows = [index for index, row in enumerate(reading.rows) if _is_full(row, reading.width)]
    for index in full_rows:
        row, later_rows = reading.rows[index], reading.rows[index + 1 :]
        has_name = folded.intersection(map(fold, row.cells))
        if has_name and (index == full_rows[0] or _is_header(row, later_rows)):
            return reading.with_header(index)
    if full_rows and _is_header(reading.rows[full_rows[0]], reading.rows[full_rows[0] + 1 :]):
        return reading.with_header(full_rows[0])
    return reading.without_header([""] * reading.width)


def _may_be_header(
    reading: _Reading, index: int, matches: int, name_count: int, settings: FileSettings
) -> bool:
    """Returns whether a row with this many of the names is more than a row of data.

    Taking such a row for the header would drop all rows above it.
    """
    if not settings.names and (matches == name_count or 2 * matches > max(2, name_count)):
        return True
    cells = reading.rows[index].cells
    if matches == 1 < name_count and any(_NUMBER.match(cell.strip()) for cell in cells):
        return False
    return not any(
        len(row.cells) == len(cells) and _is_full(row, len(cells)) for row in reading.rows[:index]
    )


def _readings(head: TextHead, settings: FileSettings, first: str) -> Iterator[_Reading]:
    def reading(separator: str) -> _Reading:
        rules = RecordRules(separator.encode(), settings.quote.encode(), settings.comment.encode())
        return _Reading(head, rules)

    for separator in dict.fromkeys(filter(None, [first, *SEPARATORS])):
        if separator not in (",", ", "):
            yield reading(separator)
            continue
        # A bare comma also reads rows that have a space after some or all of their commas. The
        # space is part of the separator only if cells such as 1,234 have bare commas of their own.
        bare, spaced = reading(","), reading(", ")
        is_named = separator == ", " and spaced.width < bare.width
        if spaced.width > 1 and (is_named or spaced.regular_share > bare.regular_share):
            yield spaced
        yield bare


def _is_full(row: _Row, width: int) -> bool:
    """Returns whether a row could be the header. A title fills few of its cells."""
    filled = sum(bool(cell.strip()) for cell in row.cells)
    return abs(len(row.cells) - width) <= 1 and 2 * filled > width


def _is_header(row: _Row, later_rows: Sequence[_Row]) -> bool:
    """Returns whether the row has a word above a column of numbers, or only words of its own."""
    whole_rows = [later.cells for later in later_rows if len(later.cells) >= len(row.cells) - 1]
    columns = zip(*whole_rows, strict=False)
    has_own_words = True
    for name, column in zip(row.cells, columns, strict=False):
        name = name.strip()
        cells = [cell.strip() for cell in column if cell.strip()]
        is_word = any(map(str.isalpha, name)) and name.lower() not in DEFAULT_MISSING
        is_own_word = is_word and name not in cells and not _NUMBER.match(name)
        if is_own_word and cells and all(map(_NUMBER.match, cells)):
            return True
        has_own_words &= is_own_word
    return has_own_words


def _name_blanks(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name or f"column_{number}" for number, name in enumerate(names, 1))
