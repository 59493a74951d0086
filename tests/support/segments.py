"""These helpers plant segments in rows, and check clusterings against pandas."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support import oracle
from tests.support.rows import make_rows

CATEGORIES = ["C1", "C2", "C3", "C4", "C5"]


def planted_rows(count, seed=0, shares=(0.4, 0.3, 0.2, 0.1)):
    """Returns Criteo rows whose segments differ only in five categories, and each row's segment."""
    random = np.random.default_rng(seed)
    segments = random.choice(len(shares), count, p=shares)
    rows = make_rows(count, seed)
    for name in oracle.DENSE:
        rows[name] = pd.array(random.lognormal(4, 0.5, count).astype(int), "Int64")
    for index, name in enumerate(CATEGORIES):
        values = np.where(random.random(count) < 0.05, random.integers(4, 30, count), segments)
        rows[name] = pd.array([f"{0xA0000000 + 256 * index + value:08x}" for value in values])
    rows["label"] = pd.array(random.random(count) < 0.1 + 0.2 * segments, "Int64")
    return rows, segments


def document_of(result):
    return json.loads(result.path.read_text())


def labels_of(result):
    return pd.read_parquet(result.labels)["cluster"].to_numpy()


def assert_raw_profiles(document, raw, labels, columns=oracle.DENSE):
    """Checks each profile's missing shares and quartiles against the raw rows, exactly."""
    profiles = [*document["profiles"], document["noise_profile"], document["overall"]]
    for profile in filter(None, profiles):
        rows = raw[labels == profile["cluster"]] if "cluster" in profile else raw
        assert profile["size"] == len(rows)
        for name in columns:
            cells = rows[name].dropna().to_numpy(float)
            found = profile["columns"][name]
            assert found["missing"] == pytest.approx(1 - len(cells) / len(rows), abs=1e-12)
            if len(cells):
                low, high = found["quartiles"]
                expected = np.quantile(cells, [0.25, 0.5, 0.75])
                assert [low, found["median"], high] == pytest.approx(expected, rel=1e-12), name
            else:
                assert found["median"] is found["quartiles"] is None


def full_rows(raw, document):
    """Builds the standardized numbers, their flags and the one-hot columns with pandas."""
    numbers, flags, one_hot = [], [], []
    for name in document["columns"]:
        if name in oracle.DENSE:
            logs = np.log1p(raw[name].astype(float).clip(lower=0))
            if document["missing"] == "zero":
                logs = logs.fillna(0)
            elif logs.isna().any():
                flags.append(2.0 * logs.isna())
            numbers.append(((logs - logs.mean()) / logs.std()).fillna(0))
    for axis in document["space"]["categories"]:
        cells = raw[axis["name"]].fillna("")
        levels = np.array([cells == value for value in [*axis["values"], ""]], float)
        weight = (1 - (levels.mean(axis=1) ** 2).sum()) ** -0.5
        one_hot += [*(weight * levels), np.zeros(len(raw))]
    return np.array([*numbers, *flags, *one_hot]).T
