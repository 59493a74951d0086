"""Finds the cells and rows in a window of text.

Rows are described by a table of where their cells start. Each cell ends one byte before the next
entry, so a cell that a short row lacks has length -1.
"""

from typing import Any

from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import MASK_BYTES, count_ones, match_mask, trailing_zeros
from clickmill.backends.cpu.jit import helper
from clickmill.backends.cpu.text.cells import is_blank
from clickmill.schema import MAX_LINE_BYTES

NEWLINE = ord("\n")
UNROLL = 8


@helper
def find_cells(window: Array, size: int, separator: int, starts: Array) -> tuple[int, int]:
    """Note where each cell starts. Returns the number of finished cells and of lines."""
    starts[0] = 0
    cells = lines = 0
    for at in range(0, size, MASK_BYTES):
        inside = ~uint64(0) >> max(0, at + MASK_BYTES - size)
        newlines = match_mask(window, at, NEWLINE) & inside
        ends = newlines | (match_mask(window, at, separator) & inside)
        lines += count_ones(newlines)
        slot = cells + 1
        cells += count_ones(ends)
        # Writing a few slots too many is cheaper than a branch for each cell.
        while ends:
            for step in range(UNROLL):
                starts[uint64(slot + step)] = at + 1 + trailing_zeros(ends)
                ends &= ends - uint64(1)
            slot += UNROLL
    return cells, lines


@helper
def all_whole(window: Array, starts: Array, cells: int, lines: int, fields: int) -> bool:
    """Whether each line has `fields` cells, so that `starts` is already the table."""
    whole = cells >= lines * fields
    for row in range(lines if whole else 0):
        whole &= window[starts[(row + 1) * fields] - 1] == NEWLINE
    return whole


@helper
def tabulate(
    window: Array, starts: Array, lines: int, rules: Any, table: Array, line_numbers: Array
) -> int:
    """Make a table of `fields + 1` entries a row, and return its rows.

    Blank lines are left out, and short ones padded if the rules allow. It ends at any other line.
    One more row of the table tells where that is.
    """
    separator, fields, pad = rules
    rows = first = line = 0
    while line < lines and rows < len(line_numbers) - 1:
        after = first + 1
        while window[starts[after] - 1] != NEWLINE:
            after += 1
        count = after - first
        if count == fields or not _is_blank_line(window, starts[first], separator):
            if count != fields and not (pad and 1 < count < fields):
                break
            for field in range(fields + 1):
                table[rows * (fields + 1) + field] = starts[min(first + field, after)]
            line_numbers[rows] = line
            rows += 1
        first, line = after, line + 1
    table[rows * (fields + 1)], line_numbers[rows] = starts[first], line
    return rows


@helper
def skip_blank_lines(text: Array, start: int, stop: int, separator: int) -> tuple[int, int]:
    """Returns where the blank lines from `start` on end, and how many they are."""
    lines = 0
    for at in range(start, stop):
        if at - start >= MAX_LINE_BYTES:
            break
        if text[at] == NEWLINE:
            start, lines = at + 1, lines + 1
        elif not (is_blank(text[at]) or text[at] == separator):
            break
    return start, lines


@helper
def _is_blank_line(window: Array, start: Any, separator: int) -> Any:
    at = uint64(start)
    while is_blank(window[at]) or window[at] == separator:
        at += uint64(1)
    return window[at] == NEWLINE
