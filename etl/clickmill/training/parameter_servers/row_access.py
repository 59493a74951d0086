"""This module gives a trainer the embedding rows of its batches, from servers or from itself."""

from typing import Protocol

import torch
from torch import Tensor

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.training.parameter_servers.cache import NoCache, RowSource
from clickmill.training.parameter_servers.messages import Traffic
from clickmill.training.parameter_servers.shard import RowShard
from clickmill.training.parameter_servers.table_client import TableClient


class RowAccess(Protocol):
    """The embedding matrix as a trainer sees it. `rows` are always distinct."""

    def request(self, rows: Array) -> None:
        """Asks for the next batch's rows. This may come before the last batch's `update`."""

    def read(self, rows: Array) -> Tensor:
        """Returns the rows of the last `request`, as a new tensor on the trainer's device."""

    def update(self, rows: Array, gradients: Tensor) -> None:
        """Takes the gradients of the rows of the last `read`."""

    def flush(self) -> None:
        """Returns once all gradients have been applied to the matrix."""

    def read_for_scoring(self, rows: Array) -> Tensor:
        """Returns the matrix's own rows, and not any copies of them."""

    def pop_traffic(self) -> Traffic:
        """Returns the traffic since the last call."""


class ServerRows:
    """The `RowAccess` to a matrix on servers."""

    def __init__(self, client: TableClient, source: RowSource, uncached: NoCache) -> None:
        self._client = client
        self._source = source
        self._uncached = uncached

    def request(self, rows: Array) -> None:
        self._client.send(self._source.request(rows))

    def read(self, rows: Array) -> Tensor:
        pulled = self._client.receive()
        self._client.traffic.look_ups += len(rows)
        self._client.traffic.cache_hits += len(rows) - len(pulled.indices)
        self._source.receive(rows, pulled)
        return self._source.read(rows)

    def update(self, rows: Array, gradients: Tensor) -> None:
        self._source.update(rows, gradients)

    def flush(self) -> None:
        self._client.send(self._source.flush())
        self._client.receive()

    def read_for_scoring(self, rows: Array) -> Tensor:
        request = self._uncached.request(rows)
        request.is_step = False
        self._client.send(request)
        self._uncached.receive(rows, self._client.receive())
        return self._uncached.read(rows)

    def pop_traffic(self) -> Traffic:
        return self._client.pop_traffic()


class OwnRows:
    """The `RowAccess` of a run's only process, which holds the whole matrix in host memory."""

    def __init__(self, shard: RowShard, device: torch.device) -> None:
        self._shard = shard
        self._device = device

    def request(self, rows: Array) -> None:
        pass

    def read(self, rows: Array) -> Tensor:
        return torch.from_numpy(host().take_rows(self._shard.weights, rows)).to(self._device)

    def update(self, rows: Array, gradients: Tensor) -> None:
        self._shard.step(rows, gradients.cpu().contiguous().numpy())

    def flush(self) -> None:
        pass

    def read_for_scoring(self, rows: Array) -> Tensor:
        return self.read(rows)

    def pop_traffic(self) -> Traffic:
        return Traffic()
