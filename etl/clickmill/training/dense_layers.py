"""This module holds what every strategy does alike with the dense layers and the loss."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.models.stored import NETWORK_FILE
from clickmill.storage import tensors
from clickmill.storage.files import FileFingerprint
from clickmill.training.any_plan import AnySettings
from clickmill.training.device_loader import TensorBatch
from clickmill.training.plan import OPTIMIZER_FILE

_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}

OptimizerState = dict[int, dict[str, Tensor]]
"""The "state" entry of an optimizer's `state_dict`: named tensors for each parameter index."""


def create_optimizer(
    network: nn.Module, settings: AnySettings, *, is_capturable: bool = False
) -> torch.optim.Optimizer:
    """Returns the dense layers' optimizer. A CUDA graph can capture it if `is_capturable`."""
    options = {"fused": True, "capturable": is_capturable} if settings.optimizer == "adam" else {}
    parameters = [parameter for parameter in network.parameters() if parameter.numel()]
    optimizer: torch.optim.Optimizer = _OPTIMIZERS[settings.optimizer](
        parameters, lr=settings.learning_rate, **options
    )
    return optimizer


def uses_bfloat16(settings: AnySettings, device: torch.device) -> bool:
    """Returns whether to train in bfloat16. `auto` does so on a GPU that has it in hardware."""
    if settings.precision == "auto" and device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return settings.precision == "bfloat16"


def seed_dropout(settings: AnySettings, step: int, rank: int, device: torch.device) -> None:
    """Seeds one step's dropout, so that a resumed run drops the same units."""
    seed = int(np.random.SeedSequence([settings.seed, step, rank]).generate_state(1)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)  # A CUDA graph reads the seed again at every replay.
    else:
        torch.default_generator.manual_seed(seed)


def summed_loss(logits: Tensor, batch: TensorBatch, negative_rate: float) -> Tensor:
    """Returns the sum of the rows' losses, in a batch that has this share of the unclicked rows.

    Dropping those raises the log odds of a click. The loss adds that rise to the logits, so the
    weights stay those of a model of all rows, and need no correction.
    """
    if negative_rate < 1:
        logits = logits - math.log(negative_rate)
    return nn.functional.binary_cross_entropy_with_logits(
        logits, batch.labels, batch.weights, reduction="sum"
    )


def save(
    folder: Path, network: nn.Module, optimizer: torch.optim.Optimizer | None
) -> dict[str, FileFingerprint]:
    """Writes the network and any optimizer to a checkpoint, and returns the files by name."""
    fingerprints = {NETWORK_FILE: _save_tensors(folder / NETWORK_FILE, network.state_dict())}
    if optimizer:
        flat_state = {
            f"{index}.{name}": tensor
            for index, parameter_state in optimizer.state_dict()["state"].items()
            for name, tensor in parameter_state.items()
        }
        fingerprints[OPTIMIZER_FILE] = _save_tensors(folder / OPTIMIZER_FILE, flat_state)
    return fingerprints


def read_optimizer_state(folder: Path) -> OptimizerState:
    """Returns the optimizer's state in a checkpoint."""
    state: OptimizerState = {}
    for key, array in tensors.map_tensors(folder / OPTIMIZER_FILE).items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = torch.tensor(array)
    return state


def _save_tensors(path: Path, state: Mapping[str, Tensor | None]) -> FileFingerprint:
    arrays = {name: tensor.cpu().numpy() for name, tensor in state.items() if tensor is not None}
    return tensors.write_tensors(path, arrays)
