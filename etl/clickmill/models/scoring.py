"""Scores rows with a stored model, on one core: through torch, or else through ONNX Runtime."""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np

from clickmill.arrays import Array
from clickmill.models.stored import Model

BATCH_ROWS = 2048

Forward = Callable[[Array, Array], Array]
"""From dense columns and embeddings to scores."""


class Scorer:
    def __init__(self, model: Model) -> None:
        self.model, self._forward = (
            model,
            _by_torch(model) if find_spec("torch") else _by_onnx(model),
        )

    def __call__(self, dense: Array, sparse: Array) -> Array:
        model, scores = self.model, np.empty(len(sparse), np.float32)
        for first in range(0, len(scores), BATCH_ROWS):
            some = slice(first, first + BATCH_ROWS)
            embedded = model.look_up(model.shape.rows_of(sparse[some]))
            scores[some] = self._forward(np.array(dense[some], order="C"), embedded)
        if not np.isfinite(scores).all():
            raise model.damaged("some of its scores are not numbers")
        return scores


def _by_onnx(model: Model) -> Forward:
    from clickmill.models.onnx_graph import by_onnx

    return by_onnx(model)


def _by_torch(model: Model) -> Forward:
    import torch

    from clickmill.models.networks import load_weights, network_for

    with torch.random.fork_rng([]):
        network = network_for(model.shape).eval()
    try:
        load_weights(network, model.weights)
    except RuntimeError:
        raise model.damaged("its network does not fit its settings") from None

    def forward(dense: Array, embedded: Array) -> Array:
        with torch.no_grad():
            logits: torch.Tensor = network(torch.from_numpy(dense), torch.from_numpy(embedded))
        return logits.sigmoid().numpy()

    return forward
