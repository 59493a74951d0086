"""Profiles are in raw units and over all rows, whatever the recipe has lost."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from clickmill.jobs.cluster import profile_bins, profile_columns, sample
from clickmill.jobs.cluster.wording import number, percent
from tests.support import oracle
from tests.support.rows import make_rows, write_text
from tests.support.segments import assert_raw_profiles, document_of, labels_of


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    """Makes a few thousand rows need the second pass, several batches, and more than the sample."""
    monkeypatch.setattr(profile_bins, "MAX_PARTS", 16)
    monkeypatch.setattr(profile_columns, "BATCH_COLUMNS", 10)
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 500)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("default", {"k": 6}),
        ("default", {"algorithm": "dbscan", "eps": 1.5, "missing": "flag"}),
        ("bars-x4", {"k": 3}),
        ("raw", {"k": 3}),
        pytest.param("torchrec", {"k": 3}, marks=pytest.mark.extended),
    ],
)
def test_real_rows_after_the_raw_files_are_gone(mill, real_data, tmp_path, recipe, options):
    raw = oracle.read_text(real_data / "kaggle_train_head10k.tsv")[:4000]
    days = [write_text(tmp_path / "day_0", raw[:2500]), write_text(tmp_path / "day_1", raw[2500:])]
    mill.prepare(days[0], recipe=recipe, fit_days="0", part_rows=1500)
    mill.prepare(days[1])  # This day is written by the tasks that read it.
    for day in days:
        day.unlink()
    result = mill.cluster(labels=True, **options)
    assert_raw_profiles(document_of(result), raw, labels_of(result))


def test_floats_of_any_size_are_exact(mill, tmp_path):
    random = np.random.default_rng(0)
    raw = pd.DataFrame(
        {
            "price": random.lognormal(2, 1, 3000).round(2),
            "change": random.normal(0, 0.3, 3000).round(4),
            "seconds": 1.7e9 + random.integers(0, 86_400, 3000),
            "constant": 5.0,
            "empty": np.nan,
        }
    ).mask(random.random((3000, 5)) < 0.2)
    raw.assign(y=1).to_csv(tmp_path / "log.csv", index=False)
    roles = "".join(f'{name} = {{ role = "numeric" }}\n' for name in raw)
    (tmp_path / "s.toml").write_text(f'[columns]\ny = {{ role = "label" }}\n{roles}')
    mill.prepare(tmp_path / "log.csv", schema=tmp_path / "s.toml", part_rows=1000)
    result = mill.cluster(k=4, columns="price,change", labels=True)
    assert_raw_profiles(document_of(result), raw, labels_of(result), list(raw))
    assert (
        result.missing_note
        == "A missing number counts as its column's mean, with no flag to mark it."
    )


def test_lost_residuals_are_rebuilt_and_lost_counts_are_not_needed(mill, base, tmp_path):
    raw = make_rows(1500)
    raw[oracle.DENSE] = raw[oracle.DENSE].clip(-100_000, 100_000)
    mill.prepare(write_text(tmp_path / "day_0", raw), part_rows=600)
    before = {path: path.read_bytes() for path in (base / ".clickmill/residuals").iterdir()}
    min(before).write_bytes(b"garbled")
    mill.cluster(k=2)
    assert {path: path.read_bytes() for path in before} == before
    shutil.rmtree(base / ".clickmill/counts")
    result = mill.cluster(k=3, labels=True)
    assert_raw_profiles(document_of(result), raw, labels_of(result))


def test_every_clause_of_a_description_is_true_of_the_raw_rows(mill, real_data):
    path = real_data / "kaggle_train_head10k.tsv"
    mill.prepare(path)
    result = mill.cluster(columns="all,C9,C20", labels=True)
    raw, labels, kinds = oracle.read_text(path), labels_of(result), set()
    for profile in document_of(result)["profiles"]:
        rows, text = raw[labels == profile["cluster"]], profile["description"]
        assert text.startswith(
            f"In its {len(rows):,} rows ({percent(len(rows) / len(raw))} of all)"
        )
        assert f"the click rate is {percent(rows['label'].mean())} (" in text
        interval = stats.binomtest(int(rows["label"].sum()), len(rows)).proportion_ci(
            method="wilson"
        )
        assert profile["click_rate_interval"] == pytest.approx(list(interval), abs=1e-6)
        medians = re.findall(r"median of (\w+) is (\S+)( where present)? \((\S+) overall", text)
        for name, median, where, overall in medians:
            assert (median, overall) == (number(rows[name].median()), number(raw[name].median()))
            assert bool(where) == rows[name].isna().any()
            assert rows[name].isna().mean() <= 0.5
        shares = re.findall(r'(\w+) is (missing|present|"\w+") in (.+?) \((.+?) overall', text)
        for name, state, share, overall in shares:
            has = {"missing": raw[name].isna(), "present": raw[name].notna()}.get(state)
            has = raw[name].fillna("") == state.strip('"') if has is None else has
            assert (share, overall) == (percent(has[rows.index].mean()), percent(has.mean()))
            kinds.add(state[0])
        assert len(medians) + len(shares) == 3
    assert kinds >= {"m", '"'}


def test_shares_never_round_to_none_or_all():
    shares = [0, 1e-7, 0.0042, 0.0996, 0.9949, 0.9999, 1]
    expected = ["0%", "under 0.01%", "0.42%", "10%", "99%", "over 99%", "100%"]
    assert list(map(percent, shares)) == expected
