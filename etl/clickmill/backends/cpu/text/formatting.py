"""This module writes blocks and keys as text."""

from typing import Any

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.backends.cpu.intrinsics import store_word
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.text.cells import MINUS, TAB, ZERO
from clickmill.backends.cpu.text.fields import WORD_BYTES
from clickmill.backends.cpu.text.lines import NEWLINE
from clickmill.schema import Schema

MAX_INTEGER_BYTES = len(str(-DENSE_ZERO_KEY))
"""The longest dense value is the most negative one, with its sign."""
HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), "<u2").astype(np.uint64)
"""This holds the two hex digits of each byte value, with the first digit in the low byte."""


def format_lines(block: Block, schema: Schema) -> Array:
    """Returns the bytes of a labelled block as tab-separated lines, with the label first."""
    max_line_bytes = (len(block.keys) + 1) * (MAX_INTEGER_BYTES + 1)
    text = np.empty(len(block) * max_line_bytes, np.uint8)
    keys = np.ascontiguousarray(block.keys)
    missing = np.ascontiguousarray(block.missing)
    size = _format_lines(block.labels, keys, missing, len(schema.dense), text)
    return text[:size]


def format_hashes(keys: Array) -> Array:
    """Returns eight lower-case hex digits for each key, with nothing between the keys."""
    text = np.empty(len(keys) * WORD_BYTES, np.uint8)
    _format_hashes(keys, text)
    return text


@helper
def _write_hash(text: Array, position: int, key: int) -> None:
    """Writes a key as eight hex digits. Its highest byte comes first, so it goes lowest in the
    word.
    """
    word = np.uint64(0)
    for pair in range(4):
        word |= HEX_PAIRS[(key >> (24 - 8 * pair)) & 0xFF] << (16 * pair)
    store_word(text, position, word)


@helper
def _write_integer(text: Array, position: int, value: Any) -> int:
    """Writes a value in decimal, and returns the position after it."""
    if value < 0:
        text[position] = MINUS
        position += 1
        value = -value
    end = position + 1
    bound = 10
    while value >= bound:
        end += 1
        bound *= 10
    for digit in range(end - 1, position - 1, -1):
        text[digit] = ZERO + value % 10
        value //= 10
    return end


@kernel((reads("uint32"), writes("uint8")))
def _format_hashes(keys: Array, text: Array) -> None:
    for row in range(len(keys)):
        _write_hash(text, row * WORD_BYTES, keys[row])


@kernel((reads("uint8"), reads("uint32", 2), reads("boolean", 2), INT, writes("uint8")))
def _format_lines(
    labels: Array, keys: Array, missing: Array, dense_columns: int, text: Array
) -> int:
    """Writes the rows to `text`, and returns the number of bytes written."""
    position = 0
    for row in range(len(labels)):
        text[position] = ZERO + labels[row]
        position += 1
        for column in range(len(keys)):
            text[position] = TAB
            position += 1
            if missing[column, row]:
                continue
            if column < dense_columns:
                position = _write_integer(
                    text, position, np.int64(keys[column, row]) - DENSE_ZERO_KEY
                )
            else:
                _write_hash(text, position, keys[column, row])
                position += WORD_BYTES
        text[position] = NEWLINE
        position += 1
    return position
