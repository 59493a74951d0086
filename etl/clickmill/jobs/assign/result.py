"""The result that `assign` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class AssignResult:
    """The outcome of `assign`."""

    rows: int
    """The number of rows that were given a cluster."""
    days: tuple[str, ...]
    """The names of the days in the inputs, in the order of their rows."""
    rejected_rows: int
    """The number of malformed rows, each of which has a null cluster."""
    clusters: Path
    """The JSON document of the clustering."""
    path: Path
    """The file with the rows' clusters."""
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""
