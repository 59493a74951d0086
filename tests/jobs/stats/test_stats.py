"""Each statistic in stats.json agrees with pandas, SciPy or scikit-learn on the same rows."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import spatial, stats
from sklearn.metrics import mutual_info_score

import clickmill
from clickmill.counts import runs
from tests.support import oracle
from tests.support.commands import contents
from tests.support.rows import make_rows, write_text

close = pytest.approx
COLUMNS = oracle.DENSE + oracle.CATEGORICAL


@pytest.fixture(scope="module", params=["real", "awkward"])
def described(request, client, tmp_path_factory):
    """Returns stats.json, all rows with their day, and the workspace.

    The last day is unlabelled.
    """
    if request.param == "real":
        rows = oracle.read_text(request.getfixturevalue("real_data") / "kaggle_train_head10k.tsv")
    else:
        rows = make_rows(10_000)
        rows["I7"], rows["C2"] = rows["I7"] * 0, pd.array([None] * 10_000, "string")
    rows["day"], base = np.repeat(range(4), [4000, 3000, 2000, 1000]), tmp_path_factory.mktemp("w")
    rows.loc[rows["day"] == 3, "label"] = pd.NA
    for day, own in rows.groupby("day"):
        write_text(base / f"crit_orig/day_{day}", own[oracle.NAMES[day == 3 :]])
    clickmill.stats(base_dir=base, client=client, part_rows=1500, embedding_budget="1MB")
    return json.loads((base / "stats.json").read_text()), rows, base


def deciles(column):
    values = np.sort(column.dropna().to_numpy(np.int64))
    return np.unique([values[-(-tenths * len(values) // 10) - 1] for tenths in range(1, 11)])


def binned(rows, name, most=None):
    """Returns each row's bin: its decile if the column is dense, or else its value or "rare"."""
    column = rows[name]
    if name in oracle.DENSE:
        groups = deciles(column).searchsorted(column.fillna(0).to_numpy(np.int64))
    else:
        kept = [value for value, count in oracle.ranked(column) if count >= 100][:most]
        groups = column.where(column.isin(kept), "rare")
    return pd.Series(groups).astype(str).where(column.notna(), "missing")


def stability_index(first, second):
    p, q = ((counts + 0.5) / (counts + 0.5).sum() for counts in (first, second))
    return ((p - q) * np.log(p / q)).sum()


def test_shapes(described):
    found, rows, _ = described
    for name, column in found["columns"].items():
        values = rows[name].dropna()
        counts = values.value_counts().to_numpy(np.int64)
        assert column["entropy"] == (close(stats.entropy(counts, base=2)) if len(counts) else None)
        assert column["singletons"] == (counts == 1).sum()
        for share, needed in column["coverage"].items():
            enough = np.flatnonzero(
                100 * counts.cumsum() >= round(100 * float(share)) * len(values)
            )
            assert needed == (enough[0] + 1 if len(counts) else None)
        for each in column["histogram"]:
            if name in oracle.DENSE:
                assert each["rows"] == values.between(each["from"], each["to"]).sum()
            else:
                inside = counts[(counts >= each["from"]) & (counts <= each["to"])]
                assert (each["values"], each["rows"]) == (len(inside), inside.sum())
        assert sum(each["rows"] for each in column["histogram"]) == len(values)
        if name in oracle.DENSE:
            shares = column["zero_share"], column["negative_share"]
            assert shares == close(((values == 0).mean(), (values < 0).mean()))


def test_click_rates_and_signal_leave_out_the_day_without_labels(described):
    found, rows, _ = described
    labelled = rows["label"].notna()

    def assert_rate(entry, chosen):
        labels = rows["label"][labelled & chosen.fillna(False)]
        assert (entry["rows"], entry["clicks"]) == (len(labels), labels.sum())
        if len(labels):
            wilson = stats.binomtest(int(labels.sum()), len(labels)).proportion_ci(method="wilson")
            assert (entry["rate"], entry["low"], entry["high"]) == close((labels.mean(), *wilson))

    for name, column in found["columns"].items():
        rates, groups = column["click_rates"], binned(rows, name)
        assert_rate(rates["missing"], rows[name].isna())
        assert len(rates["by_value"]) == min(20, rows[name].nunique())
        for entry in rates["by_value"][::6]:
            assert_rate(entry, rows[name] == entry["value"])
        if name in oracle.DENSE:
            assert [entry["to"] for entry in rates["by_quantile"]] == list(deciles(rows[name]))
            for index, entry in enumerate(rates["by_quantile"]):
                assert_rate(entry, groups == str(index))
        table = pd.crosstab(groups[labelled], rows["label"][labelled])
        bits = mutual_info_score(None, None, contingency=table.to_numpy()) / math.log(2)
        assert column["mutual_information"] == close(bits, abs=1e-12)
        assert column["information_value"] == close(stability_index(table[1], table[0]))


