"""The file that finds a key's id.

It is one uint32 array: a directory, the kept keys in rising order, then their ids. The directory
tells where each key prefix starts, so a look-up touches about three cache lines however large the
vocabulary is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import KEY_SPACE, Array
from clickmill.backends import host
from clickmill.storage.array_file import create_mapped, map_bytes

KEYS_PER_PREFIX_BITS = 3
BATCH_PREFIXES = 1 << 18


@dataclass(frozen=True)
class LookUp:
    directory: Array
    keys: Array
    ids: Array

    @classmethod
    def create(cls, path: Path, size: int) -> "LookUp":
        return cls._over(create_mapped(path, _array_size(size), np.uint32), size)

    @classmethod
    def open(cls, path: Path, size: int) -> "LookUp":
        data = map_bytes(path)[-_array_size(size) * np.dtype(np.uint32).itemsize :]
        return cls._over(data.view(np.uint32), size)

    @classmethod
    def _over(cls, array: Array, size: int) -> "LookUp":
        keys = _directory_size(size)
        return cls(array[:keys], array[keys : keys + size], array[keys + size :].view(np.int32))

    def loaded(self, default: int) -> Callable[[Array], Array]:
        """Returns the function from keys to ids."""
        return partial(host().look_up, table=(self.keys, self.ids, self.directory), default=default)

    def fill_directory(self) -> None:
        prefixes = len(self.directory) - 1
        for first in range(0, prefixes, BATCH_PREFIXES):
            last = min(first + BATCH_PREFIXES, prefixes)
            least_keys = np.arange(first, last, dtype=np.int64) * (KEY_SPACE // prefixes)
            self.directory[first:last] = self.keys.searchsorted(least_keys.astype(np.uint32))
        self.directory[-1] = len(self.keys)


def _directory_size(size: int) -> int:
    return (1 << max(0, size.bit_length() - KEYS_PER_PREFIX_BITS)) + 1


def _array_size(size: int) -> int:
    return _directory_size(size) + 2 * size
