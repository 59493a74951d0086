"""This module defines the file in which a key's id is looked up.

The file is one uint32 array in .npy format. It holds a prefix directory, then the vocabulary's keys
in ascending order, and then their ids. A key's prefix is its highest bits, and the directory says
where the keys with each prefix start. So the look-up of a hash touches about three cache lines,
however large the vocabulary is.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from clickmill.arrays import KEY_SPACE, Array
from clickmill.backends import host
from clickmill.storage.array_file import create_mapped, map_bytes
from clickmill.storage.files import atomic_write_path

KEYS_PER_PREFIX_BITS = 3
"""On average, fewer than 2^3 keys share a prefix. This is part of the stored format."""
BATCH_PREFIXES = 1 << 18
"""The number of directory entries that are computed at a time."""
BATCH_KEYS = 1 << 18
"""The number of keys that a merge takes from each file at a time, at most."""


@dataclass(frozen=True)
class LookUp:
    """The three memory-mapped sections of a look-up file."""

    directory: Array
    """For each prefix, the index at which its keys start. The last entry is the number of keys."""
    keys: Array
    ids: Array

    @classmethod
    def create(cls, path: Path, size: int) -> "LookUp":
        """Creates a file for `size` keys. Fill in `keys` and `ids`, then call `fill_directory`."""
        return cls._from_array(create_mapped(path, _array_size(size), np.uint32), size)

    @classmethod
    def open(cls, path: Path, size: int) -> "LookUp":
        """Memory-maps an existing file of `size` keys for reading."""
        # The array is at the end of the file, so the .npy header need not be parsed.
        array_bytes = _array_size(size) * np.dtype(np.uint32).itemsize
        return cls._from_array(map_bytes(path)[-array_bytes:].view(np.uint32), size)

    @classmethod
    def _from_array(cls, array: Array, size: int) -> "LookUp":
        keys_start = _directory_size(size)
        ids_start = keys_start + size
        return cls(
            directory=array[:keys_start],
            keys=array[keys_start:ids_start],
            ids=array[ids_start:].view(np.int32),
        )

    def find_ids(self, keys: Array, default: int) -> Array:
        """Returns each key's id, or `default` if it has none."""
        return host().look_up(keys, (self.keys, self.ids, self.directory), default)

    def fill_directory(self) -> None:
        """Computes the prefix directory from the keys."""
        prefix_count = len(self.directory) - 1
        prefix_span = KEY_SPACE // prefix_count
        for start in range(0, prefix_count, BATCH_PREFIXES):
            stop = min(start + BATCH_PREFIXES, prefix_count)
            min_keys = np.arange(start, stop, dtype=np.int64) * prefix_span
            self.directory[start:stop] = self.keys.searchsorted(min_keys.astype(np.uint32))
        self.directory[-1] = len(self.keys)


def merge_look_ups(first: LookUp, second: LookUp, path: Path) -> None:
    """Writes the look-up file with the keys and ids of two others, which share no key."""
    cuts = np.sort(np.concatenate([each.keys[BATCH_KEYS::BATCH_KEYS] for each in (first, second)]))
    first_spans, second_spans = (
        pairwise([0, *each.keys.searchsorted(cuts).tolist(), len(each.keys)])
        for each in (first, second)
    )
    with atomic_write_path(path) as temporary:
        merged = LookUp.create(temporary, len(first.keys) + len(second.keys))
        for (start, stop), (other_start, other_stop) in zip(first_spans, second_spans, strict=True):
            own, other = slice(start, stop), slice(other_start, other_stop)
            target = slice(start + other_start, stop + other_stop)
            positions = first.keys[own].searchsorted(second.keys[other])
            merged.keys[target] = np.insert(first.keys[own], positions, second.keys[other])
            merged.ids[target] = np.insert(first.ids[own], positions, second.ids[other])
        merged.fill_directory()


def _directory_size(key_count: int) -> int:
    prefix_bits = max(0, key_count.bit_length() - KEYS_PER_PREFIX_BITS)
    return (1 << prefix_bits) + 1


def _array_size(key_count: int) -> int:
    return _directory_size(key_count) + 2 * key_count
