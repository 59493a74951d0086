"""The embedding tables of one process. A step changes only the rows that its batch used."""

from typing import Protocol

import torch
from torch import Tensor

from clickmill.backends import host
from clickmill.models.shape import Shape
from clickmill.schema import Array


class Tables(Protocol):
    weights: dict[int, Tensor]
    """This rank's tables, by their place among the columns."""
    squares: dict[int, Tensor]
    """Adagrad's sums for the same, or none for SGD."""

    def look_up(self, sparse: Array) -> Tensor: ...

    def step(self) -> None:
        """After the backward pass."""


class LocalTables:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape, self._device, settings = shape, device, shape.settings
        self._rates = settings.embedding_learning_rate or 0, settings.embedding_epsilon or 0
        has_squares, tables = settings.embedding_optimizer == "adagrad", range(len(shape.offsets))
        self._weights = torch.empty(shape.matrix, device=device)
        self._squares = torch.zeros(shape.matrix if has_squares else (0, 0), device=device)
        self.weights = {at: self._weights[shape.table(at)] for at in tables}
        self.squares = {at: self._squares[shape.table(at)] for at in tables if has_squares}

    def look_up(self, sparse: Array) -> Tensor:
        self._rows = torch.from_numpy(self._shape.rows_of(sparse).ravel()).to(self._device)
        self._found = self._weights.index_select(0, self._rows).requires_grad_()
        return self._found.view(*sparse.shape, self._shape.width)

    def step(self) -> None:
        assert self._found.grad is not None
        tensors = self._weights, self._squares, self._rows, self._found.grad.contiguous()
        if self._device.type == "cpu":  # torch would sort the rows, which takes five times as long.
            weights, squares, rows, gradients = (each.numpy() for each in tensors)
            host().update_rows(weights, squares, rows, gradients, *self._rates)
        else:
            update_rows(*tensors, *self._rates)


def update_rows(
    weights: Tensor, squares: Tensor, rows: Tensor, gradients: Tensor, rate: float, epsilon: float
) -> None:
    """`Host.update_rows`, for any device."""
    used, places = torch.unique(rows, return_inverse=True)
    steps = gradients.new_zeros(len(used), weights.shape[1]).index_add_(0, places, gradients)
    if len(squares):
        squares[used] = updated = squares[used].addcmul_(steps, steps)
        steps /= updated.sqrt() + epsilon
    weights.index_add_(0, used, steps, alpha=-rate)


def initialize(tables: Tables, shape: Shape) -> None:
    """Each table has a seed of its own, so it starts the same on whichever rank."""
    for index, table in tables.weights.items():
        seed = shape.settings.seed + ((index + 1) << 20)
        generator = torch.Generator(table.device).manual_seed(seed)
        # An embedding_std of 0 asks for DLRM's rule.
        bound = shape.settings.embedding_std * 3**0.5 or len(table) ** -0.5
        table[:, : shape.dim].uniform_(-bound, bound, generator=generator)
        table[:, shape.dim :] = 0
