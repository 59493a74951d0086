"""This module defines each architecture in torch, from dense columns and embeddings to a logit.

The embedding tables are not part of these networks: the caller looks the embeddings up. The names
of parameters and submodules are a stored format, as the keys of network.safetensors.
onnx_graph.py builds the same networks for serving, so a change here needs one there too.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from clickmill.models.bags import Bags, sum_bags
from clickmill.models.shape import ModelShape

_INT16_PER_INT64 = 4


class Mlp(nn.ModuleList):
    """A stack of linear layers, each followed by ReLU and dropout.

    `widths` starts with the width of the input. With only that, the input passes unchanged.
    """

    def __init__(self, widths: Sequence[int], dropout: float = 0) -> None:
        super().__init__(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.output_width = widths[-1]
        self._dropout = dropout

    def forward(self, values: Tensor) -> Tensor:
        """Returns the activations of the last layer."""
        for layer in self:
            values = layer(values).relu_()
            if self.training and self._dropout:
                values = apply_dropout(values, self._dropout)
        return values


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Applies dropout, with fewer random draws than torch needs on a CPU."""
    if values.is_cuda:
        return nn.functional.dropout(values, probability)
    # torch draws once for each unit, on one core. Here a 64-bit draw gives four units 16 bits each.
    draw_count = math.ceil(values.numel() / _INT16_PER_INT64)
    draws = torch.empty(draw_count, dtype=torch.int64).random_(torch.iinfo(torch.int64).min, None)
    draws = draws.view(torch.int16)[: values.numel()].view_as(values)
    is_kept = draws >= torch.iinfo(torch.int16).min + int(probability * 2**16)
    return values * is_kept.to(values.dtype).mul_(1 / (1 - probability))


