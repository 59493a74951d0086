"""Fixed-point sums of rows.

Integers add up the same in any order, and subtracting a row undoes adding it exactly. So centers do
not depend on the workers, the parts or a resumed run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array

SUM_BITS, CELL_BITS = 62, 50


@dataclass(frozen=True)
class Grid:
    rows: int
    lines: Array
    """Each column's origin, and its steps per unit: as fine as 64-bit sums allow."""
    variance: float
    """The mean of the columns' variances."""
    center: Array
    deviations: Array

    @classmethod
    def over(cls, profiles: Sequence[tuple[int, Array]]) -> "Grid":
        sizes = np.array([rows for rows, _ in profiles])[:, None]
        least, most, means, deviations = np.stack([profile for _, profile in profiles], axis=1)
        least, most, rows = least.min(axis=0), most.max(axis=0), int(sizes.sum())
        _, reach_bits = np.frexp((most - least) / 2)
        bits = min(CELL_BITS, SUM_BITS - rows.bit_length())
        steps = np.ldexp(1.0, np.minimum(bits - reach_bits, 1000))
        mean = (sizes * means).sum(axis=0) / rows
        variances = (deviations + sizes * (means - mean) ** 2).sum(axis=0) / rows
        lines = np.stack([(least + most) / 2, steps])
        return cls(rows, lines, float(variances.mean()), mean, np.sqrt(np.maximum(variances, 0)))

    def sums_of(self, row: Array) -> Array:
        return np.append(np.rint((row - self.lines[0]) * self.lines[1]).astype(np.int64), 1)

    def means(self, sums: Array, before: Array) -> Array:
        """A cluster without rows keeps its center."""
        sizes = sums[:, -1:]
        means = sums[:, :-1] / np.maximum(sizes, 1) / self.lines[1] + self.lines[0]
        return np.where(sizes > 0, means, before)
