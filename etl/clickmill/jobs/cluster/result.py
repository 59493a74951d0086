"""The result that `cluster` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One cluster in brief. Its profile in the JSON document has more."""

    cluster: int
    """The cluster's id."""
    size: int
    """The number of its rows."""
    name: str | None = None
    """The name that you gave it, if any."""
    description: str = ""
    """One sentence on what sets its rows apart."""
    is_missing_pattern: bool = False
    """Whether it is mainly a pattern of missing cells."""


@dataclass(frozen=True, kw_only=True)
class ClusterResult:
    """The outcome of `cluster` with KMeans."""

    name: str
    """The name of the clustering."""
    rows: int
    """The number of rows that were clustered."""
    k: int
    """The number of clusters. After a sweep, this is the suggested one."""
    swept_k: tuple[int, ...]
    """Every value of k that was compared, or an empty tuple if only one was given."""
    verdict: str
    """After a sweep, the reasons for the suggested k. Otherwise it is empty."""
    centers_source: Path | None
    """The file that the centers came from, or None if they were fitted here."""
    seed: int
    """The seed of the starts."""
    max_iter: int
    """The limit on the number of iterations."""
    tol: float
    """The convergence tolerance."""
    columns: tuple[str, ...]
    """The names of the columns that were clustered."""
    missing: str
    """How missing numbers were treated: "zero" or "flag"."""
    missing_note: str
    """What that means for these columns, in sentences."""
    segments: tuple[Segment, ...]
    """The clusters that have a profile, which are the 100 largest."""
    sizes: tuple[int, ...]
    """The number of rows in each cluster."""
    inertia: float
    """The sum of the squared distances from the rows to their centers."""
    iterations: int
    """The number of iterations that the fit took."""
    converged: bool
    """Whether the fit converged within `max_iter` iterations."""
    path: Path
    """The path of the JSON document, which holds the centers and the clusters' profiles."""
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

    name: str
    """The name of the clustering."""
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
    """The names of the columns that were clustered."""
    missing: str
    """How missing numbers were treated: "zero" or "flag"."""
    missing_note: str
    """What that means for these columns, in sentences."""
    segments: tuple[Segment, ...]
    """The clusters that have a profile, which are the 100 largest."""
    sample_rows: int
    """The number of rows that DBSCAN was fitted on."""
    approximate: bool
    """Whether there were more rows than the sample, which then labelled the others."""
    sizes: tuple[int, ...]
    """The number of rows in each cluster."""
    noise: int
    """The number of rows that belong to no cluster."""
    path: Path
    """The path of the JSON document."""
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
