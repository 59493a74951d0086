"""What jobs return. `reused` is true where everything was already up to date."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PrepareResult:
    rows: int
    days: tuple[str, ...]
    parquet: Path
    unlabelled_parquet: Path | None
    transform: Path
    min_count: int
    max_vocab: int | None
    fit_days: tuple[str, ...]
    transform_source: Path | None
    """Where the Transform came from, if it was not fitted here."""
    synthetic: bool
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class StatsResult:
    rows: int
    clicks: int | None
    days: tuple[str, ...]
    path: Path
    synthetic: bool
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ClusterResult:
    rows: int
    k: int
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
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RunResult:
    rows: int
    prepare: PrepareResult | None
    """None where another tool wrote crit_parquet/."""
    stats: StatsResult
    cluster: ClusterResult
    synthetic: bool
    seconds: float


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


@dataclass(frozen=True, kw_only=True)
class PlannedDay:
    name: str
    rows: int
    parts: int
    work: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Estimates for the work that is not done yet."""

    days: tuple[PlannedDay, ...]
    rows: int
    parts: int
    workers: int
    memory_bytes: int
    scratch_bytes: int
    output_bytes: int
    synthetic: bool
