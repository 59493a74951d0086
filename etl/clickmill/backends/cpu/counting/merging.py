"""This module sorts keys together with their indices, and merges counts by doing so."""

from collections.abc import Sequence

import numpy as np
from numpy import uint64

from clickmill.arrays import KEY_SPACE, Array, Counts, SeenCounts
from clickmill.backends.cpu.jit import helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

# An entry holds a key above an index, so sorting entries sorts them by key and keeps track of where
# each came from.
INDEX_BITS = 32
INDEX_MASK = uint64((1 << INDEX_BITS) - 1)
NO_KEY = uint64(KEY_SPACE)
"""This differs from every key."""

# The radix sort takes a key as three digits of this many bits.
DIGITS = 3
DIGIT_BITS = 11
DIGIT_VALUES = 1 << DIGIT_BITS


def sorted_entries(keys: Array) -> Array:
    """Returns an entry for each uint32 key in ascending order, valid until the next call."""
    entries = scratch("entries", len(keys), np.uint64)
    _radix_sort(
        keys,
        entries,
        scratch("half-sorted entries", len(keys), np.uint64),
        scratch("digit positions", DIGITS * DIGIT_VALUES, np.uint32).reshape(DIGITS, -1),
    )
    return entries


@helper
def _distribute(source: Array, digit: int, positions: Array, target: Array) -> None:
    """Moves each entry to the next position for its value of this digit."""
    for entry in source:
        value = (entry >> (INDEX_BITS + digit * DIGIT_BITS)) & uint64(DIGIT_VALUES - 1)
        target[positions[digit, value]] = entry
        positions[digit, value] += 1


@kernel((reads("uint32"), writes("uint64"), writes("uint64"), writes("uint32", 2)))
def _radix_sort(keys: Array, entries: Array, spare: Array, positions: Array) -> None:
    """Sorts by each digit of the keys, lowest first. Each pass keeps the order of the one before.

    That takes less than half as long as NumPy's sort does with AVX2.
    """
    for digit in range(DIGITS):
        for value in range(DIGIT_VALUES):
            positions[digit, value] = 0
    for index in range(len(keys)):
        key = uint64(keys[index])
        spare[index] = key << INDEX_BITS | uint64(index)
        for digit in range(DIGITS):
            positions[digit, (key >> (digit * DIGIT_BITS)) & uint64(DIGIT_VALUES - 1)] += 1
    for digit in range(DIGITS):
        position = 0
        for value in range(DIGIT_VALUES):
            count = positions[digit, value]
            positions[digit, value] = position
            position += count
    _distribute(spare, 0, positions, entries)
    _distribute(entries, 1, positions, spare)
    _distribute(spare, 2, positions, entries)


def merge_counts(runs: Sequence[Counts]) -> Counts:
    """Merges several counts into one that is sorted by key, summing the counts of equal keys."""
    size = sum(map(len, runs))
    keys = np.concatenate([run.keys for run in runs], out=scratch("run keys", size, np.uint32))
    rows = np.concatenate([run.rows for run in runs], out=scratch("run rows", size, np.int64))
    clicks = np.concatenate([run.clicks for run in runs], out=scratch("run clicks", size, np.int64))
    entries = sorted_entries(keys)
    merged = Counts(np.empty(size, np.uint32), np.empty(size, np.int64), np.empty(size, np.int64))
    key_count = _add_equal_keys(entries, rows, clicks, merged.keys, merged.rows, merged.clicks)
    merged = merged[:key_count]
    seen_runs = [run for run in runs if isinstance(run, SeenCounts)]
    if not seen_runs:
        return merged
    assert len(seen_runs) == len(runs)
    first_rows = np.full(key_count, np.iinfo(np.int64).max)
    _keep_earliest(entries, np.concatenate([run.first_rows for run in seen_runs]), first_rows)
    return SeenCounts(merged.keys, merged.rows, merged.clicks, first_rows)


@kernel((reads("uint64"), reads("int64"), writes("int64")))
def _keep_earliest(entries: Array, first_rows: Array, earliest: Array) -> None:
    """Lowers each element of `earliest` to the first rows of its key in the sorted entries."""
    rank = -1
    previous_key = NO_KEY
    for entry in entries:
        rank += int(entry >> INDEX_BITS != previous_key)
        earliest[uint64(rank)] = min(earliest[uint64(rank)], first_rows[entry & INDEX_MASK])
        previous_key = entry >> INDEX_BITS


@kernel((reads("uint64"), *[reads("int64")] * 2, writes("uint32"), *[writes("int64")] * 2))
def _add_equal_keys(
    entries: Array, rows: Array, clicks: Array, keys: Array, row_sums: Array, click_sums: Array
) -> int:
    """Sums the rows and clicks of each key in sorted entries, and returns the number of keys."""
    key_count = 0
    previous_key = NO_KEY
    row_sum = click_sum = 0
    for entry in entries:
        key = entry >> INDEX_BITS
        index = entry & INDEX_MASK
        # Whether a key repeats cannot be predicted, so there is no branch. `is_new - 1` is 0 for a
        # new key, which resets the running sums, and all ones for a repeat, which keeps them.
        is_new = int(key != previous_key)
        key_count += is_new
        row_sum = (row_sum & (is_new - 1)) + rows[index]
        click_sum = (click_sum & (is_new - 1)) + clicks[index]
        last = uint64(key_count - 1)
        keys[last] = key
        row_sums[last] = row_sum
        click_sums[last] = click_sum
        previous_key = key
    return key_count
