"""This module finds a column's distinct keys, and each row's index among them.

It uses a hash table with open addressing: the entries lie in one flat array, and a key whose slot
is taken tries the next slot (linear probing). The table is kept mostly empty, so a known key is
nearly always in the first slot that it tries. That probe is made for a batch of rows at a time,
without branches, which lets the CPU wait for many cache misses at once. Only the other rows take
the loop that probes further and inserts.
"""

from typing import Any

import numpy as np
from numpy import uint32, uint64

from clickmill.arrays import Array, IndexedColumn
from clickmill.backends.cpu.intrinsics import MASK_BYTES, match_mask, prefetch, trailing_zeros
from clickmill.backends.cpu.jit import helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

# An entry holds a key above its index. Keys get indices from 1 on, so an entry of 0 is a free slot.
KEY_BITS = 32
GOLDEN_RATIO = uint32(0x9E3779B1)
"""This is a prime near 2^32 divided by the golden ratio, the multiplier of Fibonacci hashing."""

BATCH_ROWS = 1024
# A table of n bits has 2^n slots.
INITIAL_TABLE_BITS = 12
CACHED_TABLE_BITS = 15
"""A table up to this size fits in the CPU's cache."""
GROWTH_BITS = 2
"""The table grows fourfold at a time."""
# A table grows when 1/16 of its slots are used if it fits in the cache, and at 1/4 otherwise.
CACHED_LOAD_BITS = 4
UNCACHED_LOAD_BITS = 2
PREFETCH_KEYS = 16
"""When the table grows, a key's new slot starts loading this many keys before it is needed."""


def index_column(keys: Array, missing: Array) -> IndexedColumn:
    """Returns a column's distinct keys in order of appearance, and each row's index among them.

    The result is valid until this thread next calls this function.
    """
    row_count = len(keys)
    # The largest table has room to spare even if every row has a different key.
    max_table_bits = (row_count + row_count // 2).bit_length()
    max_table_bits = min(max(INITIAL_TABLE_BITS, max_table_bits), KEY_BITS)
    distinct_keys = scratch("distinct keys", row_count + 1, np.uint32)
    indices = scratch("indices", row_count, np.uint32)
    key_count = _index_keys(
        keys,
        missing.view(np.uint8),
        distinct_keys,
        indices,
        scratch("hash table", 1 << max_table_bits, np.uint64),
        scratch("batch slots", BATCH_ROWS, np.uint32),
        scratch("batch entries", BATCH_ROWS, np.uint64),
        scratch("batch misses", BATCH_ROWS, np.uint8),
    )
    return IndexedColumn(distinct_keys[:key_count], indices)


def factorize(values: Array) -> tuple[Array, Array]:
    """Returns the distinct uint32 values in order of appearance, and each value's index in them."""
    column = index_column(values, np.zeros(len(values), np.bool_))
    return column.keys[1:].copy(), column.indices - uint32(1)


@kernel((reads("uint32"), reads("uint32"), writes("uint32")))
def gather(table: Array, indices: Array, output: Array) -> int:
    """Writes `table[indices]` to `output`, which may be `indices`, and returns the values' sum."""
    total = 0
    for row in range(len(indices)):
        value = table[indices[row]]
        output[row] = value
        total += value
    return total


@helper
def _home_slot(key: Any, table_bits: int) -> Any:
    """Returns the first slot to probe. The product's top bits depend on every bit of the key."""
    return uint32(uint32(key * GOLDEN_RATIO) >> uint32(KEY_BITS - table_bits))


@helper
def _find_slot(table: Array, table_bits: int, key: Any) -> Any:
    """Returns the slot that holds the key, or else the free slot in which it belongs."""
    slot = uint64(_home_slot(key, table_bits))
    while table[slot] != 0 and table[slot] >> KEY_BITS != key:
        slot = (slot + uint64(1)) & uint64((1 << table_bits) - 1)
    return slot


# These are the types of the arguments of `_index_keys`, in order.
_COLUMN_TYPES = reads("uint32"), reads("uint8"), writes("uint32"), writes("uint32")
_WORKING_TYPES = writes("uint64"), writes("uint32"), writes("uint64"), writes("uint8")


@kernel((*_COLUMN_TYPES, *_WORKING_TYPES))
def _index_keys(
    keys: Array,
    missing: Array,
    distinct_keys: Array,
    indices: Array,
    table: Array,
    slots: Array,
    entries: Array,
    is_miss: Array,
) -> int:
    """Does the work of `index_column`, and returns the length of the `IndexedColumn`'s keys.

    The table starts small and grows, so that a column with few distinct keys stays in the cache.
    """
    key_count = 1
    table_bits = INITIAL_TABLE_BITS - GROWTH_BITS
    for start in range(0, len(keys), BATCH_ROWS):
        load_bits = CACHED_LOAD_BITS if table_bits <= CACHED_TABLE_BITS else UNCACHED_LOAD_BITS
        should_grow = key_count > 1 << (table_bits - load_bits) and 1 << table_bits < len(table)
        if start == 0 or should_grow:
            table_bits = min(table_bits + GROWTH_BITS, trailing_zeros(uint64(len(table))))
            for slot in range(1 << table_bits):
                table[slot] = 0
            for index in range(1, key_count):
                upcoming_key = distinct_keys[min(index + PREFETCH_KEYS, key_count - 1)]
                prefetch(table, _home_slot(upcoming_key, table_bits))
                key = distinct_keys[index]
                table[_find_slot(table, table_bits, key)] = uint64(key) << KEY_BITS | uint64(index)

        # These are three loops so that the first and the last become vector code.
        batch_keys = keys[start : start + BATCH_ROWS]
        batch_missing = missing[start:]
        batch_indices = indices[start:]
        for row in range(len(batch_keys)):
            slots[row] = _home_slot(batch_keys[row], table_bits)
        for row in range(len(batch_keys)):
            entries[row] = table[slots[row]]
        for row in range(len(batch_keys)):
            found_index = uint32(entries[row])
            is_other_key = uint32(entries[row] >> KEY_BITS) != batch_keys[row]
            is_miss[row] = (is_other_key | (found_index == 0)) & (batch_missing[row] == 0)
            # The mask is all ones for a present cell, and 0 for a missing one.
            batch_indices[row] = found_index & uint32(uint32(batch_missing[row]) - uint32(1))
        for row in range(len(batch_keys), BATCH_ROWS):
            is_miss[row] = 0

        for first_row in range(0, len(batch_keys), MASK_BYTES):
            misses = match_mask(is_miss, first_row, 1)
            while misses:
                missed_row = uint64(first_row + trailing_zeros(misses))
                misses &= misses - uint64(1)  # This clears the lowest set bit.
                key = batch_keys[missed_row]
                key_slot = _find_slot(table, table_bits, key)
                if table[key_slot] == 0:
                    table[key_slot] = uint64(key) << KEY_BITS | uint64(key_count)
                    distinct_keys[uint64(key_count)] = key
                    key_count += 1
                batch_indices[missed_row] = uint32(table[key_slot])
    return key_count
