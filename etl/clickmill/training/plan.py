"""This module defines the files in a training run's folder: its plan, state and checkpoints.

The file names and the dataclasses' field names are a stored format. A run that was interrupted
under an earlier version is resumed from them.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from clickmill.models.shape import ModelShape
from clickmill.models.stored import Model
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files, write_file
from clickmill.training.row_selection import RowSelection

FORMAT = 1
"""The version of the state file's format."""
PLAN_FILE = "course.json"
"""The file that holds the `TrainingPlan`."""
STATE_FILE = "state.json"
"""The file that holds the `TrainingState`."""
HOLDOUT_FILE = "holdout.parquet"
"""The file that holds a copy of the rows on which the learning curve is measured."""
OPTIMIZER_FILE = "optimizer.safetensors"
"""The file of a checkpoint that holds the state of the dense layers' optimizer."""
ADAGRAD_SUMS_FILE = "squares.safetensors"
"""The file of a checkpoint that holds Adagrad's sums of squared gradients for the embeddings."""


@dataclass(frozen=True)
class TrainingPlan:
    """A training plan, which tells the ranks what model to train and on which rows."""

    min_evaluations_per_epoch: ClassVar[int] = 4
    part_count: ClassVar[int] = 1
    """Only a graph is divided into parts, which its trainers keep to."""

    shape: ModelShape
    training: RowSelection
    holdout: RowSelection
    """The rows on which the learning curve is measured."""
    stops_early: bool
    """Whether the holdout decides early stopping. If not, it is a sample of the validation rows."""
    validation: RowSelection
    """The rows on which the final metrics are measured."""
    click_rate: float
    """The fraction of training rows that are clicks, which sets the network's initial bias."""
    parent: str | None
    """The folder of the model version whose weights the run starts from, if there is one."""
    checkpoint_seconds: float | None
    """The time between checkpoints. If it is None, it follows from how long one takes to save."""
    calibration: list[RowSelection] = field(default_factory=list)
    """If unclicked rows were dropped, the rows of the training split that set the final bias."""

    @property
    def holdout_negative_rate(self) -> float:
        """Returns the share of unclicked rows that the learning curve's rows have kept."""
        return self.training.negative_rate if self.stops_early else 1

    def step_count(self, batch_rows: int, world_size: int) -> int:
        """Returns the number of steps in an epoch, if this many processes share each."""
        return self.training.step_count(batch_rows, world_size)

    def open_parent(self) -> Model | None:
        """Returns the model version whose weights the run starts from, if there is one."""
        return Model(Path(self.parent)) if self.parent else None


@dataclass(frozen=True)
class Checkpoint:
    """A folder of saved weights, which may also hold the optimizers' state."""

    FOLDER_PREFIX: ClassVar[str] = "after-"

    samples: int
    """The number of samples that the weights have been trained on."""
    files: dict[str, FileFingerprint]
    """The size and checksum of each file in the folder, by file name."""
    is_calibrated: bool = False
    """Whether the bias has been set on the plan's `calibration` rows."""

    def folder(self, run_folder: Path) -> Path:
        """Returns the checkpoint's folder, which is inside the folder of its training run."""
        suffix = "-calibrated" if self.is_calibrated else ""
        return run_folder / f"{self.FOLDER_PREFIX}{self.samples}{suffix}"


@dataclass
class TrainingState:
    """The state of a training run, which rank 0 writes with every checkpoint."""

    format: int = FORMAT
    ranks: int = 0
    """The world size with which `step` was counted."""
    step: int = 0
    """The number of optimizer steps taken, over all epochs."""
    latest: Checkpoint | None = None
    """The checkpoint to resume from. It is None again once the last step has been taken."""
    best: Checkpoint | None = None
    """The checkpoint with the lowest holdout loss. In the end it holds the weights to publish."""
    best_loss: float | None = None
    best_epoch: float | None = None
    stale: int = 0
    """The number of evaluations since the holdout loss last improved clearly."""
    samples: int = 0
    """The number of samples trained on, over all ranks and epochs."""
    seconds: float = 0
    """The time spent on training steps and loading, without evaluations and checkpoints."""
    curve: list[dict[str, Any]] = field(default_factory=list)
    """The learning curve, with one point per evaluation."""
    metrics: dict[str, Any] | None = None
    """The validation metrics of `best`. They are None until the run has finished."""
    uses_bfloat16: bool = False
    embedding_bytes: int = 0
    """The bytes of embedding traffic between the trainers and any parameter servers."""
    cache_hits: int = 0
    look_ups: int = 0

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Returns the checkpoints that are still needed: the latest and the best, if they exist."""
        return [checkpoint for checkpoint in (self.latest, self.best) if checkpoint]


def read_plan(folder: Path) -> TrainingPlan:
    """Returns the plan of the run in `folder`."""
    return msgspec.json.decode((folder / PLAN_FILE).read_bytes(), type=TrainingPlan)


def read_state(folder: Path) -> TrainingState:
    """Returns the state of the run in `folder`, or a new state if none has been written."""
    path = folder / STATE_FILE
    if not path.exists():
        return TrainingState()
    remedy = f"Delete {folder} to train from the start."
    return documents.decode(
        path.read_bytes(), TrainingState, newest=FORMAT, path=path, remedy=remedy
    )


def damaged_files(folder: Path) -> list[Path]:
    """Returns the files of a run's checkpoints that are missing or have changed."""
    fingerprints = {
        checkpoint.folder(folder) / name: fingerprint
        for checkpoint in read_state(folder).checkpoints
        for name, fingerprint in checkpoint.files.items()
    }
    return sorted(fingerprints.keys() - find_intact_files(fingerprints).keys())


def write_state(folder: Path, state: TrainingState) -> None:
    """Replaces the state file atomically, and flushes it to the disk."""
    write_file(folder / STATE_FILE, [documents.encode(state)], durable=True)
