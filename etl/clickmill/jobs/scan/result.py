"""The result that `scan` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DaysRead:
    rows: int
    days: tuple[str, ...]
    partial_days: tuple[str, ...]
    bad_rows: str
    pad_short_rows: bool
    rejected_rows: int
    rejected_files: tuple[Path, ...]
    padded_rows: int
    synthetic: bool
