"""This module finds the distinct strings of a column, which may come in several chunks.

Each string gets a 64-bit *word*. That of a short string holds all its bytes and its length, so
equal words mean equal strings. That of a longer one is a hash, and its bytes are compared as well.

The hash table holds only the strings' indices, so it is small even though it is kept mostly empty.
As in hash_table.py, the first probe is made for a batch of strings without branches.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import int64, uint32, uint64

from clickmill.arrays import Array, TextBuffers
from clickmill.backends.cpu.counting.hash_table import GOLDEN_RATIO
from clickmill.backends.cpu.counting.texts import WORD_BYTES, compare, copy_text, word_at
from clickmill.backends.cpu.intrinsics import (
    MASK_BYTES,
    load_word,
    match_mask,
    prefetch,
    trailing_zeros,
)
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.splitmix import MIX_FIRST, MIX_SECOND

TAG_SHIFT = 56
"""A word's top byte is its tag. For up to seven bytes, that is the string's length plus one."""
HASHED_TAG = WORD_BYTES + 1
"""This tag marks a hash. A string of eight bytes is its own word if its last byte is higher."""
HASHED = uint64(HASHED_TAG << TAG_SHIFT)
HASH_MASK = (1 << TAG_SHIFT) - 1

BATCH_ROWS = 512
MIN_TABLE_BITS = 12
GROWTH_BITS = 2
CACHED_TABLE_BITS = 18
# A table grows when 1/32 of its slots are used if it fits in the cache, and at 1/4 otherwise.
CACHED_LOAD_BITS = 5
UNCACHED_LOAD_BITS = 2
PREFETCH_WORDS = 16
"""When the table grows, a word's new slot starts loading this many words before it is needed."""


