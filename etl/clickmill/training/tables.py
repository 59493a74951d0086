"""The embedding tables of one process. A step changes only the rows that its batch used."""

from typing import Protocol

import torch
from torch import Tensor

from clickmill.backends import CPU, host
from clickmill.models.shape import Shape


class Tables(Protocol):
    weights: dict[int, Tensor]
    """This rank's tables, by their place among the columns."""
    squares: dict[int, Tensor]
    """Adagrad's sums for the same, or none for SGD."""

    def look_up(self, sparse: Tensor) -> Tensor: ...

    def step(self) -> None:
        """After the backward pass."""


class LocalTables:
    def __init__(self, shape: Shape, device: torch.device, backend: str) -> None:
        self._shape, self._backend, settings = shape, backend, shape.settings
        self._rates = settings.embedding_learning_rate or 0, settings.embedding_epsilon or 0
        has_squares, tables = settings.embedding_optimizer == "adagrad", range(len(shape.offsets))
        self._weights = torch.empty(shape.matrix, device=device)
        self._squares = torch.zeros(shape.matrix if has_squares else (0, 0), device=device)
        self.weights = {at: self._weights[shape.table(at)] for at in tables}
        self.squares = {at: self._squares[shape.table(at)] for at in tables if has_squares}
        self._table_rows = torch.tensor(shape.table_rows, device=device)
        self._offsets = torch.tensor(shape.offsets, device=device)
        scratch_rows = 0 if backend == CPU else len(self._weights)
        self._owners = torch.zeros(scratch_rows, dtype=torch.int32, device=device)

    def look_up(self, sparse: Tensor) -> Tensor:
        folded = sparse % self._table_rows if self._shape.settings.max_table_rows else sparse
        self._rows = (folded + self._offsets).flatten()
        self._found = self._weights.index_select(0, self._rows).requires_grad_()
        return self._found.view(*sparse.shape, self._shape.width)

    def step(self) -> None:
        assert self._found.grad is not None
        tensors = self._weights, self._squares, self._rows, self._found.grad.contiguous()
        if self._backend == CPU:  # The kernel is several times as fast as torch is on a CPU.
            weights, squares, rows, gradients = (each.numpy() for each in tensors)
            host().update_rows(weights, squares, rows, gradients, *self._rates)
        else:
            update_rows(*tensors, *self._rates, owners=self._owners)


def update_rows(
    weights: Tensor,
    squares: Tensor,
    rows: Tensor,
    gradients: Tensor,
    rate: float,
    epsilon: float,
    *,
    owners: Tensor,
) -> None:
    """Does what `Host.update_rows` does, with no shape that depends on the data.

    `owners` is scratch space, with an int32 for each row of `weights`. The gradients of one row add
    up at whichever of its places in the batch wins the write to it. Every place of that row then
    computes and stores the same result, so it does not matter which store comes last.
    """
    owners[rows] = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    places = owners[rows]
    steps = torch.zeros_like(gradients).index_add_(0, places, gradients)[places]
    if len(squares):
        squares[rows] = updated = squares[rows].addcmul_(steps, steps)
        weights[rows] = weights[rows].addcdiv_(steps, updated.sqrt() + epsilon, value=-rate)
    else:
        weights[rows] = weights[rows].add_(steps, alpha=-rate)


def initialize(tables: Tables, shape: Shape) -> None:
    """Each table has a seed of its own, so it starts the same on whichever rank."""
    for index, table in tables.weights.items():
        seed = shape.settings.seed + ((index + 1) << 20)
        generator = torch.Generator(table.device).manual_seed(seed)
        # An embedding_std of 0 asks for DLRM's rule.
        bound = shape.settings.embedding_std * 3**0.5 or len(table) ** -0.5
        table[:, : shape.dim].uniform_(-bound, bound, generator=generator)
        table[:, shape.dim :] = 0
