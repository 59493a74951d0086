"""Writes a result to a folder that the user names, which may be outside the workspace."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.layout import OUTPUTS, RAW, STATE
from clickmill.workspace.store import StagedOutput, Workspace

STAGING_FOLDER = ".clickmill-drafts"


def check_outside_results(workspace: Workspace, out: Path) -> None:
    """Refuses an --out that contains the workspace, or lies in its raw days, state or results."""
    real_path = Path(os.path.realpath(out))
    root = workspace.root.resolve()
    reserved = [(root / name).resolve() for name in (RAW, STATE, *OUTPUTS)]
    if root.is_relative_to(real_path) or any(real_path.is_relative_to(path) for path in reserved):
        raise UsageError(f"--out {out} overlaps the workspace's own files.\nName another path.")


class Destination:
    """An output folder whose files the workspace's manifest tracks as one result.

    New files are staged beside the folder, and the commit then swaps the whole folder. If the
    folder cannot be renamed, they are staged inside it and moved one by one.
    """

    def __init__(self, workspace: Workspace, path: str, job: str) -> None:
        self._workspace = workspace
        self.folder = Path(path)
        """The folder as the user named it, with no links resolved."""
        check_outside_results(workspace, self.folder)
        real_path = Path(os.path.realpath(path))
        if os.path.lexists(real_path) and not real_path.is_dir():
            raise UsageError(f"--out {path} is not a folder.\nName a folder.")
        self._real_path = real_path

        root = workspace.root.resolve()
        is_inside = real_path.is_relative_to(root)
        self._stored_path = str(real_path.relative_to(root) if is_inside else real_path)
        self.result = f"{job}:{self._stored_path}"
        """The name of the result in the manifest."""

        cannot_be_renamed = real_path.is_mount() or not os.access(real_path.parent, os.W_OK)
        self._is_swapped = not (real_path.exists() and cannot_be_renamed)
        if self._is_swapped:
            self._staging = real_path.with_name(f".{real_path.name}{STAGING_FOLDER}")
        else:
            self._staging = real_path / STAGING_FOLDER

    def check_free(self, names: Iterable[str]) -> None:
        """Refuses to write these files if the folder holds anything but an unchanged export.

        A trainer would mistake a stray file for part of the export, and a changed file may hold
        someone's work. Hidden files may stay, unless they block a path that is needed.
        """
        workspace = self._workspace
        result = workspace.manifest.results.get(self.result)
        unchanged = workspace.intact_files(result.files if result else {})
        own_files = {(workspace.root / name).resolve() for name in unchanged}
        new_files = {self._real_path / name for name in names}
        new_folders = {
            folder
            for path in new_files
            for folder in path.parents
            if folder.is_relative_to(self._real_path)
        }
        for path in self._real_path, *self._real_path.rglob("*"):
            name = path.relative_to(self._real_path)
            if path.is_dir():
                is_read_only = path in new_folders and not os.access(path, os.W_OK)
                if path in new_files or is_read_only:
                    raise WorkspaceError(
                        f"Will not write the export: the folder {self.folder / name} is in the "
                        "way, or is read-only.\n"
                        "Delete it, or name a new or empty folder with --out."
                    )
            elif path not in own_files and os.path.lexists(path):
                is_hidden = any(part.startswith(".") for part in name.parts)
                if not is_hidden or path in new_files or path in new_folders:
                    raise WorkspaceError(
                        f"{self.folder / name} is in the way: clickmill did not write it, or it "
                        "has changed since the last export.\n"
                        "Delete it, or name a new or empty folder with --out."
                    )

    def staging_folder(self, key: str) -> Path:
        """Returns the folder in which to stage the result with this key.

        It is on the destination's filesystem. Whatever was staged for another key is deleted.
        """
        folder = self._staging / key
        for other in set(self._staging.glob("*")) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def commit(self, key: str, files: dict[str, tuple[Path, FileFingerprint]]) -> None:
        """Commits the staged files under these names, and removes folders that are left empty."""
        previous = self._workspace.manifest.results.get(self.result)
        new_files = {f"{self._stored_path}/{name}": file for name, file in files.items()}
        swapped_folders = [self._stored_path] if self._is_swapped else []
        self._workspace.commit(
            {self.result: StagedOutput(key, new_files=new_files)}, swapped_folders
        )
        if previous is None:
            return
        for name in previous.files:
            for folder in Path(name).relative_to(self._stored_path).parents[:-1]:
                with suppress(OSError):  # The folder is not empty.
                    (self._real_path / folder).rmdir()

    def clear(self) -> None:
        """Deletes everything that is staged."""
        shutil.rmtree(self._staging, ignore_errors=True)