@pytest.mark.slow
def test_days(described):
    found, rows, _ = described
    for name in COLUMNS:
        for day, figures in enumerate(found["daily"].values()):
            figures, cells = figures["columns"][name], rows[name][rows["day"] == day]
            assert figures["nulls"] == cells.isna().sum()
            if not day:
                assert figures["psi"] is figures["unseen"] is None
                continue
            if len(cells := cells.dropna()):
                new = cells[~cells.isin(rows[name][rows["day"] < day].dropna())]
                assert figures["unseen"] == close(len(new) / len(cells))
                assert figures["unseen_values"] == close(new.nunique() / cells.nunique())
            table = pd.crosstab(binned(rows, name, most=(4 - day) * 5), rows["day"])
            pair = pd.concat([table[day], table.iloc[:, :day].sum(axis=1)], axis=1)
            now, before = pair[pair.sum(axis=1) > 0].to_numpy().T
            assert figures["psi"] == close(stability_index(now, before))
            divergence = spatial.distance.jensenshannon(now, before, base=2) ** 2
            assert figures["jensen_shannon"] == close(divergence, abs=1e-12)
    rates = [day["click_rate"] for day in found["daily"].values()]
    assert rates == [*map(close, rows.groupby("day")["label"].mean()[:3]), None]


def test_correlations_and_columns_that_are_missing_together(described):
    found, rows, _ = described
    logarithms = pd.DataFrame({name: oracle.logarithms(rows[name]) for name in oracle.DENSE})
    matrix = np.array(found["correlations"]["matrix"], float)
    np.testing.assert_allclose(matrix, logarithms.corr(), rtol=0, atol=1e-5)
    patterns = {}
    for name in COLUMNS:
        if rows[name].isna().any():
            patterns.setdefault(rows[name].isna().to_numpy().tobytes(), []).append(name)
    groups = [set(group["columns"]) for group in found["missing_together"]]
    for names in patterns.values():
        assert len(names) == 1 or any(group >= set(names) for group in groups)
    for group in found["missing_together"]:
        missing = rows[group["columns"]].isna()
        assert group["rows"] >= missing.all(axis=1).sum() >= 0.98 * missing.any(axis=1).sum()
        assert group["exactly"] == (group["columns"] in patterns.values())


def test_planner_and_budget(described):
    found, rows, _ = described
    counts = np.concatenate(
        [rows[name].value_counts().to_numpy(int) for name in oracle.CATEGORICAL]
    )

    def size(min_count):
        return ((counts >= min_count).sum() + 3 * 26) * 128 * 4

    fitting = found["vocabulary"]["budget"]["plan"]
    for plan in *found["vocabulary"]["plans"], fitting:
        assert plan["embedding_bytes"] == size(plan["min_count"]) == plan["ids"] * 512
        assert plan["covered_share"] == close(
            counts[counts >= plan["min_count"]].sum() / counts.sum()
        )
    assert size(fitting["min_count"]) <= 10**6 < size(fitting["min_count"] - 1)


def test_no_statistic_depends_on_parts_or_key_ranges(described, tmp_path, monkeypatch):
    from distributed import Client

    monkeypatch.setattr(runs, "MERGE_ENTRIES", 500)
    monkeypatch.setattr(runs, "MIN_ENTRIES_PER_RUN", 1)
    base, local = described[2], {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, protocol="tcp://", set_as_default=False, **local) as client:
        options = {"base_dir": tmp_path, "client": client, "embedding_budget": "1MB"}
        clickmill.stats(base / "crit_orig", part_rows=9000, **options)
    assert contents(tmp_path) == contents(base)
