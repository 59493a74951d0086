"""Keeps backups of the files that a command replaces, so that a failed command can be undone."""

import shutil
from pathlib import Path

from clickmill.workspace.layout import PARQUET, Layout
from clickmill.workspace.manifest import Commit, Result
from clickmill.workspace.work_directory import beside_linked_parquet

BACKUP_FOLDER = "replaced"


class Rollback:
    """An undo log that can restore the results that existed when a command started.

    Backups are made by renaming, so they take disk space but no time.
    """

    def __init__(self, layout: Layout, results: dict[str, Result]) -> None:
        self._layout = layout
        self.results = dict(results)
        """The manifest's results from before the command."""
        self._hidden_folders: dict[str, None] = {}
        """The folders that any commit has hidden. The dict serves as an ordered set."""
        self._backups: dict[str, Path | None] = {}
        """Maps the name of each changed file to its backup, or to None if the file is new."""
        self.staged_paths: dict[str, Path] = {}
        """Where each new file was staged. A rollback puts it back for the next command to reuse."""

    @property
    def is_needed(self) -> bool:
        """Returns whether the command has changed files in a workspace that already had results.

        A workspace that had none has nothing to restore, and keeps the results that were finished.
        """
        return bool(self.results and self._backups)

    def record(self, commit: Commit) -> dict[str, Path]:
        """Records a commit before it is applied, and returns the backup path for each old file.

        A file that an earlier commit has already changed gets no second backup.
        """
        root = self._layout.root
        self._hidden_folders |= dict.fromkeys(commit.hidden)
        self.staged_paths |= {name: root / staged for name, staged in commit.moves.items()}
        parquet_folder, other_folder = _backup_folders(self._layout)
        new_backups = {}
        for name in [*commit.removals, *commit.moves]:
            if name in self._backups:
                continue
            if (root / name).exists():
                folder = parquet_folder if name.startswith(f"{PARQUET}/") else other_folder
                new_backups[name] = folder / name
            self._backups[name] = new_backups.get(name)
        return new_backups

    def undo_commit(self) -> Commit:
        """Returns a commit that undoes all the recorded commits."""
        removals = []
        moves = {}
        for name, backup in self._backups.items():
            if backup is None:
                removals.append(name)
            else:
                moves[name] = self._layout.stored_path(backup)
        return Commit(list(self._hidden_folders), removals, moves)


def delete_backups(layout: Layout) -> None:
    """Deletes all backups of replaced files, after which no rollback is possible."""
    for folder in _backup_folders(layout):
        shutil.rmtree(folder, ignore_errors=True)


def _backup_folders(layout: Layout) -> tuple[Path, Path]:
    """Returns the backup folders for Parquet and for all other files, each on its files' disk."""
    other_folder = layout.state / BACKUP_FOLDER
    parquet_folder = beside_linked_parquet(layout, BACKUP_FOLDER) or other_folder
    return parquet_folder, other_folder
