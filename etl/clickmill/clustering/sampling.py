"""Chooses rows uniformly. Neither the first rows nor every nth row would speak for sorted input."""

import numpy as np

from clickmill.arrays import Array


def draw_rows(rows: int, size: int, seed: int = 0) -> Array:
    """Returns `size` distinct row numbers in rising order, or all of them if there are fewer."""
    random = np.random.default_rng(seed)
    return np.sort(random.choice(rows, min(rows, size), replace=False, shuffle=False))
