"""This module hashes, groups and finds strings, which it takes as Arrow's offsets and bytes.

A string's key is a 32-bit hash. Different strings often share a key, so every kernel here compares
the bytes before it takes two strings to be equal. Sorted strings are ordered by key, and those with
one key by `_compare`. The hash and that order are stored formats.
"""

from typing import Any

import numpy as np
from numpy import int64, uint32, uint64

from clickmill.arrays import Array, TextBuffers
from clickmill.backends.cpu.counting.merging import INDEX_BITS, INDEX_MASK, sorted_entries
from clickmill.backends.cpu.intrinsics import load_word, prefetch, trailing_zeros
from clickmill.backends.cpu.jit import helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch
from clickmill.splitmix import MIX_FIRST, MIX_SECOND

WORD_BYTES = 8
KEY_BITS = 32
INITIAL_TABLE_BITS = 12
GROWTH_BITS = 2
"""The table grows fourfold whenever a quarter of its slots are used."""
BATCH_ROWS = 256
"""This many strings are hashed before any is looked up, so that their slots load meanwhile."""
NOT_FOUND = -1


@helper
def _word_at(data: Array, start: Any, stop: Any) -> Any:
    """Returns up to eight bytes from `start` on. The bytes from `stop` on count as zeros."""
    length = stop - start
    if start + WORD_BYTES <= len(data):
        word = load_word(data, start)
        if length >= WORD_BYTES:
            return word
        return word & ((uint64(1) << uint64(8 * length)) - uint64(1))
    word = uint64(0)
    for index in range(length):
        word |= uint64(data[start + index]) << uint64(8 * index)
    return word


@helper
def _hash(data: Array, start: Any, stop: Any, first_word: Any) -> Any:
    """Returns the key of the string whose first eight bytes are `first_word`."""
    state = (first_word ^ (uint64(stop - start + 1) * MIX_SECOND)) * MIX_FIRST
    for position in range(start + WORD_BYTES, stop, WORD_BYTES):
        state = (state ^ (state >> uint64(31)) ^ _word_at(data, position, stop)) * MIX_FIRST
    return uint32(((state ^ (state >> uint64(29))) * MIX_SECOND) >> uint64(KEY_BITS))


@helper
def _compare(
    data: Array, start: Any, stop: Any, other: Array, other_start: Any, other_stop: Any
) -> int:
    """Returns -1, 0 or 1. Strings are ordered by their length, and then by their words."""
    if stop - start != other_stop - other_start:
        return -1 if stop - start < other_stop - other_start else 1
    for offset in range(0, stop - start, WORD_BYTES):
        word = _word_at(data, start + offset, stop)
        other_word = _word_at(other, other_start + offset, other_stop)
        if word != other_word:
            return -1 if word < other_word else 1
    return 0


@helper
def _compare_rows(offsets: Array, data: Array, row: Any, other_row: Any) -> int:
    start, stop = int64(offsets[row]), int64(offsets[row + 1])
    other_start, other_stop = int64(offsets[other_row]), int64(offsets[other_row + 1])
    return _compare(data, start, stop, data, other_start, other_stop)


def hash_texts(texts: TextBuffers) -> Array:
    """Returns each string's key."""
    keys = np.empty(len(texts.offsets) - 1, np.uint32)
    _hash_all(texts.offsets, texts.data, keys)
    return keys


@kernel((reads("int64"), reads("uint8"), writes("uint32")))
def _hash_all(offsets: Array, data: Array, keys: Array) -> None:
    for row in range(len(keys)):
        start, stop = offsets[row], offsets[row + 1]
        keys[row] = _hash(data, start, stop, _word_at(data, start, stop))


