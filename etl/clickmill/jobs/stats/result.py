"""The result that `stats` returns."""

from dataclasses import dataclass
from pathlib import Path

from clickmill.jobs.scan.result import DaysRead


@dataclass(frozen=True, kw_only=True)
class StatsResult(DaysRead):
    clicks: int | None
    findings: tuple[str, ...]
    crossed: tuple[str, ...]
    """The findings of the newest day, which --check goes by."""
    embedding_budget: int | None
    fitting_min_count: int | None
    """The least --min-count whose embeddings fit that budget, if any does."""
    path: Path
    backend: str | None
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float
