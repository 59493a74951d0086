"""The result that `models` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ModelVersion:
    """One version of a model. The fields from `model` on are None if it cannot be read."""

    name: str
    """The model's name."""
    version: int
    """The version's number."""
    state: str
    """This is "live", "earlier", "candidate" or "rolled back"."""
    path: Path
    """The version's folder."""
    bytes: int
    """The size of its files."""
    model: str | None = None
    """The architecture."""
    seed: int | None = None
    """The seed of its training."""
    excluded: tuple[str, ...] | None = None
    """The columns that it does not use."""
    auc: float | None = None
    """The AUC on its own validation rows."""
    log_loss: float | None = None
    """The log loss on those rows."""
    calibration: float | None = None
    """The predicted clicks divided by the actual clicks, on those rows."""
    valid_rows: int | None = None
    """The number of those rows."""
    train_days: tuple[str, ...] | None = None
    """The days that it trained on, without those of a version that it continued."""
    valid_days: tuple[str, ...] | None = None
    """The days that its validation rows came from."""
    held_back: bool | None = None
    """Whether `train` kept it from going live. It may have been promoted since."""
    comparison: str | None = None
    """The sentences that say how it compared with the version that was live then."""


@dataclass(frozen=True, kw_only=True)
class ListModelsResult:
    """The outcome of `models`."""

    models: dict[str, ModelVersion]
    """The versions that are there now, by NAME/VERSION."""
    deleted: tuple[str, ...]
    """The versions that `keep` deleted, as NAME/VERSION."""
    freed_bytes: int
    """The size of their files."""
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""
