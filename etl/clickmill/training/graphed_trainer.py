"""This module runs a whole training step as one CUDA graph, to save launching each kernel."""

from functools import partial

import torch

from clickmill.backends import GPU
from clickmill.models.shape import ModelShape
from clickmill.training import cuda_graph
from clickmill.training.dense_layers import OptimizerState
from clickmill.training.device_loader import TensorBatch
from clickmill.training.trainer import Trainer


class GraphedTrainer(Trainer):
    """A trainer that captures its step as a CUDA graph once, and then replays it.

    A graph holds the addresses of its tensors, so they must only ever be changed in place.

    All three dense optimizers can be captured. Adagrad counts its steps on the host, where a replay
    does not count them, but it uses the count only for `lr_decay`, which is never set.
    """

    def __init__(
        self,
        shape: ModelShape,
        device: torch.device,
        batch_rows: int,
        graph_rows: int,
        negative_rate: float = 1,
    ) -> None:
        """Captures the step for batches of `graph_rows` rows. Any other batch runs eagerly."""
        super().__init__(
            shape,
            device,
            batch_rows,
            GPU,
            negative_rate=negative_rate,
            is_capturable=device.type == "cuda",
        )
        self._static_batch = TensorBatch(
            torch.zeros((graph_rows, len(shape.inputs.dense)), device=device),
            torch.zeros(
                (graph_rows, len(shape.inputs.slot_columns)), dtype=torch.int32, device=device
            ),
            torch.zeros(graph_rows, device=device),
            torch.ones(graph_rows, device=device) if shape.inputs.schema.weight else None,
        )
        initial_weights = {
            name: tensor.clone() for name, tensor in self._network.state_dict().items()
        }
        self._replay = cuda_graph.make_graphed(partial(super()._step, self._static_batch), device)
        # The rest undoes the warm-up. `initialize` or `load` overwrites the embeddings later.
        self._network.load_state_dict(initial_weights)
        for parameter_state in self._optimizer.state.values():
            for tensor in parameter_state.values():
                tensor.zero_()
        for sums in self._tables.adagrad_sums.values():
            sums.zero_()
        self._loss_sum.zero_()

    def _step(self, batch: TensorBatch) -> None:
        if len(batch.labels) != len(self._static_batch.labels):
            super()._step(batch)
            return
        for static_tensor, tensor in zip(self._static_batch, batch, strict=True):
            if static_tensor is not None and tensor is not None:
                static_tensor.copy_(tensor)
        self._replay()

    def _load_optimizer_state(self, state: OptimizerState) -> None:
        """Copies the state in place, since `load_state_dict` would replace the graph's tensors."""
        for index, parameter_state in self._optimizer.state_dict()["state"].items():
            for name, tensor in parameter_state.items():
                tensor.copy_(state[index][name])
