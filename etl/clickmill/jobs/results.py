"""What jobs return. `reused` is true where everything was already up to date.

`backend` is where the work ran, and None where there was none. For the GPU backend, `fallbacks`
has a sentence for each way in which the work did not run wholly on a GPU.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DownloadResult:
    rows: int
    """In those of the days that clickmill downloaded, now or before."""
    days: tuple[str, ...]
    partial_days: tuple[str, ...]
    folder: Path
    revision: str | None
    downloaded_bytes: int
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class DecompressResult:
    files: tuple[Path, ...]
    folder: Path
    unpacked_bytes: int
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class DaysRead:
    rows: int
    days: tuple[str, ...]
    partial_days: tuple[str, ...]
    bad_rows: str
    pad_short_rows: bool
    rejected_rows: int
    rejected_files: tuple[Path, ...]
    padded_rows: int
    synthetic: bool


@dataclass(frozen=True, kw_only=True)
class PrepareResult(DaysRead):
    parquet: Path
    unlabelled_parquet: Path | None
    transform: Path
    recipe: str
    has_vocabulary: bool
    min_count: int
    max_vocab: int | None
    fit_days: tuple[str, ...]
    transform_source: Path | None
    """Where the Transform came from, if it was not fitted here."""
    engine: str
    backend: str | None
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class StatsResult(DaysRead):
    clicks: int | None
    findings: tuple[str, ...]
    crossed: tuple[str, ...]
    """The findings of the newest day, which --check goes by."""
    embedding_budget: int | None
    fitting_min_count: int | None
    """The least --min-count whose embeddings fit that budget, if any does."""
    path: Path
    backend: str | None
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float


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


@dataclass(frozen=True, kw_only=True)
class ReportResult:
    rows: int
    path: Path
    synthetic: bool
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    rows: int
    """For a model, those of its embeddings."""
    days: tuple[str, ...]
    format: str
    recipe: str
    folder: Path
    files: tuple[Path, ...]
    split: str
    split_rows: dict[str, int]
    shuffle: bool
    seed: int
    synthetic: bool
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    rows: int
    days: tuple[str, ...]
    valid_rows: int
    model: str
    name: str
    version: int
    path: Path
    auc: float | None
    log_loss: float
    calibration: float | None
    transform_saw_validation: bool
    best_epoch: float
    samples_per_second: float
    ranks: int
    synthetic: bool
    backend: str
    fallbacks: tuple[str, ...]
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    rows: int
    days: tuple[str, ...]
    rejected_rows: int
    model: Path
    path: Path
    synthetic_model: bool
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class PublishResult:
    rows: int
    """Of embeddings."""
    models: tuple[Path, ...]
    store: str
    removed: bool
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RollbackResult:
    name: str
    version: int
    path: Path
    withdrawn: tuple[int, ...]
    reused: bool
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RunResult:
    rows: int
    download: DownloadResult | None
    prepare: PrepareResult | None
    """None where another tool wrote crit_parquet/."""
    stats: StatsResult | None
    """None where that tool's rows cannot be described."""
    cluster: ClusterResult | DbscanResult
    report: ReportResult | None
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
    download_bytes: int
    memory_bytes: int
    scratch_bytes: int
    output_bytes: int
    synthetic: bool


@dataclass(frozen=True, kw_only=True)
class GpuReport:
    id: str
    model: str
    memory_bytes: int
    differences: dict[str, str | None]
    """For each step, how its outcome differs from the CPU's, or None."""


@dataclass(frozen=True, kw_only=True)
class DoctorResult:
    cores: int
    memory_bytes: int
    free_disk_bytes: int
    versions: dict[str, str | None]
    driver: str | None
    gpus: tuple[GpuReport, ...]
    gpu_problem: str | None
    simulated: bool
    healthy: bool
