"""The result that `download` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DownloadResult:
    """The outcome of `download`."""

    rows: int
    """The number of rows in those requested days that clickmill downloaded, now or before."""
    days: tuple[str, ...]
    """The names of the requested days."""
    partial_days: tuple[str, ...]
    """The days of which only some files were downloaded."""
    folder: Path
    """The workspace's crit_orig/ folder."""
    revision: str | None
    """The Hub commit that the days came from, or None if they did not come from the Hub."""
    downloaded_bytes: int
    """The number of bytes that this call downloaded."""
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""
