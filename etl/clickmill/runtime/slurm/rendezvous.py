"""The folder in which the ranks of one launch find each other, and leave their logs.

It is in the workspace, so a rank that reports here has shown that it sees the workspace.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from clickmill.errors import WorkspaceError
from clickmill.runtime.tls import Credentials

Note = TypeVar("Note")

PREFIX = "slurm-"
BEAT_SECONDS, DEAD_SECONDS = 5, 30


@dataclass(frozen=True)
class Invitation:
    address: str


@dataclass(frozen=True)
class Arrival:
    node: str
    workers: int = 0
    summary: str = ""
    problem: str | None = None
    is_warning: bool = False


@dataclass(frozen=True)
class Meeting:
    folder: Path

    @property
    def private(self) -> Path:
        """Only the job's owner may enter it, and it goes when the job ends."""
        return self.folder / "private"

    @property
    def certificate(self) -> Path:
        return self.private / "certificate.pem"

    @property
    def key(self) -> Path:
        return self.private / "key.pem"

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.private, ignore_errors=True)
        self.private.mkdir(mode=0o700)
        self._check_private()
        self._write_certificate()

    def end(self) -> None:
        """Whoever first learns that the job is over does this."""
        with contextlib.suppress(OSError):
            (self.folder / "ended").touch()
        shutil.rmtree(self.private, ignore_errors=True)

    @property
    def has_ended(self) -> bool:
        return "ended" in _names_in(self.folder)

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.certificate)

    def end_dead_ones(self) -> None:
        """Launches that were killed outright. Both times are by the filesystem's clock."""
        self.beat()
        with contextlib.suppress(OSError):
            now = self.certificate.stat().st_mtime
            for certificate in self.folder.parent.glob(
                f"{PREFIX}*/private/{self.certificate.name}"
            ):
                if now - certificate.stat().st_mtime > DEAD_SECONDS:
                    Meeting(certificate.parent.parent).end()

    def post(self, name: str, note: object) -> None:
        # Never through mkdir: the folder may just have been removed for good.
        with _unless_removed():
            draft = self.private / f".{name}"
            draft.write_bytes(msgspec.json.encode(note))
            draft.replace(self.private / f"{name}.json")

    def read(self, names: Iterable[str], kind: type[Note]) -> dict[str, Note]:
        """Those of the notes that have been posted."""
        posted, notes = set(_names_in(self.private)), {}
        with _unless_removed():
            for name in names:
                if f"{name}.json" in posted:
                    self._check_private()  # A stranger's address would have us run their code.
                    content = (self.private / f"{name}.json").read_bytes()
                    notes[name] = msgspec.json.decode(content, type=kind)
        return notes

    def _check_private(self) -> None:
        status = self.private.lstat()
        if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise WorkspaceError(
                f"{self.private} is open to other users, so it cannot hold the job's key.\n"
                "Put the workspace on a filesystem that keeps owners and permissions."
            )

    def _write_certificate(self) -> None:
        credentials = Credentials.generate()
        self.certificate.write_text(credentials.certificate)
        self.key.touch(0o600)
        self.key.write_text(credentials.key)


@contextlib.contextmanager
def _unless_removed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


def _names_in(folder: Path) -> list[str]:
    """By listing: NFS remembers for a minute that a name which was looked up is missing."""
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    for each in reversed(folder.parents[:3]):
        with contextlib.suppress(OSError):
            os.listdir(each)
    return []
