"""Writes keys as text."""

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
# The two hex digits of each byte, the first of them lowest.
HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), "<u2").astype(np.uint64)


def format_lines(block: Block, schema: Schema) -> Array:
    text = np.empty(len(block) * (len(block.keys) + 1) * (MAX_INTEGER_BYTES + 1), np.uint8)
    keys, missing = np.ascontiguousarray(block.keys), np.ascontiguousarray(block.missing)
    return text[: _format_lines(block.labels, keys, missing, len(schema.dense), text)]


def format_hashes(keys: Array) -> Array:
    text = np.empty(len(keys) * WORD_BYTES, np.uint8)
    _format_hashes(keys, text)
    return text


@helper
def _put_hash(text: Array, at: int, key: int) -> None:
    word = np.uint64(0)
    for pair in range(4):
        word |= HEX_PAIRS[(key >> (24 - 8 * pair)) & 0xFF] << (16 * pair)
    store_word(text, at, word)


@helper
def _put_integer(text: Array, at: int, value: Any) -> int:
    if value < 0:
        text[at] = MINUS
        at, value = at + 1, -value
    end, bound = at + 1, 10
    while value >= bound:
        end, bound = end + 1, bound * 10
    for digit in range(end - 1, at - 1, -1):
        text[digit] = ZERO + value % 10
        value //= 10
    return end


@kernel((reads("uint32"), writes("uint8")))
def _format_hashes(keys: Array, text: Array) -> None:
    for row in range(len(keys)):
        _put_hash(text, row * WORD_BYTES, keys[row])


@kernel((reads("uint8"), reads("uint32", 2), reads("boolean", 2), INT, writes("uint8")))
def _format_lines(
    labels: Array, keys: Array, missing: Array, dense_columns: int, text: Array
) -> int:
    at = 0
    for row in range(len(labels)):
        text[at] = ZERO + labels[row]
        at += 1
        for column in range(len(keys)):
            text[at] = TAB
            at += 1
            if missing[column, row]:
                continue
            if column < dense_columns:
                at = _put_integer(text, at, np.int64(keys[column, row]) - DENSE_ZERO_KEY)
            else:
                _put_hash(text, at, keys[column, row])
                at += WORD_BYTES
        text[at] = NEWLINE
        at += 1
    return at
