"""KMeans agrees with scikit-learn, keeps its precision, and is reproducible."""

import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sklearn.base
import sklearn.cluster
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from clickmill import DataError, KMeans, UsageError
from clickmill.clustering import estimator, lloyd
from clickmill.clustering.sampling import draw_from_strata
from tests.support.oracle import DENSE, nearest
from tests.support.rows import write_parquet


def blobs(size=3000, columns=13, centers=10, spread=3.0):
    return make_blobs(size, columns, centers=centers, cluster_std=spread, random_state=size)[0]


@pytest.mark.parametrize(("columns", "k"), [(1, 3), (2, 1), (13, 8), (30, 64)])
@pytest.mark.parametrize(
    "limits", [{"max_iter": 1}, {"max_iter": 4}, {"tol": 0}, {"tol": 0.01}, {}]
)
def test_from_a_given_start_it_equals_scikit_learn(columns, k, limits):
    rows = blobs(columns=columns) * 50
    ours = KMeans(k, init=rows[:k], **limits).fit(rows)
    theirs = sklearn.cluster.KMeans(k, init=rows[:k], n_init=1, **limits).fit(rows)
    assert ours.n_iter_ == theirs.n_iter_
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-9)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)
    np.testing.assert_array_equal(ours.predict(rows + 9), theirs.predict(rows + 9))


def test_float32_far_from_zero_keeps_its_type_and_precision():
    rows = (blobs(spread=1) + 5000).astype(np.float32)
    ours = KMeans(8, init=rows[:8], max_iter=1).fit(rows)
    labels, _ = nearest(rows, rows[:8])
    means = [rows[labels == cluster].mean(axis=0, dtype=np.float64) for cluster in range(8)]
    assert ours.cluster_centers_.dtype == np.float32
    np.testing.assert_allclose(ours.cluster_centers_, means, atol=0.05)
    assert ours.inertia_ == pytest.approx(nearest(rows, ours.cluster_centers_)[1], rel=1e-6)


def far_groups(gap, dtype):
    """Makes four groups of width 2, two of which lie `gap` away from the others."""
    random = np.random.default_rng(0)
    groups = np.arange(2000) % 4
    rows = (random.normal(size=(4, 13)) * 10)[groups] + random.normal(size=(2000, 13)) * 2
    rows[groups >= 2, 0] += gap
    return rows.astype(dtype), groups


@pytest.mark.parametrize(("gap", "dtype"), [(1e4, "f4"), (1e6, "f4"), (1e7, "f4"), (1e11, "f8")])
def test_groups_that_lie_very_far_apart_are_told_apart(gap, dtype):
    rows, groups = far_groups(gap, dtype)
    for model in KMeans(4, random_state=0), KMeans(4, init=rows[:4], tol=0):
        assert adjusted_rand_score(groups, model.fit(rows).labels_) == 1
        means = [rows[model.labels_ == each].mean(axis=0, dtype=float) for each in range(4)]
        np.testing.assert_allclose(model.cluster_centers_, means, rtol=1e-7, atol=1e-4)


def test_cluster_tells_far_groups_apart_in_another_tools_parquet(mill, base):
    rows, groups = far_groups(1e6, "f8")
    write_parquet(base / "crit_parquet/a.parquet", pa.table(list(rows.T), DENSE))
    labels = pq.read_table(mill.cluster(k=4, labels=True).labels)["cluster"]
    assert adjusted_rand_score(groups, labels) == 1


@pytest.mark.parametrize("options", [{"k": 4}, {"algorithm": "dbscan", "eps": 12.0}])
def test_cluster_refuses_a_column_that_float32_would_blur(mill, base, options):
    path, rows = base / "crit_parquet/a.parquet", far_groups(1e9, "f8")[0]
    write_parquet(path, pa.table(list(rows.T), DENSE))
    with pytest.raises(DataError, match="Column I1 has more digits than float32"):
        mill.cluster(**options)
    # Rounding does no harm to values that only repeat.
    write_parquet(path, pa.table(list(np.repeat(rows[:4], 9, axis=0).T), DENSE))
    assert mill.cluster(**options).sizes == (9, 9, 9, 9)


def test_empty_cluster_takes_the_farthest_row_as_in_scikit_learn():
    rows = blobs()
    start = np.vstack([rows[:4], np.full(13, 1e4)])
    ours = KMeans(5, init=start).fit(rows)
    theirs = sklearn.cluster.KMeans(5, init=start, n_init=1).fit(rows)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-9)
    assert set(KMeans(6, init=np.zeros((6, 13))).fit_predict(rows)) == set(range(6))


def test_fewer_distinct_rows_than_clusters_and_as_many_clusters_as_rows():
    repeated = np.repeat(blobs()[:3], 50, axis=0)
    with pytest.warns(ConvergenceWarning, match="Only 3 of the 8 clusters have rows"):
        KMeans(8, random_state=0).fit(da.from_array(repeated, 70))
    with pytest.warns(ConvergenceWarning, match="Only 3 of the 8 clusters have rows"):
        fitted = KMeans(8, random_state=0, tol=0).fit(repeated)
    assert (len(set(fitted.labels_)), fitted.n_iter_) == (3, 1)
    assert fitted.inertia_ == pytest.approx(0, abs=1e-18)
    assert sorted(KMeans(5, random_state=0).fit_predict(blobs()[:5])) == [0, 1, 2, 3, 4]
    assert KMeans(1).fit([[3, 4]]).cluster_centers_.tolist() == [[3, 4]]


