"""Under any order of events, a cache keeps its bounds, and applies every gradient exactly once.

The trainers here use real shards without a network. With SGD at a rate of 1, each update by trainer
t lowers column t of its row by exactly 1, so a row's value says which updates it includes.
"""

from collections import deque

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the train extra")

from clickmill.models.settings import ModelSettings  # noqa: E402
from clickmill.training.parameter_servers import cache as cache_module  # noqa: E402
from clickmill.training.parameter_servers.cache import NoCache, RowCache  # noqa: E402
from clickmill.training.parameter_servers.layout import RowLayout  # noqa: E402
from clickmill.training.parameter_servers.shard import RowShard  # noqa: E402
from clickmill.training.parameter_servers.table_client import TableClient  # noqa: E402

ROWS, TRAINERS, BATCH_ROWS = 300, 3, 8
SGD = ModelSettings(model="lr", embedding_optimizer="sgd", embedding_learning_rate=1)
CPU = torch.device("cpu")


class Link:
    """A connection whose server answers at once."""

    def __init__(self, shard):
        self._shard, self._replies = shard, deque()

    def send(self, request):
        self._shard.push([request])
        self._replies.append(self._shard.pull(request))

    def receive(self):
        return self._replies.popleft()


class Servers:
    def __init__(self, count, staleness, settings=SGD, width=TRAINERS):
        self.layout = RowLayout(ROWS, count)
        self.shards = [RowShard(self.layout, n, width, settings, staleness) for n in range(count)]

    def client(self):
        return TableClient(self.layout, list(map(Link, self.shards)))

    def gather(self, name, rows):
        servers, positions = self.layout.servers_of(rows), self.layout.positions_of(rows)
        arrays = [getattr(shard, name) for shard in self.shards]
        return np.array([arrays[s][p] for s, p in zip(servers, positions, strict=True)])


def make_cache(policy, capacity, staleness, settings=SGD, width=TRAINERS):
    return RowCache(
        (ROWS, width),
        settings,
        CPU,
        policy=policy,
        capacity=capacity,
        batch_capacity=BATCH_ROWS,
        staleness=staleness,
    )


def skewed_batch(random):
    return np.unique((random.zipf(1.2, BATCH_ROWS) * 7 % ROWS).astype(np.uint32))


def trainer_events(index, source, servers, staleness, made, random):
    """Takes 150 steps, each of which prefetches the next batch. It yields after each event."""
    client = servers.client()

    def request():
        rows = skewed_batch(random)
        client.send(source.request(rows))
        return rows, -servers.gather("weights", rows)

    upcoming = request()
    for step in range(150):
        yield
        rows, on_server_at_request = upcoming
        source.receive(rows, client.receive())
        included = -source.read(rows).numpy()
        assert (included[:, index] == made[rows, index]).all()  # It sees all of its own updates.
        behind = np.delete(on_server_at_request - included, index, axis=1).sum(1)
        ahead = included[:, index] + servers.gather("weights", rows)[:, index]
        assert behind.max() <= staleness
        assert ahead.max() <= max(1, staleness)
        if step < 149:
            upcoming = request()
        yield
        source.update(rows, torch.eye(TRAINERS)[index].repeat(len(rows), 1))
        made[rows, index] += 1
    client.send(source.flush())


@pytest.fixture(params=[{"cpu"}, set()], ids=["kernels", "torch"])
def both_implementations(request, monkeypatch):
    """Runs a test with the CPU's kernels, and with the torch code that a GPU runs."""
    monkeypatch.setattr(cache_module, "KERNEL_DEVICES", request.param)


