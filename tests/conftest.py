"""This module holds the pytest options, hooks and fixtures that all tests share."""

import contextlib
import functools
import os
import subprocess
import warnings
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

# With telemetry, huggingface_hub would call the endpoint that it knew when it was imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Tests run side by side, and torch's threads would spin on the cores that the others need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

LONGEST_GROUPS = "prepare.test_nvtabular", "training.test_ranks", "slurm"
"""These groups take minutes. They start first, so that no process ends long after the others."""


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")
    parser.addoption("--gpu", action="store_true", help="run the GPU tests on a real GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Sends tests that share a costly fixture, or the Slurm cluster, to the same xdist worker."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
        ranks = {group: rank for rank, group in enumerate(LONGEST_GROUPS)}
        items.sort(key=lambda item: ranks.get(group_of(item), len(ranks)))


def group_of(item):
    """Returns a test's xdist group, which is its module or, for serving and Slurm, its folder."""
    folder = item.path.parent.name
    return folder if folder in ("serving", "slurm") else f"{folder}.{item.path.stem}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Reports a skipped test as failed under --no-skips."""
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def real_data():
    """Returns the folder of real Criteo rows, or skips the test if there is none."""
    folder = os.environ.get("CLICKMILL_REAL_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real Criteo rows: set CLICKMILL_REAL_DATA to their folder")
    return Path(folder).absolute()


@pytest.fixture
def training():
    """Makes `train` run in this process, or skips the test if torch is not installed."""
    from tests.support.training import in_this_process

    pytest.importorskip("torch", reason="needs the train extra")
    with in_this_process():
        yield


@pytest.fixture(scope="session")
def torchrec():
    """Returns the torchrec module, or skips the test if it is not installed."""
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("torchrec", reason="needs TorchRec: see docs/training.md")


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """Yields a client of the Dask cluster that most tests share.

    A job that is given no client starts clickmill's own cluster.
    """
    from distributed import Client, LocalCluster

    from clickmill.backends import host

    host().load_kernels()  # This compiles them once, so that the workers do not each have to.
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            local_directory=str(tmp_path_factory.mktemp("dask")),
            memory_limit="2GB",
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def base(tmp_path):
    """Returns the path of this test's workspace, which does not exist yet."""
    return tmp_path / "work"


@pytest.fixture
def mill(base, request):
    """Returns clickmill's jobs as methods that are bound to the test's workspace.

    They run on threads, as a user's do. They run on the shared Dask cluster instead if the test is
    slow anyway, or if it uses the fixture `client`. So does `predict`, which would start a cluster.
    """
    import clickmill

    is_on_dask = "client" in request.fixturenames or request.node.get_closest_marker("slow")

    class Jobs:
        def __getattr__(self, name):
            client = request.getfixturevalue("client") if is_on_dask or name == "predict" else None
            return functools.partial(getattr(clickmill, name), base_dir=base, client=client)

    return Jobs()


@pytest.fixture
def other_filesystem(tmp_path):
    """Yields a folder on which a tmpfs of 100 MB is mounted."""
    folder = tmp_path / "small"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", folder]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs root, to mount a tmpfs")
    yield folder
    subprocess.check_call(["umount", "--lazy", folder])


@pytest.fixture
def web(monkeypatch):
    """Yields an HTTP server on loopback, and shortens clickmill's pauses between retries."""
    from clickmill.storage.remote import retries
    from tests.support.servers import WebServer

    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    with contextlib.closing(WebServer()) as server:
        yield server
