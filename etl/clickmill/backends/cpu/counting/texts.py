"""This module hashes, sorts and finds strings, which it takes as Arrow's offsets and bytes.

A string's key is a 32-bit hash. Different strings often share a key, so every kernel here compares
the bytes before it takes two strings to be equal. Sorted strings are ordered by key, and those with
one key by `compare`. The hash and that order are stored formats.
"""

from typing import Any

import numpy as np
from numpy import int64, uint32, uint64

from clickmill.arrays import Array, TextBuffers
from clickmill.backends.cpu.counting.merging import INDEX_BITS, INDEX_MASK, sorted_entries
from clickmill.backends.cpu.intrinsics import load_word, prefetch, store_word
from clickmill.backends.cpu.jit import helper, kernel, reads, writes
from clickmill.splitmix import MIX_FIRST, MIX_SECOND

WORD_BYTES = 8
KEY_BITS = 32
NOT_FOUND = -1
PREFETCH_TEXTS = 16
"""A string starts loading this many strings before it is needed."""


@helper
def word_at(data: Array, start: Any, stop: Any) -> Any:
    """Returns up to eight bytes from `start` on. The bytes from `stop` on count as zeros."""
    length = stop - start
    if start + WORD_BYTES <= len(data):
        word = load_word(data, start)
        # Two shifts by half the bits each give 0 for eight bytes, with no branch to mispredict.
        half_bits = uint64(4 * min(length, WORD_BYTES))
        return word & ((uint64(1) << half_bits << half_bits) - uint64(1))
    word = uint64(0)
    for index in range(length):
        word |= uint64(data[start + index]) << uint64(8 * index)
    return word


@helper
def _hash(data: Array, start: Any, stop: Any, first_word: Any) -> Any:
    """Returns the key of the string whose first eight bytes are `first_word`."""
    state = (first_word ^ (uint64(stop - start + 1) * MIX_SECOND)) * MIX_FIRST
    for position in range(start + WORD_BYTES, stop, WORD_BYTES):
        state = (state ^ (state >> uint64(31)) ^ word_at(data, position, stop)) * MIX_FIRST
    return uint32(((state ^ (state >> uint64(29))) * MIX_SECOND) >> uint64(KEY_BITS))


@helper
def compare(
    data: Array, start: Any, stop: Any, other: Array, other_start: Any, other_stop: Any
) -> int:
    """Returns -1, 0 or 1. Strings are ordered by their length, and then by their words."""
    if stop - start != other_stop - other_start:
        return -1 if stop - start < other_stop - other_start else 1
    for offset in range(0, stop - start, WORD_BYTES):
        word = word_at(data, start + offset, stop)
        other_word = word_at(other, other_start + offset, other_stop)
        if word != other_word:
            return -1 if word < other_word else 1
    return 0


@helper
def _compare_entries(offsets: Array, data: Array, entry: Any, other_entry: Any) -> int:
    row, other = int64(entry & INDEX_MASK), int64(other_entry & INDEX_MASK)
    return compare(data, offsets[row], offsets[row + 1], data, offsets[other], offsets[other + 1])


@helper
def _insertion_sort(offsets: Array, data: Array, entries: Array) -> None:
    for position in range(1, len(entries)):
        entry = entries[position]
        target = position
        while target > 0:
            if _compare_entries(offsets, data, entries[target - 1], entry) <= 0:
                break
            entries[target] = entries[target - 1]
            target -= 1
        entries[target] = entry


def hash_texts(texts: TextBuffers) -> Array:
    """Returns each string's key."""
    keys = np.empty(len(texts.offsets) - 1, np.uint32)
    _hash_all(texts.offsets, texts.data, keys)
    return keys


@kernel((reads("int64"), reads("uint8"), writes("uint32")))
def _hash_all(offsets: Array, data: Array, keys: Array) -> None:
    for row in range(len(keys)):
        start, stop = offsets[row], offsets[row + 1]
        keys[row] = _hash(data, start, stop, word_at(data, start, stop))


def take_indices(table: Array, indices: Array) -> Array:
    """Returns `table[indices]`. NumPy would first convert the indices to 64 bits."""
    taken = np.empty(len(indices), np.uint32)
    _take_all(table, indices, taken)
    return taken


@kernel((reads("uint32"), reads("uint32"), writes("uint32")))
def _take_all(table: Array, indices: Array, taken: Array) -> None:
    for row in range(len(indices)):
        taken[row] = table[indices[row]]


def take_texts(texts: TextBuffers, rows: Array) -> TextBuffers:
    """Returns the strings in these rows, which are uint32."""
    starts = np.empty(len(rows), np.int64)
    offsets = np.empty(len(rows) + 1, np.int64)
    size = _measure_rows(texts.offsets, rows, starts, offsets)
    data = np.empty(size + WORD_BYTES, np.uint8)
    _copy_rows(texts.data, starts, offsets, data)
    return TextBuffers(offsets, data[:size])


