"""A job's unfinished work. Each job has its own, so finishing one never costs another's."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.workspace.journal import Journal
from clickmill.workspace.layout import PARQUET, Layout


class WorkDirectory:
    def __init__(self, job: str, layout: Layout, scratch_dir: str | None) -> None:
        self.scratch = layout.scratch(scratch_dir) / job
        self.drafts = layout.state / "drafts" / job
        """Finished files that wait for the rest of their result, on the result's filesystem."""
        linked = beside_linked_parquet(layout, "drafts") if job == "prepare" else None
        self.parquet_drafts = linked or self.drafts
        self.journal = Journal(self.drafts / "ledger.jsonl", layout)

    def draft_document(self, name: str, document: Any) -> dict[str, tuple[Path, FileFingerprint]]:
        path = self.drafts / name
        return {name: (path, write_file(path, [documents.encode_readably(document)]))}

    def clear(self) -> None:
        self.clear_scratch()
        self.clear_drafts()

    def clear_scratch(self) -> None:
        _remove(self.scratch)

    def clear_drafts(self) -> None:
        shutil.rmtree(self.parquet_drafts, ignore_errors=True)
        _remove(self.drafts)


def beside_linked_parquet(layout: Layout, purpose: str) -> Path | None:
    """Returns a hidden folder on the disk that the user has linked the Parquet to, if any."""
    folder = layout.root / PARQUET
    target = folder.resolve()
    if folder.is_symlink() and not target.is_mount() and os.access(target.parent, os.W_OK):
        return target.with_name(f".{target.name}.{purpose}")
    return None


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # Another job's work is still in it.
        folder.parent.rmdir()
