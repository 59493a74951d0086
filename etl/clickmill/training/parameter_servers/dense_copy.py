"""This module holds the dense layers where they are optimized: on a server, or in each trainer."""

from pathlib import Path

import torch
from torch import Tensor

from clickmill.models.networks import load_weights
from clickmill.models.stored import NETWORK_FILE
from clickmill.storage import tensors
from clickmill.storage.files import FileFingerprint
from clickmill.training import dense_layers
from clickmill.training.parameter_servers.messages import Load, Save
from clickmill.training.parameter_servers.workload import Workload


class DenseCopy:
    """A network whose parameters and gradients are each one vector, and its optimizer."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload = workload
        self._settings = workload.plan.shape.settings
        torch.manual_seed(self._settings.seed)
        self.network = workload.build_network().to(device)
        parameters = [each for each in self.network.parameters() if each.numel()]
        self.parameters: Tensor = torch.cat([each.detach().flatten() for each in parameters])
        self.gradient = torch.zeros_like(self.parameters)
        sizes = [each.numel() for each in parameters]
        views = zip(
            torch.split(self.parameters, sizes), torch.split(self.gradient, sizes), strict=True
        )
        for parameter, (values, gradient) in zip(parameters, views, strict=True):
            parameter.data = values.view_as(parameter)
            parameter.grad = gradient.view_as(parameter)  # The backward pass adds to it in place.
        self._optimizer: torch.optim.Optimizer | None = None

    def step(self) -> None:
        """Applies `gradient`."""
        assert self._optimizer
        self._optimizer.step()

    def load(self, order: Load) -> None:
        """Takes the weights of a checkpoint, or else the initial ones."""
        self._optimizer = dense_layers.create_optimizer(self.network, self._settings)
        if order.checkpoint:
            folder = Path(order.checkpoint)
            load_weights(self.network, tensors.map_tensors(folder / NETWORK_FILE))
            if order.with_optimizer:
                state = dense_layers.read_optimizer_state(folder)
                self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        else:
            self._workload.initialize(self.network)

    def save(self, order: Save) -> dict[str, FileFingerprint]:
        """Writes the dense layers' files of a checkpoint."""
        optimizer = self._optimizer if order.with_optimizer else None
        return dense_layers.save(Path(order.checkpoint), self.network, optimizer)
