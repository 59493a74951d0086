"""This module sums weighted rows of a matrix in groups, which torch calls bags."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.arrays import Array
from clickmill.backends import host


class Bags(NamedTuple):
    """Some groups of rows. Bag i has the entries from `offsets[i]` up to `offsets[i + 1]`."""

    offsets: Tensor
    indices: Tensor
    """The row of each entry. Like the offsets, these are int32."""
    weights: Tensor

    @classmethod
    def from_numpy(
        cls, offsets: Array, indices: Array, weights: Array, device: torch.device
    ) -> "Bags":
        """Returns the bags on a device. `indices` may be unsigned."""
        arrays = offsets, indices.view(np.int32), weights
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))

    @classmethod
    def from_matrix(cls, indices: Tensor) -> "Bags":
        """Returns a bag for each row of `indices`, in which all weights are 1."""
        size, device = indices.numel(), indices.device
        offsets = torch.arange(0, size + 1, indices.shape[1], dtype=torch.int32, device=device)
        return cls(offsets, indices.flatten(), torch.ones(size, device=device))


def sum_bags(values: Tensor, bags: Bags) -> Tensor:
    """Returns the weighted sum of each bag's rows of `values`, which is 0 for an empty bag."""
    if values.is_cuda:
        return sum_bags_with_torch(values, bags)
    sums: Tensor = _CpuBagSums.apply(values, bags)  # type: ignore[no-untyped-call]
    return sums


def sum_bags_with_torch(values: Tensor, bags: Bags) -> Tensor:
    """Does what `sum_bags` does, on any device."""
    return nn.functional.embedding_bag(
        bags.indices,
        values,
        bags.offsets,
        mode="sum",
        per_sample_weights=bags.weights,
        include_last_offset=True,
    )


class _CpuBagSums(torch.autograd.Function):
    """The same sums with a gradient that takes one pass, where torch's would sort the entries."""

    @staticmethod
    def forward(context: Any, values: Tensor, bags: Bags) -> Tensor:
        context.bags, context.shape = bags, values.shape
        return sum_bags_with_torch(values.detach(), bags)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        total = torch.zeros(context.shape)
        offsets, indices, weights = (tensor.numpy() for tensor in context.bags)
        host().spread_bags(gradient.contiguous().numpy(), offsets, indices, weights, total.numpy())
        return total, None
