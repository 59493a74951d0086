"""This module parses and validates delimited text.

The text is read in windows that fit in the CPU's cache, and each window takes two passes. The first
finds every separator and newline, 64 bytes at a time. The second takes one column at a time: it
gathers the first eight bytes of each cell, and converts them all in one vector loop. Cells that
this loop cannot convert take the slow path, which applies the full rules in cells.py.
"""

from typing import Any

import numpy as np
from numpy import int64, uint64

from clickmill.arrays import Array, Block
from clickmill.backends.cpu.intrinsics import MASK_BYTES, load_word, prefetch_range
from clickmill.backends.cpu.jit import FLAG, INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch, scratch_block
from clickmill.backends.cpu.text.cells import BAD, MISSING, RETURN, ZERO, cell_key, store_key
from clickmill.backends.cpu.text.fields import WORD_BYTES, hex_key, short_integer_key
from clickmill.backends.cpu.text.lines import (
    all_lines_complete,
    build_row_table,
    find_cells,
    skip_blank_lines,
)
from clickmill.backends.text import CHUNK_BYTES, TEXT_PADDING
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, MAX_LINE_BYTES, LineRules, Schema

WINDOW_BYTES = MAX_LINE_BYTES
"""A window has room for the longest line that is allowed."""
USUAL_WINDOW_BYTES = 1 << 15
"""A window of this size is parsed faster, so it is used whenever it has room for a line."""
MAX_TABLE_CELLS = 1 << 20
"""This limits the table in which short rows are padded, however many fields a row has."""
ALL_BUT_LOWEST_BIT = 0xFE
"""The characters "0" and "1" differ only in their lowest bit."""


class HostLineParser:
    """A `LineParser` that fills a block in host memory."""

    def __init__(self, schema: Schema, rules: LineRules, part_rows: int) -> None:
        self._block = scratch_block(schema, part_rows, labelled=rules.labelled)
        self._arguments = _kernel_arguments(schema, rules, self._block)
        self.buffer = np.empty(MAX_LINE_BYTES + CHUNK_BYTES + TEXT_PADDING, np.uint8)

    def load(self, start: int, stop: int) -> None:
        """Does nothing, since the kernel reads the buffer directly."""

    def parse(self, start: int, stop: int, row: int) -> tuple[int, int, int, int]:
        return _parse_lines(self.buffer, start, stop, row, *self._arguments)

    def rows(self, count: int) -> Block:
        return self._block.head(count)


def parse_lines(
    text: Array, start: int, stop: int, schema: Schema, rules: LineRules, block: Block, row: int
) -> tuple[int, int, int, int]:
    """Parses the lines in `text[start:stop]` into the block, from `row` on.

    It returns the next byte, the next row, the number of lines consumed and the number of rows
    padded. It stops early at a full block, or at a line that is neither a row nor blank. The kernel
    reads ahead, so `text` needs TEXT_PADDING spare bytes after `stop`.
    """
    return _parse_lines(text, start, stop, row, *_kernel_arguments(schema, rules, block))


