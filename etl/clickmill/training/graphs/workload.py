"""This module gives the trainers of a graph model their batches, and scores held-out examples."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.graphs.edge_draws import edge_keys
from clickmill.graphs.lists import NodeLists, map_array
from clickmill.graphs.sampling import Neighbourhood, NeighbourSampler
from clickmill.graphs.settings import CLASSIFY, IDS
from clickmill.graphs.stored import FEATURES_FOLDER
from clickmill.models.bags import Bags, sum_bags
from clickmill.storage import tensors
from clickmill.training.graphs.examples import draw_negatives, turn_edges
from clickmill.training.graphs.network import GraphSage, layer_bags
from clickmill.training.graphs.plan import TRAINING, GraphPlan, vectors_file
from clickmill.training.initial_rows import Chunks, chunk_ranges
from clickmill.training.loader import EpochPartition
from clickmill.training.metrics import ClassCounts, MetricHistogram
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.workload import RowReader
from clickmill.training.schedule import batch_rows_per_rank

# These are part of the seeds, and make the three kinds of draws independent.
_ROWS_STREAM, _TRAINING_STREAM, _SCORING_STREAM = range(1, 4)


class _Batch(NamedTuple):
    """Some examples, with their nodes' neighbourhood and the embedding rows that it uses."""

    examples: Array
    sample: Neighbourhood
    rows: Array
    features: tuple[Array, Array, Array] | None
    """The bags that make each node's input from `rows`, or None if each node has its own row."""

    @property
    def size(self) -> int:
        return len(self.examples)


