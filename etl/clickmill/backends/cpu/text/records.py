"""This module finds where the records of a user's text file end. pyarrow then parses them.

A record ends at LF, CRLF or CR, unless that is inside a quoted cell. As in pyarrow, a quote opens a
cell only at the cell's start, and two quotes inside a cell stand for one. Unlike pyarrow, the rules
may allow spaces before that quote.
"""

import codecs

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import MASK_BYTES, load_word, match_mask, trailing_zeros
from clickmill.backends.cpu.jit import FLAG, INT, helper, kernel, reads, writes
from clickmill.backends.text import RecordRules, Records

LF, CR, SPACE, TAB = b"\n\r \t"
MARK = int.from_bytes(codecs.BOM_UTF8, "little")
MARK_BYTES = len(codecs.BOM_UTF8)


def find_records(
    text: Array, size: int, rules: RecordRules, max_records: int, *, is_last: bool
) -> Records:
    """Returns the first whole records in `size` bytes. The array must be 64 bytes longer."""
    capacity = min(max_records, size)
    ends = np.empty(capacity, np.int32)
    lines = np.empty(capacity, np.int32)
    is_row = np.empty(capacity, np.uint8)
    separator, comment, header = (
        np.frombuffer(value, np.uint8) for value in (rules.separator, rules.comment, rules.header)
    )
    quote = rules.quote[0] if rules.quote else LF  # A newline is looked for in any case.
    count, quoted, spaced = _scan(
        text,
        size,
        is_last,
        quote,
        rules.skips_spaces,
        separator,
        comment,
        header,
        ends,
        lines,
        is_row,
    )
    return Records(
        ends[:count], lines[:count], is_row[:count].view(np.bool_), quoted > 0, spaced > 0
    )


def move_quotes(rows: bytes, rules: RecordRules) -> Array:
    """Returns the rows with each opening quote in front of the spaces that came before it."""
    text = np.frombuffer(rows, np.uint8).copy()
    _move_quotes(text, rules.separator[0], rules.quote[0])
    return text


@kernel((writes("uint8"), INT, INT))
def _move_quotes(text: Array, separator: int, quote: int) -> None:
    cell_start = 0
    is_blank = True  # The cell has had nothing but spaces so far.
    is_quoted = False
    position = 0
    while position < len(text):
        byte = text[position]
        if is_quoted:
            if byte == quote and position + 1 < len(text) and text[position + 1] == quote:
                position += 1
            elif byte == quote:
                is_quoted = False
        elif byte in (LF, CR) or int(byte) == separator:
            cell_start = position + 1
            is_blank = True
        elif byte != SPACE:
            if byte == quote and is_blank:
                text[position] = SPACE
                text[cell_start] = quote
                is_quoted = True
            is_blank = False
        position += 1


@helper
def _has_at(text: Array, position: int, size: int, expected: Array) -> bool:
    """Returns whether these bytes, of which there must be some, stand at the position."""
    if len(expected) == 0 or position < 0 or position + len(expected) > size:
        return False
    index = 0
    while index < len(expected) and text[position + index] == expected[index]:
        index += 1
    return index == len(expected)


@helper
def _has_mark(text: Array, position: int) -> bool:
    """Returns whether a byte-order mark stands here, as it does where files were concatenated."""
    return bool(load_word(text, position) & uint64(0xFFFFFF) == uint64(MARK))


@helper
def _next_special(text: Array, position: int, size: int, quote: int) -> int:
    """Returns the position of the next LF, CR or quote, or `size` if there is none."""
    while position < size:
        mask = match_mask(text, position, LF) | match_mask(text, position, CR)
        mask |= match_mask(text, position, quote)
        if mask != uint64(0):
            return min(position + int(trailing_zeros(mask)), size)
        position += MASK_BYTES
    return size


@helper
def _has_content(text: Array, start: int, stop: int, quote: int, separator: Array) -> bool:
    """Returns whether a record has anything but separators, blanks and quotes."""
    position = start
    while position < stop:
        if _has_at(text, position, stop, separator):
            position += len(separator)
        elif text[position] == SPACE or text[position] == TAB or text[position] == quote:
            position += 1
        else:
            return True
    return False


_RULE_TYPES = INT, FLAG, reads("uint8"), reads("uint8"), reads("uint8")


@kernel(
    (reads("uint8"), INT, FLAG, *_RULE_TYPES, writes("int32"), writes("int32"), writes("uint8"))
)
def _scan(
    text: Array,
    size: int,
    is_last: bool,
    quote: int,
    skips_spaces: bool,
    separator: Array,
    comment: Array,
    header: Array,
    ends: Array,
    lines: Array,
    is_row: Array,
) -> tuple[int, int, int]:
    """Returns the numbers of records, of quoted cells, and of those that start with spaces."""
    count = start = line_count = quoted_count = spaced_count = 0
    while start < size and count < len(ends):
        is_comment = _has_at(text, start, size, comment)
        is_quoted = False
        position = _next_special(text, start, size, quote)
        while position < size:
            byte = text[position]
            if byte in (LF, CR):
                if not is_quoted:
                    break
                line_count += int(byte == LF or text[position + 1] != LF)
            elif not is_quoted:
                cell = position
                while skips_spaces and cell > start and text[cell - 1] == SPACE:
                    cell -= 1
                is_cell_start = _has_at(text, cell - len(separator), size, separator)
                is_quoted = (cell == start or is_cell_start) and not is_comment
                quoted_count += int(is_quoted)
                spaced_count += int(is_quoted and cell < position)
            elif position + 1 < size and text[position + 1] == quote:
                position += 1
            else:
                is_quoted = False
            position = _next_special(text, position + 1, size, quote)

        may_continue = position == size or (position == size - 1 and text[position] == CR)
        if is_quoted or (may_continue and not is_last):
            break
        end = min(position + 1, size)
        if end < size and text[position] == CR and text[end] == LF:
            end += 1
        first = start + MARK_BYTES * _has_mark(text, start)
        is_header = position - first == len(header) and _has_at(text, first, size, header)
        has_content = _has_content(text, start, position, quote, separator)
        line_count += 1
        ends[count] = end
        lines[count] = line_count
        is_row[count] = has_content and not is_comment and not is_header
        count += 1
        start = end
    return count, quoted_count, spaced_count
