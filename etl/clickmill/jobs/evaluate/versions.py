"""Finds the versions that the arguments of `evaluate` name."""

import re
from collections.abc import Sequence
from pathlib import Path

from clickmill.errors import UsageError
from clickmill.models.states import RECORD_FILE, read_states
from clickmill.models.stored import Model
from clickmill.models.versions import find_model, list_models, version_name
from clickmill.runtime.progress import Progress

MAX_MODELS = 64
"""The memory for the covariances grows with the square of the number of versions."""
_RANGE = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


def open_versions(
    models_folder: Path, references: Sequence[str], progress: Progress
) -> dict[str, Model]:
    """Returns the verified versions by the names under which they are reported, in order."""
    by_folder: dict[Path, Model] = {}
    for reference in references:
        for single in _expand(models_folder, reference, progress):
            model = find_model(models_folder, single)
            by_folder.setdefault(model.folder.resolve(), model)
    if not by_folder:
        raise UsageError("Name at least one model, as NAME, NAME/VERSION or NAME/FIRST-LAST.")
    if len(by_folder) > MAX_MODELS:
        raise UsageError(
            f"These are {len(by_folder):,} versions, and the limit is {MAX_MODELS}.\n"
            "Evaluate fewer at a time."
        )
    models: dict[str, Model] = {}
    for model in by_folder.values():
        name = version_name(model)  # Another workspace may have a version of the same name.
        models[str(model.folder) if name in models else name] = model.check()
    return models


def _expand(models_folder: Path, reference: str, progress: Progress) -> list[str]:
    """Returns one reference for each version that NAME/*, NAME/FIRST-LAST or any other names."""
    if Path(reference).name == RECORD_FILE:
        return []  # A shell has expanded models/NAME/*.
    name, _, selection = reference.partition("/")
    if name not in list_models(models_folder):
        return [reference]
    states = read_states(models_folder / name)
    if selection == "*":
        numbers = states.existing
    elif match := _RANGE.fullmatch(selection):
        numbers = [each for each in states.existing if int(match[1]) <= each <= int(match[2])]
    elif not selection and states.live is None and states.candidates:
        progress.info(f"No version of {name} is live, so all of its candidates are evaluated.")
        numbers = [each for each in states.existing if each in states.candidates]
    else:
        return [reference]
    if not numbers:
        raise UsageError(f"{reference} names no version.\n`clickmill models` lists them.")
    return [f"{name}/{number}" for number in numbers]
