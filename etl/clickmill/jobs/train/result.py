"""The result that `train` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SeedRun:
    """The version that one seed gave."""

    seed: int
    """The seed of the training."""
    version: int
    """The version's number."""
    path: Path
    """The version's folder."""
    auc: float | None
    """The AUC on the validation rows."""
    log_loss: float
    """The log loss on the validation rows."""


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The outcome of `train`. The metrics are those of the last seed, on the validation rows."""

    rows: int
    """The number of rows that the model learned from, without the holdout."""
    days: tuple[str, ...]
    """The names of the training days."""
    valid_rows: int
    """The number of validation rows."""
    test_rows: int
    """The number of rows that are kept for testing. `train` does not score them."""
    model: str
    """The architecture."""
    name: str
    """The model's name in models/."""
    version: int
    """The number of the new version."""
    path: Path
    """The folder of the new version."""
    state: str
    """This is "live" or "candidate"."""
    held_back: bool
    """Whether the comparison with the live version kept it a candidate. The status is then 3."""
    comparison: str | None
    """The sentences that give the outcome of that comparison, if there was one."""
    runs: tuple[SeedRun, ...]
    """The version of each seed, in order."""
    auc: float | None
    """The area under the ROC curve, or None if all rows have the same label."""
    log_loss: float
    """The mean binary cross-entropy."""
    calibration: float | None
    """The predicted clicks divided by the actual clicks, or None if there are no clicks."""
    transform_saw_validation: bool
    """Whether the Transform was fitted on the validation rows too."""
    best_epoch: float
    """How many epochs the published weights were trained for. It may be a fraction."""
    samples_per_second: float
    """The training throughput, over all ranks."""
    ranks: int
    """The number of training processes."""
    strategy: str
    """This is "allreduce", "hybrid" or "ps"."""
    servers: int
    """The number of parameter servers."""
    embedding_bytes: int | None
    """With servers, the bytes of rows, gradients, ids and clocks to and from trainers."""
    cache_hit_rate: float | None
    """With servers, the share of the batches' distinct rows that needed no pull."""
    synthetic: bool
    """Whether the rows came from `synth`."""
    backend: str
    """This is "cpu" or "gpu", depending on which trained the model."""
    fallbacks: tuple[str, ...]
    """On the GPU backend, one sentence for each way in which the work did not run wholly on a GPU.
    """
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""
