"""A node watches its members, which here are small processes that do as they are told."""

import time
from contextlib import closing

import pytest

from clickmill.runtime.executors.local import LOOPBACK
from clickmill.runtime.ranks import node
from clickmill.runtime.ranks.node import MemberLostError, Members, Muster, Offer
from clickmill.runtime.settings import RuntimeSettings
from tests.support.commands import PATIENCE_SECONDS, wait_until

pytestmark = pytest.mark.slow

SILENCE_SECONDS = 4


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Starts a member for each text of steps, and gives what the first one has said."""
    monkeypatch.setattr(node, "SILENCE_SECONDS", SILENCE_SECONDS)

    def watch(*steps, seconds=PATIENCE_SECONDS):
        for rank, text in enumerate(steps):
            (tmp_path / f"{rank}.steps").write_text(text)
        offer, said = Offer("here", len(steps), [], 1, 0), []
        with closing(Members(RuntimeSettings(), offer, LOOPBACK, tmp_path)) as members:
            members.start(Muster("tests.support.member", str(tmp_path), len(steps), ""), 0)
            wait_until(lambda: said.extend(members.poll()) or said)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                said += members.poll()
        return [word.text for word in said]

    return watch


@pytest.mark.parametrize(("backend", "is_unused"), [("auto", True), ("cpu", False)])
def test_gpu_that_torch_cannot_use_is_noticed(tmp_path, monkeypatch, backend, is_unused):
    monkeypatch.setattr(node, "DRIVER_FILE", tmp_path)
    monkeypatch.setattr(node, "_count_gpus", lambda _: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert Offer.here(RuntimeSettings(backend=backend), 1, 0).has_unused_gpu == is_unused


@pytest.mark.parametrize("trouble", ["freeze", "wait"])
def test_a_member_that_has_begun_and_does_nothing_is_lost(watch, trouble):
    with pytest.raises(MemberLostError, match=f"Rank 1 .* silent for {SILENCE_SECONDS} s"):
        watch("begin work", f"begin {trouble}")


def test_a_member_may_be_silent_while_it_loads_though_another_has_begun(watch):
    assert watch("begin work", "freeze", seconds=2 * SILENCE_SECONDS) == ["begun"]
