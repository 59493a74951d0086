"""The server's own checked copies of the versions that it has loaded.

A memory-mapped file shows whatever is written to it, and kills its reader with SIGBUS when it is
truncated. So workers never map the files in models/. The first to load a version copies it to a
temporary folder, and all of them map that copy, which keeps one copy in memory.

A shared `flock` on a folder says that it is in use. The kernel drops the locks of a process that
dies, so whatever can be locked exclusively can be deleted.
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

LARGE_TEMPORARY_FILES = "/var/tmp"
"""Unlike /tmp, this is seldom held in memory."""
DRAFT = "draft"
PAUSE_SECONDS = 3
"""A version that fails to load is tried several times a second, but not copied as often."""

_REMEDY = "Name a writable folder with room for the models as --scratch-dir."


@contextmanager
def folder_for_copies(scratch_dir: str | None) -> Iterator[Path]:
    """Yields a new folder for one server, and deletes those that killed servers left behind."""
    # A lock on a folder is not seen by other machines that share the filesystem.
    prefix = f"clickmill-serve-{digest(socket.gethostname())}-"
    try:
        parent = Path(scratch_dir or _default_parent())
        parent.mkdir(parents=True, exist_ok=True)
        server = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        raise ResourceError(
            f"The server has no folder for its copies of the models ({error}).\n{_REMEDY}"
        ) from None
    try:
        with _locked(server, fcntl.LOCK_SH):
            (copies := server / "models").mkdir()
            # A folder that is still empty belongs to a server that is about to lock it.
            for other in parent.glob(f"{prefix}*/{copies.name}"):
                with suppress(OSError), _locked(other.parent, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    if other.parent.lstat().st_uid == os.geteuid():
                        shutil.rmtree(other.parent)
            yield copies
    finally:
        shutil.rmtree(server, ignore_errors=True)


class Copies:
    """One worker's access to the folder that `folder_for_copies` made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._full_until: dict[Path, float] = {}

    def open(self, model: Model, *, with_embeddings: bool) -> Model:
        """Returns the model as read from its copy, which stays until no worker refers to it."""
        copy = self._folder / digest(model.folder, model.identity, with_embeddings)
        self._restore_folder()
        with _locked(self._folder, fcntl.LOCK_EX):
            if not copy.exists():
                self._make(model, copy, with_embeddings)
            copied, descriptor = model.read_from(copy), os.open(copy, os.O_RDONLY)
            weakref.finalize(copied, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(copy)
        return copied

    def delete_unused(self) -> None:
        at_once = fcntl.LOCK_EX | fcntl.LOCK_NB
        with suppress(OSError), _locked(self._folder, at_once):
            shutil.rmtree(self._folder / DRAFT, ignore_errors=True)
            for copy in list(self._folder.iterdir()):
                if abs(time.time() - copy.stat().st_mtime) < PAUSE_SECONDS:
                    continue
                with suppress(BlockingIOError), _locked(copy, at_once):
                    # Renamed first, so that a kill cannot leave half a copy under its name.
                    shutil.rmtree(copy.rename(self._folder / DRAFT))

    def _restore_folder(self) -> None:
        """Temporary files may be cleared while a server runs."""
        server = self._folder.parent
        server.mkdir(0o700, parents=True, exist_ok=True)
        if server.lstat().st_uid != os.geteuid():
            raise ResourceError(f"{server} now belongs to another user.\nStart the server again.")
        self._folder.mkdir(exist_ok=True)

    def _make(self, model: Model, copy: Path, with_embeddings: bool) -> None:
        draft = self._folder / DRAFT
        shutil.rmtree(draft, ignore_errors=True)
        names = model.scoring_files(with_embeddings=with_embeddings)
        needed = sum(model.card.files[name].size for name in names)
        no_room = ResourceError(
            f"Its copy needs {format_bytes(needed)} in {self._folder.parents[1]}, which has less "
            f"room.\n{_REMEDY}"
        )
        is_paused = time.monotonic() < self._full_until.get(copy, 0)
        if is_paused or needed > shutil.disk_usage(self._folder).free:
            raise no_room
        try:
            for name in names:
                model.copy_file(name, draft / name)
            draft.rename(copy)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._full_until[copy] = time.monotonic() + PAUSE_SECONDS
            raise no_room from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _default_parent() -> str:
    if not os.environ.get("TMPDIR") and os.access(LARGE_TEMPORARY_FILES, os.W_OK | os.X_OK):
        return LARGE_TEMPORARY_FILES
    return tempfile.gettempdir()


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
