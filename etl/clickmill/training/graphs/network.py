"""This module defines GraphSAGE with the mean aggregator (Hamilton et al., 2017).

The names of parameters and submodules are the keys of a checkpoint's network.safetensors.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.graphs.sampling import Neighbourhood
from clickmill.graphs.settings import CLASSIFY, GraphShape
from clickmill.models.bags import Bags, sum_bags
from clickmill.models.networks import apply_dropout


def layer_bags(sample: Neighbourhood, device: torch.device) -> list[Bags]:
    """Returns each layer's bags: for each node that it computes, that node and then its neighbours.

    A layer computes only the nodes that the next one needs, which is one hop fewer each time.
    """
    layers = []
    for count in reversed(sample.hop_ends):
        offsets = sample.offsets[: count + 1]
        nodes, entries = np.arange(count, dtype=np.int32), slice(offsets[-1])
        layers.append(
            Bags.from_numpy(
                np.concatenate([nodes, offsets + count]),
                np.concatenate([nodes, sample.neighbours[entries]]),
                np.concatenate([np.ones(count, np.float32), sample.weights[entries]]),
                device,
            )
        )
    return layers


class GraphSage(nn.Module):
    """Layers that each mix a node's vector with the mean of its neighbours', and a task's head."""

    def __init__(self, shape: GraphShape) -> None:
        super().__init__()
        settings, width = shape.settings, shape.width
        self._dropout = settings.dropout
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in settings.fan_out)
        self.neighbours = nn.ModuleList(
            nn.Linear(width, width, bias=False) for _ in settings.fan_out
        )
        if settings.task == CLASSIFY:
            self.head = nn.Linear(width, shape.class_count)
        else:
            self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, vectors: Tensor, layers: Sequence[Bags]) -> Tensor:
        """Returns the vectors of a sample's distinct first nodes, given the inputs of all."""
        for index, bags in enumerate(layers):
            inputs = vectors.relu() if index else vectors
            own, neighbours = self._drop(sum_bags(inputs, bags)).chunk(2)
            vectors = self.own[index](own) + self.neighbours[index](neighbours)
        return vectors

    def class_logits(self, vectors: Tensor) -> Tensor:
        """Returns a logit for each node and class."""
        logits: Tensor = self.head(self._drop(vectors))
        return logits

    def link_logits(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Returns the logit of an edge between each source and its target."""
        return (sources * targets).sum(-1) + self.bias

    def _drop(self, values: Tensor) -> Tensor:
        return apply_dropout(values, self._dropout) if self.training and self._dropout else values