def test_own_start_is_as_good_as_scikit_learns():
    rows = blobs(150_000, centers=20).astype(np.float32)
    theirs = sklearn.cluster.KMeans(16, random_state=0).fit(rows)
    assert KMeans(16, random_state=0).fit(rows).inertia_ < 1.01 * theirs.inertia_


def test_cluster_too_small_for_the_sample_is_found():
    rows = blobs(1_000_000, columns=4, centers=3, spread=1).astype(np.float32)
    rows[[5, 500_000]] += 10_000
    for seed in range(3):
        assert np.bincount(KMeans(4, random_state=seed).fit(rows).labels_).min() == 2


def test_same_seed_gives_the_same_centers_for_any_threads_and_chunks(monkeypatch, client):
    rows, found = blobs(300_000, columns=8).astype(np.float32), []
    for threads in 1, 3:
        monkeypatch.setattr(estimator, "allocated_cores", lambda threads=threads: threads)
        found.append(KMeans(8, random_state=5).fit(rows).cluster_centers_)
    with client.as_current():
        found.append(KMeans(8, random_state=5).fit(da.from_array(rows, 70_001)).cluster_centers_)
    assert found[0].tobytes() == found[1].tobytes() == found[2].tobytes()


def test_any_ranges_draw_the_same_row_from_each_stratum():
    whole = draw_from_strata(0, 8000, 8, seed=3)
    np.testing.assert_array_equal(whole // 8, np.arange(1000))
    assert np.bincount(whole % 8).min() > 80
    ranges = (0, 3), (3, 3), (3, 4093), (4093, 8000)
    parts = [draw_from_strata(*span, 8, seed=3) for span in ranges]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_larger_sample_improves_the_start_keeps_outliers_and_ignores_the_chunks(monkeypatch):
    monkeypatch.setattr(lloyd, "MAX_SAMPLE_ROWS", 1000)
    rows = blobs(100_000, columns=8, centers=20).astype(np.float32)
    rows[[5, 50_000]] += 10_000
    first = KMeans(21, random_state=0, tol=1e-7).fit(rows)
    assert np.bincount(first.labels_).min() == 2
    monkeypatch.setattr(estimator, "CHUNK_ROWS", 7001)
    second = KMeans(21, random_state=0, tol=1e-7).fit(rows)
    assert first.cluster_centers_.tobytes() == second.cluster_centers_.tobytes()

    def first_pass():
        return KMeans(21, random_state=0, tol=np.inf).fit(rows).inertia_

    refined = first_pass()
    monkeypatch.setattr(lloyd, "LARGE_SAMPLE_MIN_CLUSTERS", 22)
    assert refined < first_pass()


@pytest.mark.parametrize("distributed", [False, True])
def test_unequal_and_empty_partitions_cover_every_row(client, distributed):
    rows = blobs(1050)
    array = da.from_array(rows, ((0, 3, 1000, 47), (6, 7)))
    if distributed:
        client.run(lambda dask_worker: dask_worker.state.log.clear())
        with client.as_current():
            fitted = KMeans(8, random_state=0).fit(array)
        assert "sums" in str(client.run(lambda dask_worker: list(dask_worker.state.log)))
    else:
        fitted = KMeans(8, random_state=0).fit(array)
    labels, inertia = nearest(rows, fitted.cluster_centers_)
    np.testing.assert_array_equal(fitted.labels_.compute(), labels)
    assert fitted.inertia_ == pytest.approx(inertia, rel=1e-12)


@pytest.mark.parametrize(
    ("settings", "rows", "error", "message"),
    [
        ({"n_clusters": 4}, np.eye(3), DataError, "4 clusters need at least as many rows"),
        ({}, np.empty((0, 3)), DataError, "there are 0"),
        ({}, np.arange(20), DataError, "table of numbers"),
        ({}, [["a"]] * 20, DataError, "table of numbers"),
        ({}, np.where(np.eye(40, 2, -30), np.nan, 1), DataError, "Column 0 holds missing"),
        ({}, np.where(np.eye(40, 2, 1), np.inf, 1), DataError, "Column 1 holds missing"),
        ({"n_clusters": 0}, np.eye(9), UsageError, "n_clusters"),
        ({"init": np.eye(2)}, np.eye(9), UsageError, r"shape \(8, 9\)"),
        ({"init": "best"}, np.eye(9), UsageError, "init must be"),
        ({"tol": -1}, np.eye(9), UsageError, "tol"),
    ],
)
def test_bad_input_gets_a_plain_error(settings, rows, error, message):
    with pytest.raises(error, match=message):
        KMeans(**settings).fit(rows)


def test_input_is_left_alone_and_the_estimator_can_be_cloned():
    rows = blobs()
    rows.flags.writeable = False
    model = sklearn.base.clone(KMeans(3, random_state=1)).set_params(max_iter=2).fit(rows[::2, ::2])
    assert model.cluster_centers_.shape == (3, 7)
    with pytest.raises(DataError, match="13 features"):
        model.predict(rows)


def test_it_fits_in_a_scikit_learn_pipeline():
    rows = np.array([[0.0], [1], [100], [101]])
    pipeline = make_pipeline(StandardScaler(), KMeans(2, n_init=1, random_state=0))
    first, second, third, fourth = pipeline.fit(rows).predict(rows)
    assert first == second != third == fourth
