"""Computes the statistics of pairs of columns, from the cross-products that pass one summed."""

import math
from typing import Any

import numpy as np

from clickmill.counts.cross_products import CrossProducts
from clickmill.schema import Schema

DIGITS = 5
"""Correlations are rounded to this many digits, since the logarithms were summed in millionths."""
MIN_TOGETHER_FRACTION = 0.99
"""Two columns are missing together if both are, in this fraction of the rows where either is."""


def correlations(cross_products: CrossProducts, schema: Schema) -> dict[str, Any]:
    """Returns the Pearson correlations of the normalized dense columns, as stats.json holds them.

    The entries of a constant column are None.
    """
    sums = cross_products.products[-1, :-1]
    # These are exact integers: the covariances times a factor that cancels out below.
    covariances = cross_products.products[:-1, :-1] * cross_products.rows - np.outer(sums, sums)

    def correlation(first: int, second: int) -> float | None:
        variance_product = covariances[first, first] * covariances[second, second]
        if not variance_product:
            return None
        return round(float(covariances[first, second] / math.sqrt(variance_product)), DIGITS)

    indices = range(len(schema.paired_dense))
    matrix = [[correlation(first, second) for second in indices] for first in indices]
    return {"columns": schema.paired_dense, "matrix": matrix}


def missing_groups(cross_products: CrossProducts, schema: Schema) -> list[dict[str, Any]]:
    """Returns the groups of columns that are missing together, as stats.json holds them.

    A column joins the first group in which it is missing together with every member.
    """
    both_missing = cross_products.missing_together
    null_counts = both_missing.diagonal()
    either_missing = null_counts[:, None] + null_counts - both_missing
    is_together = both_missing >= MIN_TOGETHER_FRACTION * either_missing
    groups: list[list[int]] = []
    for column in np.flatnonzero(null_counts).tolist():
        for group in groups:
            if is_together[column, group].all():
                group.append(column)
                break
        else:
            groups.append([column])
    return [
        {
            "columns": [schema.features[column] for column in group],
            "rows": int(both_missing[np.ix_(group, group)].min()),
            "exactly": bool((both_missing == either_missing)[np.ix_(group, group)].all()),
        }
        for group in groups
        if len(group) > 1
    ]
