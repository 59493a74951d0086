"""The result that `export` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    rows: int
    """For a model, those of its embeddings."""
    days: tuple[str, ...]
    format: str
    recipe: str
    folder: Path
    files: tuple[Path, ...]
    split: str
    split_rows: dict[str, int]
    shuffle: bool
    seed: int
    synthetic: bool
    reused: bool
    seconds: float
