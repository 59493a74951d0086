"""This module draws uniform random samples of rows.

Neither the first rows nor every nth row would be representative of sorted input.
"""

import numpy as np

from clickmill.arrays import Array


def draw_rows(row_count: int, size: int, seed: int = 0) -> Array:
    """Returns `size` distinct row indices in ascending order, or all of them if there are fewer."""
    random = np.random.default_rng(seed)
    return np.sort(random.choice(row_count, min(row_count, size), replace=False, shuffle=False))


def draw_from_strata(first_row: int, stop_row: int, stratum_rows: int, seed: int) -> Array:
    """Returns the ascending indices in this range of a sample that has one row from each stratum.

    A stratum is a run of `stratum_rows` rows. Its choice depends only on its number and the seed,
    so any division of the rows into ranges gives the same sample.
    """
    first_stratum = first_row // stratum_rows
    strata = np.arange(first_stratum, -(-stop_row // stratum_rows))
    generator = np.random.PCG64(seed)
    generator.advance(first_stratum)
    offsets = generator.random_raw(len(strata)) % np.uint64(stratum_rows)
    indices: Array = strata * stratum_rows + offsets.astype(np.int64)
    return indices[(first_row <= indices) & (indices < stop_row)]
