"""The result that `prepare` returns."""

from dataclasses import dataclass
from pathlib import Path

from clickmill.jobs.scan.result import DaysRead


@dataclass(frozen=True, kw_only=True)
class PrepareResult(DaysRead):
    parquet: Path
    unlabelled_parquet: Path | None
    transform: Path
    recipe: str
    has_vocabulary: bool
    min_count: int
    max_vocab: int | None
    fit_days: tuple[str, ...]
    transform_source: Path | None
    """Where the Transform came from, if it was not fitted here."""
    engine: str
    backend: str | None
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float
