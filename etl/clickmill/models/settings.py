"""A model's sizes and optimizers, from a preset, a TOML file and flags."""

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

MIN_BATCH, MAX_BATCH = 64, 32_768
MAX_EPOCHS, MAX_SAMPLES = 20, 400_000_000
HOLDOUT_SHARE, MAX_HOLDOUT_ROWS = 0.1, 200_000

SIZES = (
    *("model", "embedding_dim", "hidden", "bottom"),
    *("cross_layers", "cross_rank", "stacked", "max_table_rows"),
)
"""The settings that shape the weights."""


class Settings(msgspec.Struct, frozen=True):
    """None stands for a value that suits the rows."""

    model: Architecture
    embedding_dim: Annotated[int, Meta(ge=1, le=1024)] = 16
    hidden: tuple[_Width, ...] = 256, 128
    bottom: tuple[_Width, ...] | None = None
    cross_layers: Annotated[int, Meta(ge=1, le=64)] = 2
    cross_rank: Annotated[int, Meta(ge=0, le=65_536)] = 64
    stacked: bool = False
    max_table_rows: _Count = 0
    dropout: Annotated[float, Meta(ge=0, le=0.95)] = 0.1
    batch_size: Annotated[int, Meta(ge=1, le=1 << 24)] | None = None
    epochs: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    holdout_rows: _Count | None = None
    patience: Annotated[int, Meta(ge=1, le=100_000)] = 6
    optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    learning_rate: _Rate = 0.0015
    embedding_optimizer: Literal["adagrad", "sgd"] = "adagrad"
    embedding_learning_rate: _Rate | None = None
    embedding_epsilon: Annotated[float, Meta(ge=1e-30, le=1000)] | None = None
    embedding_std: _Rate = 0.01
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    seed: _Count = 0

    def suited_to(self, rows: int) -> "Settings":
        batch = self.batch_size or min(
            max(MIN_BATCH, 2 ** round(1 + math.log2(rows) / 2)), MAX_BATCH
        )
        suited: dict[str, Any] = {
            "batch_size": batch,
            "epochs": min(max(1, MAX_SAMPLES // rows), MAX_EPOCHS),
            "holdout_rows": min(int(HOLDOUT_SHARE * rows), MAX_HOLDOUT_ROWS),
            # As large as one row's gradient, so an id moves little until it has been seen often.
            "embedding_epsilon": 1 / batch,
            "embedding_learning_rate": 0.02 if self.model in ("lr", "fm") else 0.05,
            "bottom": (64,) if self.model == "dlrm" else (),
        }
        unset = {name: value for name, value in suited.items() if getattr(self, name) is None}
        return msgspec.structs.replace(self, **unset)


@cache
def presets() -> dict[str, str]:
    return toml.built_in("clickmill.models", "presets")


def parse_settings(text: str, source: str) -> dict[str, Any]:
    reader = toml.Reader(text, source)
    found = reader.fields(reader.content, "", Settings)
    reader.finish()
    return found
