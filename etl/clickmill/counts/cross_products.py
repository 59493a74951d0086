"""The sums over pairs of columns, as they are stored beside the counts. They add up exactly."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.schema import PAIRS_GROUP, Schema
from clickmill.storage.array_file import map_arrays

LOW_BITS = 32


@dataclass(frozen=True)
class Pairs:
    products: Array
    """Python's integers. The last column is all ones, so its products are the sums and the rows."""
    missing_together: Array

    @property
    def rows(self) -> int:
        return int(self.products[-1, -1])

    def arrays(self) -> list[Array]:
        halves = self.products >> LOW_BITS, self.products & ((1 << LOW_BITS) - 1)
        return [each.astype(np.int64).ravel() for each in (*halves, self.missing_together)]


def read_pairs(paths: Iterable[Path], schema: Schema) -> Pairs:
    products = np.zeros((len(schema.dense) + 1,) * 2, object)
    together = np.zeros((len(schema.features),) * 2, np.int64)
    for path in paths:
        for high, low, missing in map_arrays(path, [PAIRS_GROUP])[PAIRS_GROUP]:
            both = (high.astype(object) << LOW_BITS) + low.astype(object)
            products += both.reshape(products.shape)
            together += missing.reshape(together.shape)
    return Pairs(products, together)
