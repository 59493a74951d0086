"""This module looks up all the columns of a small block in one kernel call.

With one call for each column, a thread would spend most of its time waiting for the GIL.
"""

from collections.abc import Sequence

import numpy as np
from numpy import uint64

from clickmill.arrays import Array, Block
from clickmill.backends.cpu.counting.look_up import find_ids, prefix_shift
from clickmill.backends.cpu.intrinsics import int32_array_at, uint32_array_at
from clickmill.backends.cpu.jit import INT, kernel, reads, writes

Table = tuple[Array, Array, Array, int]
"""A table holds a column's known keys, their ids, its prefix directory, and the default id."""

# These index the fields of a descriptor, the row of integers that describes a table to the kernel.
KEYS_ADDRESS, IDS_ADDRESS, KEY_COUNT, DIRECTORY_ADDRESS, DIRECTORY_SIZE, SHIFT, DEFAULT = range(7)


class BlockLookUp:
    """A callable that maps every key of a block to its 32-bit output.

    A tuple of arrays would fix the number of columns when the kernel is compiled. So the kernel
    gets the tables' addresses instead, and this object keeps their memory alive.
    """

    def __init__(
        self, dense_outputs: Array, min_key: int, tables: Sequence[Table], fill_values: Array
    ) -> None:
        self._arrays: list[Array] = []
        descriptors = np.array([self._describe(table) for table in tables], np.int64)
        self._dense_columns = len(dense_outputs)
        self._fixed_arguments = dense_outputs, min_key, descriptors, fill_values

    def __call__(self, block: Block) -> tuple[Array, list[int]]:
        """Returns the outputs, shaped (columns, rows), and the unfinished dense columns.

        A dense column is unfinished if it has a key outside its table. The caller must compute that
        column itself.
        """
        keys = np.ascontiguousarray(block.keys)
        missing = np.ascontiguousarray(block.missing)
        outputs = np.empty(keys.shape, np.int32)
        unfinished = np.empty(self._dense_columns, np.int64)
        count = _look_up_block(keys, missing, *self._fixed_arguments, outputs, unfinished)
        return outputs, unfinished[:count].tolist()

    def _describe(self, table: Table) -> tuple[int, ...]:
        """Returns the table's descriptor, and keeps the arrays that it points to alive."""
        keys, ids, directory, default_id = table
        keys = np.ascontiguousarray(keys, np.uint32)
        ids = np.ascontiguousarray(ids, np.int32)
        directory = np.ascontiguousarray(directory, np.uint32)
        self._arrays += keys, ids, directory
        return (
            keys.ctypes.data,
            ids.ctypes.data,
            len(keys),
            directory.ctypes.data,
            len(directory),
            prefix_shift(directory),
            default_id,
        )


def block_look_up(
    near: Array, least_key: int, tables: Sequence[Table], fillings: Array
) -> BlockLookUp:
    """Returns a callable that maps whole blocks through these tables."""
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
    dense_outputs: Array,
    min_key: int,
    descriptors: Array,
    fill_values: Array,
    outputs: Array,
    unfinished: Array,
) -> int:
    """Fills `outputs`, lists the unfinished dense columns, and returns how many there are."""
    column_count, row_count = keys.shape
    dense_columns = len(dense_outputs)
    last_index = uint64(dense_outputs.shape[1] - 1)
    unfinished_count = 0
    for column in range(dense_columns):
        is_out_of_range = False
        for row in range(row_count):
            # A key below `min_key` wraps round, so one comparison checks both ends of the table.
            index = uint64(np.int64(keys[column, row]) - min_key)
            outputs[column, row] = dense_outputs[column, min(index, last_index)]
            is_out_of_range |= bool(index > last_index) & (not missing[column, row])
        if is_out_of_range:
            unfinished[unfinished_count] = column
            unfinished_count += 1
    for column in range(dense_columns, column_count):
        column_outputs = outputs[column]
        descriptor = descriptors[column - dense_columns]
        for row in range(row_count):
            column_outputs[row] = descriptor[DEFAULT]
        if descriptor[KEY_COUNT]:
            known_keys = uint32_array_at(descriptor[KEYS_ADDRESS], descriptor[KEY_COUNT])
            ids = int32_array_at(descriptor[IDS_ADDRESS], descriptor[KEY_COUNT])
            directory = uint32_array_at(descriptor[DIRECTORY_ADDRESS], descriptor[DIRECTORY_SIZE])
            find_ids(keys[column], known_keys, ids, directory, descriptor[SHIFT], column_outputs)
    for column in range(column_count):
        for row in range(row_count):
            outputs[column, row] = (
                fill_values[column] if missing[column, row] else outputs[column, row]
            )
    return unfinished_count
