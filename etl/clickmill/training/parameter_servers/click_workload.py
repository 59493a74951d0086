"""This module gives the trainers of a click model their batches, and scores rows."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.models.networks import Network, build_network, load_weights
from clickmill.training import dense_layers
from clickmill.training.device_loader import TensorBatch
from clickmill.training.initial_rows import Chunks, first_rows
from clickmill.training.loader import ArrayBatch, EpochPartition, host_batches
from clickmill.training.metrics import MetricHistogram
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.workload import RowReader
from clickmill.training.plan import TrainingPlan
from clickmill.training.schedule import batch_rows_per_rank
from clickmill.training.tables import pool_lists

SCORED_IDS = 1 << 22
"""Scoring reads this many ids at a time. Most of them are repeats, which need only one pull."""
MAX_PULLED_VALUES = 1 << 22
"""It divides those rows until a pull has at most this many embedding values."""
SCORED_ROWS = 2048
"""It passes at most this many rows through the network at a time."""


class _Batch(NamedTuple):
    """A batch, with the distinct matrix rows that it uses."""

    arrays: ArrayBatch
    rows: Array
    indices: Array
    """For each id of the batch, the index of its row in `rows`."""

    @property
    def size(self) -> int:
        return len(self.indices)


def _slice_rows(arrays: ArrayBatch, rows: slice) -> ArrayBatch:
    return ArrayBatch(*(each[rows] for each in arrays if each is not None))


class ClickWorkload:
    """The `Workload` of a click model."""

    def __init__(self, plan: TrainingPlan, folder: Path) -> None:
        self.plan = plan
        self._folder = folder
        self._shape = plan.shape
        self._batches: Generator[ArrayBatch, None, None] | None = None
        self._next_step = -1
        """The step that `_batches` would yield the batch of."""

    def build_network(self) -> Network:
        return build_network(self._shape)

    def initialize(self, network: Network) -> None:
        plan = self.plan
        if parent := plan.open_parent():
            load_weights(network, parent.weights)
        else:
            network.bias.data.fill_(math.log(plan.click_rate / (1 - plan.click_rate)))

    def initial_rows(self) -> Chunks:
        return first_rows(self.plan, self._folder)

    def batches(self, lease: messages.Train, partition: EpochPartition) -> Iterator[_Batch]:
        """Yields the lease's batches. The loader stays open for a lease that continues this one."""
        batch_rows = batch_rows_per_rank(self._shape.settings, partition.count)
        epoch, first_step = divmod(lease.start, self.plan.step_count(batch_rows, partition.count))
        if self._batches is None or lease.start != self._next_step or first_step == 0:
            if self._batches:
                self._batches.close()
            seed = self._shape.settings.seed, epoch
            self._batches = host_batches(
                self.plan.training, self._shape.inputs, batch_rows, partition, seed, first_step
            )
        self._next_step = lease.stop
        for _ in lease.steps:
            yield self._find_rows(next(self._batches))

    def summed_loss(self, network: Network, batch: _Batch, values: Tensor) -> Tensor:
        tensors = TensorBatch.from_numpy(batch.arrays, values.device)
        logits = self._logits(network, tensors, values, batch.indices)
        return dense_layers.summed_loss(logits, tensors, self.plan.training.negative_rate)

    def score(
        self, network: Network, lease: messages.Score, read_rows: RowReader
    ) -> messages.Scored:
        inputs = self._shape.inputs
        histogram = MetricHistogram(lease.bin_count)
        batch_rows = max(SCORED_ROWS, SCORED_IDS // max(1, len(inputs.slot_columns)))
        first_row = 0
        with closing(host_batches(lease.rows, inputs, batch_rows, EpochPartition())) as batches:
            for arrays in batches:
                pieces = self._divide(arrays)
                logits = np.concatenate(
                    [self._predict(network, each, read_rows) for each in pieces]
                )
                stop = first_row + len(logits)
                mask = lease.mask[first_row:stop] if len(lease.mask) else slice(None)
                weights = (
                    arrays.weights[mask] if lease.weighted and arrays.weights is not None else None
                )
                histogram.add(logits[mask], arrays.labels[mask], weights, lease.negative_rate)
                first_row = stop
        return messages.Scored.of(histogram.sums)

    def _find_rows(self, arrays: ArrayBatch) -> _Batch:
        rows, indices = host().distinct_rows(self._shape.rows_in_matrix(arrays.sparse))
        return _Batch(arrays, rows, indices.view(np.int32).reshape(arrays.sparse.shape))

    def _logits(self, network: Network, batch: TensorBatch, values: Tensor, ids: Array) -> Tensor:
        indices = torch.from_numpy(ids).to(values.device)
        if not self._shape.inputs.has_lists:
            return network.forward_rows(batch.dense, values, indices)
        embedded = values.index_select(0, indices.flatten()).view(*ids.shape, self._shape.width)
        logits: Tensor = network(batch.dense, pool_lists(embedded, batch.sparse, self._shape))
        return logits

    def _divide(self, arrays: ArrayBatch) -> Iterator[_Batch]:
        """Yields the rows in order, in batches whose embeddings fit into one pull."""
        batch = self._find_rows(arrays)
        piece_count = math.ceil(len(batch.rows) * self._shape.width / MAX_PULLED_VALUES)
        if piece_count <= 1 or batch.size == 1:
            yield batch
            return
        size = math.ceil(batch.size / piece_count)
        for start in range(0, batch.size, size):
            yield from self._divide(_slice_rows(arrays, slice(start, start + size)))

    def _predict(self, network: Network, batch: _Batch, read_rows: RowReader) -> Array:
        values = read_rows(batch.rows)
        logits = []
        for start in range(0, batch.size, SCORED_ROWS):
            rows = slice(start, start + SCORED_ROWS)
            tensors = TensorBatch.from_numpy(_slice_rows(batch.arrays, rows), values.device)
            logits.append(self._logits(network, tensors, values, batch.indices[rows]))
        return torch.cat(logits).cpu().numpy()
