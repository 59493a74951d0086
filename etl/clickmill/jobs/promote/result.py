"""The result that `promote` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PromoteResult:
    """The outcome of `promote`."""

    name: str
    """The model's name."""
    version: int
    """The version that was to be promoted."""
    path: Path
    """The folder of that version."""
    held_back: bool
    """Whether `if_better_on` kept it from going live. The command then exits with status 3."""
    live_version: int
    """The version that is live now."""
    previous_version: int | None
    """The version that was live before, if there was one."""
    comparison: str | None
    """With `if_better_on`, the sentences that give both versions' metrics."""
    reused: bool
    """Whether the version was live already."""
    seconds: float
    """The wall time of the job."""
