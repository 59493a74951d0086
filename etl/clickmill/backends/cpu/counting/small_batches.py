"""Looks up all columns of a few rows in one call. One for each would mostly wait for the GIL."""

from collections.abc import Sequence

import numpy as np
from numpy import uint64

from clickmill.arrays import Array, Block
from clickmill.backends.cpu.counting.hash_table import find_ids, prefix_shift
from clickmill.backends.cpu.intrinsics import int32_array_at, uint32_array_at
from clickmill.backends.cpu.jit import INT, kernel, reads, writes

Table = tuple[Array, Array, Array, int]
"""A column's known keys, their ids, its prefix directory, and the id of any other key."""

# These index the row of integers that describes one table to the kernel.
KEYS_ADDRESS, IDS_ADDRESS, KEY_COUNT, DIRECTORY_ADDRESS, DIRECTORY_SIZE, SHIFT, DEFAULT = range(7)


class BlockLookUp:
    """The function that `Host.block_look_up` describes.

    A tuple of arrays would fix the number of columns when the kernel is compiled. So the kernel
    gets the tables' addresses instead, and this object keeps their memory alive.
    """

    def __init__(
        self, near: Array, least_key: int, tables: Sequence[Table], fillings: Array
    ) -> None:
        self._arrays: list[Array] = []
        descriptions = np.array([self._describe(table) for table in tables], np.int64)
        self._dense_columns = len(near)
        self._fixed_arguments = near, least_key, descriptions, fillings

    def __call__(self, block: Block) -> tuple[Array, list[int]]:
        keys, missing = np.ascontiguousarray(block.keys), np.ascontiguousarray(block.missing)
        words = np.empty(keys.shape, np.int32)
        unfinished = np.empty(self._dense_columns, np.int64)
        count = _look_up_block(keys, missing, *self._fixed_arguments, words, unfinished)
        return words, unfinished[:count].tolist()

    def _describe(self, table: Table) -> tuple[int, ...]:
        keys = np.ascontiguousarray(table[0], np.uint32)
        ids = np.ascontiguousarray(table[1], np.int32)
        directory = np.ascontiguousarray(table[2], np.uint32)
        self._arrays += keys, ids, directory
        return (
            keys.ctypes.data,
            ids.ctypes.data,
            len(keys),
            directory.ctypes.data,
            len(directory),
            prefix_shift(directory),
            table[3],
        )


def block_look_up(
    near: Array, least_key: int, tables: Sequence[Table], fillings: Array
) -> BlockLookUp:
    return BlockLookUp(near, least_key, tables, fillings)


@kernel(
    (
        reads("uint32", 2),
        reads("bool_", 2),
        reads("int32", 2),
        INT,
        reads("int64", 2),
        reads("int32"),
        writes("int32", 2),
        writes("int64"),
    )
)
def _look_up_block(
    keys: Array,
    missing: Array,
    near: Array,
    least_key: int,
    tables: Array,
    fillings: Array,
    words: Array,
    unfinished: Array,
) -> int:
    """Fills `words`, lists the unfinished dense columns, and returns how many those are."""
    columns, rows = keys.shape
    dense_columns = len(near)
    last_cell, unfinished_count = uint64(near.shape[1] - 1), 0
    for at in range(dense_columns):
        has_far_key = False
        for row in range(rows):
            cell = uint64(np.int64(keys[at, row]) - least_key)
            words[at, row] = near[at, min(cell, last_cell)]
            has_far_key |= bool(cell > last_cell) & (not missing[at, row])
        if has_far_key:
            unfinished[unfinished_count] = at
            unfinished_count += 1
    for at in range(dense_columns, columns):
        found, table = words[at], tables[at - dense_columns]
        for row in range(rows):
            found[row] = table[DEFAULT]
        if table[KEY_COUNT]:
            known = uint32_array_at(table[KEYS_ADDRESS], table[KEY_COUNT])
            ids = int32_array_at(table[IDS_ADDRESS], table[KEY_COUNT])
            directory = uint32_array_at(table[DIRECTORY_ADDRESS], table[DIRECTORY_SIZE])
            find_ids(keys[at], known, ids, directory, table[SHIFT], found)
    for at in range(columns):
        for row in range(rows):
            words[at, row] = fillings[at] if missing[at, row] else words[at, row]
    return unfinished_count
