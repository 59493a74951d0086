"""This module is a trainer of a run with parameter servers. It works through its leases."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.runtime.members.comms import Connection
from clickmill.runtime.members.member import JobLink, Message
from clickmill.training import dense_layers
from clickmill.training.device_loader import TensorBatch
from clickmill.training.loader import ArrayBatch, EpochPartition, host_batches
from clickmill.training.metrics import ROWS, MetricHistogram
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.cache import (
    NoCache,
    RowCache,
    RowSource,
)
from clickmill.training.parameter_servers.dense_copy import DenseCopy
from clickmill.training.parameter_servers.layout import RowLayout
from clickmill.training.parameter_servers.settings import PS, max_distinct_rows
from clickmill.training.parameter_servers.table_client import TableClient
from clickmill.training.parameter_servers.trainer_group import TrainerGroup
from clickmill.training.plan import read_plan
from clickmill.training.schedule import batch_rows_per_rank
from clickmill.training.tables import pool_lists

SCORED_IDS = 1 << 22
"""Scoring reads this many ids at a time. Most of them are repeats, which need only one pull."""
MAX_PULLED_VALUES = 1 << 22
"""It divides those rows until a pull has at most this many embedding values."""
SCORED_ROWS = 2048
"""It passes at most this many rows through the network at a time."""
_NO_GRADIENT = np.empty(0, np.float32)


class _Batch(NamedTuple):
    """A batch, with the distinct matrix rows that it uses."""

    arrays: ArrayBatch
    rows: Array
    indices: Array
    """For each id of the batch, the index of its row in `rows`."""


def _slice_rows(arrays: ArrayBatch, rows: slice) -> ArrayBatch:
    return ArrayBatch(*(each[rows] for each in arrays if each is not None))


class RemoteTrainer:
    """One trainer. In lock step, all trainers must get the same leases on steps."""

    def __init__(self, link: JobLink, order: messages.BecomeTrainer) -> None:
        self._link = link
        self._order = order
        self._settings = order.settings
        self._plan = read_plan(Path(order.folder))
        self._shape = self._plan.shape
        self._device = torch.device("cpu" if order.gpu is None else f"cuda:{order.gpu}")
        self._batch_rows = batch_rows_per_rank(self._shape.settings, order.world_size)
        self._steps_per_epoch = self._plan.training.step_count(self._batch_rows, order.world_size)
        self._uses_bfloat16 = dense_layers.uses_bfloat16(self._shape.settings, self._device)
        self._dense = DenseCopy(self._plan, self._device)
        self._source = self._create_source()
        self._group = TrainerGroup(link.host, order)
        self._dense_server: Connection | None = None
        self._batches: Generator[ArrayBatch, None, None] | None = None
        self._next_step = -1
        """The step that `_batches` would yield the batch of."""

    def run(self) -> None:
        """Follows the coordinator's orders for good."""
        self._link.send(messages.Ready(store=self._group.store_address))
        while True:
            self._link.send(self._follow(self._link.receive()))

    def _follow(self, order: Any) -> Message:
        match order:
            case messages.Connect():
                self._connect(order)
            case messages.Train():
                return self._train(order)
            case messages.Score():
                return self._score(order)
            case messages.Load():
                self._dense.load(order)
            case messages.Save():
                return messages.Saved(self._dense.save(order))
            case messages.ShiftBias():
                self._dense.network.bias.data.add_(order.shift)
        return messages.Done()

    def _create_source(self) -> RowSource:
        shape, settings = self._shape, self._settings
        if not settings.has_cache:
            return NoCache(shape.width, self._device)
        return RowCache(
            shape.matrix_shape,
            shape.settings,
            self._device,
            policy=settings.cache,
            capacity=settings.cache_rows(shape, self._batch_rows),
            batch_capacity=max_distinct_rows(shape, self._batch_rows),
            staleness=settings.staleness,
        )

    def _connect(self, order: messages.Connect) -> None:
        connect = self._link.endpoint.connect
        layout = RowLayout(self._shape.matrix_shape[0], len(order.servers))
        self._tables = TableClient(layout, list(map(connect, order.servers)))
        if self._settings.strategy == PS:
            self._dense_server = connect(order.servers[0])
        self._group.join(order)

    def _train(self, lease: messages.Train) -> messages.Trained:
        """Takes the lease's steps. Unless the run is `bsp`, each pull overlaps the step before."""
        self._exchange_dense(_NO_GRADIENT)
        self._dense.network.train()
        loss = torch.zeros((), device=self._device)
        row_count = 0
        batches = map(self._find_rows, self._lease_batches(lease))
        upcoming = self._request(batches)
        for step in range(lease.start, lease.stop):
            assert upcoming
            batch, pulled = upcoming, self._tables.receive()
            self._tables.traffic.look_ups += len(batch.rows)
            self._tables.traffic.cache_hits += len(batch.rows) - len(pulled.indices)
            self._source.receive(batch.rows, pulled)
            values = self._source.read(batch.rows).requires_grad_()
            if not self._settings.bsp:
                upcoming = self._request(batches)
            loss += self._take_step(batch, values, step)
            assert values.grad is not None
            self._source.update(batch.rows, values.grad)
            if self._settings.bsp:
                upcoming = self._request(batches)
            row_count += len(batch.arrays.labels)
        if lease.flushes:
            self._tables.send(self._source.flush())
            self._tables.receive()
        traffic = self._tables.pop_traffic()
        return messages.Trained(loss.item(), row_count, traffic, self._uses_bfloat16)

    def _lease_batches(self, lease: messages.Train) -> Iterator[ArrayBatch]:
        """Yields the lease's batches. The loader stays open for a lease that continues this one."""
        epoch, first_step = divmod(lease.start, self._steps_per_epoch)
        if self._batches is None or lease.start != self._next_step or first_step == 0:
            if self._batches:
                self._batches.close()
            partition = EpochPartition(self._order.rank, self._order.world_size)
            seed = self._shape.settings.seed, epoch
            self._batches = host_batches(
                self._plan.training,
                self._shape.inputs,
                self._batch_rows,
                partition,
                seed,
                first_step,
            )
        self._next_step = lease.stop
        for _ in range(lease.start, lease.stop):
            yield next(self._batches)

    def _find_rows(self, arrays: ArrayBatch) -> _Batch:
        return _Batch(arrays, *host().distinct_rows(self._shape.rows_in_matrix(arrays.sparse)))

    def _request(self, batches: Iterator[_Batch]) -> _Batch | None:
        """Asks for the rows of the next batch, and returns that batch, if there is one."""
        batch = next(batches, None)
        if batch:
            self._tables.send(self._source.request(batch.rows))
        return batch

    def _take_step(self, batch: _Batch, values: Tensor, step: int) -> Tensor:
        """Updates the dense layers, leaves a gradient on `values`, and returns the summed loss."""
        dense_layers.seed_dropout(self._shape.settings, step, self._order.rank, self._device)
        tensors = TensorBatch.from_numpy(batch.arrays, self._device)
        indices = torch.from_numpy(batch.indices.view(np.int32)).to(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            logits = self._logits(tensors, values, indices)
        loss = dense_layers.summed_loss(logits, tensors, self._plan.training.negative_rate)
        self._dense.gradient.zero_()
        (loss / (self._batch_rows * self._order.world_size)).backward()  # type: ignore[no-untyped-call]
        if self._dense_server:
            self._exchange_dense(self._dense.gradient.cpu().numpy())
        else:
            if distributed.is_initialized():
                distributed.all_reduce(self._dense.gradient)
            self._dense.step()
        return loss.detach()

    def _logits(self, batch: TensorBatch, values: Tensor, indices: Tensor) -> Tensor:
        embedded = values.index_select(0, indices).view(*batch.sparse.shape, self._shape.width)
        pooled = pool_lists(embedded, batch.sparse, self._shape)
        logits: Tensor = self._dense.network(batch.dense, pooled)
        return logits

    def _exchange_dense(self, gradient: Array) -> None:
        """Pushes any gradient to the server that has the dense layers, and pulls them."""
        if self._dense_server:
            self._dense_server.send(messages.DenseRequest(self._order.rank, gradient))
            self._dense.parameters.copy_(torch.tensor(self._dense_server.receive().parameters))

    def _score(self, lease: messages.Score) -> messages.Scored:
        """Scores rows with the servers' own embeddings, and so without the cache."""
        self._exchange_dense(_NO_GRADIENT)
        self._dense.network.eval()
        inputs = self._shape.inputs
        histogram = MetricHistogram(lease.bin_count)
        batch_rows = max(SCORED_ROWS, SCORED_IDS // max(1, len(inputs.slot_columns)))
        first_row = 0
        with closing(host_batches(lease.rows, inputs, batch_rows, EpochPartition())) as batches:
            for arrays in batches:
                logits = np.concatenate([self._predict(each) for each in self._divide(arrays)])
                stop = first_row + len(logits)
                mask = lease.mask[first_row:stop] if len(lease.mask) else slice(None)
                weights = (
                    arrays.weights[mask] if lease.weighted and arrays.weights is not None else None
                )
                histogram.add(logits[mask], arrays.labels[mask], weights, lease.negative_rate)
                first_row = stop
        bins = np.flatnonzero(histogram.sums[ROWS])
        return messages.Scored(bins, histogram.sums[:, bins], self._tables.pop_traffic())

    def _divide(self, arrays: ArrayBatch) -> Iterator[_Batch]:
        """Yields the rows in order, in batches whose embeddings fit into one pull."""
        batch, row_count = self._find_rows(arrays), len(arrays.labels)
        piece_count = math.ceil(len(batch.rows) * self._shape.width / MAX_PULLED_VALUES)
        if piece_count <= 1 or row_count == 1:
            yield batch
            return
        size = math.ceil(row_count / piece_count)
        for start in range(0, row_count, size):
            yield from self._divide(_slice_rows(arrays, slice(start, start + size)))

    def _predict(self, batch: _Batch) -> Array:
        source = NoCache(self._shape.width, self._device)
        request = source.request(batch.rows)
        request.is_step = False
        self._tables.send(request)
        source.receive(batch.rows, self._tables.receive())
        values = source.read(batch.rows)
        indices = torch.from_numpy(batch.indices.view(np.int32)).view(batch.arrays.sparse.shape)
        logits = []
        with torch.no_grad():
            for start in range(0, len(indices), SCORED_ROWS):
                rows = slice(start, start + SCORED_ROWS)
                tensors = TensorBatch.from_numpy(_slice_rows(batch.arrays, rows), self._device)
                logits.append(
                    self._logits(tensors, values, indices[rows].flatten().to(self._device))
                )
        return torch.cat(logits).cpu().numpy()
