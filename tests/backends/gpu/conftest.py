"""These fixtures run the GPU tests on the host build, or with --gpu on a real GPU.

The CPU backend gives the expected results. `make gpu-check` runs these tests with nothing but
pytest, so those that need another package must skip without it.
"""

import functools

import pytest

import clickmill
from clickmill.backends import GPU, BackendSettings, using
from clickmill.backends.gpu import devices
from clickmill.backends.gpu.environment import ON_HOST
from tests.support.strict_device import StrictDevice


@pytest.fixture(autouse=True)
def is_real(request, monkeypatch):
    """Selects the real GPU under --gpu, or else the host build, and returns whether it is real."""
    if request.config.getoption("--gpu"):
        monkeypatch.delenv(ON_HOST, raising=False)
        return True
    monkeypatch.setenv(ON_HOST, "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "device_class", lambda: StrictDevice)
    return False


@pytest.fixture
def gpu(is_real):
    """Yields the GPU backend, set up as it is within a task."""
    with using(BackendSettings(GPU).load()) as backend:
        yield backend
    backend.end_job()


@pytest.fixture
def on(tmp_path, client):
    """Returns a class with which `on("gpu").run(...)` runs a job on that backend.

    The workspace is named after the backend. The GPU's jobs run in this process, and the CPU's on
    the shared cluster.
    """

    class Jobs:
        def __init__(self, backend, name=None):
            self.backend, self.base = backend, tmp_path / (name or backend)

        def __getattr__(self, job):
            where = {"gpus": 1} if self.backend == GPU else {"client": client}
            where |= {"base_dir": self.base, "backend": self.backend, "quiet": True}
            return functools.partial(getattr(clickmill, job), **where)

    return Jobs


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory, client):
    """Returns a function that gives the paths of two synthetic days with `rows` rows each."""

    @functools.cache
    def days(rows, form="text"):
        base = tmp_path_factory.mktemp("days")
        clickmill.synth(
            base_dir=base, client=client, days="0-1", rows=rows, format=form, quiet=True
        )
        return sorted((base / "crit_orig").glob("day*"))

    return days
