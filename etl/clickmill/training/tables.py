"""This module holds the embedding tables of one rank, and updates only the rows a batch uses."""

from typing import Protocol

import torch
from torch import Tensor

from clickmill.backends import CPU, host
from clickmill.models.shape import PADDING, ModelShape
from clickmill.training.initial_rows import draw_rows, table_generator


class EmbeddingTables(Protocol):
    """A model's embedding tables, one per sparse column, together with their optimizer."""

    weights: dict[int, Tensor]
    """The tables that this rank holds, by the index of their sparse column."""
    adagrad_sums: dict[int, Tensor]
    """Adagrad's sums of squared gradients for the same tables. With SGD, this is empty."""

    def look_up(self, sparse: Tensor) -> Tensor:
        """Returns the embeddings of a batch of ids, with the shape (rows, columns, width).

        A column of lists gets the mean of its items' embeddings.
        """
        ...

    def step(self) -> None:
        """Updates the rows that the last `look_up` used. Call it after the backward pass."""


class LocalTables:
    """The `EmbeddingTables` of a run with one rank, which are slices of a single matrix."""

    def __init__(self, shape: ModelShape, device: torch.device, backend: str) -> None:
        settings = shape.settings
        self._shape = shape
        self._backend = backend
        self._learning_rate = settings.embedding_learning_rate or 0
        self._epsilon = settings.embedding_epsilon or 0
        self._table_rows = torch.tensor(shape.slot_table_rows, device=device)
        self._offsets = torch.tensor(shape.slot_offsets, device=device)

        table_slices = {index: shape.table_slice(index) for index in range(len(shape.offsets))}
        self._all_weights = torch.empty(shape.matrix_shape, device=device)
        self.weights = {index: self._all_weights[rows] for index, rows in table_slices.items()}
        if settings.embedding_optimizer == "adagrad":
            self._all_sums = torch.zeros(shape.matrix_shape, device=device)
            self.adagrad_sums = {
                index: self._all_sums[rows] for index, rows in table_slices.items()
            }
        else:
            self._all_sums = torch.zeros((0, 0), device=device)
            self.adagrad_sums = {}
        scratch_rows = 0 if backend == CPU else len(self._all_weights)
        self._scratch = torch.zeros(scratch_rows, dtype=torch.int32, device=device)

    def look_up(self, sparse: Tensor) -> Tensor:
        """Returns a copy of a batch's embeddings, on which the backward pass leaves a gradient."""
        table_rows = wrap_ids(sparse, self._table_rows, self._shape)
        self._used_rows = (table_rows + self._offsets).flatten()
        self._embeddings = self._all_weights.index_select(0, self._used_rows).requires_grad_()
        embedded = self._embeddings.view(*sparse.shape, self._shape.width)
        return pool_lists(embedded, sparse, self._shape)

    def step(self) -> None:
        """Applies the gradient of the last `look_up` to the rows that it came from."""
        assert self._embeddings.grad is not None
        gradients = self._embeddings.grad.contiguous()
        tensors = (self._all_weights, self._all_sums, self._used_rows, gradients)
        if self._backend == CPU:  # On a CPU, the Numba kernel is several times as fast as torch.
            weights, sums, rows, gradient_array = (tensor.numpy() for tensor in tensors)
            host().update_rows(
                weights, sums, rows, gradient_array, self._learning_rate, self._epsilon
            )
        else:
            update_rows(*tensors, self._learning_rate, self._epsilon, scratch=self._scratch)


def pool_lists(embedded: Tensor, sparse: Tensor, shape: ModelShape) -> Tensor:
    """Returns one embedding for each column, given one for each slot. A list gets its mean."""
    if not shape.inputs.has_lists:
        return embedded
    slot_counts = shape.inputs.slot_counts
    is_item = (sparse != PADDING)[:, :, None]
    columns = zip(
        torch.split(embedded, slot_counts, 1), torch.split(is_item, slot_counts, 1), strict=True
    )
    means = [(slots * mask).sum(1) / mask.sum(1).clamp(min=1) for slots, mask in columns]
    return torch.stack(means, 1)


def wrap_ids(sparse: Tensor, table_rows: Tensor, shape: ModelShape) -> Tensor:
    """Returns each id's row in its table. With `max_table_rows`, ids wrap around at its end."""
    if shape.inputs.has_lists:
        sparse = sparse.clamp(min=0)  # Padding looks up row 0, and pooling then ignores it.
    if shape.settings.max_table_rows:
        return sparse % table_rows
    return sparse


def update_rows(
    weights: Tensor,
    adagrad_sums: Tensor,
    rows: Tensor,
    gradients: Tensor,
    learning_rate: float,
    epsilon: float,
    *,
    scratch: Tensor,
) -> None:
    """Takes an Adagrad step on some rows of `weights`, or an SGD step if `adagrad_sums` is empty.

    `gradients[i]` belongs to row `rows[i]`, and a row may occur many times. `scratch` has an int32
    for each row of `weights`, and is overwritten. The result is that of `Host.update_rows`, but no
    tensor's shape depends on the data, so a CUDA graph can capture this.
    """
    # Every occurrence of a row writes its position to the row's scratch cell, and one write wins.
    # The row's gradients are then summed at the winning position.
    scratch[rows] = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    winning_positions = scratch[rows]
    summed = torch.zeros_like(gradients).index_add_(0, winning_positions, gradients)
    row_gradients = summed[winning_positions]
    # Every occurrence now computes and stores the same result, so any store may come last.
    if len(adagrad_sums):
        new_sums = adagrad_sums[rows].addcmul_(row_gradients, row_gradients)
        adagrad_sums[rows] = new_sums
        weights[rows] = weights[rows].addcdiv_(
            row_gradients, new_sums.sqrt() + epsilon, value=-learning_rate
        )
    else:
        weights[rows] = weights[rows].add_(row_gradients, alpha=-learning_rate)


def initialize_tables(tables: EmbeddingTables, shape: ModelShape) -> None:
    """Fills the embedding vectors with uniform random values, and sets any linear weights to 0."""
    for index, table in tables.weights.items():
        draw_rows(table, shape, index, table_generator(shape, index, table.device))
