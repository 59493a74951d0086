"""This module looks keys up in a vocabulary, whose layout transform/look_up.py describes."""

from typing import Any

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import prefetch
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes

KEY_BITS = 32
PREFETCH_ROWS = 24
"""The kernel starts loading a row's bucket this many rows before it needs it."""
UNCONDITIONAL_HALVINGS = 4
"""Every binary search takes this many steps, which is enough for a bucket of 16 keys."""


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
