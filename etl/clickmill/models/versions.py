"""This module lists the models and versions in models/, and records which were rolled back.

A version is the folder models/NAME/NUMBER. A rollback deletes nothing: it lists the version
in models/NAME/withdrawn.json. The versions that are not listed there are called active.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError
from clickmill.models.settings import MODEL_NAME
from clickmill.models.stored import METADATA_FILE, Model
from clickmill.storage import documents
from clickmill.storage.files import write_file

FORMAT = 1
WITHDRAWN = "withdrawn.json"
VERSION_NAME = re.compile(r"[1-9][0-9]{0,17}")
"""A folder is a version only if its name matches this."""


@dataclass(frozen=True)
class _RolledBack:
    """The contents of withdrawn.json. The field names are a stored format."""

    format: int
    versions: list[int]


def list_models(models_folder: Path) -> list[str]:
    """Returns the names of all models, in alphabetical order."""
    names = _subfolder_names(models_folder)
    return sorted(name for name in names if MODEL_NAME.fullmatch(name))


def list_versions(model_folder: Path) -> list[int]:
    """Returns a model's version numbers in ascending order, including those rolled back."""
    names = _subfolder_names(model_folder)
    return sorted(int(name) for name in names if VERSION_NAME.fullmatch(name))


def rolled_back_versions(model_folder: Path) -> list[int]:
    """Returns the numbers of the versions that were rolled back."""
    path = model_folder / WITHDRAWN
    if not path.exists():
        return []
    remedy = "Delete it, and run `clickmill rollback` again if you still need the rollback."
    content = documents.decode(
        path.read_bytes(), _RolledBack, newest=FORMAT, path=path, remedy=remedy
    )
    return content.versions


def active_versions(model_folder: Path) -> list[int]:
    """Returns the numbers of the versions that were not rolled back, in ascending order."""
    return sorted(set(list_versions(model_folder)) - set(rolled_back_versions(model_folder)))


def set_rolled_back(model_folder: Path, versions: Collection[int]) -> None:
    """Records that exactly these versions are rolled back."""
    content = documents.encode_indented(_RolledBack(FORMAT, sorted(versions)))
    write_file(model_folder / WITHDRAWN, [content], durable=True)


def next_version(model_folder: Path) -> int:
    """Returns the number for a new version.

    A rolled-back number is not reused even if its folder is gone, because the new version would
    then be inactive.
    """
    return max([0, *list_versions(model_folder), *rolled_back_versions(model_folder)]) + 1


def unknown_model_error(models_folder: Path, name: str) -> UsageError:
    """Returns the error for a model that does not exist, which lists those that do."""
    known = ", ".join(list_models(models_folder))
    remedy = f"Choose from: {known}." if known else "Run `clickmill train` first."
    return UsageError(f'There is no model "{name}" in {models_folder}.\n{remedy}')


def find_model(models_folder: Path, reference: str) -> Model:
    """Opens the version that a user refers to as NAME, as NAME/VERSION or by a folder's path.

    NAME, or the path of a model's folder, stands for the newest active version.
    """
    name, _, number = reference.partition("/")
    if name in list_models(models_folder) and (not number or VERSION_NAME.fullmatch(number)):
        path = models_folder / reference
    else:
        path = Path(reference).expanduser().absolute()
    if not path.is_dir():
        raise unknown_model_error(models_folder, reference)
    if (path / METADATA_FILE).exists() or not list_versions(path):
        return Model(path)
    active = active_versions(path)
    if not active:
        raise WorkspaceError(
            f"Every version in {path} was rolled back.\nName one, as NAME/VERSION."
        )
    return Model(path / str(active[-1]))


def _subfolder_names(parent: Path) -> list[str]:
    if not parent.is_dir():
        return []
    return [path.name for path in parent.iterdir() if path.is_dir()]
