"""Parses and checks click-log text.

A window of text that fits the cache goes through two steps. The first finds every tab and newline,
64 bytes at a time. The second takes one column at a time: it gathers each cell's first eight
bytes, then converts them all in one vector loop.
"""

import numpy as np
from numpy import uint64

from clickmill.backends.cpu.fields import (
    WORD_BYTES,
    ZERO,
    hex_key,
    long_integer_key,
    short_integer_key,
)
from clickmill.backends.cpu.intrinsics import (
    MASK_BYTES,
    count_ones,
    load_word,
    match_mask,
    prefetch_range,
    trailing_zeros,
)
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.schema import CRITEO, Array, Block

TAB, NEWLINE, RETURN = b"\t\n\r"
WINDOW_BYTES = 1 << 16
DENSE_COLUMNS = len(CRITEO.dense)
UNROLL = 8


def parse_lines(text: Array, start: int, stop: int, block: Block, row: int) -> tuple[int, int]:
    most_rows = WINDOW_BYTES // len(CRITEO.features) + 1
    return _parse_lines(
        text,
        start,
        stop,
        int(block.labelled),
        block.labels,
        block.keys,
        block.missing,
        row,
        scratch("cell starts", WINDOW_BYTES + 2 * MASK_BYTES, np.uint32),
        scratch("cell words", most_rows, np.uint64),
        scratch("cell lengths", most_rows, np.int64),
        scratch("bad rows", most_rows, np.bool_),
    )


@helper
def _find_cells(window: Array, size: int, starts: Array) -> tuple[int, int]:
    """Note where each cell starts. Returns the number of finished cells and of lines."""
    starts[0] = 0
    cells = lines = 0
    for at in range(0, size, MASK_BYTES):
        inside = ~uint64(0) >> max(0, at + MASK_BYTES - size)
        newlines = match_mask(window, at, NEWLINE) & inside
        ends = newlines | (match_mask(window, at, TAB) & inside)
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
def _whole_rows(window: Array, starts: Array, cells: int, lines: int, fields: int) -> int:
    """How many of the first lines have the right number of fields."""
    whole = cells >= lines * fields
    for row in range(lines if whole else 0):
        whole &= window[starts[(row + 1) * fields] - 1] == NEWLINE
    if whole:
        return lines
    for cell in range(1, cells + 1):
        if (window[starts[cell] - 1] == NEWLINE) != (cell % fields == 0):
            return (cell - 1) // fields
    return cells // fields


@helper
def _gather(
    window: Array, starts: Array, field: int, fields: int, words: Array, lengths: Array
) -> int:
    """Copy out one field of every row. Returns the greatest length."""
    longest = 0
    for row in range(len(words)):
        cell = row * fields + field
        start, end = starts[uint64(cell)], starts[uint64(cell + 1)] - 1
        if field == fields - 1:
            end -= window[uint64(end - 1)] == RETURN
        words[row] = load_word(window, start)
        lengths[row] = np.int64(end) - np.int64(start)
        longest = max(longest, lengths[row])
    return longest


@helper
def _convert_labels(words: Array, lengths: Array, labels: Array, bad: Array) -> None:
    for row in range(len(words)):
        labels[row] = words[row] & uint64(1)
        bad[row] |= (lengths[row] != 1) | ((words[row] & uint64(0xFE)) != uint64(ZERO))


@helper
def _convert_integers(
    words: Array, lengths: Array, keys: Array, missing: Array, bad: Array
) -> None:
    for row in range(len(words)):
        length = lengths[row]
        keys[row], valid = short_integer_key(words[row], length)
        missing[row] = length == 0
        bad[row] |= (length > 0) & (length <= WORD_BYTES) & ~valid


@helper
def _convert_hashes(words: Array, lengths: Array, keys: Array, missing: Array, bad: Array) -> None:
    for row in range(len(words)):
        length = lengths[row]
        keys[row], valid = hex_key(words[row])
        missing[row] = length == 0
        bad[row] |= (length > 0) & ~(valid & (length == WORD_BYTES))


@helper
def _first(flags: Array) -> int:
    for index in range(len(flags)):
        if flags[index]:
            return index
    return len(flags)


_BLOCK = writes("uint8"), writes("uint32", 2), writes("boolean", 2)
_SCRATCH = writes("uint32"), writes("uint64"), writes("int64"), writes("boolean")


@kernel((reads("uint8"), INT, INT, INT, *_BLOCK, INT, *_SCRATCH))
def _parse_lines(
    text: Array,
    start: int,
    stop: int,
    labelled: int,
    labels: Array,
    keys: Array,
    missing: Array,
    row: int,
    starts: Array,
    all_words: Array,
    all_lengths: Array,
    all_bad: Array,
) -> tuple[int, int]:
    fields = len(keys) + labelled
    while start < stop and row < len(labels):
        window = text[start:]
        cells, lines = _find_cells(window, min(WINDOW_BYTES, stop - start), starts)
        rows = min(_whole_rows(window, starts, cells, lines, fields), len(labels) - row)
        words, lengths, bad = all_words[:rows], all_lengths[:rows], all_bad[:rows]
        bad[:] = False
        for field in range(fields):
            column = field - labelled
            # The block is not in the cache, and these writes are too short for the CPU to foresee.
            prefetch_range(keys, (column + 1) * len(labels) + row, rows)
            prefetch_range(missing, (column + 1) * len(labels) + row, rows)
            longest = _gather(window, starts, field, fields, words, lengths)
            if column < 0:
                _convert_labels(words, lengths, labels[row:], bad)
                continue
            column_keys, column_missing = keys[column][row:], missing[column][row:]
            if column >= DENSE_COLUMNS:
                _convert_hashes(words, lengths, column_keys, column_missing, bad)
                continue
            _convert_integers(words, lengths, column_keys, column_missing, bad)
            for at in range(rows if longest > WORD_BYTES else 0):
                if lengths[at] > WORD_BYTES:
                    first_byte = np.int64(starts[at * fields + field])
                    column_keys[at], valid = long_integer_key(window, first_byte, lengths[at])
                    bad[at] |= not valid
        good = _first(bad)
        start += starts[good * fields]
        row += good
        if good < lines or good == 0:
            break
    return start, row


def parse_hashes(offsets: Array, text: Array, keys: Array, missing: Array) -> int:
    words = scratch("hash words", len(keys), np.uint64)
    lengths = scratch("hash lengths", len(keys), np.int64)
    return _parse_hashes(
        offsets, text, keys, missing, words, lengths, scratch("bad rows", len(keys), np.bool_)
    )


@kernel((reads("int32"), reads("uint8"), writes("uint32"), writes("boolean"), *_SCRATCH[1:]))
def _parse_hashes(
    offsets: Array,
    text: Array,
    keys: Array,
    missing: Array,
    words: Array,
    lengths: Array,
    bad: Array,
) -> int:
    # A cell that starts within the last seven bytes is too short, so any word will do for it.
    last_word = len(text) - WORD_BYTES
    for row in range(len(keys)):
        words[row] = load_word(text, min(offsets[row], last_word)) if last_word >= 0 else uint64(0)
        lengths[row] = offsets[row + 1] - offsets[row]
    bad[:] = False
    _convert_hashes(words, lengths, keys, missing, bad)
    return _first(bad)
