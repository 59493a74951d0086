"""This module keeps the server's own verified copies of the versions that it has loaded.

A memory-mapped file shows whatever is written to it, and kills its reader with SIGBUS when it is
truncated. Workers therefore never map the files in models/. The first worker to load a version
copies it to a temporary folder, and all workers map that copy, so they share its memory.

A shared `flock` on a folder marks it as in use. The kernel drops the locks of a process that dies,
so any folder that can be locked exclusively can be deleted.
"""

import errno
import fcntl
import os
import shutil
import socket
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clickmill.errors import ResourceError
from clickmill.models.stored import Model
from clickmill.storage.documents import digest
from clickmill.units import format_bytes

DEFAULT_SCRATCH_DIR = "/var/tmp"
"""Unlike /tmp, this folder is seldom held in memory."""
INCOMPLETE = "incomplete"
"""A copy has this folder name while it is being written or deleted."""
MIN_RECOPY_SECONDS = 3
"""A version that fails to load is retried several times a second, but copied only this often."""

_EXCLUSIVE_WITHOUT_WAITING = fcntl.LOCK_EX | fcntl.LOCK_NB
_REMEDY = "Set --scratch-dir to a writable folder with room for the models."


@contextmanager
def folder_for_copies(scratch_dir: str | None) -> Iterator[Path]:
    """Yields an empty folder for one server's copies, and deletes what killed servers left behind.

    The folder's parent is the server's own temporary folder, which is deleted on exit.
    """
    # Other machines that share the filesystem cannot see a lock on a folder, so the name tells
    # which machine a folder belongs to.
    prefix = f"clickmill-serve-{digest(socket.gethostname())}-"
    try:
        parent = Path(scratch_dir or _default_scratch_dir())
        parent.mkdir(parents=True, exist_ok=True)
        server_folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        raise ResourceError(
            f"The server cannot create a folder for its copies of the models ({error}).\n{_REMEDY}"
        ) from None
    try:
        with _locked(server_folder, fcntl.LOCK_SH):
            copies_folder = server_folder / "models"
            copies_folder.mkdir()
            # The pattern skips empty folders: their servers are starting, and about to lock them.
            for other_copies in parent.glob(f"{prefix}*/{copies_folder.name}"):
                _delete_if_abandoned(other_copies.parent)
            yield copies_folder
    finally:
        shutil.rmtree(server_folder, ignore_errors=True)


def restore_folder(folder: Path) -> None:
    """Creates `folder` and its parent, the server's private folder, if a cleaner deleted them."""
    server_folder = folder.parent
    server_folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _belongs_to_this_user(server_folder):
        raise ResourceError(
            f"{server_folder} now belongs to another user.\nStart the server again."
        )
    folder.mkdir(exist_ok=True)


class VersionCopies:
    """One worker's access to the copies in the folder that `folder_for_copies` made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._retry_times: dict[Path, float] = {}
        """For each copy that filled the disk, this is when it may be tried again."""

    def open(self, model: Model, *, with_embeddings: bool) -> Model:
        """Returns the model as read from its copy, which is made if it does not exist yet.

        The copy is kept at least until the returned model is garbage-collected.
        """
        copy = self._folder / digest(model.folder, model.identity, with_embeddings)
        restore_folder(self._folder)
        with _locked(self._folder, fcntl.LOCK_EX):
            if not copy.exists():
                self._create_copy(model, copy, with_embeddings)
            copied_model = model.read_from(copy)
            descriptor = os.open(copy, os.O_RDONLY)
            weakref.finalize(copied_model, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(copy)  # `delete_unused` spares a copy that was opened recently.
        return copied_model

    def delete_unused(self) -> None:
        """Deletes the copies that no worker uses. It does nothing while a worker is copying."""
        incomplete = self._folder / INCOMPLETE
        with suppress(OSError), _locked(self._folder, _EXCLUSIVE_WITHOUT_WAITING):
            shutil.rmtree(incomplete, ignore_errors=True)
            for copy in list(self._folder.iterdir()):
                if abs(time.time() - copy.stat().st_mtime) < MIN_RECOPY_SECONDS:
                    continue
                with suppress(BlockingIOError), _locked(copy, _EXCLUSIVE_WITHOUT_WAITING):
                    # It is renamed first, so that a kill cannot leave half a copy under its name.
                    copy.rename(incomplete)
                    shutil.rmtree(incomplete)

    def _create_copy(self, model: Model, copy: Path, with_embeddings: bool) -> None:
        incomplete = self._folder / INCOMPLETE
        shutil.rmtree(incomplete, ignore_errors=True)
        names = model.scoring_files(with_embeddings=with_embeddings)
        needed_bytes = sum(model.metadata.files[name].size for name in names)
        no_room_error = ResourceError(
            f"Copying it needs {format_bytes(needed_bytes)} in {self._folder.parents[1]}, which "
            f"has less free space.\n{_REMEDY}"
        )
        was_full_recently = time.monotonic() < self._retry_times.get(copy, 0)
        if was_full_recently or needed_bytes > shutil.disk_usage(self._folder).free:
            raise no_room_error
        try:
            for name in names:
                model.copy_file(name, incomplete / name)
            incomplete.rename(copy)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._retry_times[copy] = time.monotonic() + MIN_RECOPY_SECONDS
            raise no_room_error from None
        finally:
            shutil.rmtree(incomplete, ignore_errors=True)


def _default_scratch_dir() -> str:
    if not os.environ.get("TMPDIR") and os.access(DEFAULT_SCRATCH_DIR, os.W_OK | os.X_OK):
        return DEFAULT_SCRATCH_DIR
    return tempfile.gettempdir()


def _delete_if_abandoned(server_folder: Path) -> None:
    with suppress(OSError), _locked(server_folder, _EXCLUSIVE_WITHOUT_WAITING):
        if _belongs_to_this_user(server_folder):
            shutil.rmtree(server_folder)


def _belongs_to_this_user(path: Path) -> bool:
    return path.lstat().st_uid == os.geteuid()


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
