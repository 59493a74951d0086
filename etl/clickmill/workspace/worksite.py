"""A job's unfinished work. Each job has its own, so finishing one never costs another's."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from clickmill.storage import documents
from clickmill.storage.files import Stamp, write_file
from clickmill.workspace.layout import Layout
from clickmill.workspace.ledger import Ledger


class Worksite:
    def __init__(self, job: str, layout: Layout, scratch_dir: str | None) -> None:
        self.scratch = layout.scratch(scratch_dir) / job
        self.drafts = layout.state / "drafts" / job
        """Finished files that wait for the rest of their result, on the result's filesystem."""
        self.ledger = Ledger(self.drafts / "ledger.jsonl", layout)

    def draft_document(self, name: str, document: Any) -> dict[str, tuple[Path, Stamp]]:
        path = self.drafts / name
        return {name: (path, write_file(path, [documents.encode_readably(document)]))}

    def clear(self) -> None:
        for folder in self.scratch, self.drafts:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):  # Another job's work is still in it.
                folder.parent.rmdir()
