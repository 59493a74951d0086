"""clickmill's DBSCAN agrees with scikit-learn's, and chooses a suitable eps."""

import json
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.cluster import DBSCAN
from sklearn.neighbors import NearestNeighbors

import clickmill
from clickmill.clustering import dbscan
from tests.support import oracle
from tests.support.commands import clickmill_command, contents
from tests.support.rows import make_rows, write_parquet, write_text


def assert_like_sklearn(rows, labels, eps, min_samples):
    """Checks the labels against scikit-learn's DBSCAN.

    A border point may join any cluster that reaches it, and ours takes the nearest.
    """
    rows = np.asarray(rows, np.float64)
    model = DBSCAN(eps, min_samples=min_samples, algorithm="kd_tree").fit(rows)
    cores = model.core_sample_indices_
    np.testing.assert_array_equal(labels[cores], model.labels_[cores])
    np.testing.assert_array_equal(labels == -1, model.labels_ == -1)
    for row in np.setdiff1d(np.flatnonzero(labels >= 0), cores):
        squares = ((rows[cores] - rows[row]) ** 2).sum(axis=1)
        assert labels[row] in model.labels_[cores][squares == squares.min()]
    return model


@pytest.mark.parametrize(("size", "columns"), [(1, 1), (32, 2), (33, 13), (1025, 3), (3000, 5)])
@pytest.mark.parametrize(("eps", "min_samples"), [(0.1, 1), (1, 3), (2, 9), (5**0.5, 40), (99, 5)])
def test_fit_equals_sklearn_where_many_rows_lie_at_exactly_eps(size, columns, eps, min_samples):
    random = np.random.default_rng(size)
    rows = np.rint(random.standard_t(2, (size, columns)) * 2).astype(np.float32)
    cores = dbscan.fit(rows, eps, min_samples)
    model = assert_like_sklearn(rows, cores.label(rows), eps, min_samples)
    assert cores.summary.core_rows == len(model.core_sample_indices_)
    assert cores.summary.clusters == model.labels_.max() + 1


def test_chain_across_three_levels_of_the_tree_is_one_cluster():
    rows = np.random.default_rng(0).permutation(np.arange(40_000, dtype=np.float32))[:, None]
    assert set(dbscan.fit(rows, 1, 2).label(rows)) == {0}
    assert dbscan.fit(rows[rows[:, 0] % 1000 > 0], 1, 2).summary.clusters == 40


@pytest.mark.parametrize("scale", [1, 2.0**-70, 2.0**40])
def test_rows_too_close_to_eps_for_float32_fall_on_the_right_side(scale):
    random = np.random.default_rng(0)
    centers = random.normal(0, 2, (500, 13))
    steps = random.normal(size=centers.shape)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True)
    rows = (np.concatenate([centers, centers + steps]) * scale).astype("f4")
    labels = dbscan.fit(rows, scale, 2).label(rows)
    assert_like_sklearn(rows, labels, scale, 2)
    assert 0.4 < (labels == -1).mean() < 0.6


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_ties_between_clusters_fall_as_in_the_last_release_on_any_number_of_threads(threads):
    grid = np.indices((200, 200), "f4").reshape(2, -1).T
    rows = grid[np.arange(len(grid)) ** 3 % 1009 < 600]
    model = dbscan.fit(rows, 1.0, 4, threads=threads)
    labels = model.label(grid, threads)
    np.testing.assert_array_equal(
        model.label(rows) == -1, DBSCAN(1, min_samples=4).fit_predict(rows) == -1
    )
    assert zlib.crc32(labels.astype("<i4").tobytes()) == 2594809412


@pytest.mark.parametrize("eps", [0.15, 0.3, 1])
def test_new_rows_take_the_cluster_of_the_nearest_core_point(eps):
    rows = np.random.default_rng(0).standard_t(3, (7000, 3)).astype("f4")
    sample = rows[:4000]
    model = DBSCAN(eps, algorithm="kd_tree").fit(sample.astype(float))
    neighbors = NearestNeighbors(n_neighbors=1).fit(model.components_)
    distances, nearest = neighbors.kneighbors(rows.astype(float))
    clusters = model.labels_[model.core_sample_indices_][nearest[:, 0]]
    labels = dbscan.fit(sample, eps, 5, threads=3).label(rows, threads=3)
    np.testing.assert_array_equal(labels, np.where(distances[:, 0] <= eps, clusters, -1))


def test_eps_is_chosen_between_the_blobs_and_the_noise():
    random = np.random.default_rng(0)
    blobs = np.repeat(np.eye(3) * 10, 900, axis=0) + random.normal(0, 0.3, (2700, 3))
    rows = np.concatenate([blobs, blobs[:300], random.uniform(-30, 30, (150, 3))]).astype("f4")
    cores = dbscan.fit(rows, None, 7)
    distances = NearestNeighbors(n_neighbors=7).fit(rows.astype(float)).kneighbors(rows)[0][:, -1]
    percentiles = np.quantile(distances, np.linspace(0, 1, 101), method="inverted_cdf")
    np.testing.assert_allclose(cores.summary.k_distances, percentiles)
    assert cores.summary.clusters == 3
    assert (cores.label(rows[-150:]) == -1).mean() > 0.95
    assert dbscan.fit(np.ones((9, 2), "f4"), None, 50).summary.clusters == 0


