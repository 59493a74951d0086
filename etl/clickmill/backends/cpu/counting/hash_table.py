"""This module counts a column's keys, merges sorted counts, and looks keys up in a vocabulary.

Counting uses a hash table with open addressing: the entries lie in one flat array, and a key whose
slot is taken tries the next slot (linear probing). A probe therefore reads one word, and the next
probe is usually in the same cache line.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import uint64

from clickmill.arrays import KEY_SPACE, Array, Codes, Counts
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.intrinsics import prefetch
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

# An entry holds a 33-bit key above a 31-bit index, so sorting entries sorts them by key and keeps
# track of where each came from. The 33rd bit makes "missing" a key of its own, which sorts last.
KEY_BITS = 32
INDEX_BITS = 31
INDEX_MASK = uint64((1 << INDEX_BITS) - 1)
MISSING_KEY = uint64(KEY_SPACE)
EMPTY = ~uint64(0)
"""This marks a free slot. No real entry equals it, since its key would be above MISSING_KEY."""

# A tally holds a key's clicks above its rows, so that one addition counts both.
CLICK_SHIFT = 32
ROWS_MASK = uint64((1 << CLICK_SHIFT) - 1)

GOLDEN_RATIO = uint64(0x9E3779B97F4A7C15)
"""This is 2^64 divided by the golden ratio, the multiplier of Fibonacci hashing."""

# A table of n bits has 2^n slots.
INITIAL_TABLE_BITS = 13
CACHED_TABLE_BITS = 15
"""A table up to this size fits in the CPU's cache, and needs no prefetching."""
GROWTH_BITS = 2
"""The table grows fourfold at a time."""
# A table grows when 1/16 of its slots are used if it fits in the cache, and at 1/4 otherwise.
CACHED_LOAD_BITS = 4
UNCACHED_LOAD_BITS = 2
ROWS_PER_SIZE_CHECK = 1024

PREFETCH_ROWS = 24
"""The kernels start loading a row's slot or bucket this many rows before they need it."""
UNCONDITIONAL_HALVINGS = 4
"""Every binary search takes this many steps, which is enough for a bucket of 16 keys."""


def count_column(keys: Array, missing: Array, labels: Array) -> tuple[Counts, Codes]:
    """Returns a column's counts, sorted by key, and each row's index in them as packed codes.

    Missing cells are left out of the counts, and get the code after the last key's.
    """
    entries, tallies, indices = _factorize_column(keys, missing, labels)
    entries.sort()
    code_count = len(entries)
    counts = Counts(*(np.empty(code_count, np.uint32) for _ in range(3)))
    ranks = scratch("ranks", code_count, np.uint32)
    _read_entries(entries, tallies, counts.keys, counts.rows, counts.clicks, ranks)
    codes = bit_packing.pack(indices, ranks, Codes.width_for(code_count))
    if entries[-1] >> uint64(INDEX_BITS) == MISSING_KEY:
        return counts[:-1], codes
    return counts, codes


def factorize(values: Array) -> tuple[Array, Array]:
    """Returns the distinct uint32 values in order of appearance, and each value's index in them."""
    zeros = np.zeros(len(values), np.uint8)
    entries, _, indices = _factorize_column(values, zeros.view(np.bool_), zeros)
    return (entries >> uint64(INDEX_BITS)).astype(np.uint32), indices.copy()


