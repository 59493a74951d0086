"""This module declares a model's hyperparameters, and reads them from presets and TOML files."""

import math
import re
from functools import cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from clickmill.storage import toml

Architecture = Literal["lr", "fm", "wdl", "deepfm", "dcn", "dcnv2", "dlrm"]
_Width = Annotated[int, Meta(ge=1, le=65_536)]
_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Rate = Annotated[float, Meta(ge=0, le=1000)]

MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
"""A model's name must match this, because it becomes a folder name and part of a URL."""

# These bound the auto-tuned values. A user's own values may lie outside them.
MIN_BATCH_SIZE = 64
MAX_BATCH_SIZE = 32_768
MAX_EPOCHS = 20
MAX_SAMPLES = 400_000_000
HOLDOUT_FRACTION = 0.1
MAX_HOLDOUT_ROWS = 200_000

SHAPE_SETTINGS = (
    "model",
    "embedding_dim",
    "hidden",
    "bottom",
    "cross_layers",
    "cross_rank",
    "stacked",
    "max_table_rows",
)
"""These settings determine the shapes of the weights."""


class ModelSettings(msgspec.Struct, frozen=True):
    """The hyperparameters of a model and its training. `auto_tuned` fills in those that are None.

    The fields are a stored format: model.json holds them, and `Model.identity` is a digest of them.
    """

    model: Architecture
    embedding_dim: Annotated[int, Meta(ge=1, le=1024)] = 16
    hidden: tuple[_Width, ...] = 256, 128
    """The widths of the MLP's layers."""
    bottom: tuple[_Width, ...] | None = None
    """The widths of the layers that turn the dense columns into a vector, in DLRM and DCN."""
    cross_layers: Annotated[int, Meta(ge=1, le=64)] = 2
    cross_rank: Annotated[int, Meta(ge=0, le=65_536)] = 64
    """The rank of DCNv2's cross matrices. With 0, they are full matrices."""
    stacked: bool = False
    """Whether DCN's MLP follows the cross layers, instead of running beside them."""
    max_table_rows: _Count = 0
    """A larger embedding table takes its ids modulo this number. With 0, there is no limit."""
    dropout: Annotated[float, Meta(ge=0, le=0.95)] = 0.1
    batch_size: Annotated[int, Meta(ge=1, le=1 << 24)] | None = None
    """The rows in one step, summed over all ranks."""
    epochs: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    """The most epochs to run. Early stopping may end the training sooner."""
    holdout_rows: _Count | None = None
    """The training rows that are set aside for early stopping. With 0, all epochs run."""
    patience: Annotated[int, Meta(ge=1, le=100_000)] = 6
    """Training stops after this many evaluations without an improvement in log loss."""
    optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    """The optimizer of the dense layers."""
    learning_rate: _Rate = 0.0015
    embedding_optimizer: Literal["adagrad", "sgd"] = "adagrad"
    embedding_learning_rate: _Rate | None = None
    embedding_epsilon: Annotated[float, Meta(ge=1e-30, le=1000)] | None = None
    """Adagrad's epsilon for the embeddings."""
    embedding_std: _Rate = 0.01
    """The standard deviation of the initial embeddings. With 0, they are initialized as in DLRM."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    seed: _Count = 0

    def auto_tuned(self, row_count: int) -> "ModelSettings":
        """Returns a copy with each None replaced by a value that suits this many training rows."""
        batch_size = self.batch_size
        if batch_size is None:
            # This is the power of two nearest to twice the square root of the rows.
            batch_size = 2 ** round(1 + math.log2(row_count) / 2)
            batch_size = min(max(MIN_BATCH_SIZE, batch_size), MAX_BATCH_SIZE)
        tuned: dict[str, Any] = {
            "batch_size": batch_size,
            "epochs": min(max(1, MAX_SAMPLES // row_count), MAX_EPOCHS),
            "holdout_rows": min(int(HOLDOUT_FRACTION * row_count), MAX_HOLDOUT_ROWS),
            # This is as large as one row's gradient, so an id moves little until it is seen often.
            "embedding_epsilon": 1 / batch_size,
            "embedding_learning_rate": 0.02 if self.model in ("lr", "fm") else 0.05,
            "bottom": (64,) if self.model == "dlrm" else (),
        }
        changes = {name: value for name, value in tuned.items() if getattr(self, name) is None}
        return msgspec.structs.replace(self, **changes)


@cache
def presets() -> dict[str, str]:
    """Returns the TOML text of each built-in preset, by name."""
    return toml.read_built_in_files("clickmill.models", "presets")


def parse_settings(text: str, source: str) -> dict[str, Any]:
    """Returns the validated settings in a TOML text. Error messages call the text `source`."""
    reader = toml.SettingsParser(text, source)
    values = reader.parse_table(reader.content, "", ModelSettings)
    reader.raise_problems()
    return values
