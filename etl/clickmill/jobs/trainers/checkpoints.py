"""Locates and verifies the folder in which a training run keeps its plan and checkpoints.

The folder's name includes the run's key, so the same command finds it again and resumes.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from clickmill.runtime.progress import Progress
from clickmill.storage.documents import DIGEST_LENGTH
from clickmill.training.plan import STATE_FILE, damaged_files, read_state
from clickmill.workspace.layout import Layout


def run_folder(layout: Layout, model_name: str, key: str) -> Path:
    """Returns the folder of the run with this key. It may not exist yet."""
    return _runs_folder(layout) / f"{model_name}-{key}"


def has_finished(folder: Path, progress: Progress) -> bool:
    """Returns whether the run has finished training, so that only publishing is left.

    If any of its checkpoints is damaged, this warns and deletes the run, which then starts over.
    """
    if damaged := damaged_files(folder):
        progress.warn(f"{damaged[0]} is missing or damaged, so training starts over.")
        shutil.rmtree(folder)
        return False
    return bool(read_state(folder).metrics)


def delete_run(folder: Path) -> None:
    """Deletes a run's folder, and also the folder of all runs if that is now empty."""
    shutil.rmtree(folder)
    with suppress(OSError):
        folder.parent.rmdir()


def list_runs(layout: Layout, model_name: str) -> dict[str, Path]:
    """Returns the folders of the model's runs that have saved a state, by their keys."""
    state_files = _runs_folder(layout).glob(f"{model_name}-{'?' * DIGEST_LENGTH}/{STATE_FILE}")
    return {path.parent.name[-DIGEST_LENGTH:]: path.parent for path in state_files}


def _runs_folder(layout: Layout) -> Path:
    return layout.state / "training"
