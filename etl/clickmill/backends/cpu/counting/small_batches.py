"""Looks up all columns of a few rows in one call. One for each would mostly wait for the GIL."""

from collections.abc import Callable, Sequence

import numpy as np
from numba import types
from numpy import uint64

from clickmill.arrays import Array, Block
from clickmill.backends.cpu.counting.hash_table import find_ids, prefix_shift
from clickmill.backends.cpu.jit import INT, kernel, reads, writes
from clickmill.schema import CRITEO

_DENSE, _HASHED = len(CRITEO.dense), len(CRITEO.categorical)


def block_look_up(
    near: Array, least_key: int, tables: Sequence[tuple[Array, Array, Array, int]], fillings: Array
) -> Callable[[Block], tuple[Array, int]]:
    *arrays, _ = zip(*tables, strict=True)
    plans = np.array([(prefix_shift(directory), default) for _, _, directory, default in tables])
    known, ids, directories = (tuple(map(_frozen, each)) for each in arrays)
    fixed = near, least_key, known, ids, directories, plans, fillings

    def look_up(block: Block) -> tuple[Array, int]:
        keys, missing = np.ascontiguousarray(block.keys), np.ascontiguousarray(block.missing)
        words = np.empty(keys.shape, np.int32)
        return words, _look_up_block(keys, missing, *fixed, words)

    return look_up


def _frozen(array: Array) -> Array:
    """The arrays in a tuple must be of one type."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


@kernel(
    (
        reads("uint32", 2),
        reads("bool_", 2),
        reads("int32", 2),
        INT,
        *(types.UniTuple(reads(kind), _HASHED) for kind in ("uint32", "int32", "uint32")),
        reads("int64", 2),
        reads("int32"),
        writes("int32", 2),
    )
)
def _look_up_block(
    keys: Array,
    missing: Array,
    near: Array,
    least_key: int,
    known: tuple[Array, ...],
    ids: tuple[Array, ...],
    directories: tuple[Array, ...],
    plans: Array,
    fillings: Array,
    words: Array,
) -> int:
    columns, rows = keys.shape
    last_cell, unfinished = uint64(near.shape[1] - 1), 0
    for at in range(_DENSE):
        for row in range(rows):
            cell = uint64(np.int64(keys[at, row]) - least_key)
            words[at, row] = near[at, min(cell, last_cell)]
            unfinished |= int((cell > last_cell) & (not missing[at, row])) << at
    for at in range(_HASHED):
        found, shift, default = words[_DENSE + at], plans[at, 0], plans[at, 1]
        for row in range(rows):
            found[row] = default
        if len(known[at]):
            find_ids(keys[_DENSE + at], known[at], ids[at], directories[at], shift, found)
    for at in range(columns):
        for row in range(rows):
            words[at, row] = fillings[at] if missing[at, row] else words[at, row]
    return unfinished
