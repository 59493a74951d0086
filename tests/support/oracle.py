"""This module computes expected values with pandas and plain Python, without clickmill."""

import json
import math
import statistics
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

DENSE = [f"I{n}" for n in range(1, 14)]
CATEGORICAL = [f"C{n}" for n in range(1, 27)]
NAMES = ["label", *DENSE, *CATEGORICAL]


def read_text(path, names=NAMES, sep="\t", header=None):
    """Reads a raw day with pandas, as nullable integers and strings."""
    types = {name: "string" if name in CATEGORICAL else "Int64" for name in names}
    return pd.read_csv(
        path,
        sep=sep,
        header=header,
        names=names,
        dtype=types,
        keep_default_na=False,
        na_values=[""],
    )


def ranked(column):
    """Returns (hash, count) pairs by descending count, with ties in ascending order of the hash."""
    counts = column.dropna().value_counts()
    return sorted(counts.items(), key=lambda item: (-item[1], int(item[0], 16)))


def logarithms(column):
    """Returns log(1 + x) for a dense column, with missing and negative values taken as 0."""
    return np.log1p(column.fillna(0).clip(lower=0).to_numpy(np.float64))


def prepared(rows, fit=None, min_count=15, max_vocab=None):
    """Returns what the default recipe makes of `rows` when it is fitted on `fit`, or on `rows`."""
    fit = rows if fit is None else fit
    columns = {"label": rows["label"].to_numpy(np.int32)} if "label" in rows else {}
    for name in DENSE:
        logs = logarithms(fit[name]).tolist()
        std = statistics.stdev(logs) if len(logs) > 1 else 0
        columns[name] = (logarithms(rows[name]) - statistics.mean(logs)) / (std or 1)
    for name in CATEGORICAL:
        kept = [value for value, count in ranked(fit[name]) if count >= min_count]
        ids = {value: n for n, value in enumerate(kept, 3) if not max_vocab or n < max_vocab}
        columns[name] = [
            1 if value is pd.NA else ids.get(value, 2) for value in rows[name].tolist()
        ]
    return pd.DataFrame(columns)


def assert_prepared(table, expected):
    """Checks an Arrow table's columns, types and values against a frame from `prepared`."""
    assert table.column_names == list(expected.columns)
    for name in table.column_names:
        assert str(table[name].type) == ("float" if name in DENSE else "int32")
        assert table[name].null_count == 0
        tolerance = 1e-5 if name in DENSE else 0
        found, wanted = table[name].to_numpy(), expected[name].to_numpy()
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, err_msg=name)


def assert_workspace(base, rows, **recipe):
    """Checks that a workspace's Parquet holds what the default recipe makes of `rows`."""
    assert_prepared(pq.read_table(base / "crit_parquet"), prepared(rows, **recipe))


def describe_dense(column):
    """Returns the statistics that stats.json must hold for a dense column."""
    values = sorted(column.dropna().tolist())

    def quantile(share):
        return values[math.ceil(Fraction(share) * len(values)) - 1] if values else None

    def close(figure, least):
        return pytest.approx(figure(values), rel=1e-9) if len(values) >= least else None

    return {
        "min": min(values, default=None),
        "max": max(values, default=None),
        "mean": close(statistics.mean, 1),
        "std": close(statistics.stdev, 2),
        "quantiles": {share: quantile(share) for share in ("0.01", "0.25", "0.5", "0.75", "0.99")},
    }


def assert_stats(base, days):
    """Checks a workspace's stats.json against `days`, which maps each day's name to its rows."""

    def clicks(rows):
        return int(rows["label"].sum()) if "label" in rows else None

    found = json.loads((base / "stats.json").read_text())
    rows = pd.concat(days.values(), ignore_index=True)
    assert (found["rows"], found["clicks"]) == (len(rows), clicks(rows))
    assert list(found["days"].items()) == [
        (name, {"rows": len(day), "clicks": clicks(day)}) for name, day in days.items()
    ]
    assert list(found["columns"]) == DENSE + CATEGORICAL
    for name, column in found["columns"].items():
        expected = {"nulls": rows[name].isna().sum(), "distinct": rows[name].nunique()}
        if name in DENSE:
            expected |= describe_dense(rows[name])
        else:
            sums = rows.groupby(name)["label"].sum() if "label" in rows else {}
            expected["top"] = [
                {"value": value, "count": count, "clicks": sums.get(value)}
                for value, count in ranked(rows[name])[:20]
            ]
        assert {figure: column[figure] for figure in expected} == expected, name


def nearest(rows, centers):
    """Returns the index of each row's nearest center, and the inertia."""
    rows, centers = np.asarray(rows, np.float64), np.asarray(centers, np.float64)
    distances = np.stack([((rows - center) ** 2).sum(axis=1) for center in centers])
    return distances.argmin(axis=0), distances.min(axis=0).sum()
