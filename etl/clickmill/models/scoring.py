"""This module scores prepared rows for `predict` and `evaluate`, with torch or ONNX Runtime."""

import threading
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import require_extra
from clickmill.models.stored import Model

SCORE = "score"
"""The name of the column of scores."""
BATCH_ROWS = 2048
MATRIX_ROWS = 16 * BATCH_ROWS
"""Columns are turned into matrices this many rows at a time, since padded lists are large."""

Forward = Callable[[Array, Array], Array]
"""A forward pass takes the dense columns and the looked-up embeddings, and returns the scores."""

_TORCH_LOCK = threading.RLock()
"""torch divides each call among all of the process's cores, so threads take turns with it."""


def require_scoring_library() -> None:
    """Raises unless ONNX Runtime or torch is installed. Either one can run a model."""
    if not _has_onnx_runtime():
        require_extra("train", "torch")


def _has_onnx_runtime() -> bool:
    return bool(find_spec("onnxruntime") and find_spec("onnx"))


class Scorer:
    """A stored model with its network loaded."""

    def __init__(self, model: Model, *, for_threads: bool = False) -> None:
        """Prefers torch, unless several threads are to score at once, each on one core."""
        self.model = model
        if find_spec("torch") and not (for_threads and _has_onnx_runtime()):
            self._forward = _torch_forward(model)
        else:
            from clickmill.models.onnx_graph import onnx_forward

            self._forward = onnx_forward(model)

    def __call__(self, dense: Array, sparse: Array) -> Array:
        """Returns each row's click probability, given the matrices of dense values and of ids."""
        model = self.model
        scores = np.empty(len(sparse), np.float32)
        for start in range(0, len(scores), BATCH_ROWS):
            batch = slice(start, start + BATCH_ROWS)
            embedded = model.look_up(model.shape.rows_in_matrix(sparse[batch]))
            embedded = model.shape.inputs.pool(embedded, sparse[batch])
            scores[batch] = self._forward(np.array(dense[batch], order="C"), embedded)
        if not np.isfinite(scores).all():
            raise model.damaged_error("some of its scores are not finite")
        return scores

    def score_columns(self, columns: Mapping[str, Any], row_count: int) -> Array:
        """Returns the scores of prepared columns, which are NumPy or Arrow arrays."""
        scores = np.empty(row_count, np.float32)
        for start in range(0, row_count, MATRIX_ROWS):
            stop = min(start + MATRIX_ROWS, row_count)
            batch = {name: column[start:stop] for name, column in columns.items()}
            scores[start:stop] = self(*self.model.shape.inputs.matrices(batch, stop - start))
        return scores


def _torch_forward(model: Model) -> Forward:
    import torch

    from clickmill.models.networks import build_network, load_weights

    # Building a network draws random weights, which must not advance the caller's generator.
    with _TORCH_LOCK, torch.random.fork_rng([]):
        network = build_network(model.shape).eval()
    try:
        load_weights(network, model.weights)
    except RuntimeError:
        raise model.damaged_error("its network does not match its settings") from None

    def forward(dense: Array, embedded: Array) -> Array:
        with _TORCH_LOCK, torch.no_grad():
            logits: torch.Tensor = network(torch.from_numpy(dense), torch.from_numpy(embedded))
        return logits.sigmoid().numpy()

    return forward