def by_sklearn(rows, weights, eps, min_samples):
    """Stands in for an external solver, and rounds eps to float32 as cuML does."""
    model = DBSCAN(float(np.float32(eps)), min_samples=min_samples, algorithm="kd_tree")
    model.fit(rows, sample_weight=weights)
    return np.where(np.isin(np.arange(len(rows)), model.core_sample_indices_), model.labels_, -1)


@pytest.mark.parametrize("seed", range(6))
def test_chosen_eps_gives_the_same_core_points_in_a_solver_with_float32_eps(seed):
    rows = np.random.default_rng(seed).normal(size=(300, 3)).astype("f4")
    ours = dbscan.fit(rows, None, 5).summary
    assert ours == dbscan.fit(rows, None, 5, by_sklearn).summary
    assert ours.eps == float(np.float32(ours.eps))


@pytest.mark.parametrize("eps", [0.1, 0.7])
def test_given_eps_gives_the_same_core_points_in_a_solver_with_float32_eps(eps):
    rows = np.array([[0], [eps]], "f4")  # float32 rounds 0.1 up, and 0.7 down.
    expected = 2 if float(rows[1, 0]) <= eps else 0
    assert dbscan.fit(rows, eps, 2, by_sklearn).summary.core_rows == expected


def test_eps_is_chosen_from_all_kinds_of_rows_where_they_alternate():
    rows = np.random.default_rng(0).normal(size=(2 * dbscan.CURVE_ROWS, 2)).astype("f4")
    rows[::2] = 50
    distances = dbscan.fit(rows, None, 5).summary.k_distances
    assert distances[45] == 0 < distances[55]


def test_other_solver_is_compared_first():
    rows = np.random.default_rng(0).integers(0, 30, (500, 2)).astype("f4")
    assert_like_sklearn(rows, dbscan.fit(rows, 1.5, 6, by_sklearn).label(rows), 1.5, 6)
    with pytest.raises(clickmill.ResourceError, match="does not agree"):
        dbscan.fit(rows, 1.5, 6, lambda *given: np.minimum(by_sklearn(*given), 0))


@pytest.mark.slow
def test_real_rows_equal_sklearn(mill, base, real_data):
    mill.prepare(real_data / "kaggle_train_head10k.tsv", part_rows=3000)
    result = mill.cluster(algorithm="dbscan", eps=1.0, labels=True)
    rows = pd.read_parquet(base / "crit_parquet", columns=oracle.DENSE)
    labels = pd.read_parquet(result.labels)["cluster"].to_numpy()
    assert_like_sklearn(rows, labels, 1.0, 5)
    assert (result.noise, *result.sizes) == tuple(np.bincount(labels + 1))
    assert len(result.sizes) > 3
    assert not result.approximate


def test_rows_beyond_the_sample_take_the_nearest_core_points_cluster(mill, base, tmp_path):
    day = write_text(tmp_path / "day_0", make_rows(3000))
    options = {"algorithm": "dbscan", "eps": 0.1, "sample": 1000, "columns": "I3,I9", "seed": 5}
    result = mill.run(day, part_rows=700, labels=True, **options).cluster
    assert (result.approximate, result.sample_rows) == (True, 1000)
    rows = pd.read_parquet(base / "crit_parquet", columns=["I3", "I9"]).to_numpy(float)
    sample = rows[np.sort(np.random.default_rng(5).choice(3000, 1000, False, shuffle=False))]
    model = DBSCAN(0.1, algorithm="kd_tree").fit(sample)
    distances, nearest = NearestNeighbors(n_neighbors=1).fit(model.components_).kneighbors(rows)
    clusters = model.labels_[model.core_sample_indices_][nearest[:, 0]]
    expected = np.where(distances[:, 0] <= 0.1, clusters, -1)
    np.testing.assert_array_equal(pd.read_parquet(result.labels)["cluster"], expected)

    before = contents(base, ["clusters/dbscan.json"])
    assert mill.run().cluster.reused
    mill.cluster(algorithm="kmeans")
    assert mill.cluster(algorithm="dbscan").reused
    assert mill.run(part_rows=2000, labels=False).cluster.labels is None
    assert contents(base, ["clusters/dbscan.json", "clusters/dbscan-labels"]) == before
    mill.prepare(write_text(tmp_path / "day_1", make_rows(50, 1)))
    assert contents(base, ["clusters/dbscan.json"]) == before


def test_options_of_the_other_algorithm_are_refused(mill, base):
    table = pa.table({"I1": [0.5, np.inf]})
    write_parquet(base / "crit_parquet/a.parquet", table)
    with pytest.raises(clickmill.UsageError, match="--eps is for --algorithm dbscan"):
        mill.cluster(eps=1)
    with pytest.raises(clickmill.UsageError, match="-k is for --algorithm kmeans"):
        mill.cluster(algorithm="dbscan", k=3)
    with pytest.raises(clickmill.DataError, match="Column I1 holds"):
        mill.cluster(algorithm="dbscan", columns="I1")


@pytest.mark.slow
def test_old_script_gets_its_own_eps(base, client):
    table = oracle.prepared(make_rows(200))
    write_parquet(base / "crit_parquet/day_0.parquet", pa.Table.from_pandas(table))
    write_parquet(base / "crit_parquet/day_1.parquet", pa.Table.from_pandas(table)[:0])
    where = "--base-dir", base, "--scheduler", client.scheduler.address
    ran = clickmill_command("dask-main", "--clustering-algorithm", "DBSCAN", *where)
    found = json.loads((base / "clusters/dbscan.json").read_text())
    assert (found["eps"], found["min_samples"], found["noise"]) == (0.5, 5, 200)
    assert "0 clusters" in ran.stdout
