"""The result that `cluster` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ClusterResult:
    rows: int
    k: int
    """Of a sweep, the suggested one."""
    swept_k: tuple[int, ...]
    centers_source: Path | None
    seed: int
    max_iter: int
    tol: float
    columns: tuple[str, ...]
    sizes: tuple[int, ...]
    inertia: float
    iterations: int
    converged: bool
    path: Path
    labels: Path | None
    synthetic: bool
    backend: str | None
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class DbscanResult:
    rows: int
    eps: float
    eps_was_chosen: bool
    min_samples: int
    seed: int
    columns: tuple[str, ...]
    sample_rows: int
    approximate: bool
    """Whether there were more rows than the sample."""
    sizes: tuple[int, ...]
    noise: int
    path: Path
    labels: Path | None
    synthetic: bool
    backend: str | None
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float
