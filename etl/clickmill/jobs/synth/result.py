"""The result that `synth` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SynthResult:
    """The outcome of `synth`."""

    rows: int
    """The number of rows in all the requested days together."""
    days: tuple[str, ...]
    """The names of those days."""
    folder: Path
    """The workspace's crit_orig/ folder."""
    format: str
    """The file format of the days."""
    seed: int
    """The seed of the generator."""
    synthetic: bool
    """This is always True."""
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""
