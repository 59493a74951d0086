"""A learner whose whole step is one CUDA graph, so that the host launches no kernel of it."""

from functools import partial

import torch
from torch import Tensor

from clickmill.backends import GPU
from clickmill.models.shape import Shape
from clickmill.training import cuda_graph
from clickmill.training.device_loader import TensorBatch
from clickmill.training.trainer import Trainer


class GraphedTrainer(Trainer):
    """A graph holds the addresses of its tensors, so each of them is only ever changed in place.

    All three dense optimizers can be captured. Adagrad counts its steps on the host, where a replay
    does not count them, but it uses the count only for a decay of the rate, which is never set.
    """

    def __init__(
        self, shape: Shape, device: torch.device, batch_rows: int, graph_rows: int
    ) -> None:
        """Batches of `graph_rows` replay the graph, and any others take the same step eagerly."""
        super().__init__(shape, device, batch_rows, GPU, is_capturable=device.type == "cuda")
        self._batch = TensorBatch(
            torch.zeros((graph_rows, len(shape.inputs.dense)), device=device),
            torch.zeros((graph_rows, len(shape.inputs.sparse)), dtype=torch.int32, device=device),
            torch.zeros(graph_rows, device=device),
        )
        untrained = {name: each.clone() for name, each in self._network.state_dict().items()}
        self._replay = cuda_graph.replayable(partial(super()._step, self._batch), device)
        # This undoes the warm-up. The tables get their weights later, from `start` or `load`.
        self._network.load_state_dict(untrained)
        moments = [each for state in self._optimizer.state.values() for each in state.values()]
        for tensor in *moments, *self._tables.squares.values(), self._loss:
            tensor.zero_()

    def _step(self, batch: TensorBatch) -> None:
        if len(batch.labels) != len(self._batch.labels):
            super()._step(batch)
            return
        for captured, given in zip(self._batch, batch, strict=True):
            captured.copy_(given)
        self._replay()

    def _load_optimizer(self, states: dict[int, dict[str, Tensor]]) -> None:
        """The optimizer's own `load_state_dict` would replace the tensors that the graph uses."""
        for index, state in self._optimizer.state_dict()["state"].items():
            for name, captured in state.items():
                captured.copy_(states[index][name])
