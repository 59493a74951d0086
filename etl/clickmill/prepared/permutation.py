"""Provides a seeded random permutation that is computed on demand and never stored."""

import math
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array
from clickmill.splitmix import MIX_FIRST, MIX_SECOND

ROUNDS = 8
BATCH_SIZE = 1 << 15
"""This many indices stay in the CPU cache through all the rounds."""
_HALF_WORD_BITS = np.uint64(32)


@dataclass(frozen=True)
class Permutation:
    """A random permutation of `range(size)` in which any index can be looked up independently.

    It is a Feistel network over the smallest square number that is at least `size`. A result that
    is not below `size` goes through the network again (cycle walking), which keeps the mapping
    one-to-one.
    """

    size: int
    seed: tuple[int, ...]

    def positions(self, first: int, count: int) -> Array:
        """Returns the new position of each of the `count` indices that start at `first`."""
        round_keys = np.random.SeedSequence(self.seed).generate_state(ROUNDS, np.uint64)
        positions = np.arange(first, first + count, dtype=np.uint64)
        for start in range(0, count, BATCH_SIZE):
            batch = positions[start : start + BATCH_SIZE]
            batch[:] = self._feistel(batch, round_keys)
            while len(out_of_range := np.flatnonzero(batch >= self.size)):
                batch[out_of_range] = self._feistel(batch[out_of_range], round_keys)
        return positions.view(np.int64)

    def _feistel(self, indices: Array, round_keys: Array) -> Array:
        side = np.uint64(math.isqrt(self.size - 1) + 1)
        left, right = np.divmod(indices, side)
        for key in round_keys:
            mixed = (right + key) * MIX_FIRST
            mixed = (mixed ^ (mixed >> _HALF_WORD_BITS)) * MIX_SECOND
            # Multiplying and shifting scales the upper 32 bits to range(side) without a division.
            total = left + (((mixed >> _HALF_WORD_BITS) * side) >> _HALF_WORD_BITS)
            left = right
            # This is total % side. If total is less than side, the unsigned difference wraps
            # around to a huge number.
            right = np.minimum(total, total - side)
        return np.asarray(left * side + right)
