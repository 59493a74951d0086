"""This module is a parameter server. The first one of a `ps` run also holds the dense layers."""

import os
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from clickmill.runtime.members.comms import Connection, ConnectionLostError
from clickmill.runtime.members.member import JobLink, Message
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.dense_copy import DenseCopy
from clickmill.training.parameter_servers.layout import RowLayout
from clickmill.training.parameter_servers.messages import DenseReply, DenseRequest, RowRequest
from clickmill.training.parameter_servers.settings import PS
from clickmill.training.parameter_servers.shard import RowShard
from clickmill.training.parameter_servers.weights import HeldWeights
from clickmill.training.parameter_servers.workload import Workload


class Server:
    """One server. Each connection of a trainer has a thread, and they take turns with a lock."""

    def __init__(self, link: JobLink, order: messages.BecomeServer, workload: Workload) -> None:
        self._link = link
        shape = workload.plan.shape
        settings = order.settings
        layout = RowLayout(shape.matrix_shape[0], settings.server_count)
        self._shard = RowShard(layout, order.index, shape.width, shape.settings, settings.staleness)
        self._dense = None
        if settings.strategy == PS and order.index == 0:
            self._dense = DenseCopy(workload, torch.device("cpu"))
        self._weights = HeldWeights(workload, self._shard, self._dense)
        self._lock = threading.Lock()
        step_size = order.world_size if settings.bsp else 1
        self._row_steps = _Steps(step_size, self._lock, self._shard.push)
        self._dense_steps = _Steps(step_size, self._lock, self._apply_dense)

    def run(self) -> None:
        """Opens the port, and then follows the coordinator's orders for good."""
        address = self._link.endpoint.listen(self._link.host, self._serve)
        self._link.send(messages.Ready(address))
        while True:
            order = self._link.receive()
            with self._lock:
                self._link.send(self._weights.follow(order))

    def _serve(self, trainer: Connection) -> None:
        try:
            while True:
                trainer.send(self._answer(trainer.receive()))
        except ConnectionLostError:
            raise
        except Exception:  # The trainer would otherwise wait for good.
            traceback.print_exc()
            os._exit(1)

    def _answer(self, request: RowRequest | DenseRequest) -> Message:
        if isinstance(request, RowRequest):
            if request.is_step:
                self._row_steps.join(request)
            with self._lock:
                return self._shard.pull(request)
        assert self._dense
        if len(request.gradient):
            self._dense_steps.join(request)
        with self._lock:
            return DenseReply(self._dense.parameters.numpy().copy())

    def _apply_dense(self, requests: Sequence[DenseRequest]) -> None:
        assert self._dense
        gradients = [each.gradient for each in sorted(requests, key=lambda each: each.rank)]
        np.sum(gradients, axis=0, out=self._dense.gradient.numpy())
        self._dense.step()


class _Steps:
    """The optimizer steps of a server, each of which takes the requests of `size` trainers."""

    def __init__(self, size: int, lock: threading.Lock, apply: Callable[[Any], None]) -> None:
        self._lock = lock
        self._apply = apply
        self._requests: list[Any] = []
        self._barrier = threading.Barrier(size, self._apply_all) if size > 1 else None

    def join(self, request: Any) -> None:
        """Returns once the step with this request has been taken."""
        if self._barrier:
            self._requests.append(request)
            self._barrier.wait()
        else:
            with self._lock:
                self._apply([request])

    def _apply_all(self) -> None:
        with self._lock:
            self._apply(self._requests)
        self._requests = []