def index_texts(texts: TextBuffers) -> tuple[Array, Array]:
    """Returns the first row of each distinct string, and each row's index among those from 1 on."""
    row_count = len(texts.offsets) - 1
    table_bits = max(INITIAL_TABLE_BITS, (row_count + row_count // 2).bit_length())
    first_rows = scratch("first rows", row_count + 1, np.uint32)
    indices = np.empty(row_count, np.uint32)
    distinct_count = _index_all(
        texts.offsets,
        texts.data,
        indices,
        first_rows,
        scratch("distinct keys", row_count + 1, np.uint32),
        scratch("hash table", 2 << table_bits, np.uint64),
        scratch("batch entries", 2 * BATCH_ROWS, np.uint64),
    )
    return first_rows[1 : distinct_count + 1].copy(), indices


@helper
def _tag(key: Any, length: Any) -> Any:
    """Returns the high half of a slot's entry: the key's low bits, and a length of up to nine."""
    return uint64(uint32(key << uint32(4))) | uint64(min(length, WORD_BYTES + 1))


_INDEX_TYPES = reads("uint8"), *[writes("uint32")] * 3, *[writes("uint64")] * 2


@kernel((reads("int32"), *_INDEX_TYPES), (reads("int64"), *_INDEX_TYPES))
def _index_all(
    offsets: Array,
    data: Array,
    indices: Array,
    first_rows: Array,
    keys: Array,
    table: Array,
    batch: Array,
) -> int:
    """Does the work of `index_texts` with linear probing, and returns the number of strings.

    A slot has two words: the string's tag above its index, and its first eight bytes. Those settle
    whether a string of up to eight bytes is the same one, without reading the text again.
    """
    count = 0
    bits = INITIAL_TABLE_BITS - GROWTH_BITS
    max_bits = trailing_zeros(uint64(len(table))) - 1
    for first in range(0, len(indices), BATCH_ROWS):
        if first == 0 or (count > 1 << (bits - GROWTH_BITS) and bits < max_bits):
            bits = min(bits + GROWTH_BITS, max_bits)
            for word_index in range(2 << bits):
                table[word_index] = 0
            for known in range(1, count + 1):
                start = int64(offsets[first_rows[known]])
                stop = int64(offsets[first_rows[known] + 1])
                slot = uint64(keys[known] >> uint32(KEY_BITS - bits)) << uint64(1)
                while table[slot] != 0:
                    slot = (slot + uint64(2)) & uint64((2 << bits) - 1)
                table[slot] = _tag(keys[known], stop - start) << uint64(KEY_BITS) | uint64(known)
                table[slot + uint64(1)] = _word_at(data, start, stop)

        size = min(BATCH_ROWS, len(indices) - first)
        for position in range(size):
            start = int64(offsets[uint64(first + position)])
            stop = int64(offsets[uint64(first + position + 1)])
            word = _word_at(data, start, stop)
            key = _hash(data, start, stop, word)
            batch[uint64(2 * position)] = word
            batch[uint64(2 * position + 1)] = uint64(stop - start) << uint64(KEY_BITS) | uint64(key)
            prefetch(table, int64(key >> uint32(KEY_BITS - bits)) << 1)

        for position in range(size):
            row = first + position
            word = batch[uint64(2 * position)]
            key = uint32(batch[uint64(2 * position + 1)])
            length = int64(batch[uint64(2 * position + 1)] >> uint64(KEY_BITS))
            tag = _tag(key, length)
            slot = uint64(key >> uint32(KEY_BITS - bits)) << uint64(1)
            while True:
                entry = table[slot]
                if entry == 0:
                    count += 1
                    first_rows[uint64(count)] = row
                    keys[uint64(count)] = key
                    entry = tag << uint64(KEY_BITS) | uint64(count)
                    table[slot] = entry
                    table[slot + uint64(1)] = word
                    break
                if entry >> uint64(KEY_BITS) == tag and table[slot + uint64(1)] == word:
                    if length <= WORD_BYTES:
                        break
                    if _compare_rows(offsets, data, row, int64(first_rows[uint32(entry)])) == 0:
                        break
                slot = (slot + uint64(2)) & uint64((2 << bits) - 1)
            indices[uint64(row)] = uint32(entry)
    return count


def take_indices(table: Array, indices: Array) -> Array:
    """Returns `table[indices]`. NumPy would first convert the indices to 64 bits."""
    taken = np.empty(len(indices), np.uint32)
    _take_all(table, indices, taken)
    return taken


@kernel((reads("uint32"), reads("uint32"), writes("uint32")))
def _take_all(table: Array, indices: Array, taken: Array) -> None:
    for row in range(len(indices)):
        taken[row] = table[indices[row]]


def sort_texts(keys: Array, texts: TextBuffers) -> tuple[Array, Array]:
    """Returns one index for each distinct string in sorted order, and each string's rank."""
    order = np.empty(len(keys), np.uint32)
    ranks = np.empty(len(keys), np.uint32)
    distinct_count = _rank_all(sorted_entries(keys), texts.offsets, texts.data, order, ranks)
    return order[:distinct_count], ranks


@kernel((writes("uint64"), reads("int64"), reads("uint8"), writes("uint32"), writes("uint32")))
def _rank_all(entries: Array, offsets: Array, data: Array, order: Array, ranks: Array) -> int:
    # An insertion sort orders the strings that share a key. Nearly always they are all equal.
    has_collision = False
    for position in range(1, len(entries)):
        entry = entries[position]
        target = position
        while target and entries[target - 1] >> INDEX_BITS == entry >> INDEX_BITS:
            previous = int64(entries[target - 1] & INDEX_MASK)
            comparison = _compare_rows(offsets, data, previous, int64(entry & INDEX_MASK))
            has_collision |= comparison != 0
            if comparison <= 0:
                break
            entries[target] = entries[target - 1]
            target -= 1
        entries[target] = entry

    count = 0
    for position in range(len(entries)):
        index = int64(entries[position] & INDEX_MASK)
        is_new = position == 0
        if not is_new:
            is_new = entries[position - 1] >> INDEX_BITS != entries[position] >> INDEX_BITS
        if not is_new and has_collision:
            is_new = _compare_rows(offsets, data, int64(order[count - 1]), index) != 0
        if is_new:
            order[count] = index
            count += 1
        ranks[index] = count - 1
    return count


def find_texts(
    sorted_keys: Array, sorted_texts: TextBuffers, keys: Array, texts: TextBuffers
) -> Array:
    """Returns the index of each of `texts` among the sorted strings, or -1 where it is absent."""
    positions = sorted_keys.searchsorted(keys)
    _find_all(sorted_keys, *sorted_texts, keys, *texts, positions)
    return positions


@kernel((*[reads("uint32"), reads("int64"), reads("uint8")] * 2, writes("int64")))
def _find_all(
    sorted_keys: Array,
    sorted_offsets: Array,
    sorted_data: Array,
    keys: Array,
    offsets: Array,
    data: Array,
    positions: Array,
) -> None:
    """Moves each position from the first string with the right key to the one that is equal."""
    for row in range(len(keys)):
        position = positions[row]
        positions[row] = NOT_FOUND
        while position < len(sorted_keys) and sorted_keys[position] == keys[row]:
            start, stop = sorted_offsets[position], sorted_offsets[position + 1]
            if _compare(sorted_data, start, stop, data, offsets[row], offsets[row + 1]) == 0:
                positions[row] = position
                break
            position += 1
