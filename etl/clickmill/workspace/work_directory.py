"""Defines the work directory, where a job keeps its files until it commits its result."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.workspace.journal import Journal
from clickmill.workspace.layout import PARQUET, Layout

# An interrupted job of an earlier release is resumed from these names, so they must not change.
STAGING_FOLDER = "drafts"
JOURNAL_FILE = "ledger.jsonl"


class WorkDirectory:
    """The folders and the task journal that hold one job's unfinished work.

    Each job has its own, so a job that finishes never deletes the progress of another.
    """

    def __init__(self, job: str, layout: Layout, scratch_dir: str | None) -> None:
        self._layout = layout
        self.scratch = layout.scratch(scratch_dir) / job
        """The folder for intermediate files, which may be on another disk."""
        self.staging_dir = layout.state / STAGING_FOLDER / job
        """The folder for staged outputs. It is inside the workspace, so a commit is a rename."""
        self.parquet_staging_dir = self.staging_dir
        """The folder for staged files that will be committed to crit_parquet/."""
        self.journal = Journal(self.staging_dir / JOURNAL_FILE, layout)

    def follow_parquet_link(self) -> None:
        """Stages Parquet files on the disk that crit_parquet/ links to, if it is a symbolic link.

        Committing them is then a rename instead of a copy. There is only one such folder for each
        workspace, so only the job that writes crit_parquet/ may call this.
        """
        self.parquet_staging_dir = (
            beside_linked_parquet(self._layout, STAGING_FOLDER) or self.staging_dir
        )

    def stage_document(self, name: str, document: Any) -> dict[str, tuple[Path, FileFingerprint]]:
        """Stages a JSON document, and returns its entry for `StagedOutput.new_files`."""
        path = self.staging_dir / name
        fingerprint = write_file(path, [documents.encode_indented(document)])
        return {name: (path, fingerprint)}

    def clear(self) -> None:
        """Deletes all of the job's unfinished work."""
        self.clear_scratch()
        self.clear_staging_dir()

    def clear_scratch(self) -> None:
        """Deletes the intermediate files."""
        _remove_job_folder(self.scratch)

    def clear_staging_dir(self) -> None:
        """Deletes the staged outputs and the journal's file."""
        shutil.rmtree(self.parquet_staging_dir, ignore_errors=True)
        _remove_job_folder(self.staging_dir)


def beside_linked_parquet(layout: Layout, suffix: str) -> Path | None:
    """Returns the path of a hidden folder beside the folder that crit_parquet/ links to.

    It returns None if crit_parquet/ is not a link, or if nothing can be created beside its target
    on the same filesystem.
    """
    link = layout.root / PARQUET
    target = link.resolve()
    if link.is_symlink() and not target.is_mount() and os.access(target.parent, os.W_OK):
        return target.with_name(f".{target.name}.{suffix}")
    return None


def _remove_job_folder(folder: Path) -> None:
    """Deletes the folder, and also its parent unless another job's work is still there."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
