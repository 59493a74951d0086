"""Parses and checks click-log text.

A window of text that fits the cache goes through two steps. The first finds every separator and
newline, 64 bytes at a time. The second takes one column at a time: it gathers each cell's first
eight bytes, then converts them all in one vector loop. Only the cells that this loop doubts are
read again, by the full rules.
"""

import numpy as np
from numpy import int64, uint64

from clickmill.arrays import Array, Block
from clickmill.backends.cpu.intrinsics import MASK_BYTES, load_word, prefetch_range
from clickmill.backends.cpu.jit import FLAG, INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch, scratch_block
from clickmill.backends.cpu.text.cells import BAD, MISSING, RETURN, ZERO, cell_key, store
from clickmill.backends.cpu.text.fields import WORD_BYTES, hex_key, short_integer_key
from clickmill.backends.cpu.text.lines import all_whole, find_cells, skip_blank_lines, tabulate
from clickmill.backends.text import CHUNK_BYTES, TEXT_PADDING
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, MAX_LINE_BYTES, LineRules, Schema

WINDOW_BYTES = MAX_LINE_BYTES
MAX_TABLE_CELLS = 1 << 20
"""Short rows are padded in a table, which this keeps small however many fields a row has."""


class HostLineParser:
    """The CPU's `LineParser`."""

    def __init__(self, schema: Schema, rules: LineRules, part_rows: int) -> None:
        self._schema, self._rules = schema, rules
        self._block = scratch_block(schema, part_rows, labelled=rules.labelled)
        self.buffer = np.empty(MAX_LINE_BYTES + CHUNK_BYTES + TEXT_PADDING, np.uint8)

    def load(self, start: int, stop: int) -> None:
        """The kernel reads the buffer itself."""

    def parse(self, start: int, stop: int, row: int) -> tuple[int, int, int, int]:
        return parse_lines(self.buffer, start, stop, self._schema, self._rules, self._block, row)

    def rows(self, count: int) -> Block:
        return self._block.head(count)


