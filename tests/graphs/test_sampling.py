"""Samples, batches and splits use only what they may, and the network equals a dense GraphSAGE."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest

import clickmill
from clickmill.graphs.edge_draws import edge_keys
from clickmill.graphs.sampling import NeighbourSampler
from clickmill.graphs.stored import Graph
from clickmill.jobs.graph_train.options import GraphTrainOptions
from clickmill.jobs.graph_train.plan import build_plan, resolve_shape
from clickmill.training.loader import EpochPartition
from clickmill.training.parameter_servers.messages import Train
from clickmill.workspace.layout import Layout
from clickmill.workspace.store import Workspace
from tests.support.graphs import read_lists, write_graph


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    base = tmp_path_factory.mktemp("graph")
    clickmill.graph_build(base_dir=base / "work", quiet=True, **write_graph(base))
    with closing(Workspace(Layout(base / "work"), read_only=True)) as workspace:
        return Graph(workspace)


def plan_of(graph, folder, **values):
    options = GraphTrainOptions.parse({"valid_fraction": 0.2} | values)
    return build_plan(options, graph, resolve_shape(options, graph), folder)


def drawn_edges(sample):
    """Returns the weight of each drawn edge, by the node that drew it and the node that it drew."""
    owners = sample.nodes[: len(sample.offsets) - 1].repeat(np.diff(sample.offsets))
    pairs = list(zip(owners.tolist(), sample.nodes[sample.neighbours].tolist(), strict=True))
    assert len(set(pairs)) == len(pairs)
    return dict(zip(pairs, sample.weights.tolist(), strict=True))


def test_each_node_draws_distinct_neighbours_once_and_averages_them_by_weight(graph):
    lists = [dict(each) for each in read_lists(graph.folder / "arrays/edges")]
    sampler, random = NeighbourSampler(graph.edges, [9, 3]), np.random.default_rng(0)
    for _ in range(20):
        first = random.integers(400, size=12, dtype=np.uint32)
        sample = sampler.sample(first, random)
        edges = drawn_edges(sample)
        assert sample.nodes[sample.first_indices].tolist() == first.tolist()
        assert len(set(sample.nodes.tolist())) == len(sample.nodes)
        for index, node in enumerate(sample.nodes[: sample.hop_ends[1]].tolist()):
            drawn = [other for owner, other in edges if owner == node]
            assert len(drawn) == min(len(lists[node]), 9 if index < sample.hop_ends[0] else 3)
            weights = np.array([lists[node][other] for other in drawn])
            np.testing.assert_allclose(
                [edges[node, each] for each in drawn], weights / sum(weights), 1e-6
            )


def test_all_neighbours_are_equally_likely(graph):
    node = np.diff(graph.edges.offsets).argmax(keepdims=True).astype(np.uint32)
    sampler, random = NeighbourSampler(graph.edges, [4]), np.random.default_rng(0)
    counts = Counter(
        n for _ in range(2000) for n in sampler.sample(node, random).nodes[1:].tolist()
    )
    expected = 2000 * 4 / graph.edges.lengths(node)[0]
    assert len(counts) == graph.edges.lengths(node)[0]
    assert all(abs(count - expected) < 4 * expected**0.5 for count in counts.values())


@pytest.mark.parametrize(("batch_count", "part_count"), [(1, 1), (7, 1), (7, 3), (2, 5), (300, 2)])
def test_an_epoch_has_each_example_once_and_a_part_keeps_to_its_range(
    graph, tmp_path, batch_count, part_count
):
    plan = plan_of(graph, tmp_path, task="classify")
    batches = [plan.batch_examples(1, n, batch_count, part_count) for n in range(batch_count)]
    parts = [np.concatenate(batches[n::part_count]) for n in range(min(part_count, batch_count))]
    assert np.concatenate(list(map(np.sort, parts))).tolist() == list(range(288))
    assert max(map(len, batches)) - min(map(len, batches)) <= 1


def test_each_labelled_node_is_in_one_of_the_three_files(graph, tmp_path):
    plan = plan_of(graph, tmp_path, task="classify")
    files = [np.load(tmp_path / name).tolist() for name in plan.example_counts]
    assert list(map(len, files)) == [288, 32, 80]
    assert sorted(row for file in files for row in file) == [[n, n % 4] for n in range(400)]


def test_no_message_passes_along_a_held_out_edge_or_one_of_the_batch(graph, tmp_path):
    pytest.importorskip("torch", reason="needs the train extra")
    from clickmill.training.graphs.workload import GraphWorkload

    def keys(pairs):
        return set(edge_keys(*np.array(list(pairs), np.uint32)[:, :2].T).tolist())

    plan = plan_of(graph, tmp_path, task="link", fan_out="99,99", batch_size=400)
    training, holdout, validation = (np.load(tmp_path / name) for name in plan.example_counts)
    whole, passing = (
        keys((node, other) for node, items in enumerate(read_lists(folder)) for other, _ in items)
        for folder in (graph.folder / "arrays/edges", tmp_path / "edges")
    )
    assert passing == keys(training) == whole - keys(holdout) - keys(validation)
    assert len(training) + len(holdout) + len(validation) == len(whole)
    assert len(validation) == pytest.approx(0.2 * len(whole), rel=0.15)
    assert not keys(validation[:, ::2]) & whole
    for batch in GraphWorkload(plan, tmp_path).batches(Train(0, 2, True), EpochPartition()):
        assert keys(drawn_edges(batch.sample)) <= passing - keys(batch.examples)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_loss_and_its_gradient_are_those_of_dense_matrices(
    graph, tmp_path, monkeypatch, as_on_a_gpu
):
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from clickmill.models.bags import sum_bags_with_torch
    from clickmill.training.graphs import network as network_module
    from clickmill.training.graphs import workload as workload_module

    for module in (network_module, workload_module) if as_on_a_gpu else ():
        monkeypatch.setattr(module, "sum_bags", sum_bags_with_torch)

    def dense(folder, width):
        matrix = torch.zeros(400, width)
        for node, items in enumerate(read_lists(graph.folder / "arrays" / folder)):
            for item, weight in items:
                matrix[node, item] = weight
        return matrix

    plan = plan_of(graph, tmp_path, task="classify", fan_out="99,99", dropout=0, embedding_dim=5)
    workload = workload_module.GraphWorkload(plan, tmp_path)
    torch.manual_seed(0)
    network, table = workload.build_network(), torch.randn(plan.shape.matrix_shape).requires_grad_()
    [batch] = workload.batches(Train(0, 1, True), EpochPartition())
    found = workload.summed_loss(network, batch, table[batch.rows.astype(np.int64)])

    edges, flags = dense("edges", 400), (dense("features", len(table)) > 0).float()
    means = edges / edges.sum(1, keepdim=True).clamp(min=1)
    vectors = flags / flags.sum(1, keepdim=True).sqrt() @ table
    vectors = (network.own[0](vectors) + network.neighbours[0](means @ vectors)).relu()
    vectors = network.own[1](vectors) + network.neighbours[1](means @ vectors)
    nodes, classes = torch.tensor(batch.examples.astype(np.int64)).T
    loss = torch.nn.functional.cross_entropy(network.head(vectors[nodes]), classes, reduction="sum")
    torch.testing.assert_close(found, loss)
    torch.testing.assert_close(torch.autograd.grad(found, table), torch.autograd.grad(loss, table))
