"""The result that `rollback` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class RollbackResult:
    """The outcome of `rollback`."""

    name: str
    """The model's name."""
    version: int
    """The version that is now in use."""
    path: Path
    """The folder of that version."""
    withdrawn: tuple[int, ...]
    """The newer versions, which stay on disk but are no longer used."""
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""
