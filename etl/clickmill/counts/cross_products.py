"""This module stores the sums over pairs of columns, which the counts of one column cannot give.

Statistics use them for correlations, and to find columns that are missing together. They are
integers, so the sums of parts add up exactly.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.schema import CROSS_PRODUCTS_GROUP, Schema
from clickmill.storage.array_file import map_arrays

LOW_BITS = 32
"""A sum can exceed 64 bits, so its lowest bits and the rest are stored as two integers."""


@dataclass(frozen=True)
class CrossProducts:
    """The cross-products of some rows. `CountedPart` defines both of these square matrices."""

    products: Array
    """The sums of the products of the dense columns' logarithms, as Python integers.

    The last factor is always 1. So the last column holds each dense column's plain sum, and then
    the number of rows.
    """
    missing_together: Array
    """For each pair of features, the number of rows in which both are missing."""

    @property
    def rows(self) -> int:
        """Returns the number of rows that were summed."""
        return int(self.products[-1, -1])

    def arrays(self) -> list[Array]:
        """Returns the three flat int64 arrays that a file stores."""
        high = self.products >> LOW_BITS
        low = self.products & ((1 << LOW_BITS) - 1)
        return [matrix.astype(np.int64).ravel() for matrix in (high, low, self.missing_together)]


def read_cross_products(paths: Iterable[Path], schema: Schema) -> CrossProducts:
    """Returns the sum of the cross-products in these files. A file may have none."""
    factor_count = len(schema.paired_dense) + 1
    feature_count = len(schema.paired_features)
    products = np.zeros((factor_count, factor_count), object)
    missing_together = np.zeros((feature_count, feature_count), np.int64)
    for path in paths:
        for high, low, missing in map_arrays(path, [CROSS_PRODUCTS_GROUP])[CROSS_PRODUCTS_GROUP]:
            file_products = (high.astype(object) << LOW_BITS) + low.astype(object)
            products += file_products.reshape(products.shape)
            missing_together += missing.reshape(missing_together.shape)
    return CrossProducts(products, missing_together)
