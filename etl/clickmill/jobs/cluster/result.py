"""The result that `cluster` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ClusterResult:
    """The outcome of `cluster` with KMeans."""

    rows: int
    """The number of rows that were clustered."""
    k: int
    """The number of clusters. After a sweep, this is the suggested one."""
    swept_k: tuple[int, ...]
    """Every value of k that was compared, or an empty tuple if only one was given."""
    centers_source: Path | None
    """The file that the centers came from, or None if they were fitted here."""
    seed: int
    """The seed of the starts."""
    max_iter: int
    """The limit on the number of iterations."""
    tol: float
    """The convergence tolerance."""
    columns: tuple[str, ...]
    """The names of the dense columns that were clustered."""
    sizes: tuple[int, ...]
    """The number of rows in each cluster."""
    inertia: float
    """The sum of the squared distances from the rows to their centers."""
    iterations: int
    """The number of iterations that the fit took."""
    converged: bool
    """Whether the fit converged within `max_iter` iterations."""
    path: Path
    """The path of kmeans.json, which holds the centers and the clusters' profiles."""
    labels: Path | None
    """The folder of Parquet files with each row's cluster, or None if labels are turned off."""
    synthetic: bool
    """Whether the rows came from `synth`."""
    backend: str | None
    """This is "cpu" or "gpu", depending on which did the work, or None if there was nothing to do.
    """
    fallbacks: tuple[str, ...]
    """On the GPU backend, one sentence for each way in which the work did not run wholly on a GPU.
    """
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""


@dataclass(frozen=True, kw_only=True)
class DbscanResult:
    """The outcome of `cluster` with DBSCAN."""

    rows: int
    """The number of rows that were clustered."""
    eps: float
    """The radius of a neighborhood."""
    eps_was_chosen: bool
    """Whether clickmill chose `eps` from the rows."""
    min_samples: int
    """The number of rows within `eps` that make a row a core point."""
    seed: int
    """The seed of the sample."""
    columns: tuple[str, ...]
    """The names of the dense columns that were clustered."""
    sample_rows: int
    """The number of rows that DBSCAN was fitted on."""
    approximate: bool
    """Whether there were more rows than the sample, which then labelled the others."""
    sizes: tuple[int, ...]
    """The number of rows in each cluster."""
    noise: int
    """The number of rows that belong to no cluster."""
    path: Path
    """The path of dbscan.json."""
    labels: Path | None
    """The folder of Parquet files with each row's cluster, or None if labels are turned off."""
    synthetic: bool
    """Whether the rows came from `synth`."""
    backend: str | None
    """This is "cpu" or "gpu", depending on which did the work, or None if there was nothing to do.
    """
    fallbacks: tuple[str, ...]
    """On the GPU backend, one sentence for each way in which the work did not run wholly on a GPU.
    """
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""
