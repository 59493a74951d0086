"""This module is a trainer of a run with parameter servers. It works through its leases."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from clickmill.arrays import Array
from clickmill.runtime.members.comms import Connection
from clickmill.runtime.members.member import JobLink, Message
from clickmill.training import dense_layers
from clickmill.training.loader import EpochPartition
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.cache import NoCache, RowCache, RowSource
from clickmill.training.parameter_servers.dense_copy import DenseCopy
from clickmill.training.parameter_servers.layout import RowLayout
from clickmill.training.parameter_servers.row_access import OwnRows, RowAccess, ServerRows
from clickmill.training.parameter_servers.settings import PS
from clickmill.training.parameter_servers.shard import RowShard
from clickmill.training.parameter_servers.table_client import TableClient
from clickmill.training.parameter_servers.trainer_group import TrainerGroup
from clickmill.training.parameter_servers.weights import HeldWeights
from clickmill.training.parameter_servers.workload import Batch, Workload
from clickmill.training.schedule import batch_rows_per_rank

_NO_GRADIENT = np.empty(0, np.float32)


class RemoteTrainer:
    """One trainer. In lock step, all trainers must get the same leases on steps."""

    def __init__(self, link: JobLink, order: messages.BecomeTrainer, workload: Workload) -> None:
        self._link = link
        self._order = order
        self._workload = workload
        self._settings = order.settings
        self._shape = shape = workload.plan.shape
        self._device = torch.device("cpu" if order.gpu is None else f"cuda:{order.gpu}")
        self._batch_rows = batch_rows_per_rank(shape.settings, order.world_size)
        self._uses_bfloat16 = dense_layers.uses_bfloat16(shape.settings, self._device)
        self._dense = DenseCopy(workload, self._device)
        shard = None
        if not self._settings.server_count:
            shard = RowShard(RowLayout(shape.matrix_shape[0], 1), 0, shape.width, shape.settings, 0)
        self._weights = HeldWeights(workload, shard, self._dense)
        self._group = TrainerGroup(link.host, order)
        self._dense_server: Connection | None = None
        self._rows: RowAccess

    def run(self) -> None:
        """Follows the coordinator's orders for good."""
        self._link.send(messages.Ready(store=self._group.store_address))
        while True:
            self._link.send(self._follow(self._link.receive()))

    def _follow(self, order: Any) -> Message:
        match order:
            case messages.Connect():
                self._connect(order)
                return messages.Done()
            case messages.Train():
                return self._train(order)
            case messages.Load() | messages.Save() | messages.ShiftBias():
                return self._weights.follow(order)
        return self._score(order)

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
            batch_capacity=shape.max_distinct_rows(self._batch_rows),
            staleness=settings.staleness,
        )

    def _connect(self, order: messages.Connect) -> None:
        if self._weights.shard:
            self._rows = OwnRows(self._weights.shard, self._device)
            return
        connect = self._link.endpoint.connect
        layout = RowLayout(self._shape.matrix_shape[0], len(order.servers))
        client = TableClient(layout, list(map(connect, order.servers)))
        uncached = NoCache(self._shape.width, self._device)
        self._rows = ServerRows(client, self._create_source(), uncached)
        if self._settings.strategy == PS:
            self._dense_server = connect(order.servers[0])
        self._group.join(order)

    def _train(self, lease: messages.Train) -> messages.Trained:
        """Takes the lease's steps. Unless the run is `bsp`, each pull overlaps the step before."""
        self._exchange_dense(_NO_GRADIENT)
        self._dense.network.train()
        loss = torch.zeros((), device=self._device)
        row_count = 0
        partition = EpochPartition(self._order.rank, self._order.world_size)
        batches = self._workload.batches(lease, partition)
        upcoming = self._request(batches)
        for step in lease.steps:
            assert upcoming
            batch = upcoming
            values = self._rows.read(batch.rows).requires_grad_()
            if not self._settings.bsp:
                upcoming = self._request(batches)
            loss += self._take_step(batch, values, step)
            assert values.grad is not None
            self._rows.update(batch.rows, values.grad)
            if self._settings.bsp:
                upcoming = self._request(batches)
            row_count += batch.size
        if lease.flushes:
            self._rows.flush()
        traffic = self._rows.pop_traffic()
        return messages.Trained(loss.item(), row_count, traffic, self._uses_bfloat16)

    def _request(self, batches: Iterator[Batch]) -> Batch | None:
        """Asks for the rows of the next batch, and returns that batch, if there is one."""
        batch = next(batches, None)
        if batch:
            self._rows.request(batch.rows)
        return batch

    def _take_step(self, batch: Batch, values: Tensor, step: int) -> Tensor:
        """Updates the dense layers, leaves a gradient on `values`, and returns the summed loss."""
        dense_layers.seed_dropout(self._shape.settings, step, self._order.rank, self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            loss = self._workload.summed_loss(self._dense.network, batch, values)
        self._dense.gradient.zero_()
        (loss / (self._batch_rows * self._order.world_size)).backward()  # type: ignore[no-untyped-call]
        if self._dense_server:
            self._exchange_dense(self._dense.gradient.cpu().numpy())
        else:
            if distributed.is_initialized():
                distributed.all_reduce(self._dense.gradient)
            self._dense.step()
        return loss.detach()

    def _exchange_dense(self, gradient: Array) -> None:
        """Pushes any gradient to the server that has the dense layers, and pulls them."""
        if self._dense_server:
            self._dense_server.send(messages.DenseRequest(self._order.rank, gradient))
            self._dense.parameters.copy_(torch.tensor(self._dense_server.receive().parameters))

    def _score(self, lease: Any) -> messages.Scored:
        """Scores examples with the servers' own embeddings, and so without the cache."""
        self._exchange_dense(_NO_GRADIENT)
        self._dense.network.eval()
        with torch.no_grad():
            answer = self._workload.score(self._dense.network, lease, self._rows.read_for_scoring)
        answer.traffic = self._rows.pop_traffic()
        return answer
