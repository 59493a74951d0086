"""A folder that the user names for a result. It may lie anywhere."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.layout import OUTPUTS, RAW, STATE
from clickmill.workspace.store import StagedOutput, Workspace

DRAFTS = ".clickmill-drafts"


def check_outside_results(workspace: Workspace, out: Path) -> None:
    real, root = Path(os.path.realpath(out)), workspace.root.resolve()
    ours = [(root / name).resolve() for name in (RAW, STATE, *OUTPUTS)]
    if root.is_relative_to(real) or any(real.is_relative_to(path) for path in ours):
        raise UsageError(f"--out {out} is the workspace's own.\nName another place.")


class Destination:
    def __init__(self, workspace: Workspace, named: str, kind: str) -> None:
        self._workspace, self.folder = workspace, Path(named)
        real, root = Path(os.path.realpath(named)), workspace.root.resolve()
        check_outside_results(workspace, self.folder)
        if os.path.lexists(real) and not real.is_dir():
            raise UsageError(f"--out {named} is no folder.\nName a folder.")
        self._real = real
        self._stored = str(real.relative_to(root) if real.is_relative_to(root) else real)
        self.result = f"{kind}:{self._stored}"
        is_fixed = real.is_mount() or not os.access(real.parent, os.W_OK)
        self._is_swapped = not (real.exists() and is_fixed)
        self._drafts = (
            real.with_name(f".{real.name}{DRAFTS}") if self._is_swapped else real / DRAFTS
        )

    def check_free(self, names: Iterable[str]) -> None:
        """A trainer would take a stray file for one of ours, and a changed one may be another's."""
        workspace, result = self._workspace, self._workspace.manifest.results.get(self.result)
        own = {workspace.root / name for name in workspace.intact(result.files if result else {})}
        wanted = {self._real / name for name in names}
        inside = {
            folder
            for path in wanted
            for folder in path.parents
            if folder.is_relative_to(self._real)
        }
        own = {path.resolve() for path in own}
        for path in self._real, *self._real.rglob("*"):
            name = path.relative_to(self._real)
            is_hidden = any(part.startswith(".") for part in name.parts)
            if path.is_dir():
                is_in_the_way = path in wanted or (path in inside and not os.access(path, os.W_OK))
            else:
                is_ours = path in own or not os.path.lexists(path)
                is_in_the_way = not is_ours and (not is_hidden or path in wanted or path in inside)
            if is_in_the_way:
                raise WorkspaceError(
                    f"{self.folder / name} is in the way: no export to this folder left it as it "
                    "is.\nDelete it, or name a new or empty folder with --out."
                )

    def drafts(self, key: str) -> Path:
        """Beside the folder, and so on its filesystem. What other requests left there goes."""
        for other in {*self._drafts.glob("*")} - {self._drafts / key}:
            shutil.rmtree(other, ignore_errors=True)
        (self._drafts / key).mkdir(parents=True, exist_ok=True)
        return self._drafts / key

    def publish(self, key: str, files: dict[str, tuple[Path, FileFingerprint]]) -> None:
        before = self._workspace.manifest.results.get(self.result)
        new = {f"{self._stored}/{name}": file for name, file in files.items()}
        self._workspace.publish(
            {self.result: StagedOutput(key, new=new)}, [self._stored] * self._is_swapped
        )
        for name in before.files if before else ():
            for folder in Path(name).relative_to(self._stored).parents[:-1]:
                with suppress(OSError):  # It is still in use.
                    (self._real / folder).rmdir()

    def clear(self) -> None:
        shutil.rmtree(self._drafts, ignore_errors=True)
