"""The result that `download` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DownloadResult:
    rows: int
    """In those of the days that clickmill downloaded, now or before."""
    days: tuple[str, ...]
    partial_days: tuple[str, ...]
    folder: Path
    revision: str | None
    downloaded_bytes: int
    reused: bool
    seconds: float
