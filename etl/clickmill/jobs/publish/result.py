"""The result that `publish` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PublishResult:
    rows: int
    """Of embeddings."""
    models: tuple[Path, ...]
    store: str
    removed: bool
    reused: bool
    seconds: float
