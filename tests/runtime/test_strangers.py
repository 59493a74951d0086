"""Another user of the machine, who lacks a job's key, gets nothing from the job's ports."""

import os
import tempfile
from contextlib import closing

import psutil
import pytest

import clickmill
from clickmill.runtime import nccl
from clickmill.runtime.dask_config import LOOPBACK
from clickmill.runtime.local_workers import LocalWorkers
from tests.support.commands import wait_until
from tests.support.listeners import answered_client, listeners


def own_processes():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def test_check_notices_plain_dask_and_its_http_port():
    from distributed import LocalCluster

    before = set(listeners(own_processes()))
    options = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"}
    with LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **options):
        opened = set(listeners(own_processes())) - before
        assert [answered_client(address) for address in opened] == ["plain", "plain"]


def test_local_cluster_refuses_strangers_and_shows_its_key_nowhere(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, log = set(listeners(own_processes())), tmp_path / "workers.log"
    with closing(LocalWorkers()) as workers:
        client = workers.connect([None, None], 1, log)
        client.wait_for_workers(2)
        # A worker that replaces a lost one must be as closed as the first ones.
        lost, pid = client.run(os.getpid).popitem()
        psutil.Process(pid).kill()
        wait_until(lambda: len(client.nthreads().keys() - {lost}) == 2)

        opened = set(listeners(own_processes())) - before
        assert [host for host, _ in opened] == [LOOPBACK] * 3
        assert [answered_client(address) for address in opened] == [None] * 3
        assert client.submit(abs, -1).result() == 1

        key = client.security.tls_client_key.splitlines()[1]
        shown = [str((each.cmdline(), each.environ())) for each in own_processes()]
        shown += [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
        assert not any(key in text for text in shown)
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*/")} == {0o700}
    assert list(tmp_path.iterdir()) == [log]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("trusted", [None, "lo"])
def test_ucx_is_refused_unless_every_network_is_trusted(base, trusted):
    with pytest.raises(clickmill.UsageError, match="--trusted-network all"):
        clickmill.run(base_dir=base, ucx="auto", trusted_network=trusted)
    assert not base.exists()


def nccl_environments(client):
    def environment():
        return {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}

    return [client.run_on_scheduler(environment), *client.run(environment).values()]


@pytest.fixture
def set_on_workers(client, monkeypatch):
    """Yields a function that sets variables on the shared cluster's workers, for this test only."""

    def restore(saved):
        os.environ.clear()
        os.environ.update(saved)

    saved = client.run(lambda: dict(os.environ))
    monkeypatch.setattr(os, "environ", dict(os.environ))  # The scheduler is in this process.
    yield lambda **variables: client.run(lambda: os.environ.update(variables))
    for worker, variables in saved.items():
        client.run(restore, variables, workers=[worker])


def test_nccl_on_one_machine_stays_on_loopback_with_a_new_secret(client, set_on_workers):
    set_on_workers(NCCL_COMM_ID="127.0.0.1:1", NCCL_SOCKET_IFNAME="eth0")
    nccl.confine_on_cluster(client, "ib0")
    first, *others = nccl_environments(client)
    assert others == [first, first]
    assert (first["NCCL_SOCKET_IFNAME"], first["NCCL_RAS_ENABLE"]) == ("=lo", "0")
    nccl.confine_on_cluster(client, None)
    assert nccl_environments(client)[0]["NCCL_SOCKET_MAGIC"] != first["NCCL_SOCKET_MAGIC"]


def test_nccl_between_nodes_needs_a_trusted_network(client, set_on_workers):
    set_on_workers(SLURMD_NODENAME="elsewhere")
    with pytest.raises(clickmill.UsageError, match="cuml on several nodes needs --trusted-network"):
        nccl.confine_on_cluster(client, None)
    with pytest.raises(clickmill.ResourceError, match="has no interface missing0"):
        nccl.confine_on_cluster(client, "missing0")
    nccl.confine_on_cluster(client, "lo")
    assert [each["NCCL_SOCKET_IFNAME"] for each in nccl_environments(client)] == ["=lo"] * 3
