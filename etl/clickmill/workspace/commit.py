"""Moves staged outputs into place, so that readers see either all of a result or none of it."""

import errno
import shutil
from collections.abc import Mapping
from pathlib import Path

from clickmill.storage.files import flush_to_disk
from clickmill.workspace.manifest import Commit


def apply_commit(commit: Commit, root: Path, backups: Mapping[str, Path]) -> None:
    """Deletes and moves the commit's files. Calling it again after a crash finishes the job.

    Each of the commit's hidden folders is renamed, changed, and renamed back. The folder itself
    therefore survives, with its permissions, its Lustre striping and any files of the user's.

    A file that is named in `backups` is moved to the path given there, instead of being deleted or
    overwritten.
    """
    hidden_paths = {root / name: _hidden_path(root / name) for name in commit.hidden}

    def current_path(name: str) -> Path:
        """Returns where the file is while its folder is hidden."""
        path = root / name
        for folder, hidden in hidden_paths.items():
            if path.is_relative_to(folder):
                return hidden / path.relative_to(folder)
        return path

    for folder, hidden in hidden_paths.items():
        if folder.exists() and not hidden.exists():
            folder.rename(hidden)
    _flush_folders({folder.parent for folder in hidden_paths})

    for name, backup in backups.items():
        if current_path(name).exists():
            _move(current_path(name), backup)
    for name in commit.removals:
        current_path(name).unlink(missing_ok=True)
    for name, staged in commit.moves.items():
        if (root / staged).exists():  # Otherwise, it was moved before a crash.
            _move(root / staged, current_path(name))
    _flush_folders({current_path(name).parent for name in (*commit.moves, *commit.removals)})

    for folder, hidden in reversed(hidden_paths.items()):
        if hidden.is_symlink() or (hidden.exists() and any(hidden.iterdir())):
            hidden.rename(folder)
        elif hidden.exists():
            hidden.rmdir()


def _hidden_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.updating")


def _move(source: Path, target: Path) -> None:
    """Moves a file so that it appears atomically, even on another filesystem."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The user has linked the folder to another filesystem, so the file has to be copied.
        temporary = _hidden_path(target)
        shutil.copyfile(source, temporary)
        flush_to_disk(temporary)
        temporary.replace(target)
        source.unlink()


def _flush_folders(folders: set[Path]) -> None:
    for folder in folders:
        if folder.exists():
            flush_to_disk(folder)