class TextIndex:
    """The distinct strings so far, in order of appearance. A thread can use one index at a time."""

    def __init__(self, max_texts: int, max_bytes: int) -> None:
        """Makes room for this many strings. Only the pages that distinct ones fill cost memory."""
        self._max_bits = max(MIN_TABLE_BITS, (max_texts + max_texts // 2).bit_length())
        self._bits = self._count = 0
        self._table = scratch("text table", 1 << self._max_bits, np.uint32)
        self._words = scratch("text words", max_texts + 1, np.uint64)
        self._offsets = scratch("text offsets", max_texts + 1, np.int64)
        self._data = scratch("text bytes", max_bytes + WORD_BYTES, np.uint8)
        self._words[0] = self._offsets[0] = 0  # An empty slot has index 0, and no word is 0.
        self._working = (
            scratch("batch words", BATCH_ROWS, np.uint64),
            scratch("batch slots", BATCH_ROWS, np.uint32),
            scratch("batch entries", BATCH_ROWS, np.uint64),
            scratch("batch misses", BATCH_ROWS, np.uint8),
        )

    def add(self, starts: Array, stops: Array, data: Array, indices: Array) -> None:
        """Writes the index from 1 on of each string `data[start:stop]`, and adds the new ones."""
        self._count, self._bits = _index_all(
            (starts, stops, data),
            indices,
            (self._words, self._offsets, self._data),
            self._count,
            self._table,
            (self._bits, self._max_bits, HASH_MASK),
            self._working,
        )

    def texts(self) -> TextBuffers:
        """Returns a copy of the distinct strings."""
        offsets = self._offsets[: self._count + 1].copy()
        return TextBuffers(offsets, self._data[: offsets[-1]].copy())


def index_texts(chunks: Sequence[TextBuffers]) -> tuple[TextBuffers, Array]:
    """Returns the distinct strings, and each row's index among those from 1 on."""
    indices = np.empty(sum(len(chunk.offsets) - 1 for chunk in chunks), np.uint32)
    index = TextIndex(len(indices), sum(chunk.size for chunk in chunks))
    row = 0
    for offsets, data in chunks:
        index.add(offsets[:-1], offsets[1:], data, indices[row:])
        row += len(offsets) - 1
    return index.texts(), indices


@helper
def _short_word(loaded: Any, length: Any) -> Any:
    """Returns a string's word given the eight bytes at its start, or HASHED if it needs a hash."""
    bits = uint64(8 * min(length, WORD_BYTES - 1))
    tagged = (loaded & ((uint64(1) << bits) - uint64(1))) | uint64(length + 1) << uint64(TAG_SHIFT)
    is_own_word = (length == WORD_BYTES) & (loaded >> uint64(TAG_SHIFT) > uint64(HASHED_TAG))
    return tagged if length < WORD_BYTES else (loaded if is_own_word else HASHED)


@helper
def _hashed_word(data: Array, start: Any, stop: Any, hash_mask: int) -> Any:
    """Hashes a string of at least eight bytes. Its last eight may overlap the ones before."""
    state = uint64(stop - start) * MIX_SECOND
    position = start
    while position + WORD_BYTES < stop:
        state = (state ^ load_word(data, position)) * MIX_FIRST
        state ^= state >> uint64(31)
        position += WORD_BYTES
    state = (state ^ load_word(data, stop - WORD_BYTES)) * MIX_FIRST
    return HASHED | ((state ^ (state >> uint64(29))) & uint64(hash_mask))


@helper
def _is_hashed(word: Any) -> Any:
    return word >> uint64(TAG_SHIFT) == uint64(HASHED_TAG)


@helper
def _find_words(starts: Array, stops: Array, data: Array, hash_mask: int, words: Array) -> int:
    """Writes each string's word, and returns the number of hashes. The starts must ascend."""
    if starts[-1] + WORD_BYTES <= len(data):
        for row in range(len(starts)):
            words[row] = load_word(data, starts[row])
    else:
        for row in range(len(starts)):
            words[row] = word_at(data, int64(starts[row]), int64(stops[row]))
    hashed_count = 0
    for row in range(len(starts)):
        word = words[row] = _short_word(words[row], int64(stops[row]) - int64(starts[row]))
        hashed_count += int(word == HASHED)
    for row in range(len(starts) if hashed_count else 0):
        if words[row] == HASHED:
            words[row] = _hashed_word(data, int64(starts[row]), int64(stops[row]), hash_mask)
    return hashed_count


@helper
def _home_slot(word: Any, bits: int) -> Any:
    """Returns the first slot to probe. AVX2 has vector multiplications only of 32 bits."""
    mixed = uint32(uint32(word) * uint32(MIX_FIRST)) ^ uint32(
        uint32(word >> uint64(32)) * uint32(MIX_SECOND)
    )
    mixed = uint32(uint32(mixed ^ (uint32(mixed) >> uint32(16))) * GOLDEN_RATIO)
    return uint32(mixed >> uint32(32 - bits))


@helper
def _rebuild(table: Array, bits: int, words: Array, count: int) -> None:
    for position in range(1 << bits):
        table[position] = 0
    for index in range(1, count + 1):
        prefetch(table, int64(_home_slot(words[min(index + PREFETCH_WORDS, count)], bits)))
        slot = uint64(_home_slot(words[index], bits))
        while table[slot] != 0:
            slot = (slot + uint64(1)) & uint64((1 << bits) - 1)
        table[slot] = index


@helper
def _find_slot(
    table: Array,
    bits: int,
    slot: Any,
    word: Any,
    text: tuple[Array, Any, Any],
    distinct: tuple[Array, Array, Array],
) -> Any:
    """Returns the slot that holds the string, or else the free slot in which it belongs."""
    data, start, stop = text
    words, offsets, distinct_data = distinct
    while table[slot] != 0:
        index = uint64(table[slot])
        if words[index] == word:
            if not _is_hashed(word):
                break
            other_start, other_stop = offsets[index - uint64(1)], offsets[index]
            if compare(data, start, stop, distinct_data, other_start, other_stop) == 0:
                break
        slot = (slot + uint64(1)) & uint64((1 << bits) - 1)
    return slot


def _signature(offset_type: str) -> tuple[Any, ...]:
    return (
        (reads(offset_type), reads(offset_type), reads("uint8")),
        writes("uint32"),
        (writes("uint64"), writes("int64"), writes("uint8")),
        INT,
        writes("uint32"),
        (INT, INT, INT),
        (writes("uint64"), writes("uint32"), writes("uint64"), writes("uint8")),
    )


@kernel(_signature("int32"), _signature("int64"))
def _index_all(
    texts: tuple[Array, Array, Array],
    indices: Array,
    distinct: tuple[Array, Array, Array],
    count: int,
    table: Array,
    settings: tuple[int, int, int],
    working: tuple[Array, Array, Array, Array],
) -> tuple[int, int]:
    """Does the work of `TextIndex.add`, and returns the number of strings and the table's bits."""
    starts, stops, data = texts
    words, offsets, distinct_data = distinct
    bits, max_bits, hash_mask = settings
    batch, slots, found, is_miss = working
    for first in range(0, len(starts), BATCH_ROWS):
        load_bits = CACHED_LOAD_BITS if bits < CACHED_TABLE_BITS else UNCACHED_LOAD_BITS
        if bits < max_bits and count << load_bits >= (1 << bits) - 1:
            bits = min(max(bits + GROWTH_BITS, MIN_TABLE_BITS), max_bits)
            _rebuild(table, bits, words, count)

        # These are separate loops so that some become vector code, and the others load in parallel.
        batch_starts, batch_stops = starts[first : first + BATCH_ROWS], stops[first:]
        batch_indices = indices[first:]
        size = len(batch_starts)
        hashed_count = _find_words(batch_starts, batch_stops, data, hash_mask, batch)
        for row in range(size):
            slots[row] = _home_slot(batch[row], bits)
        for row in range(size):
            batch_indices[row] = table[slots[row]]
        for row in range(size):
            found[row] = words[batch_indices[row]]
        for row in range(size):
            is_miss[row] = (found[row] != batch[row]) | _is_hashed(batch[row])
        for row in range(size if hashed_count and bits >= CACHED_TABLE_BITS else 0):
            prefetch(distinct_data, offsets[batch_indices[row]] - 1)
        for row in range(size, BATCH_ROWS):
            is_miss[row] = 0

        for first_row in range(0, size, MASK_BYTES):
            misses = match_mask(is_miss, first_row, 1)
            while misses:
                missed_row = uint64(first_row + trailing_zeros(misses))
                misses &= misses - uint64(1)  # This clears the lowest set bit.
                word = batch[missed_row]
                start, stop = int64(batch_starts[missed_row]), int64(batch_stops[missed_row])
                slot = _find_slot(
                    table, bits, uint64(slots[missed_row]), word, (data, start, stop), distinct
                )
                if table[slot] == 0:
                    end = offsets[uint64(count)]
                    copy_text(data, start, stop, distinct_data, end)
                    count += 1
                    offsets[uint64(count)] = end + stop - start
                    words[uint64(count)] = word
                    table[slot] = count
                batch_indices[missed_row] = table[slot]
    return count, bits
