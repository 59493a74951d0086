"""These tests run in numba-cuda's simulator, or with --gpu on real hardware."""

import functools

import pytest

import clickmill
from clickmill.backends import GPU, using


@pytest.fixture(autouse=True)
def is_real(request, monkeypatch):
    if request.config.getoption("--gpu"):
        return True
    pytest.importorskip("numba_cuda", reason="needs numba-cuda, from the dev extra")
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    from tests.support import simulation

    simulation.be_strict(monkeypatch, simulation.in_simulator)
    return False


@pytest.fixture
def many_rows(is_real, monkeypatch):
    """For more rows than the simulator can take."""
    if not is_real:
        from tests.support import simulation

        simulation.be_strict(monkeypatch, simulation.on_one_thread)


@pytest.fixture
def on_gpu(is_real):
    with using(GPU):
        yield


@pytest.fixture(scope="module")
def gpu_client(tmp_path_factory):
    """A real cluster within this process, so that its worker shares the test's strictness."""
    from distributed import Client, LocalCluster

    options = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options |= {"host": "127.0.0.1", "protocol": "tcp://", "memory_limit": 0}
    folder = str(tmp_path_factory.mktemp("dask"))
    with (
        LocalCluster(None, 1, 2, processes=False, local_directory=folder, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def on(tmp_path, gpu_client):
    """`on("gpu").run(...)` runs a job on that backend, in a workspace named after it."""

    class Jobs:
        def __init__(self, backend, name=None):
            self.backend, self.base = backend, tmp_path / (name or backend)

        def __getattr__(self, job):
            where = {"base_dir": self.base, "client": gpu_client, "backend": self.backend}
            return functools.partial(getattr(clickmill, job), **where)

    return Jobs
