"""The networks, from looked-up embeddings and dense columns to a logit. graph.py repeats them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from clickmill.models.shape import Shape


class Mlp(nn.ModuleList):
    def __init__(self, widths: Sequence[int], dropout: float = 0) -> None:
        super().__init__(nn.Linear(*sides) for sides in pairwise(widths))
        self.width, self._dropout = widths[-1], dropout

    def forward(self, values: Tensor) -> Tensor:
        for layer in self:
            values = layer(values).relu_()
            if self.training and self._dropout:
                values = _dropped(values, self._dropout)
        return values


def _dropped(values: Tensor, share: float) -> Tensor:
    if values.is_cuda:
        return nn.functional.dropout(values, share)
    # torch draws on one core, once for each unit. A draw of 64 bits is enough for four.
    draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
    draws = draws.view(torch.int16)[: values.numel()].view_as(values)
    is_kept = draws >= int(share * (1 << 16)) - (1 << 15)
    return values * is_kept.to(values.dtype).mul_(1 / (1 - share))


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.settings, self.dim, self.shallow = shape.settings, shape.dim, shape.shallow_scale
        self.dense, self.fields = len(shape.inputs.dense), len(shape.inputs.sparse)
        self.bias = nn.Parameter(torch.zeros(()))
        self._has_counts = any(shape.inputs.are_counts)
        self.are_counts = nn.Buffer(torch.tensor(shape.inputs.are_counts), persistent=False)
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, dense: Tensor, embedded: Tensor) -> Tensor:
        if self._has_counts:
            dense = torch.where(self.are_counts, dense.sign() * dense.abs().log1p(), dense)
        return self.logits(dense, embedded).float() + self.bias

    def add_tower(self, width: int, beside: int = 0) -> None:
        self.deep = Mlp([width, *self.settings.hidden], self.settings.dropout)
        self.head = nn.Linear(self.deep.width + beside, 1, bias=False)

    def add_bottom(self, *, is_wanted: bool) -> None:
        """It makes one more vector of the dense columns. With none, they pass as they are."""
        layers = [*(self.settings.bottom or ()), self.dim] if is_wanted and self.dense else []
        self.bottom = Mlp([self.dense, *layers])

    def tower(self, values: Tensor, *beside: Tensor) -> Tensor:
        logits: Tensor = self.head(torch.cat([self.deep(values), *beside], 1))
        return logits.squeeze(1)


class Lr(Network):
    """Logistic regression: a weight for each id and each dense column."""

    def build(self) -> None:
        self.linear = nn.Parameter(torch.zeros(self.dense))

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        vectors, weights = torch.split(embedded, [self.dim, 1], dim=2)
        linear = self.shallow * weights.sum((1, 2)) + dense @ self.linear
        return linear + self.beyond_linear(dense, vectors)

    def beyond_linear(self, dense: Tensor, vectors: Tensor) -> Tensor | int:
        return 0


class Fm(Lr):
    """Rendle, 2010: also the dot product of every two features' vectors."""

    def build(self) -> None:
        super().build()
        self.factors = nn.Parameter(0.01 * torch.randn(self.dense, self.dim))

    def beyond_linear(self, dense: Tensor, vectors: Tensor) -> Tensor:
        # A difference of two large sums, which half precision would lose.
        with torch.autocast(dense.device.type, enabled=False):
            total, squares = _SumAndSquares.apply(vectors)  # type: ignore[no-untyped-call]
            total = total + dense @ self.factors
            squares = squares + dense.square() @ self.factors.square().sum(1)
            twice: Tensor = total.square().sum(1) - squares
            return twice * (self.shallow / 2)


