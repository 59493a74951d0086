"""The result that `report` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ReportResult:
    rows: int
    path: Path
    synthetic: bool
    reused: bool
    seconds: float