@kernel((reads("int64"), reads("uint32"), writes("int64"), writes("int64")))
def _measure_rows(offsets: Array, rows: Array, starts: Array, new_offsets: Array) -> int:
    size = new_offsets[0] = 0
    for position in range(len(rows)):
        row = uint64(rows[position])
        starts[position] = offsets[row]
        size += offsets[row + uint64(1)] - offsets[row]
        new_offsets[position + 1] = size
    return size


@helper
def copy_text(data: Array, start: Any, stop: Any, target: Array, position: Any) -> None:
    """Copies a string in whole words, so the target needs room for up to eight more bytes."""
    store_word(target, position, word_at(data, start, stop))
    for offset in range(WORD_BYTES, stop - start, WORD_BYTES):
        store_word(target, position + offset, word_at(data, start + offset, stop))


@kernel((reads("uint8"), reads("int64"), reads("int64"), writes("uint8")))
def _copy_rows(data: Array, starts: Array, offsets: Array, target: Array) -> None:
    for row in range(len(starts)):
        prefetch(data, starts[min(row + PREFETCH_TEXTS, len(starts) - 1)])
        stop = starts[row] + offsets[row + 1] - offsets[row]
        copy_text(data, starts[row], stop, target, offsets[row])


def leading_words(texts: TextBuffers) -> Array:
    """Returns each string's first eight bytes as a number that sorts as those bytes do."""
    words = np.empty(len(texts.offsets) - 1, np.uint64)
    _load_words(*texts, words)
    return words.byteswap(inplace=True)


@kernel((reads("int64"), reads("uint8"), writes("uint64")))
def _load_words(offsets: Array, data: Array, words: Array) -> None:
    for row in range(len(words)):
        words[row] = word_at(data, offsets[row], offsets[row + 1])


def sort_texts(keys: Array, texts: TextBuffers) -> tuple[Array, Array]:
    """Returns one index for each distinct string in sorted order, and each string's rank."""
    order = np.empty(len(keys), np.uint32)
    ranks = np.empty(len(keys), np.uint32)
    distinct_count = _rank_all(sorted_entries(keys), texts.offsets, texts.data, order, ranks)
    return order[:distinct_count], ranks


@kernel((writes("uint64"), reads("int64"), reads("uint8"), writes("uint32"), writes("uint32")))
def _rank_all(entries: Array, offsets: Array, data: Array, order: Array, ranks: Array) -> int:
    count = first = 0
    while first < len(entries):
        # These entries share a key. Nearly always their strings are all equal.
        key = entries[first] >> INDEX_BITS
        end = first + 1
        has_collision = False
        while end < len(entries) and entries[end] >> INDEX_BITS == key:
            has_collision |= _compare_entries(offsets, data, entries[first], entries[end]) != 0
            end += 1
        if has_collision:
            _insertion_sort(offsets, data, entries[first:end])
        for position in range(first, end):
            entry = entries[uint64(position)]
            is_new = position == first
            if has_collision and not is_new:
                is_new = _compare_entries(offsets, data, entries[position - 1], entry) != 0
            if is_new:
                order[uint64(count)] = entry & INDEX_MASK
                count += 1
            ranks[entry & INDEX_MASK] = count - 1
        first = end
    return count


def sum_by_rank(ranks: Array, values: Array, rank_count: int) -> Array:
    """Returns the sum of the int64 values that have each rank."""
    sums = np.zeros(rank_count, np.int64)
    _add_all(ranks, values, sums)
    return sums


@kernel((reads("uint32"), reads("int64"), writes("int64")))
def _add_all(ranks: Array, values: Array, sums: Array) -> None:
    for row in range(len(ranks)):
        sums[ranks[row]] += values[row]


def find_texts(
    sorted_keys: Array, sorted_texts: TextBuffers, keys: Array, texts: TextBuffers
) -> Array:
    """Returns the index of each of `texts` among the sorted strings, or -1 where it is absent."""
    positions = np.empty(len(keys), np.int64)
    _find_all(sorted_keys, *sorted_texts, keys, *texts, positions)
    return positions


@helper
def _first_not_below(sorted_keys: Array, key: Any, low: int) -> int:
    """Searches from `low` on in doubling steps, since the keys to find usually ascend too."""
    step = 1
    while low + step <= len(sorted_keys) and sorted_keys[low + step - 1] < key:
        low += step
        step *= 2
    high = min(low + step - 1, len(sorted_keys))
    while low < high:
        middle = (low + high) >> 1
        if sorted_keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low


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
    first = 0
    for row in range(len(keys)):
        if row and keys[row] < keys[row - 1]:
            first = 0
        position = first = _first_not_below(sorted_keys, keys[row], first)
        positions[row] = NOT_FOUND
        while position < len(sorted_keys) and sorted_keys[position] == keys[row]:
            start, stop = sorted_offsets[position], sorted_offsets[position + 1]
            if compare(sorted_data, start, stop, data, offsets[row], offsets[row + 1]) == 0:
                positions[row] = position
                break
            position += 1
