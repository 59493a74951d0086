"""This module implements the built-in recipes from their definitions, without clickmill.

Each function in REFERENCES returns the prepared form of `rows` after a fit on the rows `fit`.
"""

import math
from collections import Counter

import numpy as np
import pandas as pd

from tests.support import oracle
from tests.support.oracle import CATEGORICAL, DENSE


def hashes(column, missing=None):
    """Returns a categorical column as integers, with `missing` in place of nulls."""
    return [missing if cell is pd.NA else int(cell, 16) for cell in column]


def filled(column):
    """Returns a dense column as an array, with 0 in place of nulls."""
    return column.fillna(0).to_numpy(np.int64)


def by_first_row(values, first_id, least=1):
    """Returns ids in order of first appearance, for values that occur at least `least` times."""
    counts = Counter(values)
    return {value: n for n, value in enumerate((v for v in counts if counts[v] >= least), first_id)}


def by_frequency(values, first_id, least=1):
    """Returns ids in order of descending count, for values that occur at least `least` times."""
    counts = Counter(value for value in values if value is not None)
    ranked = sorted(counts, key=lambda value: (-counts[value], value))
    return {value: n for n, value in enumerate(ranked, first_id) if counts[value] >= least}


def _frame(rows, dense, categorical):
    columns = {"label": rows["label"].to_numpy(np.int32)}
    columns |= {name: dense(name) for name in DENSE}
    return pd.DataFrame(columns | {name: np.int32(categorical(name)) for name in CATEGORICAL})


def nvtabular(rows, fit):
    def dense(name):
        fitted = filled(fit[name]).clip(0)
        return np.float32((filled(rows[name]).clip(0) - fitted.mean()) / fitted.std(ddof=1))

    return _frame(rows, dense, oracle.prepared(rows, fit, min_count=1).get)


def dlrm(rows, fit):
    def categorical(name):
        ids = by_first_row([value % 40_000_000 for value in hashes(fit[name], 0)], 0)
        return [ids.get(value % 40_000_000, 0) for value in hashes(rows[name], 0)]

    return _frame(rows, lambda name: np.int32(filled(rows[name]).clip(0)), categorical)


def torchrec(rows, fit, least=1):
    def categorical(name):
        ids = by_first_row(hashes(fit[name], 0), 2, least)
        return [ids.get(value, 1) for value in hashes(rows[name], 0)]

    return _frame(rows, lambda n: np.float32(np.log(filled(rows[n]).clip(-2) + 3)), categorical)


def bars_x4(rows, fit):
    def values(column):
        if column.name in CATEGORICAL:
            return hashes(column)
        return [math.floor(math.log(x) ** 2) if x > 2 else x for x in filled(column).tolist()]

    def encoded(name):
        ids = by_frequency(values(fit[name]), 1, 10)
        return np.int32([ids.get(value, len(ids) + 1) for value in values(rows[name])])

    return _frame(rows, encoded, encoded)


def by_modulus(rows, fit):
    """Implements the recipe `hash`, whose ids are the hashes modulo a million."""
    usual = oracle.prepared(rows, fit)
    return _frame(
        rows,
        lambda name: np.float32(usual[name]),
        lambda name: [value % 1_000_000 for value in hashes(rows[name], 0)],
    )


REFERENCES = {
    "nvtabular": nvtabular,
    "dlrm": dlrm,
    "torchrec": torchrec,
    "bars-x4": bars_x4,
    "hash": by_modulus,
}


def assert_rows(found, expected):
    """Checks that two frames have the same types and values, with a tolerance only for float32."""
    assert found.dtypes.to_dict() == expected.dtypes.to_dict()
    for name, kind in found.dtypes.items():
        tolerance = 2e-6 * (kind == np.float32)
        np.testing.assert_allclose(found[name], expected[name], tolerance, tolerance, err_msg=name)
