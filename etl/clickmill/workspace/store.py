"""Defines `Workspace`, through which jobs check, commit and clean up their results."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clickmill.errors import WorkspaceError
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files, flush_to_disk, stat_times
from clickmill.workspace.commit import apply_commit
from clickmill.workspace.layout import Layout
from clickmill.workspace.lease import Lease
from clickmill.workspace.manifest import Commit, Result, load_manifest, save_manifest
from clickmill.workspace.rollback import Rollback, delete_backups

FLUSH_THREADS = 4


@dataclass
class StagedOutput:
    """A result that has been written but not yet committed, so readers cannot see it.

    Its files are keyed by their final paths, relative to the workspace.
    """

    key: str
    """The cache key, which is a digest of everything that the result depends on."""
    details: dict[str, Any] = field(default_factory=dict)
    """Data about the result, which is stored with it in the manifest."""
    reused_files: dict[str, FileFingerprint] = field(default_factory=dict)
    """The files that are already at their final paths, and stay there."""
    new_files: dict[str, tuple[Path, FileFingerprint]] = field(default_factory=dict)
    """The files that the commit moves into place, each with its staged path and fingerprint."""


class Workspace:
    """An open workspace, whose manifest records every result and the files that it consists of.

    Opening it for writing acquires its lease, and finishes any commit that a crash interrupted.
    Files are named by their paths relative to `root`. Call `close` to release the lease.
    """

    def __init__(self, layout: Layout, *, read_only: bool) -> None:
        if layout.root.exists() and not layout.root.is_dir():
            raise WorkspaceError(f"{layout.root} is a file.\nGive a folder as --base-dir.")
        self.layout = layout
        self.root = layout.root
        self.is_read_only = read_only
        self._lease = None if read_only else Lease(layout.state)
        self._flush_pool = ThreadPoolExecutor(FLUSH_THREADS, "flush")
        self._pending_flushes: dict[Path, Future[None]] = {}
        self._rollback: Rollback | None = None
        try:
            self.manifest = load_manifest(self.layout.manifest)
            self._saved_manifest = documents.encode(self.manifest)
            if not read_only:
                self._apply_pending_commit(backups={})
                delete_backups(layout)  # A command that was killed may have left some.
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancels the background flushes and releases the lease. It does not save the manifest."""
        self._flush_pool.shutdown(wait=False, cancel_futures=True)
        if self._lease:
            self._lease.release()

    def check_lease(self) -> None:
        """Raises a WorkspaceError if another run has taken over the workspace."""
        if self._lease:
            self._lease.check()

    def save(self) -> None:
        """Writes the manifest if it has changed, unless the workspace is read-only."""
        encoded = documents.encode(self.manifest)
        if self._lease and encoded != self._saved_manifest:
            self.check_lease()
            save_manifest(self.manifest, self.layout.manifest)
            self._saved_manifest = encoded

    def intact_files(self, files: dict[str, FileFingerprint]) -> dict[str, FileFingerprint]:
        """Returns the files that still match their fingerprints.

        It also updates their times in `files`, so that the next check need not read them again.
        """
        by_path = find_intact_files(
            {self.root / name: fingerprint for name, fingerprint in files.items()}
        )
        by_name = {name: by_path[self.root / name] for name in files if self.root / name in by_path}
        files.update(by_name)
        return by_name

    def current_result(self, name: str, key: str) -> Result | None:
        """Returns the result if it has this cache key and all its files are intact, else None."""
        result = self.manifest.results.get(name)
        if result is None or result.key != key:
            return None
        if len(self.intact_files(result.files)) != len(result.files):
            return None
        return result

    def is_intact(self, name: str) -> bool:
        """Returns whether the result exists and all its files are intact, whatever its key."""
        result = self.manifest.results.get(name)
        return result is not None and self.current_result(name, result.key) is not None

    def owned_files(self) -> set[str]:
        """Returns the names of all files that belong to a committed result."""
        return {name for result in self.manifest.results.values() for name in result.files}

    def check_folders(self, names: Iterable[str]) -> None:
        """Raises a WorkspaceError if a commit to one of these folders would fail halfway.

        For a folder inside the workspace, its parents up to the workspace are checked too.
        """
        for name in names:
            folder = self.root / name
            parent_count = 0 if os.path.isabs(name) else name.count("/")
            for path in folder, *folder.parents[:parent_count]:
                if problem := _folder_problem(path, will_be_renamed=path == folder):
                    raise WorkspaceError(
                        f"Cannot write results to {path}, which {problem}.\n"
                        "Move it away, or use another --base-dir. To keep results on another "
                        "disk, make it a symbolic link to a folder there."
                    )

    def start_flushing(self, paths: Iterable[Path]) -> None:
        """Starts to fsync the files in the background, so that a later commit is quicker."""
        for path in paths:
            self._pending_flushes[path] = self._flush_pool.submit(flush_to_disk, path)

    def commit(
        self, outputs: Mapping[str, StagedOutput | None], hidden_folders: Sequence[str] = ()
    ) -> None:
        """Replaces the named results with the staged outputs, all together. None invalidates one.

        Those of the `hidden_folders` that change are hidden meanwhile, so that a reader never sees
        a mix of old and new files. The planned changes are saved in the manifest before the first
        file moves, so that the next run can finish them after a crash.
        """
        new_files: dict[str, tuple[Path, FileFingerprint]] = {}
        for output in outputs.values():
            if output is not None:
                new_files |= output.new_files
        self.check_folders(hidden_folders)
        self._refuse_to_overwrite(_fingerprints(new_files))
        self._finish_flushing(path for path, _ in new_files.values())

        files_before = self.owned_files()
        self._replace_results(outputs)
        removals = sorted(files_before - self.owned_files())
        moves = {name: self.layout.stored_path(path) for name, (path, _) in new_files.items()}
        changed_files = [*removals, *moves]
        changed_folders = [
            folder
            for folder in hidden_folders
            if any(name.startswith(f"{folder}/") for name in changed_files)
        ]
        commit = Commit(changed_folders, removals, moves)
        self.manifest.publication = commit
        self.save()

        backups = self._rollback.record(commit) if self._rollback else {}
        apply_commit(commit, self.root, backups)
        for result in self.manifest.results.values():
            self._record_times(result.files, result.files.keys() & new_files.keys())
        self.manifest.publication = None
        self.save()

    @contextmanager
    def transaction(self) -> Iterator[Rollback]:
        """Restores the results that the block has replaced or invalidated, if the block fails.

        A block that is stopped by a signal keeps its commits, because it is meant to be resumed.
        """
        rollback = Rollback(self.layout, self.manifest.results)
        self._rollback = rollback
        try:
            yield rollback
        except Exception:
            if rollback.is_needed:
                with suppress(OSError, WorkspaceError):  # The first error is the one to report.
                    self._roll_back(rollback)
            raise
        finally:
            self._rollback = None
            if not self.manifest.publication:  # An unfinished rollback still needs the backups.
                delete_backups(self.layout)
        self.remove_unused_counts()

    def flush_in_place(self, files: dict[str, FileFingerprint]) -> None:
        """Finishes flushing files that were written in place, and records their times in `files`.

        It affects only the files that were passed to `start_flushing`. With their times recorded,
        later checks trust them without reading them.
        """
        written = [name for name in files if self.root / name in self._pending_flushes]
        self._finish_flushing(self.root / name for name in written)
        self._record_times(files, written)

    def remove_unused_counts(self) -> None:
        """Deletes the counts files that no day refers to, and leftover temporary files."""
        if self._rollback:  # The earlier results may still be restored, and need their counts.
            return
        in_use = {self.root / name for day in self.manifest.counted for name in day.files}
        candidates = {*self.layout.counts.glob("*"), *self.layout.state.glob(".*.tmp")}
        for path in candidates - in_use:
            path.unlink(missing_ok=True)

    def _replace_results(self, outputs: Mapping[str, StagedOutput | None]) -> None:
        """Updates the results in the manifest, without touching any file."""
        results = self.manifest.results
        for name, output in outputs.items():
            results.pop(name, None)
            if output is not None:
                files = output.reused_files | _fingerprints(output.new_files)
                results[name] = Result(output.key, dict(sorted(files.items())), output.details)

    def _apply_pending_commit(self, backups: Mapping[str, Path]) -> None:
        if self.manifest.publication:
            apply_commit(self.manifest.publication, self.root, backups)
            self.manifest.publication = None
            self.save()

    def _roll_back(self, rollback: Rollback) -> None:
        self.check_lease()
        self.manifest.results = rollback.results
        self.manifest.publication = rollback.undo_commit()
        self.save()
        self._apply_pending_commit(backups=rollback.staged_paths)

    def _refuse_to_overwrite(self, new_files: dict[str, FileFingerprint]) -> None:
        """Raises if a new file would replace a user's file that has different content."""
        unowned = new_files.keys() - self.owned_files()
        existing = {name: new_files[name] for name in unowned if (self.root / name).exists()}
        if conflicts := existing.keys() - self.intact_files(existing).keys():
            raise WorkspaceError(
                f"Will not overwrite {self.root / min(conflicts)}: this workspace did not write "
                "it.\nMove it away and run the command again, or use another --base-dir."
            )

    def _finish_flushing(self, paths: Iterable[Path]) -> None:
        all_paths = list(paths)
        self.start_flushing(path for path in all_paths if path not in self._pending_flushes)
        for path in all_paths:
            self._pending_flushes.pop(path).result()

    def _record_times(self, files: dict[str, FileFingerprint], names: Iterable[str]) -> None:
        for name in names:
            files[name] = replace(files[name], times=stat_times((self.root / name).stat()))


def _fingerprints(staged: Mapping[str, tuple[Path, FileFingerprint]]) -> dict[str, FileFingerprint]:
    return {name: fingerprint for name, (_, fingerprint) in staged.items()}


def _folder_problem(path: Path, *, will_be_renamed: bool) -> str | None:
    """Returns why results cannot be committed to the folder, or None if they can."""
    if not os.path.lexists(path):
        return None
    if not path.is_dir():
        return "is not a folder"
    if not os.access(path, os.W_OK | os.X_OK):
        return "is read-only"
    if will_be_renamed and os.path.ismount(path):
        return "is a mount point"
    return None
