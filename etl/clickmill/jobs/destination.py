"""A folder that the user names for a result. It may lie anywhere."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError
from clickmill.storage.files import Stamp
from clickmill.workspace.layout import OUTPUTS, RAW, STATE
from clickmill.workspace.store import Draft, Workspace

DRAFTS = ".clickmill-drafts"


class Destination:
    def __init__(self, workspace: Workspace, named: str, kind: str) -> None:
        self._workspace, self.folder = workspace, Path(named)
        real, root = self.folder.resolve(), workspace.root.resolve()
        ours = [(root / name).resolve() for name in (RAW, STATE, *OUTPUTS)]
        if root.is_relative_to(real) or any(real.is_relative_to(path) for path in ours):
            raise UsageError(f"--out {named} is the workspace's own.\nName a folder of its own.")
        if real.exists() and not real.is_dir():
            raise UsageError(f"--out {named} is a file.\nName a folder.")
        self._real = real
        self._stored = str(real.relative_to(root) if real.is_relative_to(root) else real)
        self.result = f"{kind}:{self._stored}"
        is_fixed = real.is_mount() or not os.access(real.parent, os.W_OK)
        self._is_swapped = not (real.exists() and is_fixed)
        self._drafts = (
            real.with_name(f".{real.name}{DRAFTS}") if self._is_swapped else real / DRAFTS
        )

    def check_free(self) -> None:
        """A trainer would take a stray file for one of ours."""
        result = self._workspace.manifest.results.get(self.result)
        own = {(self._workspace.root / name).resolve() for name in (result.files if result else ())}
        for path in self._real.rglob("*"):
            is_hidden = any(part.startswith(".") for part in path.relative_to(self._real).parts)
            if path not in own and not is_hidden and not path.is_dir():
                raise WorkspaceError(
                    f"{self.folder} holds {path.relative_to(self._real)}, which this workspace "
                    "did not put there.\nName a new or empty folder with --out."
                )

    def drafts(self, key: str) -> Path:
        """Beside the folder, and so on its filesystem. What other requests left there goes."""
        for other in {*self._drafts.glob("*")} - {self._drafts / key}:
            shutil.rmtree(other, ignore_errors=True)
        (self._drafts / key).mkdir(parents=True, exist_ok=True)
        return self._drafts / key

    def publish(self, key: str, files: dict[str, tuple[Path, Stamp]]) -> None:
        before = self._workspace.manifest.results.get(self.result)
        new = {f"{self._stored}/{name}": file for name, file in files.items()}
        self._workspace.publish(
            {self.result: Draft(key, new=new)}, [self._stored] * self._is_swapped
        )
        for name in before.files if before else ():
            for folder in Path(name).relative_to(self._stored).parents[:-1]:
                with suppress(OSError):  # It is still in use.
                    (self._real / folder).rmdir()

    def clear(self) -> None:
        shutil.rmtree(self._drafts, ignore_errors=True)