def parse_lines(
    text: Array, start: int, stop: int, schema: Schema, rules: LineRules, block: Block, row: int
) -> tuple[int, int, int, int]:
    # A whole line has a byte for each field. Files under partition folders lack some features.
    min_line_bytes = min(len(schema.features), len(rules.roles))
    window_rows = min(WINDOW_BYTES // min_line_bytes, MAX_TABLE_CELLS // len(rules.roles)) + 1
    return _parse_lines(
        text,
        start,
        stop,
        np.array(rules.roles, np.int64),
        len(schema.dense),
        ord(rules.separator),
        rules.short_hashes,
        rules.pad_short_rows,
        block.labels,
        block.keys,
        block.missing,
        row,
        scratch("cell starts", WINDOW_BYTES + 2 * MASK_BYTES, np.uint32),
        scratch("cell table", (window_rows + 1) * (len(rules.roles) + 1), np.uint32),
        scratch("line numbers", window_rows + 1, np.int64),
        *_cell_scratch(window_rows),
        scratch("bad rows", window_rows, np.bool_),
    )


def _cell_scratch(size: int) -> tuple[Array, Array, Array]:
    return (
        scratch("cell words", size, np.uint64),
        scratch("cell lengths", size, np.int64),
        scratch("cell doubts", size, np.bool_),
    )


@helper
def _gather(
    window: Array, starts: Array, stride: int, is_last: bool, words: Array, lengths: Array
) -> None:
    for row in range(len(words)):
        start, end = starts[uint64(row * stride)], starts[uint64(row * stride + 1)] - 1
        if is_last:
            end -= window[uint64(end - 1)] == RETURN
        words[row] = load_word(window, start)
        lengths[row] = int64(end) - int64(start)


@helper
def _convert_labels(words: Array, lengths: Array, labels: Array, doubts: Array) -> bool:
    doubted = False
    for row in range(len(words)):
        labels[row] = words[row] & uint64(1)
        doubts[row] = doubt = (lengths[row] != 1) | ((words[row] & uint64(0xFE)) != uint64(ZERO))
        doubted |= doubt
    return doubted


@helper
def _convert_integers(
    words: Array, lengths: Array, keys: Array, missing: Array, doubts: Array
) -> bool:
    doubted = False
    for row in range(len(words)):
        length = lengths[row]
        keys[row], valid = short_integer_key(words[row], length)
        missing[row] = length <= 0
        doubts[row] = doubt = (length > 0) & ~(valid & (length <= WORD_BYTES))
        doubted |= doubt
    return doubted


@helper
def _convert_hashes(
    words: Array, lengths: Array, keys: Array, missing: Array, doubts: Array
) -> bool:
    doubted = False
    for row in range(len(words)):
        length = lengths[row]
        keys[row], valid = hex_key(words[row])
        missing[row] = length <= 0
        doubts[row] = doubt = (length > 0) & ~(valid & (length == WORD_BYTES))
        doubted |= doubt
    return doubted


@helper
def _first(flags: Array) -> int:
    for index in range(len(flags)):
        if flags[index]:
            return index
    return len(flags)


_TEXT = reads("uint8"), INT, INT, reads("int64"), INT, INT, FLAG, FLAG
_BLOCK = writes("uint8"), writes("uint32", 2), writes("boolean", 2), INT
_TABLES = writes("uint32"), writes("uint32"), writes("int64")
_CELLS = writes("uint64"), writes("int64"), writes("boolean")


@kernel((*_TEXT, *_BLOCK, *_TABLES, *_CELLS, writes("boolean")))
def _parse_lines(
    text: Array,
    start: int,
    stop: int,
    roles: Array,
    dense_columns: int,
    separator: int,
    short_hashes: bool,
    pad: bool,
    labels: Array,
    keys: Array,
    missing: Array,
    row: int,
    starts: Array,
    spare_table: Array,
    line_numbers: Array,
    all_words: Array,
    lengths: Array,
    doubts: Array,
    all_bad: Array,
) -> tuple[int, int, int, int]:
    fields, lines_passed, padded = len(roles), 0, 0
    while start < stop and row < len(labels):
        window = text[start:]
        cells, lines = find_cells(window, min(WINDOW_BYTES, stop - start), separator, starts)
        table, stride, rows = starts, fields, lines
        whole = all_whole(window, starts, cells, lines, fields)
        if not whole:
            table, stride = spare_table, fields + 1
            rows = tabulate(window, starts, lines, (separator, fields, pad), table, line_numbers)
        rows = min(rows, len(labels) - row)
        words, bad = all_words[:rows], all_bad[:rows]
        bad[:] = False
        for field in range(fields):
            role = roles[field]
            if role == IGNORED_ROLE:
                continue
            # The block is not in the cache, and these writes are too short for the CPU to foresee.
            prefetch_range(keys, (role + 1) * len(labels) + row, rows)
            prefetch_range(missing, (role + 1) * len(labels) + row, rows)
            _gather(window, table[field:], stride, field == fields - 1, words, lengths)
            if role == BLANK_ROLE:
                doubts[:rows] = doubted = True
            elif role == LABEL_ROLE:
                doubted = _convert_labels(words, lengths, labels[row:], doubts)
            elif role < dense_columns:
                column = keys[role][row:], missing[role][row:]
                doubted = _convert_integers(words, lengths, column[0], column[1], doubts)
            else:
                column = keys[role][row:], missing[role][row:]
                doubted = _convert_hashes(words, lengths, column[0], column[1], doubts)
            for at in range(rows if doubted else 0):
                if doubts[at]:
                    first = int64(table[at * stride + field])
                    last = first + max(0, lengths[at])
                    key = cell_key(window, first, last, role >= dense_columns, short_hashes)
                    bad[at] |= not store(key, role, row + at, labels, keys, missing)
        good = _first(bad)
        for at in range(0 if whole else good):
            padded += table[at * stride + fields - 1] == table[at * stride + fields]
        passed = good if whole else line_numbers[good]
        start, row, lines_passed = start + table[good * stride], row + good, lines_passed + passed
        if passed == 0 or (passed < lines and good < len(all_bad)):
            if row == len(labels):
                break
            # A spreadsheet's empty rows have every field, so only their missing label stops them.
            start, passed = skip_blank_lines(text, start, stop, separator)
            lines_passed += passed
            if not passed:
                break
    return start, row, lines_passed, padded


def parse_hashes(
    offsets: Array, text: Array, keys: Array, missing: Array, *, short_hashes: bool
) -> Array:
    words, lengths, bad = _cell_scratch(len(keys))
    _parse_hashes(offsets, text, short_hashes, keys, missing, words, lengths, bad)
    return bad


@kernel((reads("int32"), reads("uint8"), FLAG, writes("uint32"), writes("boolean"), *_CELLS))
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
    # A cell that starts within the last seven bytes is too short, so any word will do for it.
    last_word = len(text) - WORD_BYTES
    for row in range(len(keys)):
        words[row] = load_word(text, min(offsets[row], last_word)) if last_word >= 0 else uint64(0)
        lengths[row] = offsets[row + 1] - offsets[row]
    for row in range(len(keys) if _convert_hashes(words, lengths, keys, missing, bad) else 0):
        if bad[row]:
            first = int64(offsets[row])
            key = cell_key(text, first, first + lengths[row], True, short_hashes)
            keys[row], missing[row], bad[row] = key, key == MISSING, key == BAD
