"""This module defines the constants of the SplitMix64 generator, with which bits are mixed.

Stored hashes, folds and shuffles depend on them.
"""

import numpy as np

INCREMENT = np.uint64(0x9E3779B97F4A7C15)
"""The state advances by this much, which is 2^64 divided by the golden ratio."""
MIX_FIRST = np.uint64(0xBF58476D1CE4E5B9)
MIX_SECOND = np.uint64(0x94D049BB133111EB)
"""The mixing function multiplies by these two odd numbers in turn."""
