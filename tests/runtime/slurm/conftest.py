"""These fixtures provide a real Slurm cluster, and a local run to compare its results with."""

import os
import shutil
import tempfile

import pytest

import clickmill
from tests.support.commands import contents, wait_until
from tests.support.slurm import Slurm

OPTIONS = {"part_rows": 1000, "min_count": 3}


@pytest.fixture(scope="session")
def _cluster():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "munged", "ip"))):
        pytest.skip("needs root, and Debian's slurm-wlm, munge and iproute2")
    # The path must be short, because it becomes part of a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Slurm(folder)
        Slurm(folder).manage("down")


@pytest.fixture
def slurm(_cluster):
    """Yields the running cluster with an empty queue, and cancels any jobs that the test leaves."""
    _cluster.manage("up")
    wait_until(lambda: not _cluster.jobs())
    yield _cluster
    for job in _cluster.jobs():
        _cluster.call("scancel", job)


@pytest.fixture(scope="session")
def _reference(_cluster, tmp_path_factory):
    """Returns a workspace in which `run` has processed two synthetic days without Slurm."""
    base = tmp_path_factory.mktemp("reference")
    clickmill.synth(base_dir=base, days="0-1", rows=50_000, quiet=True)
    clickmill.run(base_dir=base, quiet=True, **OPTIONS)
    return base


@pytest.fixture
def run(_reference, base):
    """Returns the arguments that repeat the reference run in this test's workspace."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    return "run", _reference / "crit_orig", "--base-dir", base, *flags


@pytest.fixture
def assert_right(_reference, base):
    """Returns a function that checks a workspace's results against the reference run.

    It also checks that no run has left its private folder behind.
    """

    def check(folder=base):
        assert contents(folder) == contents(_reference)
        assert not list(folder.glob("runs/*/private"))

    return check
