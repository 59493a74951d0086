"""A workspace's lease blocks other writers until it expires or its holder is known to be dead."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clickmill import WorkspaceError
from clickmill.workspace import lease
from clickmill.workspace.lease import Lease
from tests.support.commands import wait_until


def left_behind(folder, age=0, **changes):
    """Writes a lease that nobody renews, whose holder differs from this process by `changes`."""
    held = Lease(folder)
    [path] = folder.glob("lease-*")
    holder = json.loads(path.read_text())
    held.release()
    path.write_text(json.dumps(holder | changes))
    os.utime(path, (time.time() - age,) * 2)


def test_other_nodes_lease_blocks_until_it_expires(tmp_path):
    left_behind(tmp_path / "fresh", age=20, host="node7", pid=2**22 + 1)
    with pytest.raises(WorkspaceError, match=r"in use by process \d+ on node7"):
        Lease(tmp_path / "fresh")
    left_behind(tmp_path / "silent", age=59, host="node7")
    Lease(tmp_path / "silent").release()
    assert not list((tmp_path / "silent").iterdir())


@pytest.mark.parametrize("change", [{"pid": 2**22 + 1}, {"started": "1"}])
def test_dead_process_on_this_host_does_not_block(tmp_path, change):
    left_behind(tmp_path, **change)
    taken = Lease(tmp_path)
    taken.check()
    taken.release()


def test_lease_from_before_this_boot_does_not_block_but_a_namesakes_does(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_uptime", lambda: 20)
    left_behind(tmp_path / "restarted", age=30, boot="an earlier one")
    Lease(tmp_path / "restarted").release()
    left_behind(tmp_path / "namesake", age=3, boot="another node's")
    with pytest.raises(WorkspaceError, match="in use"):
        Lease(tmp_path / "namesake")


@pytest.mark.parametrize("holder", [{"age": 3600}, {"pid": 2**22 + 1, "pid_namespace": "other"}])
def test_paused_process_or_another_container_on_this_host_blocks(tmp_path, holder):
    left_behind(tmp_path, **holder)
    with pytest.raises(WorkspaceError, match="in use"):
        Lease(tmp_path)


def test_heartbeat_renews_and_a_displaced_holder_finds_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.01)
    held = Lease(tmp_path)
    os.utime(tmp_path / "lease-0", (0, 0))
    wait_until(lambda: (tmp_path / "lease-0").stat().st_mtime > 0)
    (tmp_path / "lease-1").touch()
    with pytest.raises(WorkspaceError, match="took over"):
        held.check()
    held.release()
    assert (tmp_path / "lease-1").exists()


def test_one_of_many_takes_over_a_dead_lease(tmp_path):
    def attempt(folder):
        try:
            return Lease(folder)
        except WorkspaceError:
            return None

    for round_ in range(30):
        folder = tmp_path / str(round_)
        left_behind(folder, started="1")
        with ThreadPoolExecutor(6) as pool:
            [winner] = filter(None, list(pool.map(attempt, [folder] * 6)))
        winner.release()
