"""A node watches its ranks, which here are small processes that follow a script."""

import time
from contextlib import closing

import pytest

from clickmill.runtime.dask_config import LOOPBACK
from clickmill.runtime.ranks import node, resources
from clickmill.runtime.ranks.node import LaunchSpec, LocalRanks, RankLostError
from clickmill.runtime.ranks.resources import NodeResources
from clickmill.runtime.settings import RuntimeSettings
from tests.support.commands import PATIENCE_SECONDS, wait_until

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 4


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Returns a function that starts one rank per script, and gives the texts that rank 0 sent."""
    monkeypatch.setattr(node, "HEARTBEAT_TIMEOUT_SECONDS", TIMEOUT_SECONDS)

    def watch(*scripts, seconds=PATIENCE_SECONDS):
        for rank, script in enumerate(scripts):
            (tmp_path / f"{rank}.actions").write_text(script)
        this_node = NodeResources("here", len(scripts), gpus=[], threads_per_rank=1, memory=0)
        spec = LaunchSpec("tests.support.scripted_rank", str(tmp_path), len(scripts), store="")
        messages = []
        with closing(LocalRanks(RuntimeSettings(), this_node, LOOPBACK, tmp_path)) as ranks:

            def has_sent_a_message():
                messages.extend(ranks.poll())
                return bool(messages)

            ranks.start(spec, first_rank=0)
            wait_until(has_sent_a_message)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                messages.extend(ranks.poll())
        return [message.text for message in messages]

    return watch


@pytest.mark.parametrize(("backend", "is_unused"), [("auto", True), ("cpu", False)])
def test_gpu_that_torch_cannot_use_is_noticed(tmp_path, monkeypatch, backend, is_unused):
    monkeypatch.setattr(resources, "DRIVER_FILE", tmp_path)
    monkeypatch.setattr(resources, "_ask_torch_for_gpu_count", lambda _: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    detected = NodeResources.detect(RuntimeSettings(backend=backend), cores=1, memory=0)
    assert detected.has_unused_gpu == is_unused


@pytest.mark.parametrize("fault", ["freeze", "block"])
def test_a_rank_that_has_reported_progress_and_then_does_nothing_is_lost(watch, fault):
    with pytest.raises(RankLostError, match=f"Rank 1 .* silent for {TIMEOUT_SECONDS} s"):
        watch("report spin", f"report {fault}")


def test_a_rank_may_be_silent_while_it_loads_though_another_has_started(watch):
    assert watch("report spin", "freeze", seconds=2 * TIMEOUT_SECONDS) == ["started"]
