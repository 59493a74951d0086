"""Cluster profiles, sweeps over k and saved centers agree with pandas and scikit-learn."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.decomposition import PCA

import clickmill
from clickmill.jobs.cluster import sample
from clickmill.jobs.synth import rows as planted
from tests.support import oracle
from tests.support.clients import WatchedClient
from tests.support.commands import last_log
from tests.support.rows import make_rows, write_text

close = pytest.approx


@pytest.mark.parametrize("options", [{"k": 5}, {"algorithm": "dbscan", "eps": 1.3}])
def test_profiles_of_real_rows(mill, base, real_data, tmp_path, options):
    raw = oracle.read_text(real_data / "kaggle_train_head10k.tsv")
    days = [write_text(tmp_path / "day_0", raw[:7000]), write_text(tmp_path / "day_1", raw[7000:])]
    result = mill.run(days, part_rows=3000, labels=True, **options).cluster
    found, rows = json.loads(result.path.read_text()), pd.read_parquet(base / "crit_parquet")
    labels, dense = pd.read_parquet(result.labels)["cluster"], rows[oracle.DENSE].astype(float)
    assert [each["cluster"] for each in found["profiles"]] == list(range(labels.max() + 1))
    for each in found["profiles"]:
        own = labels == each["cluster"]
        rate = raw["label"][own].mean()
        assert (each["size"], each["click_rate"]) == (own.sum(), close(rate))
        assert each["lift"] == close(rate / raw["label"].mean())
        assert each["days"] == close({"day_0": own[:7000].mean(), "day_1": own[7000:].mean()})
        typical = {name: oracle.logarithms(raw[name][own]).mean() for name in oracle.DENSE}
        assert {n: np.log1p(x) for n, x in each["center"].items()} == close(typical, abs=0.03)
        deviations = dense[own].mean()
        for entry, largest in zip(each["distinctive"], deviations.abs().nlargest(3), strict=True):
            assert entry["deviation"] == close(deviations[entry["column"]], abs=0.02)
            assert abs(entry["deviation"]) == close(largest, abs=0.02)
        for entry in each["categories"]:
            has = raw[entry["column"]].fillna("") == (entry["value"] or "")
            assert (entry["share"], entry["lift"]) == close(
                (has[own].mean(), has[own].mean() / has.mean())
            )
            assert entry["lift"] > 1
    assert sum(len(each["categories"]) for each in found["profiles"]) > 5
    shown = np.sort(np.random.default_rng(0).choice(10_000, 2000, False, shuffle=False))
    assert (found["profile_sample_rows"], found["map"]["cluster"]) == (10_000, list(labels[shown]))
    projected = PCA(2).fit(dense.iloc[shown])
    np.testing.assert_allclose(
        np.abs(found["map"]["y"]), np.abs(projected.transform(dense.iloc[shown])[:, 1]), atol=2e-3
    )
    assert found["map"]["variance_share"] == close(
        projected.explained_variance_ratio_.sum(), abs=1e-3
    )


@pytest.mark.parametrize("options", [{"k": 2}, {"algorithm": "dbscan", "eps": 0.5}])
def test_profiles_and_map_speak_for_all_of_a_sorted_day(mill, tmp_path, monkeypatch, options):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 500)
    is_late = np.arange(3000) >= 2000
    rows = make_rows(3000).assign(
        I1=np.where(is_late, 5000, 1), C1=np.where(is_late, "bbbbbbbb", "aaaaaaaa")
    )
    mill.prepare(write_text(tmp_path / "day_0", rows), part_rows=700)
    path = mill.cluster(columns="I1", **options).path
    found = json.loads(path.read_text())
    marks = {
        each["size"]: (each["categories"][0]["value"], each["categories"][0]["share"])
        for each in found["profiles"]
    }
    assert marks == {2000: ("aaaaaaaa", 1), 1000: ("bbbbbbbb", 1)}
    assert found["profile_sample_rows"] == len(found["map"]["x"]) == 500
    shares = np.bincount(found["map"]["cluster"]) / 500
    assert shares == close(np.divide(found["sizes"], 3000), abs=0.07)

    path.unlink()
    mill.prepare(part_rows=3000)
    again = json.loads(mill.cluster().path.read_text())
    assert (again["profiles"], again["map"]) == (found["profiles"], found["map"])


@pytest.mark.slow
def test_sweep_shares_its_passes_and_equals_single_fits(mill, base, client, real_data):
    mill.prepare(real_data / "kaggle_train_head10k.tsv", part_rows=4000)
    with WatchedClient(client) as shorter, WatchedClient(client) as longer:
        # Without an earlier clustering, neither run has ids to match.
        mill.cluster(k="1-3,6", n_init=2, max_iter=1, client=shorter).path.unlink()
        fits = json.loads(mill.cluster(max_iter=2, client=longer).path.read_text())["sweep"]["fits"]
    # Several fits took a second iteration, which cost one more task on each worker in all.
    assert sum(fit["iterations"] == 2 for fit in fits) > 1
    assert longer.task_count - shorter.task_count == len(client.nthreads())
    result = mill.cluster(max_iter=300)
    sweep = json.loads(result.path.read_text())["sweep"]
    rows = pd.read_parquet(base / "crit_parquet", columns=oracle.DENSE).to_numpy(float)
    sample = np.sort(np.random.default_rng(100).choice(10_000, 5000, False, shuffle=False))
    assert sweep["fits"][0]["silhouette"] is sweep["fits"][0]["davies_bouldin"] is None
    for fit in sweep["fits"][1:]:
        labels, inertia = oracle.nearest(rows, fit["centers"])
        assert fit["inertia"] == close(inertia, rel=1e-5)
        assert fit["davies_bouldin"] == close(metrics.davies_bouldin_score(rows, labels), rel=0.01)
        assert fit["silhouette"] == close(
            metrics.silhouette_score(rows[sample], labels[sample]), abs=1e-5
        )
    [best] = [fit for fit in sweep["fits"] if fit["k"] == sweep["suggested_k"]]
    assert best["k"] in sweep["candidates"]
    assert (result.k, result.swept_k, result.inertia) == (best["k"], (1, 2, 3, 6), best["inertia"])
    assert mill.cluster().reused
    centers = json.loads(mill.cluster(k=6).path.read_text())["centers"]
    assert sorted(centers) == sorted(sweep["fits"][3]["centers"])


@pytest.mark.slow
def test_planted_segments_are_the_largest_clusters(mill, base):
    size = planted.BLOCK_ROWS
    mill.synth(days=0, rows=size)
    result = mill.run(k="2-8", labels=True).cluster
    _, segments = planted.draw_block(0, 0, 0, size)
    labels = pd.read_parquet(result.labels)["cluster"]
    assert metrics.adjusted_rand_score(segments, labels) > 0.85
    largest = np.argsort(result.sizes)[::-1][:6]
    assert [np.bincount(segments[labels == each]).argmax() for each in largest] == list(range(6))
    profiles = json.loads(result.path.read_text())["profiles"]
    assert all(profiles[each]["categories"][0]["column"] != "C3" for each in largest)
    assert max(largest, key=lambda each: profiles[each]["lift"]) == largest[4]


def test_saved_centers_label_new_days_without_a_fit(mill, base, tmp_path):
    days = [write_text(tmp_path / f"day_{n}", make_rows(800, n)) for n in range(3)]
    first = mill.run(days[0], fit_days="0", k=4, columns="I3,I9").cluster
    centers = json.loads(first.path.read_text())["centers"]
    saved = shutil.copy(first.path, tmp_path / "saved.json")
    for new, options in (days[1], {"centers": first.path, "labels": True}), (days[2], {}):
        result = mill.run(new, **options).cluster
        assert json.loads(result.path.read_text())["centers"] == centers
        assert "kmeans:" not in last_log(base)
    labels, inertia = oracle.nearest(pd.read_parquet(base / "crit_parquet")[["I3", "I9"]], centers)
    assert list(pd.read_parquet(result.labels)["cluster"]) == list(labels)
    assert (result.inertia, result.iterations) == (close(inertia, rel=1e-5), 0)
    assert mill.run().cluster.reused

    mill.cluster(centers=saved)
    saved.unlink()
    assert mill.cluster().reused
    with pytest.raises(clickmill.DataError, match="would replace it with another fit"):
        mill.run(fit_days="all")
    assert mill.cluster(k=4).iterations
    with pytest.raises(clickmill.WorkspaceError, match="is damaged"):
        mill.cluster(centers=days[0])


def test_fit_that_is_given_its_own_centers_stays_whole(mill, tmp_path):
    path = mill.run(write_text(tmp_path / "day_0", make_rows(300)), k="2-3").cluster.path
    before = path.read_bytes()
    assert mill.cluster(centers=path, labels=True).labels.is_dir()
    assert path.read_bytes() == before


def test_no_k_is_suggested_for_equal_rows(mill, tmp_path):
    day = write_text(tmp_path / "day_0", make_rows(50).assign(I1=3))
    result = mill.run(day, k="2,3", columns="I1").cluster
    assert (result.k, json.loads(result.path.read_text())["sweep"]["suggested_k"]) == (2, None)


def test_stale_clusters_and_a_missing_transform_are_named(mill, base, tmp_path):
    days = [write_text(tmp_path / f"day_{n}", make_rows(300, n)) for n in range(2)]
    mill.run(days[0], fit_days="0")
    assert "describes earlier rows" not in (base / "report.html").read_text()
    mill.prepare(days[1])
    assert "kmeans.json describes earlier rows" in mill.report().path.read_text()
    (base / "transform/vocab/C4.parquet").unlink()
    for algorithm in "dbscan", "kmeans":
        with pytest.raises(clickmill.WorkspaceError, match=r"C4\.parquet is missing"):
            mill.cluster(algorithm=algorithm)
    assert mill.run().cluster.rows == 600


@pytest.mark.parametrize("k", ["0-3", "5-2", "4,,8", "2-500", 1.5, True])
def test_bad_lists_of_k_are_refused(mill, k):
    with pytest.raises(clickmill.UsageError, match="-k must be"):
        mill.cluster(k=k)
