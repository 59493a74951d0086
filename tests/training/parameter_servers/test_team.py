"""A team gets every lease done while workers come and go. Its members here answer at once."""

from collections import deque
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from clickmill import ResourceError, WorkspaceError
from clickmill.runtime.members.roster import Lost, Member
from clickmill.runtime.members.sites import Site
from clickmill.runtime.progress import Progress
from clickmill.storage.files import write_file
from clickmill.training.parameter_servers import coordinator, messages, team
from clickmill.training.parameter_servers.placement import set_aside_count
from clickmill.training.plan import Checkpoint, TrainingState, write_state

SETTINGS = SimpleNamespace(strategy="ps", server_count=1, is_lock_step=False)


def site(name, is_for_servers=False):
    resources = SimpleNamespace(node=name, rank_count=1, gpus=(), threads_per_rank=1)
    return Site(name=name, host=name, resources=resources, is_for_servers=is_for_servers)


class Cluster:
    """A launcher and a roster in one. A member is lost at once if its site is broken."""

    def __init__(self, trainer_count):
        self.workers = [site("servers", True), *(site(f"w{n}") for n in range(trainer_count))]
        self.broken = set()
        self.members = []
        self.events = deque()

    def sites(self):
        return self.workers

    def start(self, title, place, threads):
        self.members.append(Member(title, place, Path("missing.log")))
        return self.members[-1]

    def send(self, member, order):
        if member.site not in self.workers:
            return
        is_first = isinstance(order, messages.BecomeServer | messages.BecomeTrainer)
        answer = messages.Ready() if is_first else messages.Done()
        self.events.append((member, Lost() if member.site.name in self.broken else answer))

    def next_event(self):
        return self.events.popleft() if self.events else None


def start(cluster):
    started = team.Team(cluster, cluster, SETTINGS, Path(), print, set_aside_count)
    started.start(ExitStack())
    return started


def finish(started, count):
    return sorted(lease for lease, _ in started.share([each] for each in range(count)))


@pytest.fixture(autouse=True)
def without_waits(monkeypatch):
    monkeypatch.setattr(team, "SITE_POLL_SECONDS", 0)


def test_the_last_of_48_trainers_does_the_leases_of_all():
    cluster = Cluster(48)
    started = start(cluster)
    assert finish(started, 200) == list(range(200))
    cluster.workers, gone = cluster.workers[:2], cluster.workers[2:]
    cluster.events += [(each, Lost()) for each in started.trainers if each.site in gone]
    assert finish(started, 200) == list(range(200))
    assert len(started.trainers) == 1


def test_a_worker_whose_trainers_always_fail_is_given_up():
    cluster = Cluster(2)
    cluster.broken = {"w0"}
    assert finish(start(cluster), 200) == list(range(200))
    assert sum(each.site.name == "w0" for each in cluster.members) == team.MAX_LOSSES_IN_ONE_PLACE


def test_the_run_ends_if_the_trainers_of_every_worker_fail():
    cluster = Cluster(2)
    cluster.broken = {"w0", "w1"}
    with pytest.raises(ResourceError, match="So were many before it"):
        finish(start(cluster), 1)


def test_a_lost_server_waits_for_its_worker_and_never_joins_a_trainer(monkeypatch):
    cluster = Cluster(1)
    answers = iter([cluster.workers[1:]] * 3)
    cluster.sites = lambda: next(answers, cluster.workers)
    assert [each.site.name for each in start(cluster).servers] == ["servers"]

    monkeypatch.setattr(team, "STARTUP_TIMEOUT_SECONDS", 0)
    cluster.workers = cluster.workers[1:]
    with pytest.raises(ResourceError, match="no worker for a lost server"):
        start(cluster)


def test_each_trainer_keeps_to_one_part_of_a_graph():
    cluster, parts = Cluster(3), {}
    send = cluster.send

    def noting(member, order):
        if isinstance(order, messages.Train):
            parts.setdefault(member, []).append(order.part)
        send(member, order)

    cluster.send = noting
    started = start(cluster)
    finish(started, 9)  # All trainers have connected after these.
    for order in [0, 1, 2], [2, 0, 1], [1, 0, 2]:
        list(started.share(iter([[messages.Train(0, 3, True, part, 3) for part in order]])))
    assert sorted(parts.values()) == [[0] * 3, [1] * 3, [2] * 3]


def test_a_lost_team_does_not_start_again_from_a_damaged_checkpoint(tmp_path, monkeypatch):
    def lose(*_):
        weights.write_bytes(b"other")
        raise team.TeamLostError("A server was lost.")

    weights = tmp_path / "after-1/weights"
    latest = Checkpoint(1, {"weights": write_file(weights, [b"first"])})
    write_state(tmp_path, TrainingState(latest=latest))
    monkeypatch.setattr(team.Team, "start", lose)
    monkeypatch.setattr(coordinator, "read_any_plan", lambda _: None)
    cluster = Cluster(1)
    cluster.host = "127.0.0.1"
    with pytest.raises(WorkspaceError, match="weights is missing or damaged"):
        coordinator.train_with_servers(
            None, cluster, SETTINGS, tmp_path, tmp_path, Progress(quiet=True), bool
        )


@pytest.mark.parametrize("fits", [True, False])
def test_a_lost_server_moves_to_another_servers_worker_if_it_fits(tmp_path, monkeypatch, fits):
    cluster, started = Cluster(1), []
    cluster.workers.append(site("second", is_for_servers=True))
    cluster.close = cluster.dismiss_all = cluster.events.clear

    def direct(own_team, *_):
        started.append([each.site.name for each in own_team.servers])
        if cluster.workers.pop().is_for_servers:
            raise team.TeamLostError("A server was lost.")
        return SimpleNamespace(run=lambda: None)

    monkeypatch.setattr(coordinator, "Roster", lambda *_: cluster)
    monkeypatch.setattr(coordinator, "read_any_plan", lambda _: None)
    monkeypatch.setattr(team, "STARTUP_TIMEOUT_SECONDS", 0)
    settings = SimpleNamespace(**vars(SETTINGS) | {"server_count": 2})
    arguments = direct, cluster, settings, tmp_path, tmp_path, Progress(quiet=True), lambda _: fits
    with nullcontext() if fits else pytest.raises(ResourceError, match="for a lost server"):
        coordinator.train_with_servers(*arguments)
    assert started == [["servers", "second"], ["servers", "servers"]][: 1 + fits]
