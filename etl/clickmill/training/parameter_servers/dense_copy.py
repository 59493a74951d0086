"""This module holds the dense layers where they are optimized: on a server, or in each trainer."""

import math
from pathlib import Path

import torch
from torch import Tensor

from clickmill.models.networks import build_network, load_weights
from clickmill.models.stored import NETWORK_FILE, Model
from clickmill.storage import tensors
from clickmill.storage.files import FileFingerprint
from clickmill.training import dense_layers
from clickmill.training.parameter_servers.messages import Load, Save
from clickmill.training.plan import TrainingPlan


class DenseCopy:
    """A network whose parameters and gradients are each one vector, and its optimizer."""

    def __init__(self, plan: TrainingPlan, device: torch.device) -> None:
        self._plan = plan
        torch.manual_seed(plan.shape.settings.seed)
        self.network = build_network(plan.shape).to(device)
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
        """Takes the weights of a checkpoint, of the `--from` model, or the initial ones."""
        plan = self._plan
        self._optimizer = dense_layers.create_optimizer(self.network, plan.shape.settings)
        if order.checkpoint:
            folder = Path(order.checkpoint)
            load_weights(self.network, tensors.map_tensors(folder / NETWORK_FILE))
            if order.with_optimizer:
                state = dense_layers.read_optimizer_state(folder)
                self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        elif plan.parent:
            load_weights(self.network, Model(Path(plan.parent)).weights)
        else:
            self.network.bias.data.fill_(math.log(plan.click_rate / (1 - plan.click_rate)))

    def save(self, order: Save) -> dict[str, FileFingerprint]:
        """Writes the dense layers' files of a checkpoint."""
        optimizer = self._optimizer if order.with_optimizer else None
        return dense_layers.save(Path(order.checkpoint), self.network, optimizer)
