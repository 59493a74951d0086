"""This module gives each edge a random number, which is the same from both of its ends."""

import numpy as np

from clickmill.arrays import Array
from clickmill.splitmix import INCREMENT, MIX_FIRST, MIX_SECOND

NODE_BITS = 32
FRACTION_BITS = 53


def edge_keys(first_ends: Array, second_ends: Array) -> Array:
    """Returns a uint64 for each edge, which identifies it whatever the order of its ends."""
    lower = np.minimum(first_ends, second_ends).astype(np.uint64)
    return np.asarray(lower << NODE_BITS | np.maximum(first_ends, second_ends))


def edge_draws(first_ends: Array, second_ends: Array, seed: int) -> Array:
    """Returns a uniform number from 0 up to 1 for each edge, by the SplitMix64 generator."""
    start = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    bits: Array = start + edge_keys(first_ends, second_ends) * INCREMENT
    bits = (bits ^ bits >> 30) * MIX_FIRST
    bits = (bits ^ bits >> 27) * MIX_SECOND
    return np.asarray(((bits ^ bits >> 31) >> (64 - FRACTION_BITS)) / 2.0**FRACTION_BITS)
