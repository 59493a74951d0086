"""transform.json: all of a fit but the vocabularies' values."""

from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.schema import CRITEO
from clickmill.storage import documents
from clickmill.storage.files import Stamp, intact
from clickmill.transform.dense import Scale
from clickmill.transform.vocabulary import Vocabulary, vocabulary_files

FORMAT = 1
FILE_NAME = "transform.json"

_REMEDY = "Copy the whole transform/ folder again, or run `clickmill prepare` where it was fitted."


@dataclass(frozen=True)
class Description:
    format: int
    recipe: str
    min_count: int
    max_vocab: int | None
    fit_days: list[str]
    rows: int
    synthetic: bool
    dense: dict[str, Scale]
    categorical: dict[str, Vocabulary]
    files: dict[str, Stamp]

    @property
    def fingerprint(self) -> str:
        """Equal for any two fits that turn every row into the same output."""
        look_ups = [self.files[vocabulary_files(name)[1]] for name in self.categorical]
        return documents.digest(self.dense, look_ups)


def read_description(folder: Path) -> Description:
    path = folder / FILE_NAME
    if not path.is_file():
        raise WorkspaceError(
            f"{folder} is not a Transform: it has no {FILE_NAME}.\n"
            "Name the transform/ folder of a prepared workspace."
        )
    found = documents.decode(
        path.read_bytes(), Description, newest=FORMAT, path=path, remedy=_REMEDY
    )
    expected_files = {name for column in CRITEO.categorical for name in vocabulary_files(column)}
    if (
        found.dense.keys() != set(CRITEO.dense)
        or found.categorical.keys() != set(CRITEO.categorical)
        or found.files.keys() != expected_files
    ):
        raise WorkspaceError(f"{path} is damaged: it does not list each column.\n{_REMEDY}")
    return found


def check_files(folder: Path, description: Description, names: list[str]) -> None:
    stamps = {folder / name: description.files[name] for name in names}
    if damaged := sorted(stamps.keys() - intact(stamps).keys()):
        raise WorkspaceError(f"{damaged[0]} is missing or damaged.\n{_REMEDY}")
