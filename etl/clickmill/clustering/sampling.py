"""This module draws uniform random samples of rows.

Neither the first rows nor every nth row would be representative of sorted input.
"""

import numpy as np

from clickmill.arrays import Array


def draw_rows(row_count: int, size: int, seed: int = 0) -> Array:
    """Returns `size` distinct row indices in ascending order, or all of them if there are fewer."""
    random = np.random.default_rng(seed)
    return np.sort(random.choice(row_count, min(row_count, size), replace=False, shuffle=False))