def _factorize_column(keys: Array, missing: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Returns each distinct key's entry and tally, and each row's index into those two.

    All three are scratch arrays.
    """
    row_count = len(keys)
    # The largest table has room to spare even if every row has a different key.
    max_table_bits = max(INITIAL_TABLE_BITS, (row_count + row_count // 2).bit_length())
    table = scratch("hash table", 1 << max_table_bits, np.uint64)
    entries = scratch("entries", row_count, np.uint64)
    tallies = scratch("tallies", row_count, np.uint64)
    indices = scratch("indices", row_count, np.uint32)
    key_count = _count_keys(keys, missing, labels, table, max_table_bits, entries, tallies, indices)
    return entries[:key_count], tallies[:key_count], indices


@helper
def _home_slot(key: Any, table_bits: int) -> Any:
    """Returns the first slot to probe. The product's top bits depend on every bit of the key."""
    return (key * GOLDEN_RATIO) >> (64 - table_bits)


@helper
def _rebuild(table: Array, table_bits: int, entries: Array) -> None:
    """Clears the first 2^table_bits slots of the table, and inserts the entries into them."""
    table[: 1 << table_bits] = EMPTY
    slot_mask = uint64((1 << table_bits) - 1)
    for entry in entries:
        slot = _home_slot(entry >> INDEX_BITS, table_bits)
        while table[slot] != EMPTY:
            slot = (slot + uint64(1)) & slot_mask
        table[slot] = entry


_COLUMN_TYPES = reads("uint32"), reads("boolean"), reads("uint8")


@kernel(
    (*_COLUMN_TYPES, writes("uint64"), INT, writes("uint64"), writes("uint64"), writes("uint32"))
)
def _count_keys(
    keys: Array,
    missing: Array,
    labels: Array,
    table: Array,
    max_table_bits: int,
    entries: Array,
    tallies: Array,
    indices: Array,
) -> int:
    """Numbers the keys in order of appearance, tallies them, and returns how many are distinct.

    The table starts small and grows, so that a column with few distinct keys stays in the cache.
    """
    key_count = 0
    table_bits = INITIAL_TABLE_BITS
    _rebuild(table, table_bits, entries[:0])
    for start in range(0, len(keys), ROWS_PER_SIZE_CHECK):
        # In a mostly empty table the first probe nearly always hits, which the CPU predicts.
        load_bits = CACHED_LOAD_BITS if table_bits <= CACHED_TABLE_BITS else UNCACHED_LOAD_BITS
        if key_count > 1 << (table_bits - load_bits) and table_bits < max_table_bits:
            table_bits = min(table_bits + GROWTH_BITS, max_table_bits)
            _rebuild(table, table_bits, entries[:key_count])
        slot_mask = uint64((1 << table_bits) - 1)
        stop = min(start + ROWS_PER_SIZE_CHECK, len(keys))
        prefetching = table_bits > CACHED_TABLE_BITS and stop + PREFETCH_ROWS <= len(keys)
        for row in range(uint64(start), uint64(stop)):
            if prefetching:
                prefetch(table, _home_slot(uint64(keys[row + uint64(PREFETCH_ROWS)]), table_bits))
            # A branch on missing cells cannot be predicted. `is_missing - 1` is all ones for a
            # present cell and 0 for a missing one, whose key thus becomes MISSING_KEY.
            is_missing = uint64(missing[row])
            key = (uint64(keys[row]) & (is_missing - uint64(1))) | (is_missing << KEY_BITS)
            slot = _home_slot(key, table_bits)
            entry = table[slot]
            while entry >> INDEX_BITS != key:
                if entry == EMPTY:
                    entry = (key << INDEX_BITS) | uint64(key_count)
                    table[slot] = entries[key_count] = entry
                    tallies[key_count] = 0
                    key_count += 1
                    break
                slot = (slot + uint64(1)) & slot_mask
                entry = table[slot]
            indices[row] = entry & INDEX_MASK
            tallies[entry & INDEX_MASK] += uint64(1) + (uint64(labels[row]) << CLICK_SHIFT)
    return key_count


@kernel((reads("uint64"), reads("uint64"), *[writes("uint32")] * 4))
def _read_entries(
    entries: Array, tallies: Array, keys: Array, rows: Array, clicks: Array, ranks: Array
) -> None:
    """Splits sorted entries into keys, rows and clicks, and records the rank of each index."""
    for rank in range(len(entries)):
        index = entries[rank] & INDEX_MASK
        keys[rank] = entries[rank] >> INDEX_BITS
        rows[rank] = tallies[index] & ROWS_MASK
        clicks[rank] = tallies[index] >> CLICK_SHIFT
        ranks[index] = rank


def merge_counts(runs: Sequence[Counts]) -> Counts:
    """Merges several counts into one that is sorted by key, summing the counts of equal keys."""
    size = sum(map(len, runs))
    keys = np.concatenate([run.keys for run in runs], out=scratch("run keys", size, np.uint32))
    rows = np.concatenate([run.rows for run in runs], out=scratch("run rows", size, np.int64))
    clicks = np.concatenate([run.clicks for run in runs], out=scratch("run clicks", size, np.int64))
    entries = scratch("entries", size, np.uint64)
    _make_entries(keys, entries)
    entries.sort()
    merged = Counts(np.empty(size, np.uint32), np.empty(size, np.int64), np.empty(size, np.int64))
    key_count = _add_equal_keys(entries, rows, clicks, merged.keys, merged.rows, merged.clicks)
    return merged[:key_count]


@kernel((reads("uint32"), writes("uint64")))
def _make_entries(keys: Array, entries: Array) -> None:
    for index in range(len(keys)):
        entries[index] = (uint64(keys[index]) << INDEX_BITS) | uint64(index)


@kernel((reads("uint64"), *[reads("int64")] * 2, writes("uint32"), *[writes("int64")] * 2))
def _add_equal_keys(
    entries: Array, rows: Array, clicks: Array, keys: Array, row_sums: Array, click_sums: Array
) -> int:
    """Sums the rows and clicks of each key in sorted entries, and returns the number of keys."""
    key_count = 0
    previous_key = EMPTY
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


def look_up(keys: Array, table: tuple[Array, Array, Array], default: int) -> Array:
    """Returns the id of each key, or `default` for a key that the table does not have.

    The table holds the known keys in ascending order, their ids, and a prefix directory.
    """
    known_keys, ids, directory = table
    output = np.full(len(keys), default, np.int32)
    if len(known_keys):
        find_ids(keys, known_keys, ids, directory, prefix_shift(directory), output)
    return output


def prefix_shift(directory: Array) -> int:
    """Returns how far to shift a key to the right to get its bucket in a prefix directory.

    The directory for prefixes of n bits has 2^n + 1 elements: the index of the first known key of
    each bucket, and then the number of keys.
    """
    prefix_bits = (len(directory) - 1).bit_length() - 1
    return KEY_BITS - prefix_bits


@helper
def _bisect_step(known_keys: Array, key: Any, low: Any, size: Any) -> tuple[Any, Any]:
    """Takes one branch-free step of a binary search, and returns the new start and size."""
    half = size >> uint64(1)
    return low + half * uint64(known_keys[low + half] <= key), size - half


@kernel((reads("uint32"), reads("uint32"), reads("int32"), reads("uint32"), INT, writes("int32")))
def find_ids(
    keys: Array, known_keys: Array, ids: Array, directory: Array, shift: int, output: Array
) -> None:
    """Writes the id of each known key to `output`, and leaves the other elements unchanged.

    The directory narrows the binary search to the keys that share a prefix. `known_keys` must not
    be empty.
    """
    last = uint64(len(known_keys) - 1)
    for row in range(len(keys)):
        # The directory and the bucket both miss the cache, and the second load depends on the
        # first. So the directory is prefetched twice as far ahead as the bucket.
        if row + 2 * PREFETCH_ROWS < len(keys):
            prefetch(directory, uint64(keys[row + 2 * PREFETCH_ROWS]) >> shift)
            upcoming_start = directory[uint64(keys[row + PREFETCH_ROWS]) >> shift]
            prefetch(known_keys, upcoming_start)
            prefetch(ids, upcoming_start)
        key = keys[row]
        bucket = uint64(key) >> shift
        low = uint64(directory[bucket])
        size = uint64(directory[bucket + uint64(1)]) - low
        low = min(low, last)
        # A bucket's size cannot be predicted, so the first steps do not test it. Once the range
        # is down to one key or none, further steps leave it unchanged.
        for _ in range(UNCONDITIONAL_HALVINGS):
            low, size = _bisect_step(known_keys, key, low, size)
        while size > uint64(1):
            low, size = _bisect_step(known_keys, key, low, size)
        # A hit cannot be predicted either. This stores the id on a hit, and adds 0 on a miss.
        output[row] += (ids[low] - output[row]) * (known_keys[low] == key)
