"""The result that `train` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    rows: int
    days: tuple[str, ...]
    valid_rows: int
    model: str
    name: str
    version: int
    path: Path
    auc: float | None
    log_loss: float
    calibration: float | None
    transform_saw_validation: bool
    best_epoch: float
    samples_per_second: float
    ranks: int
    synthetic: bool
    backend: str
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float