class Network(nn.Module):
    """The base class of all architectures. A subclass implements `build` and `logits`."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.settings = shape.settings
        self.dim = shape.dim
        self.shallow_scale = shape.shallow_scale
        self.dense_count = len(shape.inputs.dense)
        self.sparse_count = len(shape.inputs.sparse)
        self.bias = nn.Parameter(torch.zeros(()))
        self._has_integer_columns = any(shape.inputs.is_integer_column)
        self.is_integer_column = nn.Buffer(
            torch.tensor(shape.inputs.is_integer_column), persistent=False
        )
        self.build()

    def build(self) -> None:
        """Creates the architecture's layers and parameters."""
        raise NotImplementedError

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        """Returns each row's logit without the bias. Integer columns arrive as logarithms."""
        raise NotImplementedError

    def forward(self, dense: Tensor, embedded: Tensor) -> Tensor:
        """Returns each row's logit as float32.

        `dense` has the shape (rows, dense columns), and `embedded` (rows, sparse columns, width).
        """
        return self.logits(self.take_logarithms(dense), embedded).float() + self.bias

    def forward_rows(self, dense: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
        """Returns what `forward` does for the embeddings `rows[indices]`."""
        return self.forward(dense, rows.index_select(0, indices.flatten()).view(*indices.shape, -1))

    def take_logarithms(self, dense: Tensor) -> Tensor:
        """Replaces the values of the integer columns with their signed logarithms."""
        if not self._has_integer_columns:
            return dense
        return torch.where(self.is_integer_column, dense.sign() * dense.abs().log1p(), dense)

    def add_top_mlp(self, input_width: int, bypass_width: int = 0) -> None:
        """Creates the MLP and the output layer, which also takes `bypass_width` other values."""
        self.deep = Mlp([input_width, *self.settings.hidden], self.settings.dropout)
        self.head = nn.Linear(self.deep.output_width + bypass_width, 1, bias=False)

    def add_bottom_mlp(self, *, enabled: bool) -> None:
        """Creates the MLP that turns the dense columns into one more embedding-sized vector.

        If it is not enabled, or there are no dense columns, it passes its input on unchanged.
        """
        widths = [self.dense_count]
        if enabled and self.dense_count:
            widths += [*(self.settings.bottom or ()), self.dim]
        self.bottom = Mlp(widths)

    def top_logits(self, values: Tensor, *bypass: Tensor) -> Tensor:
        """Passes `values` through the MLP, and then with `bypass` through the output layer."""
        logits: Tensor = self.head(torch.cat([self.deep(values), *bypass], 1))
        return logits.squeeze(1)


class LogisticRegression(Network):
    """A linear model with one weight for each id and each dense column."""

    def build(self) -> None:
        self.linear = nn.Parameter(torch.zeros(self.dense_count))

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        vectors, weights = torch.split(embedded, [self.dim, 1], dim=2)
        linear = self.shallow_scale * weights.sum((1, 2)) + dense @ self.linear
        return linear + self.interactions(dense, vectors)

    def interactions(self, dense: Tensor, vectors: Tensor) -> Tensor | int:
        """Returns the term that a subclass adds to the linear one."""
        return 0


class FactorizationMachine(LogisticRegression):
    """A linear model plus the dot products of all pairs of feature vectors (Rendle, 2010)."""

    def build(self) -> None:
        super().build()
        self.factors = nn.Parameter(0.01 * torch.randn(self.dense_count, self.dim))

    def forward_rows(self, dense: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
        """Needs only sums over the columns, so it does not copy a row for each of its ids."""
        dense, bags = self.take_logarithms(dense), Bags.from_matrix(indices)
        total, weights = torch.split(sum_bags(rows, bags), [self.dim, 1], dim=1)
        norms = _SquaredNorms.apply(rows)  # type: ignore[no-untyped-call]
        pairs = self._pairs(dense, total, sum_bags(norms, bags).squeeze(1))
        return self.shallow_scale * weights.squeeze(1) + dense @ self.linear + pairs + self.bias

    def interactions(self, dense: Tensor, vectors: Tensor) -> Tensor:
        return self._pairs(dense, *_SumAndSquares.apply(vectors))  # type: ignore[no-untyped-call]

    def _pairs(self, dense: Tensor, total: Tensor, squares: Tensor) -> Tensor:
        # The pairwise dot products add up to half of (the sum squared - the sum of squares).
        # That is a difference of two large numbers, which half precision would lose.
        with torch.autocast(dense.device.type, enabled=False):
            total = total + dense @ self.factors
            squares = squares + dense.square() @ self.factors.square().sum(1)
            difference: Tensor = total.square().sum(1) - squares
            return difference * (self.shallow_scale / 2)


class _SquaredNorms(torch.autograd.Function):
    """A function that returns a column with each row's squared norm, without its linear weight."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        norms: Tensor = torch.linalg.vector_norm(rows[:, :-1], dim=1, keepdim=True)
        return norms.square_()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        result = context.saved_tensors[0] * (2 * gradient)
        result[:, -1] = 0
        return result


class _SumAndSquares(torch.autograd.Function):
    """A function that returns the sum of each row's vectors, and the sum of their squared norms.

    Its gradient takes one pass over the vectors, where autograd's would take four.
    """

    @staticmethod
    def forward(context: Any, vectors: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(vectors)
        return vectors.sum(1), vectors.square().sum((1, 2))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (vectors,) = context.saved_tensors
        sum_gradient, squares_gradient = gradients
        return torch.addcmul(
            sum_gradient[:, None], vectors, squares_gradient[:, None, None], value=2
        )


class WideAndDeep(LogisticRegression):
    """A linear model beside an MLP (Cheng et al., 2016), without hand-made feature crosses."""

    def build(self) -> None:
        super().build()
        self.add_top_mlp(self.sparse_count * self.dim + self.dense_count)

    def interactions(self, dense: Tensor, vectors: Tensor) -> Tensor:
        return self.top_logits(torch.cat([vectors.flatten(1), dense], 1))


class DeepFm(FactorizationMachine):
    """A factorization machine and an MLP that share their embeddings (Guo et al., 2017)."""

    def build(self) -> None:
        super().build()
        self.add_top_mlp(self.sparse_count * self.dim + self.dense_count)

    forward_rows = Network.forward_rows  # The MLP needs each single embedding.

    def interactions(self, dense: Tensor, vectors: Tensor) -> Tensor:
        vectors = vectors.contiguous()
        deep = self.top_logits(torch.cat([vectors.flatten(1), dense], 1))
        return super().interactions(dense, vectors) + deep


class Dcn(Network):
    """A Deep & Cross Network (Wang et al., 2017), whose cross layers give x0 * (x . w) + b + x.

    The MLP runs beside the cross layers, or after them if the setting `stacked` is true.
    """

    def build(self) -> None:
        self.add_bottom_mlp(enabled=bool(self.settings.bottom))
        width = self.sparse_count * self.dim + self.bottom.output_width
        self.add_cross_layers(width, self.settings.cross_layers)
        self.add_top_mlp(width, bypass_width=0 if self.settings.stacked else width)

    def add_cross_layers(self, width: int, layer_count: int) -> None:
        """Creates the parameters of the cross layers."""
        self.crosses = nn.ModuleList(nn.Linear(width, 1, bias=False) for _ in range(layer_count))
        self.shifts = nn.Parameter(torch.zeros(layer_count, width))  # These are the biases b.

    def cross(self, layer: int, x0: Tensor, x: Tensor) -> Tensor:
        """Applies one cross layer to `x`. `x0` is the input of the first one."""
        return torch.addcmul(x + self.shifts[layer], x0, self.crosses[layer](x))

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        x0 = torch.cat([embedded.flatten(1), self.bottom(dense)], 1)
        x = x0
        for layer in range(self.settings.cross_layers):
            x = self.cross(layer, x0, x)
        return self.top_logits(x) if self.settings.stacked else self.top_logits(x0, x)


class DcnV2(Dcn):
    """A DCN whose cross layers give x0 * (W x + b) + x (Wang et al., 2021).

    With a `cross_rank`, W is the product of a projection down to that rank (`narrowings`) and one
    back up (`crosses`).
    """

    def add_cross_layers(self, width: int, layer_count: int) -> None:
        rank = self.settings.cross_rank
        self.narrowings = nn.ModuleList(
            nn.Linear(width, rank, bias=False) if rank else nn.Identity()
            for _ in range(layer_count)
        )
        self.crosses = nn.ModuleList(nn.Linear(rank or width, width) for _ in range(layer_count))

    def cross(self, layer: int, x0: Tensor, x: Tensor) -> Tensor:
        return torch.addcmul(x, x0, self.crosses[layer](self.narrowings[layer](x)))


class Dlrm(Network):
    """An MLP over the dense vector and all vectors' pairwise dot products (Naumov et al., 2019)."""

    def build(self) -> None:
        self.add_bottom_mlp(enabled=True)
        vector_count = self.sparse_count + 1 if self.dense_count else self.sparse_count
        rows, columns = torch.triu_indices(vector_count, vector_count, 1)
        pair_count = len(rows)
        pair_numbers = torch.zeros(vector_count, vector_count, dtype=torch.long)
        pair_numbers[rows, columns] = pair_numbers[columns, rows] = torch.arange(1, pair_count + 1)
        self.pair_positions = nn.Buffer(rows * vector_count + columns, persistent=False)
        self.pair_numbers = nn.Buffer(pair_numbers.flatten(), persistent=False)
        self.add_top_mlp(self.bottom.output_width + pair_count)

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom[:, None], embedded], 1) if self.dense_count else embedded
        dots = _PairwiseDots.apply(vectors, self.pair_positions, self.pair_numbers)  # type: ignore[no-untyped-call]
        return self.top_logits(torch.cat([bottom, dots], 1))


