"""The result of a dry run."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PlannedDay:
    """The work that is left for one day."""

    name: str
    """The day's name."""
    rows: int
    """The number of rows, which is an estimate until the day has been counted."""
    parts: int
    """The number of parts, or for a download the number of files."""
    work: str
    """What is left to do, such as "download", "count, write" or "done"."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Estimates for the work that a command has not done yet."""

    days: tuple[PlannedDay, ...]
    """The work for each day."""
    rows: int
    """The number of rows in all days."""
    parts: int
    """The number of parts in all days."""
    workers: int
    """The number of tasks that would run at once, or 0 if there is nothing to compute."""
    download_bytes: int
    """The number of bytes to download."""
    memory_bytes: int
    """The peak memory use."""
    scratch_bytes: int
    """The peak disk space for temporary files."""
    output_bytes: int
    """The disk space for the results."""
    synthetic: bool
    """Whether the rows came from `synth`."""
