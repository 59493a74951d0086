"""This module finds the cells and rows in a window of text.

Rows are described by a table of the positions at which their cells start. Each cell ends one byte
before the next entry, so a cell that a short row lacks has length -1.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import (
    I32,
    MASK_BYTES,
    count_ones,
    intrinsic,
    match_mask,
    pointer,
    splat,
)
from clickmill.backends.cpu.jit import INT, helper, types
from clickmill.backends.cpu.text.cells import is_blank
from clickmill.schema import MAX_LINE_BYTES

NEWLINE = ord("\n")
BYTE_BITS = 8
BYTE_MASK = uint64(0xFF)
SET_BITS = np.array(
    [sorted(range(BYTE_BITS), key=lambda bit: not byte >> bit & 1) for byte in range(256)],
    np.uint32,
).ravel()
"""For each value of a byte, this lists the positions of its set bits, and then the rest."""


@intrinsic
def _store_sums(_: Any, table: Any, first: Any, addend: Any, output: Any, start: Any) -> Any:
    """Writes `table[first : first + 8] + addend` to `output[start:]` as one vector of uint32."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(I32, BYTE_BITS)
        values = builder.load(pointer(context, builder, table, args[0], args[1], vector), align=4)
        sums = builder.add(values, splat(builder, builder.trunc(args[2], I32), BYTE_BITS))
        builder.store(sums, pointer(context, builder, output, args[3], args[4], vector), align=4)
        return context.get_dummy_value()

    return types.void(table, INT, INT, output, INT), generate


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
        # Writing eight slots for every eight bytes is cheaper than a branch for each cell. The
        # extra slots are overwritten later, or never read.
        for first_bit in range(0, MASK_BYTES, BYTE_BITS):
            bits = (ends >> first_bit) & BYTE_MASK
            _store_sums(
                SET_BITS, bits * uint64(BYTE_BITS), position + first_bit + 1, starts, cell_count + 1
            )
            cell_count += count_ones(bits)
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
