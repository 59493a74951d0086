"""A model version: a folder that needs nothing else, and that never changes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.errors import WorkspaceError
from clickmill.models.settings import Settings
from clickmill.models.shape import Inputs, Shape
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, copy_file, intact
from clickmill.storage.tensors import CELL_BYTES, map_tensors
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import FILE_NAME, TransformMetadata, read_metadata
from clickmill.workspace.layout import TRANSFORM

FORMAT = 1
CARD, METRICS = "model.json", "metrics.json"
NETWORK, EMBEDDINGS = "network.safetensors", "embeddings.safetensors"
MATRIX = "embeddings"

_REMEDY = "Delete it and copy the whole version again, or use another."


@dataclass(frozen=True)
class ModelMetadata:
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
    files: dict[str, FileFingerprint]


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

    def __init__(self, folder: Path, card: ModelMetadata | None = None) -> None:
        """`card` is what the folder's model.json held, if that was read before."""
        self.folder = self._read_from = folder
        self.card = card or _read_card(folder)
        self.checked: Mapping[str, FileFingerprint] = {}
        """The files that `check` found whole, with the times that they had then."""

    @property
    def identity(self) -> str:
        """Equal for all copies."""
        contents = [(each.size, each.checksum) for each in self.card.files.values()]
        return documents.digest(self.card.settings, contents)

    @cached_property
    def fit(self) -> TransformMetadata:
        return read_metadata(self._read_from / TRANSFORM)

    @cached_property
    def shape(self) -> Shape:
        return Shape(Inputs.of(self.fit), self.card.settings)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.fit, self._read_from / TRANSFORM)

    @cached_property
    def embeddings(self) -> Array:
        matrix = map_tensors(self._read_from / EMBEDDINGS, is_scattered=True).get(MATRIX)
        if matrix is None or matrix.shape != self.shape.matrix:
            raise self.damaged(f"{EMBEDDINGS} does not fit its settings")
        return matrix

    def read_embeddings(self, first: int, stop: int) -> Array:
        """Reads some rows of the matrix, and raises if the file has changed since `check`."""
        rows, width = self.embeddings.shape
        offset = self.card.files[EMBEDDINGS].size - (rows - first) * width * CELL_BYTES
        with (self._read_from / EMBEDDINGS).open("rb") as file:
            file.seek(offset)
            content = file.read((stop - first) * width * CELL_BYTES)
        self.check_unchanged()
        return np.frombuffer(content, "<f4").reshape(-1, width)

    def look_up(self, rows: Array) -> Array:
        return host().take_rows(self.embeddings, rows)

    @property
    def weights(self) -> dict[str, Array]:
        return map_tensors(self._read_from / NETWORK)

    def scoring_files(self, *, with_embeddings: bool = True) -> list[str]:
        """Returns the names of the files that scores depend on, after checking transform.json."""
        description = f"{TRANSFORM}/{FILE_NAME}"
        self._check_contents([description])
        if self.fit.fingerprint != self.card.transform:
            raise self.damaged("its Transform is of another fit")
        names = [description, NETWORK, *(f"{TRANSFORM}/{name}" for name in self.fit.look_up_files)]
        if with_embeddings:
            names.append(EMBEDDINGS)
        for name in names:
            path, file_fingerprint = self._read_from / name, self.card.files.get(name)
            if (
                not file_fingerprint
                or not path.is_file()
                or path.stat().st_size != file_fingerprint.size
            ):
                raise self._changed(name)
        return names

    def check(self, *, with_embeddings: bool = True) -> "Model":
        """Reads every byte, since a file can be damaged and keep its size and times."""
        self.checked = self._check_contents(self.scoring_files(with_embeddings=with_embeddings))
        return self

    def check_unchanged(self) -> None:
        """Raises if a file was written to since `check`. It reads none of them."""
        for name, file_fingerprint in self.checked.items():
            assert file_fingerprint.times
            path = self._read_from / name
            status = path.stat() if path.exists() else None
            if not status or (status.st_size, status.st_mtime_ns) != (
                file_fingerprint.size,
                file_fingerprint.times[0],
            ):
                raise WorkspaceError(
                    f"{path} changed while the model was in use.\n"
                    "Wait until the version is complete, then run the command again."
                )

    def copy_file(self, name: str, target: Path) -> FileFingerprint:
        """Copies one of the version's files, and checks the very bytes that were copied."""
        file_fingerprint = copy_file(self._read_from / name, target)
        if not file_fingerprint.same_content(self.card.files[name]):
            target.unlink()
            raise self._changed(name)
        return file_fingerprint

    def read_from(self, copy: Path) -> "Model":
        """Returns the same version, which reads its files from the folder `copy`."""
        model = Model(self.folder, self.card)
        model._read_from = copy
        return model

    def damaged(self, what: str) -> WorkspaceError:
        return WorkspaceError(f"The model in {self.folder} is damaged: {what}.\n{_REMEDY}")

    def _changed(self, name: str) -> WorkspaceError:
        return self.damaged(f"{name} is missing or changed")

    def _check_contents(self, names: list[str]) -> dict[str, FileFingerprint]:
        paths, file_fingerprints = {name: self._read_from / name for name in names}, self.card.files
        # Without times, `intact` has to compare the checksums.
        whole = intact(
            {
                paths[n]: replace(file_fingerprints[n], times=None)
                for n in names
                if n in file_fingerprints
            }
        )
        for name, path in paths.items():
            if path not in whole:
                raise self._changed(name)
        return {name: whole[path] for name, path in paths.items()}


def _read_card(folder: Path) -> ModelMetadata:
    if not (path := folder / CARD).is_file():
        raise WorkspaceError(f"{folder} is no model version: it has no {CARD}.\n{_REMEDY}")
    return documents.decode(
        path.read_bytes(), ModelMetadata, newest=FORMAT, path=path, remedy=_REMEDY
    )