def _kernel_arguments(schema: Schema, rules: LineRules, block: Block) -> tuple[Any, ...]:
    """Returns the arguments of `_parse_lines` that are the same for all of a stream's text."""
    # A complete line has at least one byte for each field. Files under partition folders have
    # fewer fields than the schema has features.
    min_line_bytes = min(len(schema.features), len(rules.roles))
    window_rows = min(WINDOW_BYTES // min_line_bytes, MAX_TABLE_CELLS // len(rules.roles)) + 1
    return (
        np.array(rules.roles, np.int64),
        len(schema.dense),
        ord(rules.separator),
        rules.short_hashes,
        rules.pad_short_rows,
        block.labels,
        block.keys,
        block.missing,
        scratch("cell starts", WINDOW_BYTES + 2 * MASK_BYTES, np.uint32),
        scratch("cell table", (window_rows + 1) * (len(rules.roles) + 1), np.uint32),
        scratch("line numbers", window_rows + 1, np.int64),
        *_cell_scratch(window_rows),
        scratch("bad rows", window_rows, np.bool_),
    )


def _cell_scratch(size: int) -> tuple[Array, Array, Array]:
    """Returns working arrays for each cell's first word, its length and its slow-path flag."""
    return (
        scratch("cell words", size, np.uint64),
        scratch("cell lengths", size, np.int64),
        scratch("cell needs slow path", size, np.bool_),
    )


@helper
def _gather(
    window: Array, starts: Array, stride: int, is_last_field: bool, words: Array, lengths: Array
) -> None:
    """Copies the first word and the length of each cell in one column to contiguous arrays."""
    for row in range(len(words)):
        start = starts[uint64(row * stride)]
        end = starts[uint64(row * stride + 1)] - 1
        if is_last_field:
            # This drops the carriage return of a Windows line ending, without a branch.
            end -= window[uint64(end - 1)] == RETURN
        words[row] = load_word(window, start)
        lengths[row] = int64(end) - int64(start)


@helper
def _convert_labels(words: Array, lengths: Array, labels: Array, needs_slow_path: Array) -> bool:
    """Converts plainly written labels, and returns whether any cell needs the slow path."""
    any_slow = False
    for row in range(len(words)):
        labels[row] = words[row] & uint64(1)
        is_slow = (lengths[row] != 1) | ((words[row] & uint64(ALL_BUT_LOWEST_BIT)) != uint64(ZERO))
        needs_slow_path[row] = is_slow
        any_slow |= is_slow
    return any_slow


@helper
def _convert_integers(
    words: Array, lengths: Array, keys: Array, missing: Array, needs_slow_path: Array
) -> bool:
    """Converts plainly written integers, and returns whether any cell needs the slow path."""
    any_slow = False
    for row in range(len(words)):
        length = lengths[row]
        keys[row], valid = short_integer_key(words[row], length)
        missing[row] = length <= 0
        needs_slow_path[row] = is_slow = (length > 0) & ~(valid & (length <= WORD_BYTES))
        any_slow |= is_slow
    return any_slow


@helper
def _convert_hashes(
    words: Array, lengths: Array, keys: Array, missing: Array, needs_slow_path: Array
) -> bool:
    """Converts plainly written hashes, and returns whether any cell needs the slow path."""
    any_slow = False
    for row in range(len(words)):
        length = lengths[row]
        keys[row], valid = hex_key(words[row])
        missing[row] = length <= 0
        needs_slow_path[row] = is_slow = (length > 0) & ~(valid & (length == WORD_BYTES))
        any_slow |= is_slow
    return any_slow


@helper
def _first_true(flags: Array) -> int:
    """Returns the index of the first true flag, or the number of flags if none is true."""
    for index in range(len(flags)):
        if flags[index]:
            return index
    return len(flags)


# These are the types of the arguments of `_parse_lines`, in order.
_TEXT_TYPES = reads("uint8"), INT, INT, INT, reads("int64"), INT, INT, FLAG, FLAG
_BLOCK_TYPES = writes("uint8"), writes("uint32", 2), writes("boolean", 2)
_TABLE_TYPES = writes("uint32"), writes("uint32"), writes("int64")
_CELL_TYPES = writes("uint64"), writes("int64"), writes("boolean")


@kernel((*_TEXT_TYPES, *_BLOCK_TYPES, *_TABLE_TYPES, *_CELL_TYPES, writes("boolean")))
def _parse_lines(
    text: Array,
    start: int,
    stop: int,
    row: int,
    roles: Array,
    dense_columns: int,
    separator: int,
    short_hashes: bool,
    pad_short_rows: bool,
    labels: Array,
    keys: Array,
    missing: Array,
    starts: Array,
    row_table: Array,
    line_numbers: Array,
    word_buffer: Array,
    lengths: Array,
    needs_slow_path: Array,
    bad_buffer: Array,
) -> tuple[int, int, int, int]:
    """Does the work of `parse_lines`. The arguments after `missing` are working space."""
    field_count = len(roles)
    total_lines = padded_rows = 0
    while start < stop and row < len(labels):
        # First, find the cells. Cell `field` of row r starts at `table[r * stride + field]`.
        window = text[start:]
        window_size = cell_count = line_count = 0
        while line_count == 0 and window_size < min(WINDOW_BYTES, stop - start):
            window_size = min(window_size + USUAL_WINDOW_BYTES, stop - start)
            cell_count, line_count = find_cells(window, window_size, separator, starts)
        table = starts
        stride = field_count
        row_count = line_count
        is_complete = all_lines_complete(window, starts, cell_count, line_count, field_count)
        if not is_complete:
            table = row_table
            stride = field_count + 1
            rules = separator, field_count, pad_short_rows
            row_count = build_row_table(window, starts, line_count, rules, table, line_numbers)
        row_count = min(row_count, len(labels) - row)

        # Second, convert one column at a time.
        words = word_buffer[:row_count]
        is_bad = bad_buffer[:row_count]
        is_bad[:] = False
        for field in range(field_count):
            role = roles[field]
            if role == IGNORED_ROLE:
                continue
            # Prefetch the next column of the block. It is not in the cache, and a window's writes
            # are too short for the hardware prefetcher to notice.
            prefetch_range(keys, (role + 1) * len(labels) + row, row_count)
            prefetch_range(missing, (role + 1) * len(labels) + row, row_count)
            _gather(window, table[field:], stride, field == field_count - 1, words, lengths)
            if role == BLANK_ROLE:
                needs_slow_path[:row_count] = any_slow = True
            elif role == LABEL_ROLE:
                any_slow = _convert_labels(words, lengths, labels[row:], needs_slow_path)
            elif role < dense_columns:
                column = keys[role][row:], missing[role][row:]
                any_slow = _convert_integers(words, lengths, column[0], column[1], needs_slow_path)
            else:
                column = keys[role][row:], missing[role][row:]
                any_slow = _convert_hashes(words, lengths, column[0], column[1], needs_slow_path)
            for index in range(row_count if any_slow else 0):
                if needs_slow_path[index]:
                    cell_start = int64(table[index * stride + field])
                    cell_end = cell_start + max(0, lengths[index])
                    is_hash = role >= dense_columns
                    key = cell_key(window, cell_start, cell_end, is_hash, short_hashes)
                    is_bad[index] |= not store_key(key, role, row + index, labels, keys, missing)

        # Last, advance past the rows that come before the first bad one.
        good_rows = _first_true(is_bad)
        for index in range(0 if is_complete else good_rows):
            # In a padded row, the last cell starts where the row ends.
            last_start = table[index * stride + field_count - 1]
            padded_rows += last_start == table[index * stride + field_count]
        consumed = good_rows if is_complete else line_numbers[good_rows]
        start = start + table[good_rows * stride]
        row += good_rows
        total_lines += consumed
        # Stopping short of the window's end means a bad line, unless the row table was full.
        if consumed == 0 or (consumed < line_count and good_rows < len(bad_buffer)):
            if row == len(labels):
                break
            # An empty row from a spreadsheet has every field, so it got here by its missing label.
            # Such rows are skipped. Any other line is left for the caller to report.
            start, consumed = skip_blank_lines(text, start, stop, separator)
            total_lines += consumed
            if not consumed:
                break
    return start, row, total_lines, padded_rows


def parse_hashes(
    offsets: Array, text: Array, keys: Array, missing: Array, *, short_hashes: bool
) -> Array:
    """Converts an Arrow string array of hashes, and returns a flag for each cell that is bad.

    The flags are valid until this thread next parses.
    """
    words, lengths, bad = _cell_scratch(len(keys))
    _parse_hashes(offsets, text, short_hashes, keys, missing, words, lengths, bad)
    return bad


@kernel((reads("int32"), reads("uint8"), FLAG, writes("uint32"), writes("boolean"), *_CELL_TYPES))
def _parse_hashes(
    offsets: Array,
    text: Array,
    short_hashes: bool,
    keys: Array,
    missing: Array,
    words: Array,
    lengths: Array,
    bad: Array,
) -> None:
    # Loads must stay inside the text. A cell that starts within its last seven bytes is too short
    # for the fast path, so it does not matter which word is loaded for it.
    last_word = len(text) - WORD_BYTES
    for row in range(len(keys)):
        words[row] = load_word(text, min(offsets[row], last_word)) if last_word >= 0 else uint64(0)
        lengths[row] = offsets[row + 1] - offsets[row]
    # `bad` first marks the cells for the slow path, which then clears the ones that are valid.
    any_slow = _convert_hashes(words, lengths, keys, missing, bad)
    for row in range(len(keys) if any_slow else 0):
        if bad[row]:
            first = int64(offsets[row])
            key = cell_key(text, first, first + lengths[row], True, short_hashes)
            keys[row] = key
            missing[row] = key == MISSING
            bad[row] = key == BAD
