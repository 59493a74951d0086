"""The models in models/, their versions, and which of those were rolled back."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError
from clickmill.models.settings import MODEL_NAME
from clickmill.models.stored import CARD, Model
from clickmill.storage import documents
from clickmill.storage.files import write_file

FORMAT = 1
WITHDRAWN = "withdrawn.json"
VERSION = re.compile(r"[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class _Withdrawn:
    format: int
    versions: list[int]


def names_in(models: Path) -> list[str]:
    return sorted(path.name for path in _folders(models) if MODEL_NAME.fullmatch(path.name))


def versions_of(model: Path) -> list[int]:
    return sorted(int(path.name) for path in _folders(model) if VERSION.fullmatch(path.name))


def withdrawn_versions(model: Path) -> list[int]:
    if not (path := model / WITHDRAWN).exists():
        return []
    remedy = "Delete it, and roll back again if that is still wanted."
    return documents.decode(
        path.read_bytes(), _Withdrawn, newest=FORMAT, path=path, remedy=remedy
    ).versions


def standing_versions(model: Path) -> list[int]:
    return sorted({*versions_of(model)} - {*withdrawn_versions(model)})


def set_withdrawn(model: Path, versions: Collection[int]) -> None:
    write_file(
        model / WITHDRAWN,
        [documents.encode_readably(_Withdrawn(FORMAT, sorted(versions)))],
        durable=True,
    )


def next_version(model: Path) -> int:
    return max([0, *versions_of(model), *withdrawn_versions(model)]) + 1


def unknown_model(models: Path, named: str) -> UsageError:
    known = ", ".join(names_in(models))
    remedy = f"Choose from: {known}." if known else "Run `clickmill train` first."
    return UsageError(f'There is no model "{named}" in {models}.\n{remedy}')


def find_model(models: Path, named: str) -> Model:
    """NAME is its newest standing version. NAME/VERSION and the path of a folder also do."""
    name, _, version = named.partition("/")
    is_ours = name in names_in(models) and (not version or VERSION.fullmatch(version))
    path = models / named if is_ours else Path(named).expanduser().absolute()
    if not path.is_dir():
        raise unknown_model(models, named)
    if not (path / CARD).exists() and versions_of(path):
        if not (versions := standing_versions(path)):
            raise WorkspaceError(
                f"Every version in {path} was rolled back.\nName one, as NAME/VERSION."
            )
        path /= str(versions[-1])
    return Model(path)


def _folders(parent: Path) -> list[Path]:
    return [path for path in parent.iterdir() if path.is_dir()] if parent.is_dir() else []
