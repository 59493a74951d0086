"""Correlations of the normalized dense columns, and the columns that are missing together."""

import math
from typing import Any

import numpy as np

from clickmill.counts.cross_products import Pairs
from clickmill.schema import Schema

DIGITS = 5
"""The logarithms were summed in steps of a millionth."""
TOGETHER_SHARE = 0.99
"""Of the rows in which either of two columns is missing."""


def correlations(pairs: Pairs, schema: Schema) -> dict[str, Any]:
    """Pearson's. A column that is constant has none."""
    sums = pairs.products[-1, :-1]
    spread = pairs.products[:-1, :-1] * pairs.rows - np.outer(sums, sums)
    matrix = [
        [
            round(cell / math.sqrt(scale), DIGITS)
            if (scale := spread[a, a] * spread[b, b])
            else None
            for b, cell in enumerate(row)
        ]
        for a, row in enumerate(spread)
    ]
    return {"columns": schema.dense, "matrix": matrix}


def missing_groups(pairs: Pairs, schema: Schema) -> list[dict[str, Any]]:
    """A column joins the first group with all of whose columns it is missing."""
    both, groups = pairs.missing_together, list[list[int]]()
    either = both.diagonal()[:, None] + both.diagonal() - both
    alike = both >= TOGETHER_SHARE * either
    for column in np.flatnonzero(both.diagonal()).tolist():
        if group := next((each for each in groups if alike[column, each].all()), None):
            group.append(column)
        else:
            groups.append([column])
    return [
        {
            "columns": [schema.features[column] for column in group],
            "rows": int(both[np.ix_(group, group)].min()),
            "exactly": bool((both == either)[np.ix_(group, group)].all()),
        }
        for group in groups
        if len(group) > 1
    ]
