"""An open workspace: the one place where results are checked, published and cleaned up."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clickmill.errors import WorkspaceError
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, flush_to_disk, intact, times_of
from clickmill.workspace.commit import carry_out
from clickmill.workspace.layout import Layout
from clickmill.workspace.lease import Lease
from clickmill.workspace.manifest import Publication, Result, load_manifest, save_manifest
from clickmill.workspace.rollback import Rollback, discard_replaced_files

FLUSH_THREADS = 4


@dataclass
class StagedOutput:
    """A result that is not in view yet. Its files are named relative to the workspace."""

    key: str
    details: dict[str, Any] = field(default_factory=dict)
    kept: dict[str, FileFingerprint] = field(default_factory=dict)
    """Files that are already in place."""
    new: dict[str, tuple[Path, FileFingerprint]] = field(default_factory=dict)


class Workspace:
    def __init__(self, layout: Layout, *, read_only: bool) -> None:
        if layout.root.exists() and not layout.root.is_dir():
            raise WorkspaceError(f"{layout.root} is a file.\nGive a folder as --base-dir.")
        self.layout, self.root = layout, layout.root
        self._lease = None if read_only else Lease(layout.state)
        self._flusher = ThreadPoolExecutor(FLUSH_THREADS, "flush")
        self._flushes: dict[Path, Future[None]] = {}
        self._rollback: Rollback | None = None
        try:
            self.manifest = load_manifest(self.layout.manifest)
            self._saved = documents.encode(self.manifest)
            if not read_only:
                self._complete_publication(kept={})
                discard_replaced_files(layout)  # A command that was killed may have left some.
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._flusher.shutdown(wait=False, cancel_futures=True)
        if self._lease:
            self._lease.release()

    def check_lease(self) -> None:
        if self._lease:
            self._lease.check()

    def save(self) -> None:
        encoded = documents.encode(self.manifest)
        if self._lease and encoded != self._saved:
            self.check_lease()
            save_manifest(self.manifest, self.layout.manifest)
            self._saved = encoded

    def intact(self, files: dict[str, FileFingerprint]) -> dict[str, FileFingerprint]:
        """The files that are unchanged. Their stamps are renewed, to spare the next check."""
        held = intact(
            {self.root / name: file_fingerprint for name, file_fingerprint in files.items()}
        )
        renewed = {name: held[self.root / name] for name in files if self.root / name in held}
        files.update(renewed)
        return renewed

    def current(self, name: str, key: str) -> Result | None:
        """The result, if it is whole and was made from what `key` stands for."""
        result = self.manifest.results.get(name)
        if result and result.key == key and len(self.intact(result.files)) == len(result.files):
            return result
        return None

    def is_whole(self, name: str) -> bool:
        """Returns whether the result is there and unchanged, whatever it was made from."""
        result = self.manifest.results.get(name)
        return bool(result and self.current(name, result.key))

    def own_files(self) -> set[str]:
        return {name for result in self.manifest.results.values() for name in result.files}

    def check_folders(self, names: Iterable[str]) -> None:
        """Refuse now what would later stop a publication half way."""
        for name in names:
            inside = 0 if os.path.isabs(name) else name.count("/")
            for path in self.root / name, *(self.root / name).parents[:inside]:
                if problem := _folder_problem(path, is_swapped=path == self.root / name):
                    raise WorkspaceError(
                        f"Results go to {path}, which {problem}.\nMove it away, or use another "
                        "--base-dir. To keep results on another disk, make it a link to a folder."
                    )

    def start_flushing(self, paths: Iterable[Path]) -> None:
        """Send files to the disk while the work goes on."""
        for path in paths:
            self._flushes[path] = self._flusher.submit(flush_to_disk, path)

    def publish(
        self, drafts: Mapping[str, StagedOutput | None], hidden: Sequence[str] = ()
    ) -> None:
        """Replace these results together. None withdraws one."""
        results = self.manifest.results
        new = {name: file for d in drafts.values() if d for name, file in d.new.items()}
        self.check_folders(hidden)
        self._refuse_to_overwrite(
            {name: file_fingerprint for name, (_, file_fingerprint) in new.items()}
        )
        self._finish_flushing(path for path, _ in new.values())
        before = self.own_files()
        for name, draft in drafts.items():
            results.pop(name, None)
            if draft:
                files = draft.kept | {
                    file: file_fingerprint for file, (_, file_fingerprint) in draft.new.items()
                }
                results[name] = Result(draft.key, dict(sorted(files.items())), draft.details)
        removals = sorted(before - self.own_files())
        moves = {name: self.layout.stored(path) for name, (path, _) in new.items()}
        changes = (*removals, *moves)
        hidden = [folder for folder in hidden if any(n.startswith(f"{folder}/") for n in changes)]
        self.manifest.publication = Publication(hidden, removals, moves)
        self.save()
        kept = self._rollback.record(self.manifest.publication) if self._rollback else {}
        carry_out(self.manifest.publication, self.root, kept)
        for result in results.values():
            self._vouch_for(result.files, result.files.keys() & new.keys())
        self.manifest.publication = None
        self.save()

    @contextmanager
    def transaction(self) -> Iterator[Rollback]:
        """If the block fails, the results that it has replaced or withdrawn are put back.

        A block that is stopped by a signal keeps what it has published, as it is meant to go on.
        """
        self._rollback = rollback = Rollback(self.layout, self.manifest.results)
        try:
            yield rollback
        except Exception:
            if rollback.is_needed:
                with suppress(OSError, WorkspaceError):  # The first error is the one to report.
                    self._roll_back(rollback)
            raise
        finally:
            self._rollback = None
            if not self.manifest.publication:
                discard_replaced_files(self.layout)
        self.remove_unused_counts()

    def settle(self, files: dict[str, FileFingerprint]) -> None:
        """Bring files that this run wrote in place to the disk, and trust them from then on."""
        fresh = [name for name in files if self.root / name in self._flushes]
        self._finish_flushing(self.root / name for name in fresh)
        self._vouch_for(files, fresh)

    def remove_unused_counts(self) -> None:
        if self._rollback:  # The earlier results may yet come back, and need their counts.
            return
        in_use = {self.root / name for day in self.manifest.counted for name in day.files}
        for path in {*self.layout.counts.glob("*"), *self.layout.state.glob(".*.tmp")} - in_use:
            path.unlink(missing_ok=True)

    def _complete_publication(self, kept: Mapping[str, Path]) -> None:
        if self.manifest.publication:
            carry_out(self.manifest.publication, self.root, kept)
            self.manifest.publication = None
            self.save()

    def _roll_back(self, rollback: Rollback) -> None:
        self.check_lease()
        self.manifest.results, self.manifest.publication = rollback.results, rollback.publication()
        self.save()
        self._complete_publication(rollback.drafts)

    def _refuse_to_overwrite(self, new: dict[str, FileFingerprint]) -> None:
        own = self.own_files()
        taken = {n: new[n] for n in new.keys() - own if (self.root / n).exists()}
        if others := sorted(taken.keys() - self.intact(taken).keys()):
            raise WorkspaceError(
                f"{self.root / others[0]} is in the way, and this workspace did not write it.\n"
                "Move it away and run the command again, or use another --base-dir."
            )

    def _finish_flushing(self, paths: Iterable[Path]) -> None:
        wanted = list(paths)
        self.start_flushing(path for path in wanted if path not in self._flushes)
        for path in wanted:
            self._flushes.pop(path).result()

    def _vouch_for(self, files: dict[str, FileFingerprint], names: Iterable[str]) -> None:
        for name in names:
            files[name] = replace(files[name], times=times_of((self.root / name).stat()))


def _folder_problem(path: Path, *, is_swapped: bool) -> str | None:
    if not os.path.lexists(path):
        return None
    if not path.is_dir():
        return "is no folder"
    if not os.access(path, os.W_OK | os.X_OK):
        return "is read-only"
    return "is a mount point" if is_swapped and os.path.ismount(path) else None
