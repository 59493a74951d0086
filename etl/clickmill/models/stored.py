"""A model version: a folder that needs nothing else, and that never changes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from clickmill.backends import host
from clickmill.errors import WorkspaceError
from clickmill.models.settings import Settings
from clickmill.models.shape import Inputs, Shape
from clickmill.schema import Array
from clickmill.storage import documents
from clickmill.storage.files import Stamp, intact
from clickmill.storage.tensors import map_tensors
from clickmill.transform.description import FILE_NAME, Description, read_description
from clickmill.transform.encoder import Encoder
from clickmill.workspace.layout import TRANSFORM

FORMAT = 1
CARD, METRICS = "model.json", "metrics.json"
NETWORK, EMBEDDINGS = "network.safetensors", "embeddings.safetensors"
MATRIX = "embeddings"
LARGE_BYTES = 1 << 26

_REMEDY = "Delete it and copy the whole version again, or use another."


@dataclass(frozen=True)
class Card:
    """model.json. It holds neither the name nor the version, so a copy can have others."""

    format: int
    settings: Settings
    transform: str
    """The fingerprint."""
    suited: list[str]
    """The settings that were chosen to suit the rows."""
    days: dict[str, str]
    """All that it has learned from, also before it was continued: their names, by their content."""
    synthetic: bool
    files: dict[str, Stamp]


@dataclass(frozen=True)
class Metrics:
    """metrics.json. The first five are over all validation rows."""

    auc: float | None
    log_loss: float
    calibration: float | None
    rows: int
    clicks: int
    reliability: list[dict[str, float | int]]
    model: str
    synthetic: bool
    transform_saw_validation: bool
    model_saw_validation: bool
    valid_days: list[str]
    valid_fraction: float | None
    train_days: list[str]
    train_rows: int
    epochs: float
    best_epoch: float
    samples_per_second: float
    training_seconds: float
    backend: str
    ranks: int
    precision: str
    curve_rows: str
    curve: list[dict[str, float | int | None]]
    format: int = FORMAT


def read_metrics(folder: Path) -> Metrics:
    path = folder / METRICS
    return documents.decode(path.read_bytes(), Metrics, newest=FORMAT, path=path, remedy=_REMEDY)


class Model:
    """Opening one reads no weights. `check` makes sure that they are whole."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / CARD
        if not path.is_file():
            raise WorkspaceError(f"{folder} is no model version: it has no {CARD}.\n{_REMEDY}")
        self.card = documents.decode(
            path.read_bytes(), Card, newest=FORMAT, path=path, remedy=_REMEDY
        )

    @property
    def identity(self) -> str:
        """Equal for all copies."""
        contents = [(each.size, each.checksum) for each in self.card.files.values()]
        return documents.digest(self.card.settings, contents)

    @cached_property
    def fit(self) -> Description:
        return read_description(self.folder / TRANSFORM)

    @cached_property
    def shape(self) -> Shape:
        return Shape(Inputs.of(self.fit), self.card.settings)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.fit, self.folder / TRANSFORM)

    @cached_property
    def embeddings(self) -> Array:
        matrix = map_tensors(self.folder / EMBEDDINGS, is_scattered=True).get(MATRIX)
        if matrix is None or matrix.shape != self.shape.matrix:
            raise self.damaged(f"{EMBEDDINGS} does not fit its settings")
        return matrix

    def look_up(self, rows: Array) -> Array:
        return host().take_rows(self.embeddings, rows)

    @property
    def weights(self) -> dict[str, Array]:
        return map_tensors(self.folder / NETWORK)

    def check(self, *, with_embeddings: bool = True) -> "Model":
        self._check_files([f"{TRANSFORM}/{FILE_NAME}", NETWORK, *[EMBEDDINGS] * with_embeddings])
        self._check_files([f"{TRANSFORM}/{name}" for name in self.fit.look_up_files])
        if self.fit.fingerprint != self.card.transform:
            raise self.damaged("its Transform is of another fit")
        return self

    def damaged(self, what: str) -> WorkspaceError:
        return WorkspaceError(f"The model in {self.folder} is damaged: {what}.\n{_REMEDY}")

    def _check_files(self, names: list[str]) -> None:
        stamps = {self.folder / n: self.card.files[n] for n in names if n in self.card.files}
        doubtful = {path: stamp for path, stamp in stamps.items() if not _is_trusted(path, stamp)}
        held = (stamps.keys() - doubtful.keys()) | intact(doubtful).keys()
        for name in names:
            if self.folder / name not in held:
                raise self.damaged(f"{name} is missing or changed")


def _is_trusted(path: Path, stamp: Stamp) -> bool:
    """Every copy and new link has another change time, and a large file takes too long to read."""
    if stamp.size < LARGE_BYTES or not stamp.times or not path.exists():
        return False
    status = path.stat()
    return (status.st_size, status.st_mtime_ns) == (stamp.size, stamp.times[0])