class _SumAndSquares(torch.autograd.Function):
    """Of each row's vectors. Its gradient takes one pass over them, where autograd's takes four."""

    @staticmethod
    def forward(context: Any, vectors: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(vectors)
        return vectors.sum(1), vectors.square().sum((1, 2))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (vectors,), (of_sum, of_squares) = context.saved_tensors, gradients
        return torch.addcmul(of_sum[:, None], vectors, of_squares[:, None, None], value=2)


class Wdl(Lr):
    """Cheng et al., 2016: a linear model beside an MLP. No crosses are made by hand."""

    def build(self) -> None:
        super().build()
        self.add_tower(self.fields * self.dim + self.dense)

    def beyond_linear(self, dense: Tensor, vectors: Tensor) -> Tensor:
        return self.tower(torch.cat([vectors.flatten(1), dense], 1))


class DeepFm(Fm):
    """Guo et al., 2017: a factorization machine and an MLP share the vectors."""

    def build(self) -> None:
        super().build()
        self.add_tower(self.fields * self.dim + self.dense)

    def beyond_linear(self, dense: Tensor, vectors: Tensor) -> Tensor:
        vectors = vectors.contiguous()
        deep = self.tower(torch.cat([vectors.flatten(1), dense], 1))
        return super().beyond_linear(dense, vectors) + deep


class Dcn(Network):
    """Wang et al., 2017: each cross layer gives x0 * (x . w) + b + x, beside an MLP."""

    def build(self) -> None:
        self.add_bottom(is_wanted=bool(self.settings.bottom))
        width, layers = self.fields * self.dim + self.bottom.width, self.settings.cross_layers
        self.add_crosses(width, layers)
        self.add_tower(width, beside=0 if self.settings.stacked else width)

    def add_crosses(self, width: int, layers: int) -> None:
        self.crosses = nn.ModuleList(nn.Linear(width, 1, bias=False) for _ in range(layers))
        self.shifts = nn.Parameter(torch.zeros(layers, width))

    def cross(self, layer: int, first: Tensor, last: Tensor) -> Tensor:
        return torch.addcmul(last + self.shifts[layer], first, self.crosses[layer](last))

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        first = last = torch.cat([embedded.flatten(1), self.bottom(dense)], 1)
        for layer in range(self.settings.cross_layers):
            last = self.cross(layer, first, last)
        return self.tower(last) if self.settings.stacked else self.tower(first, last)


class DcnV2(Dcn):
    """Wang et al., 2021: x0 * (W x + b) + x, where W may be of low rank."""

    def add_crosses(self, width: int, layers: int) -> None:
        rank = self.settings.cross_rank
        narrowing = (
            nn.Linear(width, rank, bias=False) if rank else nn.Identity() for _ in range(layers)
        )
        self.narrowings = nn.ModuleList(narrowing)
        self.crosses = nn.ModuleList(nn.Linear(rank or width, width) for _ in range(layers))

    def cross(self, layer: int, first: Tensor, last: Tensor) -> Tensor:
        return torch.addcmul(last, first, self.crosses[layer](self.narrowings[layer](last)))


class Dlrm(Network):
    """Naumov et al., 2019: an MLP over the dot products of all vectors, and the dense one."""

    def build(self) -> None:
        self.add_bottom(is_wanted=True)
        count = self.fields + bool(self.dense)
        first, second = torch.triu_indices(count, count, 1)
        pair_at = torch.zeros(count, count, dtype=torch.long)
        pair_at[first, second] = pair_at[second, first] = torch.arange(1, len(first) + 1)
        self.pairs = nn.Buffer(first * count + second, persistent=False)
        self.pair_at = nn.Buffer(pair_at.flatten(), persistent=False)
        self.add_tower(self.bottom.width + len(first))

    def logits(self, dense: Tensor, embedded: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom[:, None], embedded], 1) if self.dense else embedded
        dots = _PairwiseDots.apply(vectors, self.pairs, self.pair_at)  # type: ignore[no-untyped-call]
        return self.tower(torch.cat([bottom, dots], 1))


class _PairwiseDots(torch.autograd.Function):
    """The gradient is symmetric, so a gather and one product replace a scatter and two."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, pairs: Tensor, pair_at: Tensor) -> Tensor:
        context.save_for_backward(vectors, pair_at)
        return (vectors @ vectors.mT).flatten(1).gather(1, pairs.expand(len(vectors), -1))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        vectors, pair_at = context.saved_tensors
        rows, count, _ = vectors.shape
        square = nn.functional.pad(gradient, (1, 0)).gather(1, pair_at.expand(rows, -1))
        return square.view(rows, count, count).to(vectors.dtype) @ vectors, None, None


_NETWORKS = {
    "lr": Lr,
    "fm": Fm,
    "wdl": Wdl,
    "deepfm": DeepFm,
    "dcn": Dcn,
    "dcnv2": DcnV2,
    "dlrm": Dlrm,
}


def network_for(shape: Shape) -> Network:
    return _NETWORKS[shape.settings.model](shape)


def load_weights(network: Network, weights: dict[str, Any]) -> None:
    network.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
