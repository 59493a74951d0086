"""The result that `synth` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SynthResult:
    rows: int
    days: tuple[str, ...]
    folder: Path
    format: str
    seed: int
    synthetic: bool
    reused: bool
    seconds: float
