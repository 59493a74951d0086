"""This module finds the cells and rows in a window of text.

Rows are described by a table of the positions at which their cells start. Each cell ends one byte
before the next entry, so a cell that a short row lacks has length -1.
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
"""`find_cells` writes this many cell starts before it checks whether any are left."""


@helper
def find_cells(window: Array, size: int, separator: int, starts: Array) -> tuple[int, int]:
    """Records where each cell starts, and returns the numbers of finished cells and lines."""
    starts[0] = 0
    cell_count = line_count = 0
    for position in range(0, size, MASK_BYTES):
        # Each mask has a bit for each of 64 bytes. This one hides the bytes past the end.
        in_window = ~uint64(0) >> max(0, position + MASK_BYTES - size)
        newlines = match_mask(window, position, NEWLINE) & in_window
        ends = newlines | (match_mask(window, position, separator) & in_window)
        line_count += count_ones(newlines)
        slot = cell_count + 1
        cell_count += count_ones(ends)
        # Writing a few slots too many is cheaper than a branch for each cell. The extra slots are
        # overwritten later, or never read.
        while ends:
            for step in range(UNROLL):
                starts[uint64(slot + step)] = position + 1 + trailing_zeros(ends)
                ends &= ends - uint64(1)  # This clears the lowest set bit.
            slot += UNROLL
    return cell_count, line_count


@helper
def all_lines_complete(
    window: Array, starts: Array, cell_count: int, line_count: int, field_count: int
) -> bool:
    """Returns whether each line has `field_count` cells, so that `starts` is already the table."""
    is_complete = cell_count >= line_count * field_count
    for row in range(line_count if is_complete else 0):
        is_complete &= window[starts[(row + 1) * field_count] - 1] == NEWLINE
    return is_complete


@helper
def build_row_table(
    window: Array, starts: Array, line_count: int, rules: Any, table: Array, line_numbers: Array
) -> int:
    """Fills a table with `field_count + 1` entries for each row, and returns the number of rows.

    Blank lines are left out, and short lines are padded if the rules allow it. The table ends at
    any other line with the wrong number of cells, or when it is full. One extra row of `table` and
    `line_numbers` records where it ended.
    """
    separator, field_count, pad_short_rows = rules
    row_count = first_cell = line = 0
    while line < line_count and row_count < len(line_numbers) - 1:
        end_cell = first_cell + 1
        while window[starts[end_cell] - 1] != NEWLINE:
            end_cell += 1
        line_cells = end_cell - first_cell
        if line_cells == field_count or not _is_blank_line(window, starts[first_cell], separator):
            if line_cells != field_count and not (pad_short_rows and 1 < line_cells < field_count):
                break
            for field in range(field_count + 1):
                cell = min(first_cell + field, end_cell)
                table[row_count * (field_count + 1) + field] = starts[cell]
            line_numbers[row_count] = line
            row_count += 1
        first_cell = end_cell
        line += 1
    table[row_count * (field_count + 1)] = starts[first_cell]
    line_numbers[row_count] = line
    return row_count


@helper
def skip_blank_lines(text: Array, start: int, stop: int, separator: int) -> tuple[int, int]:
    """Returns the position after the blank lines that begin at `start`, and their number."""
    line_count = 0
    for position in range(start, stop):
        if position - start >= MAX_LINE_BYTES:
            break
        if text[position] == NEWLINE:
            start = position + 1
            line_count += 1
        elif not (is_blank(text[position]) or text[position] == separator):
            break
    return start, line_count


@helper
def _is_blank_line(window: Array, start: Any, separator: int) -> Any:
    """Returns whether the line holds nothing but blanks and separators."""
    position = uint64(start)
    while is_blank(window[position]) or window[position] == separator:
        position += uint64(1)
    return window[position] == NEWLINE
