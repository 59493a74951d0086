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
    with tempfile.TemporaryDirectory() as folder:  # Short, for the name of a socket.
        os.chmod(folder, 0o755)
        yield Slurm(folder)
        Slurm(folder).manage("down")


@pytest.fixture
def slurm(_cluster):
    _cluster.manage("up")
    wait_until(lambda: not _cluster.jobs())
    yield _cluster
    for job in _cluster.jobs():
        _cluster.call("scancel", job)


@pytest.fixture(scope="session")
def _reference(_cluster, tmp_path_factory):
    base = tmp_path_factory.mktemp("reference")
    clickmill.synth(base_dir=base, days="0-1", rows=50_000, quiet=True)
    clickmill.run(base_dir=base, quiet=True, **OPTIONS)
    return base


@pytest.fixture
def run(_reference, base):
    """The command that the reference ran on this machine alone."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    return "run", _reference / "crit_orig", "--base-dir", base, *flags


@pytest.fixture
def assert_right(_reference, base):
    def check(folder=base):
        assert contents(folder) == contents(_reference)
        assert not list(folder.glob("runs/*/private"))

    return check
