"""A member that cannot start gives a clear error, and its job's key stays out of Dask's log."""

import pytest

from clickmill import ResourceError
from clickmill.runtime.members.launchers import DaskLauncher
from clickmill.runtime.settings import RuntimeSettings


def test_a_failed_start_names_its_cause_and_logs_no_key(client, tmp_path):
    launcher = DaskLauncher(RuntimeSettings(backend="cpu"), client)
    (tmp_path / "folder.log").mkdir()
    with pytest.raises(ResourceError, match=r"could not be started.*Is a directory"):
        launcher.start(launcher.sites()[0], "id", "json", b"the-key", tmp_path / "folder.log", 1)
    logs = str(client.get_worker_logs())
    assert "Run Failed" in logs
    assert "the-key" not in logs