class _PairwiseDots(torch.autograd.Function):
    """A function that returns the upper triangle of each row's matrix of dot products.

    `pair_positions` holds each pair's index in the flattened matrix. `pair_numbers` is the reverse:
    each cell's pair, counted from 1, with 0 on the diagonal. The matrix is symmetric, so the
    gradient takes a gather and one matrix product, where autograd's would take a scatter and two.
    """

    @staticmethod
    def forward(
        context: Any, vectors: Tensor, pair_positions: Tensor, pair_numbers: Tensor
    ) -> Tensor:
        context.save_for_backward(vectors, pair_numbers)
        return (vectors @ vectors.mT).flatten(1).gather(1, pair_positions.expand(len(vectors), -1))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        vectors, pair_numbers = context.saved_tensors
        row_count, vector_count, _ = vectors.shape
        padded = nn.functional.pad(gradient, (1, 0))  # The diagonal gathers this leading zero.
        cells = padded.gather(1, pair_numbers.expand(row_count, -1))
        matrix = cells.view(row_count, vector_count, vector_count)
        return matrix.to(vectors.dtype) @ vectors, None, None


_NETWORKS = {
    "lr": LogisticRegression,
    "fm": FactorizationMachine,
    "wdl": WideAndDeep,
    "deepfm": DeepFm,
    "dcn": Dcn,
    "dcnv2": DcnV2,
    "dlrm": Dlrm,
}


def build_network(shape: ModelShape) -> Network:
    """Returns a newly initialized network of the architecture that the settings name."""
    return _NETWORKS[shape.settings.model](shape)


def load_weights(network: nn.Module, weights: dict[str, Any]) -> None:
    """Copies NumPy arrays into the network's parameters of the same names."""
    network.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
