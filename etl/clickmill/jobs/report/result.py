"""The result that `report` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ReportResult:
    """The outcome of `report`."""

    rows: int
    """The number of rows that the report describes."""
    path: Path
    """The path of report.html."""
    synthetic: bool
    """Whether the rows came from `synth`."""
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""
