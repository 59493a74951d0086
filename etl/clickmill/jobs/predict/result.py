"""The result that `predict` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    rows: int
    days: tuple[str, ...]
    rejected_rows: int
    model: Path
    path: Path
    synthetic_model: bool
    reused: bool
    seconds: float
