"""The part of their results that `prepare` and `stats` share."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DaysRead:
    """The fields that describe which rows a job read, and how."""

    rows: int
    """The number of rows in all days, without the rejected ones."""
    days: tuple[str, ...]
    """The names of the days, in order."""
    partial_days: tuple[str, ...]
    """The days of which only some files were downloaded."""
    bad_rows: str
    """What happens at a malformed row: "stop" or "skip"."""
    pad_short_rows: bool
    """Whether a row with too few cells is padded with missing values."""
    rejected_rows: int
    """The number of malformed rows that were skipped."""
    rejected_files: tuple[Path, ...]
    """The files that keep the skipped rows."""
    padded_rows: int
    """The number of rows that were padded."""
    synthetic: bool
    """Whether the rows came from `synth`."""
