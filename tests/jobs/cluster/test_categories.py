"""Clustering by categories and by missing cells equals KMeans on rows that are built in full."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.decomposition import PCA

import clickmill
from clickmill import DataError, UsageError
from clickmill.jobs.cluster.columns import match_columns
from clickmill.runtime import sizing
from clickmill.schema import Schema
from tests.support import oracle
from tests.support.commands import contents, last_log
from tests.support.rows import make_rows, write_text
from tests.support.segments import CATEGORIES, document_of, full_rows, labels_of, planted_rows


@pytest.mark.parametrize(
    ("columns", "missing"), [("all", "flag"), ("I1,C6,I6,C9,C20", "zero"), ("C2,I3,C22", "flag")]
)
def test_real_rows_reach_a_fixed_point_of_lloyd(mill, real_data, columns, missing):
    path = real_data / "kaggle_train_head10k.tsv"
    mill.prepare(path, part_rows=4000)
    result = mill.cluster(k=11, n_init=1, tol=0, columns=columns, missing=missing, labels=True)
    found = document_of(result)
    rows, labels = full_rows(oracle.read_text(path), found), labels_of(result)
    expected, inertia = oracle.nearest(rows, found["centers"])
    assert (labels == expected).all()
    assert found["inertia"] == pytest.approx(inertia, rel=1e-5)
    means = [rows[labels == cluster].mean(axis=0) for cluster in range(11)]
    np.testing.assert_allclose(found["centers"], means, atol=1e-5)
    shown = np.sort(np.random.default_rng(0).choice(10_000, 2000, False, shuffle=False))
    explained = PCA(2, svd_solver="full").fit(rows[shown]).explained_variance_ratio_.sum()
    assert found["map"]["variance_share"] == pytest.approx(explained, abs=2e-3)


def test_segments_that_differ_only_in_categories_are_found(mill, tmp_path):
    rows, segments = planted_rows(6000)
    mill.prepare(write_text(tmp_path / "day_0", rows))
    for columns in ["all", *CATEGORIES], CATEGORIES:
        result = mill.cluster(k=4, columns=columns, labels=True)
        assert metrics.adjusted_rand_score(segments, labels_of(result)) > 0.99
    largest = max(document_of(result)["profiles"], key=lambda profile: profile["size"])
    assert largest["columns"]["C2"]["top"][0]["value"] == "a0000100"
    by_numbers = mill.cluster(columns="all")
    assert metrics.adjusted_rand_score(segments, labels_of(by_numbers)) < 0.05


@pytest.mark.parametrize(
    ("numbers", "category_count", "values", "k"),
    [([], 5, 50, 4), ([], 2, 20, 3), (["all"], 5, 2, 4)],
)
def test_segments_with_many_values_each_are_found(
    mill, tmp_path, numbers, category_count, values, k
):
    rows, segments = planted_rows(4000, shares=[1 / k] * k)
    random = np.random.default_rng(1)
    for name in CATEGORIES:
        cells = 2**31 + segments * values + random.integers(values, size=len(rows))
        rows[name] = [f"{cell:08x}" for cell in cells]
    mill.prepare(write_text(tmp_path / "day_0", rows), min_count=2)
    result = mill.cluster(k=k, columns=[*numbers, *CATEGORIES[:category_count]], labels=True)
    assert metrics.adjusted_rand_score(segments, labels_of(result)) > 0.99


def test_flag_tells_missing_cells_from_zeros(mill, tmp_path):
    kind = np.arange(900) % 3
    rows = make_rows(900).assign(I1=pd.array(np.choose(kind, [0, 500, 0]), "Int64"))
    rows.loc[kind == 2, "I1"] = pd.NA
    mill.prepare(write_text(tmp_path / "day_0", rows))
    zero = mill.cluster(k=2, columns="I1")
    assert (sorted(zero.sizes), zero.missing) == ([300, 600], "zero")
    assert "counts as 0" in zero.missing_note
    flag = mill.cluster(k=3, missing="flag", labels=True)
    assert metrics.adjusted_rand_score(kind, labels_of(flag)) == 1
    [pattern] = [segment for segment in flag.segments if segment.is_missing_pattern]
    assert pattern.cluster == labels_of(flag)[2]
    assert "I1 is missing in 100% (33% overall)" in pattern.description


@pytest.mark.slow
def test_workers_parts_and_scratch_files_do_not_change_the_result(
    mill, base, tmp_path, monkeypatch
):
    day = write_text(tmp_path / "day_0", make_rows(3000))
    options = {"k": 5, "columns": "I1,I2,I3,C1,C2", "missing": "flag"}
    clickmill.prepare(day, base_dir=tmp_path / "other")
    expected = document_of(clickmill.cluster(base_dir=tmp_path / "other", **options))
    mill.prepare(day, part_rows=700)
    monkeypatch.setattr(sizing, "SMALL_BYTES", 0)
    found = document_of(mill.cluster(memory_limit="200MB", **options))
    assert "to scratch files" in last_log(base)
    assert found.pop("inertia") == pytest.approx(expected.pop("inertia"))
    assert found == expected


def test_columns_that_cannot_be_clustered_are_refused_by_name(mill, base, tmp_path):
    day = write_text(tmp_path / "day_0", make_rows(200))
    mill.run(day, k=2)
    before = contents(base)
    with pytest.raises(UsageError, match="DBSCAN takes only numeric columns, and C3 is a category"):
        mill.cluster(algorithm="dbscan", columns="I1,C3")
    with pytest.raises(UsageError, match="different columns from I1 to I13 and C1 to C26"):
        mill.cluster(columns="I1,C27")
    assert contents(base) == before
    mill.prepare(recipe="hash")
    with pytest.raises(UsageError, match="cannot take C3, because the recipe hash"):
        mill.cluster(columns="C3")
    day.unlink()
    next((base / ".clickmill/residuals").iterdir()).unlink()
    with pytest.raises(DataError, match="which cells of day_0 were missing"):
        mill.cluster(missing="flag")
    assert document_of(mill.cluster(k=3))["profiles"][0]["columns"] == {}


def test_name_with_a_comma_can_be_given_in_a_list():
    schema = Schema("y", ("x",), ("City, St", "st"))
    assert match_columns(["st", "city", "st", "all"], schema) == ("x", "st", "City, St")
