"""The batches that cuML's iterations run in, with scikit-learn as the other solver."""

import json
import threading
import time

import numpy as np
import pytest
from sklearn.cluster import KMeans

from clickmill import ResourceError
from clickmill.jobs.cluster import job, kmeans
from tests.support.commands import last_log
from tests.support.rows import make_rows, write_text


@pytest.fixture
def with_solver(mill, base, tmp_path, monkeypatch):
    """Makes `cluster` take `solver(rows, centers, iterations)`, from a start that is poor."""
    import pyarrow.parquet as pq

    mill.prepare(write_text(tmp_path / "day_0", make_rows(3000)), part_rows=1000)
    rows = pq.read_table(base / "crit_parquet").to_pandas().filter(like="I").to_numpy(np.float64)
    monkeypatch.setattr(job.ShardedRows, "start", lambda _, k, *__: [job.KMeansState(rows[: k[0]])])

    def install(solver):
        def make(session, *_):
            return lambda *given: session.runtime.wait_for(lambda: solver(rows, *given))

        monkeypatch.setattr(job, "takes_cuml", lambda *_: solver is not None)
        monkeypatch.setattr(job, "cuml_solver", make)
        return rows

    return install


def by_sklearn(rows, centers, iterations):
    model = KMeans(len(centers), init=centers, n_init=1, max_iter=iterations, tol=0).fit(rows)
    return model.cluster_centers_, model.n_iter_


@pytest.mark.parametrize("max_iter", [3, 12, 300])
def test_batches_grow_and_end_where_one_fit_would(mill, with_solver, max_iter):
    batches = []
    rows = with_solver(lambda *given: batches.append(given[2]) or by_sklearn(*given))
    result = mill.cluster(max_iter=max_iter, tol=0)
    whole = KMeans(8, init=rows[:8], n_init=1, max_iter=max_iter, tol=0).fit(rows)
    assert batches[:3] == {3: [3], 12: [4, 7], 300: [4, 8, 16]}[max_iter]
    assert result.inertia == pytest.approx(whole.inertia_, rel=1e-5)
    assert (result.converged, sum(result.sizes)) == (max_iter == 300, 3000)
    assert result.converged or result.iterations == max_iter


@pytest.mark.slow
def test_stalled_solver_is_an_error_and_our_own_goes_on(mill, base, with_solver, monkeypatch):
    released = threading.Event()
    with_solver(lambda *given: by_sklearn(*given) if given[2] == 4 else released.wait())
    with monkeypatch.context() as patch:
        patch.setattr(kmeans, "STALL_SECONDS", 2)
        patch.setattr(kmeans, "STALL_LOADS", 0)
        with pytest.raises(ResourceError, match="stalled"):
            mill.cluster()
    released.set()
    with_solver(None)
    assert json.loads(mill.cluster().path.read_text())["converged"]
    assert "going on from iteration 5" in last_log(base)


@pytest.mark.slow
def test_stalled_pass_of_our_own_is_an_error(mill, with_solver, monkeypatch):
    with_solver(None)
    monkeypatch.setattr(kmeans, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(kmeans, "STALL_LOADS", 0)
    monkeypatch.setattr("clickmill.clustering.shards.sums", lambda *_: time.sleep(2.5))
    with pytest.raises(ResourceError, match="stalled"):
        mill.cluster()


def test_centers_that_are_no_numbers_are_refused(mill, with_solver):
    with_solver(lambda _, centers, __: (centers * np.nan, 1))
    with pytest.raises(ResourceError, match="not finite"):
        mill.cluster()
