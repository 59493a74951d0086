"""This module finds rows that are equal bit for bit, with a hash table of row indices.

The table uses linear probing. Its size is a power of two, and an empty slot holds NO_ROW.
"""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.jit import helper, kernel, reads, writes
from clickmill.backends.tiles import NO_ROW

SLOTS_PER_ROW = 2
"""The table is at most half full, which keeps the probes short."""
HASH_MULTIPLIER = uint64(0x9E3779B97F4A7C15)
"""This is 2^64 divided by the golden ratio. Multiplying by it mixes a word into the high bits."""
HALF_WORD_BITS = uint64(32)


def index_rows(rows: Array) -> tuple[Array, Array]:
    """Returns a hash table of the float32 rows, and for each row the first one that equals it."""
    slots = np.full(1 << (SLOTS_PER_ROW * len(rows)).bit_length(), NO_ROW, np.int32)
    matches = np.empty(len(rows), np.int32)
    _probe(slots, rows.view(np.uint32), rows.view(np.uint32), slots, matches)
    return slots, matches


def match_rows(slots: Array, rows: Array, points: Array) -> Array:
    """Returns the index of the row that equals each point, or NO_ROW."""
    matches = np.empty(len(points), np.int32)
    _probe(slots, rows.view(np.uint32), points.view(np.uint32), np.empty(0, np.int32), matches)
    return matches


@helper
def _differ(first: Array, second: Array) -> bool:
    differences = 0
    for column in range(len(first)):
        differences += first[column] != second[column]
    return differences > 0


@kernel((reads("int32"), reads("uint32", 2), reads("uint32", 2), writes("int32"), writes("int32")))
def _probe(slots: Array, rows: Array, points: Array, new_slots: Array, matches: Array) -> None:
    """Looks each point up.

    To fill the table, pass the rows as the points, and `slots` as `new_slots` too. Otherwise
    `new_slots` is empty, and the table may be read-only.
    """
    for index in range(len(points)):
        point = points[index]
        hashed = uint64(0)
        for column in range(len(point)):
            hashed = (hashed ^ uint64(point[column])) * HASH_MULTIPLIER
            hashed ^= hashed >> HALF_WORD_BITS
        slot = np.int64(hashed) & (len(slots) - 1)
        while slots[slot] != NO_ROW and _differ(rows[slots[slot]], point):
            slot = (slot + 1) & (len(slots) - 1)
        if len(new_slots) and slots[slot] == NO_ROW:
            new_slots[slot] = index
        matches[index] = slots[slot]
