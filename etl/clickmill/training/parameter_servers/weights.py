"""This module loads and saves the weights that one member holds: rows, dense layers or both."""

from dataclasses import dataclass
from pathlib import Path

from clickmill.arrays import Array
from clickmill.models.stored import EMBEDDINGS_FILE, EMBEDDINGS_TENSOR
from clickmill.runtime.members.member import Message
from clickmill.storage import tensors
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.dense_copy import DenseCopy
from clickmill.training.parameter_servers.shard import RowShard
from clickmill.training.parameter_servers.workload import Workload
from clickmill.training.plan import ADAGRAD_SUMS_FILE


@dataclass(frozen=True)
class HeldWeights:
    """The weights that a member optimizes."""

    workload: Workload
    shard: RowShard | None
    dense: DenseCopy | None

    def follow(self, order: Message) -> Message:
        """Carries out an order to load, save or shift the weights, and returns the answer."""
        match order:
            case messages.Load():
                self._load(order)
            case messages.Save():
                return self._save(order)
            case messages.ShiftBias() if self.dense:
                self.dense.network.get_parameter("bias").data.add_(order.shift)
        return messages.Done()

    def _load(self, order: messages.Load) -> None:
        if self.shard and order.checkpoint:
            for name, target in _matrices(self.shard, with_optimizer=order.with_optimizer).items():
                stored = tensors.map_tensors(Path(order.checkpoint, name))[EMBEDDINGS_TENSOR]
                self.shard.fill(target, 0, stored)
        elif self.shard:
            for start, values in self.workload.initial_rows():
                self.shard.fill(self.shard.weights, start, values)
        if self.dense:
            self.dense.load(order)

    def _save(self, order: messages.Save) -> messages.Saved:
        sections = {}
        if self.shard:
            for name, source in _matrices(self.shard, with_optimizer=order.with_optimizer).items():
                sections[name] = self.shard.save(source, Path(order.checkpoint, name))
        return messages.Saved(self.dense.save(order) if self.dense else {}, sections)


def _matrices(shard: RowShard, *, with_optimizer: bool) -> dict[str, Array]:
    matrices = {EMBEDDINGS_FILE: shard.weights}
    if with_optimizer and len(shard.adagrad_sums):
        matrices[ADAGRAD_SUMS_FILE] = shard.adagrad_sums
    return matrices
