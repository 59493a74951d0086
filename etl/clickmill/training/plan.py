"""What the ranks of a training run are told, and what they leave in its folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from clickmill.models.shape import Shape
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.training.loader import Rows

FORMAT = 1
COURSE, STATE = "course.json", "state.json"
HOLDOUT = "holdout.parquet"
OPTIMIZER, SQUARES = "optimizer.safetensors", "squares.safetensors"


@dataclass(frozen=True)
class Course:
    shape: Shape
    training: Rows
    holdout: Rows
    """What the learning curve is measured on."""
    stops_early: bool
    validation: Rows
    click_rate: float
    parent: str | None
    """The folder of the version that is continued."""
    checkpoint_seconds: float | None


@dataclass(frozen=True)
class Snapshot:
    PREFIX: ClassVar[str] = "after-"

    samples: int
    files: dict[str, FileFingerprint]

    def folder(self, run: Path) -> Path:
        return run / f"{self.PREFIX}{self.samples}"


@dataclass
class State:
    format: int = FORMAT
    ranks: int = 0
    step: int = 0
    latest: Snapshot | None = None
    best: Snapshot | None = None
    best_loss: float | None = None
    best_epoch: float | None = None
    stale: int = 0
    """Evaluations since the last clear gain."""
    samples: int = 0
    seconds: float = 0
    curve: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, Any] | None = None
    """Once training is over. They are of `best`."""

    @property
    def snapshots(self) -> list[Snapshot]:
        return [each for each in (self.latest, self.best) if each]


def read_state(folder: Path) -> State:
    if not (path := folder / STATE).exists():
        return State()
    remedy = f"Delete {folder} to train from the start."
    return documents.decode(path.read_bytes(), State, newest=FORMAT, path=path, remedy=remedy)


def write_state(folder: Path, state: State) -> None:
    write_file(folder / STATE, [documents.encode(state)], durable=True)
