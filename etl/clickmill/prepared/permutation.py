"""A seeded permutation that tells where any one number goes, without holding the others."""

import math
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array

ROUNDS = 8
BATCH = 1 << 15
"""Few enough numbers to stay in the cache through all rounds."""
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)


@dataclass(frozen=True)
class Permutation:
    """A Feistel network over a grid that is just large enough.

    A number that lands outside `size` goes through it again, which keeps the whole one to one.
    """

    size: int
    seed: tuple[int, ...]

    def of(self, first: int, count: int) -> Array:
        """Where the numbers from `first` go."""
        keys = np.random.SeedSequence(self.seed).generate_state(ROUNDS, np.uint64)
        numbers = np.arange(first, first + count, dtype=np.uint64)
        for start in range(0, count, BATCH):
            some = numbers[start : start + BATCH]
            some[:] = self._mixed(some, keys)
            while len(outside := np.flatnonzero(some >= self.size)):
                some[outside] = self._mixed(some[outside], keys)
        return numbers.view(np.int64)

    def _mixed(self, numbers: Array, keys: Array) -> Array:
        side = np.uint64(math.isqrt(self.size - 1) + 1)
        left, right = np.divmod(numbers, side)
        for key in keys:
            noise = (right + key) * _MIXERS[0]
            noise = (noise ^ (noise >> _HALF)) * _MIXERS[1]
            total = left + (((noise >> _HALF) * side) >> _HALF)
            left, right = right, np.minimum(total, total - side)  # Unsigned, so that is a modulo.
        return np.asarray(left * side + right)
