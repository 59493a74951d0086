"""Counts the values of a column, merges sorted runs, and looks keys up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import uint64

from clickmill.arrays import KEY_SPACE, Array, Codes, Counts
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.intrinsics import prefetch
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

# An entry holds a 33-bit key above a 31-bit place, so sorting entries sorts by key and
# remembers where each came from. The 33rd bit makes "missing" a key of its own, and the greatest.
PLACE_BITS = 31
PLACE_MASK = uint64((1 << PLACE_BITS) - 1)
MISSING_KEY = uint64(KEY_SPACE)
VACANT = ~uint64(0)
# A tally holds clicks above rows, so that one addition counts both.
CLICK_SHIFT = 32
ROWS_MASK = uint64((1 << CLICK_SHIFT) - 1)

GOLDEN_RATIO = uint64(0x9E3779B97F4A7C15)
FIRST_TABLE_BITS = 13
CACHED_TABLE_BITS = 15
ROWS_PER_SIZE_CHECK = 1024
PREFETCH_ROWS = 24
SURE_HALVINGS = 4


def code_column(keys: Array, missing: Array, labels: Array) -> tuple[Counts, Codes]:
    entries, tallies, places = _number(keys, missing, labels)
    entries.sort()
    size = len(entries)
    counts = Counts(*(np.empty(size, np.uint32) for _ in range(3)))
    ranks = scratch("ranks", size, np.uint32)
    _read_entries(entries, tallies, counts.keys, counts.rows, counts.clicks, ranks)
    has_missing = bool(entries[-1] >> uint64(PLACE_BITS) == MISSING_KEY)
    codes = bit_packing.pack(places, ranks, Codes.width_for(size))
    return counts[: size - has_missing], codes


def distinct(words: Array) -> tuple[Array, Array]:
    """The distinct 32-bit words in order of appearance, and each word's place among them."""
    zeros = np.zeros(len(words), np.uint8)
    entries, _, places = _number(words, zeros.view(np.bool_), zeros)
    return (entries >> uint64(PLACE_BITS)).astype(np.uint32), places.copy()


