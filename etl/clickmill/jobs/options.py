"""The options of every job. None always means "as before, or the default"."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from clickmill.transform.recipe import ALL_DAYS, DEFAULT

PathLike = str | os.PathLike[str]

NATIVE, NVTABULAR = "native", "nvtabular"
TRITON = "triton"
KMEANS, DBSCAN = "kmeans", "dbscan"
FIT_OPTIONS = {"min_count", "max_vocab", "fit_days"}
KMEANS_FIT_OPTIONS = {"k", "n_init", "max_iter", "tol", "seed", "columns"}


class DoctorOptions(TypedDict, total=False):
    backend: str | None
    gpus: int | str | Iterable[int | str] | None
    quiet: bool | None


class CommonOptions(DoctorOptions, total=False):
    workers: int | None
    memory_limit: int | str | None
    scheduler: PathLike | None
    device_memory_limit: int | str | None
    rmm_pool_size: int | str | None
    ucx: str | Iterable[str] | None
    trusted_network: str | None


class WorkOptions(CommonOptions, total=False):
    scratch_dir: PathLike | None


class ReadOptions(WorkOptions, total=False):
    replace: bool | None
    part_rows: int | None
    bad_rows: str | None
    pad_short_rows: bool | None


class StatsOptions(ReadOptions, total=False):
    embedding_dim: int | None
    embedding_budget: int | str | None
    min_day_share: float | None
    max_click_change: float | None
    max_null_change: float | None
    max_psi: float | None
    max_unseen: float | None


class PrepareOptions(ReadOptions, total=False):
    recipe: PathLike | None
    engine: str | None
    nvtabular_python: PathLike | None
    min_count: int | None
    max_vocab: int | None
    fit_days: str | int | Iterable[str | int] | None
    transform: PathLike | None


class ClusterOptions(WorkOptions, total=False):
    algorithm: str | None
    solver: str | None
    k: int | str | Iterable[int] | None
    n_init: int | None
    centers: PathLike | None
    seed: int | None
    max_iter: int | None
    tol: float | None
    eps: float | None
    min_samples: int | None
    sample: int | None
    columns: str | Sequence[str] | None
    labels: bool | None


class SourceOptions(CommonOptions, total=False):
    source: PathLike | None
    max_parts: int | None
    revision: str | None


class DownloadOptions(SourceOptions, total=False):
    days: str | int | Iterable[int] | None


class DecompressOptions(CommonOptions, total=False):
    keep: bool | None


class RunOptions(DownloadOptions, PrepareOptions, StatsOptions, ClusterOptions, total=False):
    pass


class SynthOptions(CommonOptions, total=False):
    days: str | int | Iterable[int] | None
    rows: int | None
    format: str | None
    seed: int | None


class ExportOptions(WorkOptions, total=False):
    format: str | None
    out: PathLike | None
    split: str | Iterable[float] | None
    valid_days: str | int | Iterable[str | int] | None
    shuffle: bool | None
    seed: int | None
    shards: int | None
    model: PathLike | None


class TrainOptions(DoctorOptions, total=False):
    workers: int | None
    memory_limit: int | str | None
    trusted_network: str | None
    valid_days: str | int | Iterable[str | int] | None
    valid_fraction: float | None
    valid_rows: int | None
    train_days: str | int | Iterable[str | int] | None
    name: str | None
    from_model: PathLike | None
    preset: str | None
    config: PathLike | None
    checkpoint_seconds: float | None
    model: str | None
    embedding_dim: int | None
    hidden: str | Iterable[int] | None
    bottom: str | Iterable[int] | None
    cross_layers: int | None
    cross_rank: int | None
    stacked: bool | None
    max_table_rows: int | None
    dropout: float | None
    batch_size: int | None
    epochs: int | None
    holdout_rows: int | None
    patience: int | None
    optimizer: str | None
    learning_rate: float | None
    embedding_optimizer: str | None
    embedding_learning_rate: float | None
    embedding_epsilon: float | None
    embedding_std: float | None
    precision: str | None
    seed: int | None


class PredictOptions(CommonOptions, total=False):
    model: PathLike | None
    out: PathLike | None
    bad_rows: str | None
    pad_short_rows: bool | None


class DatasetOptions(TypedDict, total=False):
    days: str | int | Iterable[str | int] | None
    batch_size: int | None
    shuffle: bool | None
    seed: int | None
    rank: int | None
    world_size: int | None


class ServeOptions(TypedDict, total=False):
    host: str | None
    port: int | None
    workers: int | None
    token: str | None
    token_file: PathLike | None
    no_auth: bool | None
    labelled: bool | None
    scratch_dir: PathLike | None
    tls_cert: PathLike | None
    tls_key: PathLike | None
    store: str | None
    cache_size: int | str | None
    max_body: int | str | None
    max_rows: int | None
    max_queue: int | None
    quiet: bool | None


class PublishOptions(TypedDict, total=False):
    store: str | None
    model: PathLike | None
    remove: bool | None
    quiet: bool | None


class RollbackOptions(TypedDict, total=False):
    model: str | None
    to: int | None
    store: str | None
    quiet: bool | None


class RankOptions(CommonOptions, total=False):
    """What every rank of a Slurm step must know."""

    engine: str | None


OF_COMMAND: dict[str, Any] = {
    "decompress": DecompressOptions,
    "export": ExportOptions,
    "predict": PredictOptions,
    "synth": SynthOptions,
    "train": TrainOptions,
}
"""Any other command's options are among those of `run`."""
NEEDED = {
    ExportOptions: ("format", "out"),
    PredictOptions: ("model", "out"),
    PublishOptions: ("store",),
    RollbackOptions: ("model",),
}


@dataclass(frozen=True)
class PrepareSettings:
    min_count: int = 15
    max_vocab: int = 0
    """0 for no cap."""
    fit_days: str = ALL_DAYS
    transform: str = ""
    """Empty to fit one."""
    engine: str = NATIVE
    recipe: str = DEFAULT
    """The name of a built-in one, or the path of a file."""
    recipe_text: str = ""
    """What that file held when it was named."""


@dataclass(frozen=True)
class ClusterSettings:
    k: int = 8
    seed: int = 100
    max_iter: int = 300
    tol: float = 1e-4
    columns: Sequence[str] = ()
    """`kmeans_settings` fills in all dense columns of the schema, unless some were chosen."""
    labels: bool = False
    algorithm: str = KMEANS
    n_init: int = 0
    """0 for as many starts as suit k."""
    sweep: Sequence[int] = ()
    """Every k, where there are several."""
    centers: str = ""
    """Empty to fit some."""
    saved: dict[str, Any] | None = None
    """What that file held when it was named: it may be one that a later command replaces."""

    @property
    def all_k(self) -> Sequence[int]:
        return self.sweep or (self.k,)


@dataclass(frozen=True)
class DbscanSettings:
    eps: float = 0
    """0 to choose it."""
    min_samples: int = 5
    sample: int = 200_000
