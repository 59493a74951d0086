"""KMeans works with an external solver, for which scikit-learn stands in for cuML."""

import json
import threading
import time

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans

from clickmill import ResourceError, UsageError
from clickmill.jobs.cluster import job, kmeans_fit
from clickmill.jobs.cluster.options import COMMAND, ClusterOptions
from clickmill.jobs.command import Invocation
from tests.support.commands import last_log
from tests.support.rows import make_rows, write_text


class SklearnSolver:
    """A solver that starts from the first rows, which is so poor that it needs many batches."""

    def __init__(self, rows):
        self.rows = rows
        self.batch_sizes = []

    def __call__(self, centers, max_iter):
        start = centers if self.batch_sizes else self.rows[: len(centers)]
        self.batch_sizes.append(max_iter)
        model = KMeans(len(start), init=start, n_init=1, max_iter=max_iter, tol=0).fit(self.rows)
        return model.cluster_centers_, model.n_iter_


@pytest.fixture
def rows(mill, base, tmp_path):
    mill.prepare(write_text(tmp_path / "day_0", make_rows(3000)), part_rows=1000)
    return pd.read_parquet(base / "crit_parquet").filter(like="I").to_numpy(np.float64)


@pytest.fixture
def cluster_with(base, client, rows):
    def cluster(solver, **options):
        invocation = Invocation(COMMAND, ClusterOptions.parse(options), base, client=client)
        return job.execute(invocation, solver)

    return cluster


@pytest.fixture
def short_stall_timeout(monkeypatch):
    monkeypatch.setattr(kmeans_fit, "STALL_SECONDS", 2)
    monkeypatch.setattr(kmeans_fit, "STALL_LOADS", 0)


@pytest.mark.parametrize(("max_iter", "batch_sizes"), [(3, [3]), (12, [4, 7]), (300, [4, 8, 16])])
def test_batches_grow_and_end_where_one_fit_would(cluster_with, rows, max_iter, batch_sizes):
    solver = SklearnSolver(rows)
    result = cluster_with(solver, max_iter=max_iter, tol=0, n_init=1)
    whole = KMeans(8, init=rows[:8], n_init=1, max_iter=max_iter, tol=0).fit(rows)
    assert solver.batch_sizes[:3] == batch_sizes
    assert result.inertia == pytest.approx(whole.inertia_, rel=1e-5)
    assert (result.converged, sum(result.sizes)) == (max_iter == 300, 3000)
    assert result.converged or result.iterations == max_iter


@pytest.mark.slow
@pytest.mark.usefixtures("short_stall_timeout")
def test_stalled_solver_is_an_error_and_the_native_one_resumes(
    mill, base, cluster_with, rows, monkeypatch
):
    released = threading.Event()
    solver = SklearnSolver(rows)

    def stall_in_second_batch(centers, max_iter):
        return released.wait() if solver.batch_sizes else solver(centers, max_iter)

    try:
        with pytest.raises(ResourceError, match="stalled"):
            cluster_with(stall_in_second_batch)
    finally:
        released.set()
    monkeypatch.undo()
    assert json.loads(mill.cluster().path.read_text())["converged"]
    assert "going on from iteration 5" in last_log(base)


@pytest.mark.slow
@pytest.mark.usefixtures("rows", "short_stall_timeout")
def test_stalled_native_pass_is_an_error(mill, monkeypatch):
    monkeypatch.setattr("clickmill.clustering.shards.sums", lambda *_: time.sleep(4))
    with pytest.raises(ResourceError, match="stalled"):
        mill.cluster(n_init=1, max_iter=1)


def test_centers_that_are_not_finite_and_sweeps_are_refused(cluster_with):
    with pytest.raises(ResourceError, match="not finite"):
        cluster_with(lambda centers, _: (centers * np.nan, 1), n_init=1)
    with pytest.raises(UsageError, match="only one k"):
        cluster_with(lambda centers, _: (centers, 1), k="2,3")