def _number(keys: Array, missing: Array, labels: Array) -> tuple[Array, Array, Array]:
    rows = len(keys)
    most_bits = max(FIRST_TABLE_BITS, (rows + rows // 2).bit_length())
    table = scratch("hash table", 1 << most_bits, np.uint64)
    entries, tallies = scratch("entries", rows, np.uint64), scratch("tallies", rows, np.uint64)
    places = scratch("places", rows, np.uint32)
    size = _number_keys(keys, missing, labels, table, most_bits, entries, tallies, places)
    return entries[:size], tallies[:size], places


@helper
def _home(key: Any, table_bits: int) -> Any:
    return (key * GOLDEN_RATIO) >> (64 - table_bits)


@helper
def _rebuild(table: Array, table_bits: int, entries: Array) -> None:
    table[: 1 << table_bits] = VACANT
    last = uint64((1 << table_bits) - 1)
    for entry in entries:
        slot = _home(entry >> PLACE_BITS, table_bits)
        while table[slot] != VACANT:
            slot = (slot + uint64(1)) & last
        table[slot] = entry


_COLUMN = reads("uint32"), reads("boolean"), reads("uint8")


@kernel((*_COLUMN, writes("uint64"), INT, writes("uint64"), writes("uint64"), writes("uint32")))
def _number_keys(
    keys: Array,
    missing: Array,
    labels: Array,
    table: Array,
    most_bits: int,
    entries: Array,
    tallies: Array,
    places: Array,
) -> int:
    """Number the keys in order of appearance, through a hash table with linear probing."""
    size, table_bits = 0, FIRST_TABLE_BITS
    _rebuild(table, table_bits, entries[:0])
    for first in range(0, len(keys), ROWS_PER_SIZE_CHECK):
        # A table that is mostly vacant makes the first probe a hit, which the CPU then predicts.
        vacancy_bits = 4 if table_bits <= CACHED_TABLE_BITS else 2
        if size > 1 << (table_bits - vacancy_bits) and table_bits < most_bits:
            table_bits = min(table_bits + 2, most_bits)
            _rebuild(table, table_bits, entries[:size])
        last = uint64((1 << table_bits) - 1)
        stop = min(first + ROWS_PER_SIZE_CHECK, len(keys))
        prefetching = table_bits > CACHED_TABLE_BITS and stop + PREFETCH_ROWS <= len(keys)
        for row in range(uint64(first), uint64(stop)):
            if prefetching:
                prefetch(table, _home(uint64(keys[row + uint64(PREFETCH_ROWS)]), table_bits))
            # A mask, because a branch on missing cells cannot be predicted.
            absent = uint64(missing[row])
            key = (uint64(keys[row]) & (absent - uint64(1))) | (absent << 32)
            slot = _home(key, table_bits)
            entry = table[slot]
            while entry >> PLACE_BITS != key:
                if entry == VACANT:
                    entry = table[slot] = entries[size] = (key << PLACE_BITS) | uint64(size)
                    tallies[size] = 0
                    size += 1
                    break
                slot = (slot + uint64(1)) & last
                entry = table[slot]
            places[row] = entry & PLACE_MASK
            tallies[entry & PLACE_MASK] += uint64(1) + (uint64(labels[row]) << CLICK_SHIFT)
    return size


@kernel((reads("uint64"), reads("uint64"), *[writes("uint32")] * 4))
def _read_entries(
    entries: Array, tallies: Array, keys: Array, rows: Array, clicks: Array, ranks: Array
) -> None:
    for rank in range(len(entries)):
        place = entries[rank] & PLACE_MASK
        keys[rank] = entries[rank] >> PLACE_BITS
        rows[rank] = tallies[place] & ROWS_MASK
        clicks[rank] = tallies[place] >> CLICK_SHIFT
        ranks[place] = rank


def merge_counts(runs: Sequence[Counts]) -> Counts:
    size = sum(map(len, runs))
    keys = np.concatenate([run.keys for run in runs], out=scratch("run keys", size, np.uint32))
    rows = np.concatenate([run.rows for run in runs], out=scratch("run rows", size, np.int64))
    clicks = np.concatenate([run.clicks for run in runs], out=scratch("run clicks", size, np.int64))
    entries = scratch("entries", size, np.uint64)
    _make_entries(keys, entries)
    entries.sort()
    merged = Counts(np.empty(size, np.uint32), np.empty(size, np.int64), np.empty(size, np.int64))
    return merged[: _add_equal_keys(entries, rows, clicks, merged.keys, merged.rows, merged.clicks)]


@kernel((reads("uint32"), writes("uint64")))
def _make_entries(keys: Array, entries: Array) -> None:
    for place in range(len(keys)):
        entries[place] = (uint64(keys[place]) << PLACE_BITS) | uint64(place)


@kernel((reads("uint64"), *[reads("int64")] * 2, writes("uint32"), *[writes("int64")] * 2))
def _add_equal_keys(
    entries: Array, rows: Array, clicks: Array, keys: Array, row_sums: Array, click_sums: Array
) -> int:
    size, previous, row_sum, click_sum = 0, VACANT, 0, 0
    for entry in entries:
        key, place = entry >> PLACE_BITS, entry & PLACE_MASK
        # Arithmetic in place of a branch: whether a key repeats cannot be predicted.
        new = int(key != previous)
        size += new
        row_sum = (row_sum & (new - 1)) + rows[place]
        click_sum = (click_sum & (new - 1)) + clicks[place]
        last = uint64(size - 1)
        keys[last], row_sums[last], click_sums[last] = key, row_sum, click_sum
        previous = key
    return size


def look_up(keys: Array, table: tuple[Array, Array, Array], default: int) -> Array:
    (known, ids, directory), found = table, np.full(len(keys), default, np.int32)
    if len(known):
        find_ids(keys, known, ids, directory, prefix_shift(directory), found)
    return found


def prefix_shift(directory: Array) -> int:
    return 32 - (len(directory) - 1).bit_length() + 1


@helper
def _halved(known: Array, key: Any, low: Any, size: Any) -> tuple[Any, Any]:
    half = size >> uint64(1)
    return low + half * uint64(known[low + half] <= key), size - half


@kernel((reads("uint32"), reads("uint32"), reads("int32"), reads("uint32"), INT, writes("int32")))
def find_ids(
    keys: Array, known: Array, ids: Array, directory: Array, shift: int, found: Array
) -> None:
    last = uint64(len(known) - 1)
    for row in range(len(keys)):
        # Two loads that depend on each other miss the cache, so each is started well ahead.
        if row + 2 * PREFETCH_ROWS < len(keys):
            prefetch(directory, uint64(keys[row + 2 * PREFETCH_ROWS]) >> shift)
            ahead = directory[uint64(keys[row + PREFETCH_ROWS]) >> shift]
            prefetch(known, ahead)
            prefetch(ids, ahead)
        key = keys[row]
        bucket = uint64(key) >> shift
        low = uint64(directory[bucket])
        size = uint64(directory[bucket + uint64(1)]) - low
        low = min(low, last)
        # Neither a bucket's size nor a hit can be predicted, so most keys meet no branch on them.
        for _ in range(SURE_HALVINGS):
            low, size = _halved(known, key, low, size)
        while size > uint64(1):
            low, size = _halved(known, key, low, size)
        found[row] += (ids[low] - found[row]) * (known[low] == key)
