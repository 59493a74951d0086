"""This module is a parameter server. The first one of a `ps` run also holds the dense layers."""

import os
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clickmill.models.stored import EMBEDDINGS_FILE, EMBEDDINGS_TENSOR, Model
from clickmill.runtime.members.comms import Connection, ConnectionLostError
from clickmill.runtime.members.member import JobLink, Message
from clickmill.storage import tensors
from clickmill.training.initial_rows import parent_rows, random_rows
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.dense_copy import DenseCopy
from clickmill.training.parameter_servers.layout import RowLayout
from clickmill.training.parameter_servers.messages import DenseReply, DenseRequest, RowRequest
from clickmill.training.parameter_servers.settings import PS
from clickmill.training.parameter_servers.shard import RowShard
from clickmill.training.plan import ADAGRAD_SUMS_FILE, read_plan


class Server:
    """One server. Each connection of a trainer has a thread, and they take turns with a lock."""

    def __init__(self, link: JobLink, order: messages.BecomeServer) -> None:
        self._link = link
        self._plan = read_plan(Path(order.folder))
        shape = self._plan.shape
        settings = order.settings
        layout = RowLayout(shape.matrix_shape[0], settings.server_count)
        self._shard = RowShard(layout, order.index, shape.width, shape.settings, settings.staleness)
        self._dense = None
        if settings.strategy == PS and order.index == 0:
            self._dense = DenseCopy(self._plan, torch.device("cpu"))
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
                self._link.send(self._follow(order))

    def _follow(self, order: Any) -> Message:
        match order:
            case messages.Load():
                self._load(order)
            case messages.Save():
                return self._save(order)
            case messages.ShiftBias() if self._dense:
                self._dense.network.bias.data.add_(order.shift)
        return messages.Done()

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

    def _load(self, order: messages.Load) -> None:
        shard, shape = self._shard, self._plan.shape
        if order.checkpoint:
            for name, target in self._matrices(with_optimizer=order.with_optimizer).items():
                stored = tensors.map_tensors(Path(order.checkpoint, name))[EMBEDDINGS_TENSOR]
                shard.fill(target, 0, stored)
        else:
            parent = Model(Path(self._plan.parent)) if self._plan.parent else None
            for table, offset in enumerate(shape.offsets.tolist()):
                chunks = parent_rows(parent, shape, table) if parent else random_rows(shape, table)
                for start, values in chunks:
                    shard.fill(shard.weights, offset + start, values)
        if self._dense:
            self._dense.load(order)

    def _save(self, order: messages.Save) -> messages.Saved:
        sections = {
            name: self._shard.save(source, Path(order.checkpoint, name))
            for name, source in self._matrices(with_optimizer=order.with_optimizer).items()
        }
        return messages.Saved(self._dense.save(order) if self._dense else {}, sections)

    def _matrices(self, *, with_optimizer: bool) -> dict[str, Any]:
        matrices = {EMBEDDINGS_FILE: self._shard.weights}
        if with_optimizer and len(self._shard.adagrad_sums):
            matrices[ADAGRAD_SUMS_FILE] = self._shard.adagrad_sums
        return matrices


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