@pytest.mark.parametrize("policy", ["lru", "lfu", "lfuopt"])
@pytest.mark.parametrize(("capacity", "staleness"), [(16, 3), (40, 0), (40, 1), (40, 7), (ROWS, 4)])
def test_no_read_exceeds_the_bound_and_no_gradient_is_lost_or_repeated(policy, capacity, staleness):
    random = np.random.default_rng([capacity, staleness])
    servers = Servers(3, staleness)
    made = np.zeros((ROWS, TRAINERS))
    running = [
        trainer_events(n, make_cache(policy, capacity, staleness), servers, staleness, made, random)
        for n in range(TRAINERS)
    ]
    while running:
        index = random.geometric(0.6) % len(running)  # Some trainers are much faster than others.
        if next(running[index], "ended") == "ended":
            del running[index]
    all_rows = np.arange(ROWS)
    np.testing.assert_array_equal(-servers.gather("weights", all_rows), made)
    np.testing.assert_array_equal(servers.gather("clocks", all_rows), 1 + made.sum(1))


def run_batches(source, servers, batches, gradient_of=torch.ones_like):
    """Takes a step on each batch without prefetching, and returns the rows pulled for each."""
    client, pulled_rows = servers.client(), []
    for batch in batches:
        rows = np.array(batch, np.uint32)
        client.send(source.request(rows))
        pulled = client.receive()
        pulled_rows.append(set(rows[pulled.indices].tolist()))
        source.receive(rows, pulled)
        source.update(rows, gradient_of(source.read(rows)))
    client.send(source.flush())
    return pulled_rows


@pytest.mark.usefixtures("both_implementations")
def test_a_copy_and_its_server_take_the_same_adagrad_step_for_a_sum_of_gradients():
    settings = ModelSettings(model="lr", embedding_learning_rate=0.1, embedding_epsilon=0.01)
    servers, cache = Servers(1, 9, settings, width=2), make_cache("lfu", 40, 9, settings, width=2)
    run_batches(cache, servers, [[5]] * 3, lambda _: torch.tensor([[3.0, -1.0]]))
    expected = -0.1 * np.array([[9, -3]]) / (np.sqrt(3 * (9 + 1) / 2) + 0.01)
    rows = np.array([5], np.uint32)
    np.testing.assert_allclose(servers.gather("weights", rows), expected, rtol=1e-6)
    np.testing.assert_allclose(cache.read(rows), expected, rtol=1e-6)


@pytest.mark.usefixtures("both_implementations")
def test_a_cache_with_no_staleness_gives_the_weights_of_no_cache_under_adagrad():
    settings = ModelSettings(model="lr", embedding_learning_rate=0.1, embedding_epsilon=0.01)
    random = np.random.default_rng(0)
    batches = [skewed_batch(random) for _ in range(100)]
    weights = []
    for source in NoCache(2, CPU), make_cache("lfu", 40, 0, settings, width=2):
        servers = Servers(2, 0, settings, width=2)
        run_batches(source, servers, batches, lambda values: torch.cos(5 * values + 1))
        weights.append(servers.gather("weights", np.arange(ROWS)))
    assert np.abs(weights[0]).max() > 0.1
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize(("policy", "evicted"), [("lru", {0, 1}), ("lfu", {0}), ("lfuopt", set())])
def test_each_policy_keeps_the_rows_that_it_favours(policy, evicted):
    often, most_often = [[0, 1]] * 10, [[1]] * 30
    newer = [[row] for row in range(2, 40) for _ in range(20)]
    cache = make_cache(policy, 20, 1000)
    pulled = run_batches(cache, Servers(1, 1000), [*often, *most_often, *newer, [0, 1]])
    assert pulled[-1] == evicted


@pytest.mark.parametrize(("row_count", "server_count"), [(1, 3), (1000, 1), (100_003, 7)])
def test_the_servers_runs_hold_each_row_once(row_count, server_count):
    layout = RowLayout(row_count, server_count)
    found = []
    for server in range(server_count):
        for start, stop in (0, row_count // 3), (row_count // 3, row_count):
            for run, positions in layout.runs(server, start, stop):
                rows = np.arange(run.start, run.stop)
                assert (layout.servers_of(rows) == server).all()
                assert layout.positions_of(rows).tolist() == list(
                    range(layout.shard_rows)[positions]
                )
                found += rows.tolist()
    assert sorted(found) == list(range(row_count))