class GraphWorkload:
    """The `Workload` of GraphSAGE."""

    def __init__(self, plan: GraphPlan, folder: Path) -> None:
        self.plan = plan
        self._folder = folder
        self._settings = plan.shape.settings
        self._is_classifier = self._settings.task == CLASSIFY

    def build_network(self) -> GraphSage:
        return GraphSage(self.plan.shape)

    def initialize(self, network: GraphSage) -> None:
        pass

    def initial_rows(self) -> Chunks:
        shape = self.plan.shape
        random = np.random.default_rng([self._settings.seed, _ROWS_STREAM])
        for start, stop in chunk_ranges(0, shape.table_rows, shape.width):
            rows = random.standard_normal((stop - start, shape.width), np.float32)
            yield start, rows * self._settings.embedding_std

    def batches(self, lease: messages.Train, partition: EpochPartition) -> Iterator[_Batch]:
        plan = self.plan
        batch_rows = batch_rows_per_rank(self._settings, partition.count)
        step_count = plan.step_count(batch_rows, partition.count)
        part_count = max(partition.count, lease.part_count)  # At most one of them is above 1.
        for step in lease.steps:
            epoch, step_in_epoch = divmod(step, step_count)
            batch = step_in_epoch * partition.count + partition.index
            chosen = plan.batch_examples(epoch, batch, step_count * partition.count, part_count)
            examples = self._training_examples[chosen]
            random = np.random.default_rng([self._settings.seed, _TRAINING_STREAM, epoch, batch])
            if self._is_classifier:
                yield self._sample(examples, examples[:, :1], random)
                continue
            edges = turn_edges(examples, plan.first_target, random)
            negatives = draw_negatives(len(edges), plan.first_target, plan.shape.node_count, random)
            examples = np.column_stack([edges, negatives])
            # A model that saw the edge that it is to predict would learn only to look for it.
            yield self._sample(examples, examples, random, hidden=edge_keys(*edges.T))

    def summed_loss(self, network: GraphSage, batch: _Batch, values: Tensor) -> Tensor:
        logits = self._logits(network, batch, values)
        labels = torch.from_numpy(self._labels(batch.examples)).to(values.device)
        if self._is_classifier:
            return functional.cross_entropy(logits, labels, reduction="sum")
        # An example is two predictions, and its loss is their mean.
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / 2

    def score(
        self,
        network: GraphSage,
        lease: messages.ScoreExamples | messages.WriteVectors,
        read_rows: RowReader,
    ) -> messages.Scored:
        if isinstance(lease, messages.WriteVectors):
            self._write_vectors(network, lease, read_rows)
            return messages.Scored.of(np.zeros((1, 0)))
        examples = map_array(self._folder / lease.file)
        counts = ClassCounts() if self._is_classifier else MetricHistogram(lease.bin_count)
        for start, stop, random in self._scoring_ranges(lease.start, lease.stop):
            chosen = examples[start:stop]
            batch = self._sample(chosen, chosen[:, :1] if self._is_classifier else chosen, random)
            logits = self._logits(network, batch, read_rows(batch.rows))
            counts.add(logits.cpu().numpy(), self._labels(chosen))
        return messages.Scored.of(counts.sums)

    @cached_property
    def _sampler(self) -> NeighbourSampler:
        return NeighbourSampler(NodeLists.open(Path(self.plan.edges)), self._settings.fan_out)

    @cached_property
    def _features(self) -> NodeLists:
        return NodeLists.open(Path(self.plan.graph, FEATURES_FOLDER))

    @cached_property
    def _training_examples(self) -> Array:
        return map_array(self._folder / TRAINING)

    def _sample(
        self,
        examples: Array,
        nodes: Array,
        random: np.random.Generator,
        hidden: Array | None = None,
    ) -> _Batch:
        """Returns the batch of some examples. `nodes` has a row with the nodes of each."""
        sample = self._sampler.sample(nodes.T.flatten(), random, hidden)
        if self._settings.embed == IDS:
            return _Batch(examples, sample, sample.nodes, None)
        offsets = np.append(0, np.cumsum(self._features.lengths(sample.nodes))).astype(np.int32)
        _, features, weights = self._features.take(sample.nodes)
        rows, indices = host().distinct_rows(features)
        return _Batch(examples, sample, rows, (offsets, indices, weights))

    def _vectors(self, network: GraphSage, batch: _Batch, values: Tensor) -> Tensor:
        """Returns the vector of each example's first node, and then those of any further ones."""
        device = values.device
        if batch.features:
            values = sum_bags(values, Bags.from_numpy(*batch.features, device))
        vectors: Tensor = network(values, layer_bags(batch.sample, device))
        return vectors.index_select(0, torch.from_numpy(batch.sample.first_indices).to(device))

    def _logits(self, network: GraphSage, batch: _Batch, values: Tensor) -> Tensor:
        vectors = self._vectors(network, batch, values)
        if self._is_classifier:
            return network.class_logits(vectors)
        ends = vectors.view(3, batch.size, vectors.shape[1])
        return network.link_logits(ends[0], ends[1:]).flatten()

    def _labels(self, examples: Array) -> Array:
        if self._is_classifier:
            return examples[:, 1].astype(np.int64)
        return np.array([1, 0], np.float32).repeat(len(examples))

    def _scoring_ranges(
        self, start: int, stop: int
    ) -> Iterator[tuple[int, int, np.random.Generator]]:
        """Yields ranges to score at once. Each draws the same neighbours at every evaluation."""
        size = self.plan.shape.scored_rows
        for first in range(start, stop, size):
            random = np.random.default_rng([self._settings.seed, _SCORING_STREAM, first])
            yield first, min(first + size, stop), random

    def _write_vectors(
        self, network: GraphSage, lease: messages.WriteVectors, read_rows: RowReader
    ) -> None:
        vectors, classes = [], []
        for start, stop, random in self._scoring_ranges(lease.start, lease.stop):
            nodes = np.arange(start, stop, dtype=np.uint32)[:, None]
            batch = self._sample(nodes, nodes, random)
            vectors.append(self._vectors(network, batch, read_rows(batch.rows)))
            if self._is_classifier:
                classes.append(network.class_logits(vectors[-1]).argmax(1))
        arrays = {"vectors": torch.cat(vectors).cpu().numpy()}
        if classes:
            arrays["classes"] = torch.cat(classes).cpu().numpy()
        tensors.write_tensors(vectors_file(self._folder, lease.start), arrays)
