"""The result that `publish` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PublishResult:
    """The outcome of `publish`."""

    rows: int
    """The total number of embeddings in `models`."""
    models: tuple[Path, ...]
    """The folders of the model versions."""
    store: str
    """The address of the store, without any password."""
    removed: bool
    """Whether the embeddings were removed from the store instead of loaded into it."""
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""
