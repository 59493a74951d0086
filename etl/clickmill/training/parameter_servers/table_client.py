"""This module sends a trainer's requests for rows to the servers, and joins their replies."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from clickmill.arrays import Array
from clickmill.training.parameter_servers.cache import PulledRows
from clickmill.training.parameter_servers.layout import RowLayout
from clickmill.training.parameter_servers.messages import RowReply, RowRequest, Traffic


class ServerLink(Protocol):
    """A connection to one server."""

    def send(self, message: Any) -> None:
        """Sends a request without waiting."""

    def receive(self) -> Any:
        """Waits for the next reply."""


class TableClient:
    """A trainer's access to all servers. It has one request under way at a time."""

    def __init__(self, layout: RowLayout, servers: Sequence[ServerLink]) -> None:
        self._layout = layout
        self._servers = servers
        self._pulled_indices: list[Array] = []
        self.traffic = Traffic()

    def send(self, request: RowRequest) -> None:
        """Sends each server its share of a request, and does not wait for the replies."""
        pushed_servers = self._layout.servers_of(request.pushed)
        pulled_servers = self._layout.servers_of(request.pulled)
        self._pulled_indices = []
        for index, server in enumerate(self._servers):
            pushed = np.flatnonzero(pushed_servers == index)
            pulled = np.flatnonzero(pulled_servers == index)
            share = RowRequest(
                _narrowed(request.pushed[pushed]),
                request.gradients.take(pushed, axis=0),
                _narrowed(_take_unless_empty(request.update_counts, pushed)),
                _take_unless_empty(request.squares, pushed),
                _narrowed(request.pulled[pulled]),
                _narrowed(_take_unless_empty(request.clocks, pulled)),
                request.is_step,
            )
            server.send(share)
            self._pulled_indices.append(pulled)
            self.traffic.embedding_bytes += share.size

    def receive(self) -> PulledRows:
        """Waits for the replies to the last request."""
        replies: list[RowReply] = [server.receive() for server in self._servers]
        indices = []
        for pulled, reply in zip(self._pulled_indices, replies, strict=True):
            is_sent = np.unpackbits(reply.is_sent, count=len(pulled)).view(np.bool_)
            indices.append(pulled[is_sent] if len(reply.is_sent) else pulled)
            self.traffic.embedding_bytes += reply.size
        return PulledRows(
            np.concatenate(indices),
            np.concatenate([reply.values for reply in replies]),
            np.concatenate([reply.clocks for reply in replies], dtype=np.uint32),
            np.concatenate([reply.squares for reply in replies], dtype=np.float32),
        )

    def pop_traffic(self) -> Traffic:
        """Returns the traffic since the last call."""
        traffic, self.traffic = self.traffic, Traffic()
        return traffic


def _narrowed(numbers: Array) -> Array:
    """Returns unsigned integers in the smallest type that holds them all."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _take_unless_empty(values: Array, indices: Array) -> Array:
    return values[indices] if len(values) else values
