"""This module finds the models in models/, and the versions that users refer to.

A version is the folder models/NAME/NUMBER. `states` says which one is live.
"""

from collections.abc import Iterator
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError
from clickmill.models.settings import MODEL_NAME
from clickmill.models.states import VERSION_NAME, VersionStates, list_versions, read_states
from clickmill.models.stored import METADATA_FILE, Model
from clickmill.units import format_names


def list_models(models_folder: Path) -> list[str]:
    """Returns the names of all models, in alphabetical order."""
    paths = models_folder.iterdir() if models_folder.is_dir() else ()
    return sorted(path.name for path in paths if MODEL_NAME.fullmatch(path.name) and path.is_dir())


def unknown_model_error(models_folder: Path, name: str) -> UsageError:
    """Returns the error for a model that does not exist, which lists those that do."""
    known = ", ".join(list_models(models_folder))
    remedy = f"Choose from: {known}." if known else "Run `clickmill train` first."
    return UsageError(f'There is no model "{name}" in {models_folder}.\n{remedy}')


def find_model(models_folder: Path, reference: str) -> Model:
    """Opens the version that a user refers to as NAME, as NAME/VERSION or by a folder's path.

    NAME, or the path of a model's folder, stands for the live version.
    """
    name, _, number = reference.partition("/")
    if name in list_models(models_folder) and (not number or VERSION_NAME.fullmatch(number)):
        path = models_folder / reference
        if not path.is_dir():
            known = format_names([str(each) for each in list_versions(path.parent)])
            raise UsageError(
                f'There is no model "{reference}" in {models_folder}.\n'
                f"The versions of {name} are: {known or 'none'}."
            )
    else:
        path = Path(reference).expanduser().absolute()
    if not path.is_dir():
        raise unknown_model_error(models_folder, reference)
    if (path / METADATA_FILE).exists() or not list_versions(path):
        return Model(path)
    states = read_states(path)
    if states.live is None:
        newest = f"{path.name}/{states.existing[-1]}"
        raise WorkspaceError(
            f"No version in {path} is live: each is a candidate, or was rolled back.\n"
            f"Name one, such as {newest}, or run `clickmill promote --model {newest}`."
        )
    return Model(path / str(states.live))


def version_name(model: Model) -> str:
    """Returns NAME/VERSION, or the whole path of a version that is in some other folder."""
    name, number = model.folder.parent.name, model.folder.name
    if MODEL_NAME.fullmatch(name) and VERSION_NAME.fullmatch(number):
        return f"{name}/{number}"
    return str(model.folder)


def intact_active_versions(model_folder: Path, states: VersionStates) -> Iterator[Model]:
    """Yields the version that servers use, and then those that a rollback would return to."""
    for number in reversed(states.active):
        try:
            model = Model(model_folder / str(number)).check()
        except WorkspaceError:
            continue  # Servers skip a damaged version too.
        yield model
