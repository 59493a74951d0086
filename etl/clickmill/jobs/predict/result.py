"""The result that `predict` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    """The outcome of `predict`."""

    rows: int
    """The number of rows that were scored."""
    days: tuple[str, ...]
    """The names of the days in the inputs, in the order of their scores."""
    rejected_rows: int
    """The number of malformed rows, each of which has a null score."""
    model: Path
    """The folder of the model version."""
    path: Path
    """The file with the scores."""
    synthetic_model: bool
    """Whether the model was trained on rows from `synth`."""
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""
