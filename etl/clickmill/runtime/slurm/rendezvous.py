"""This module manages the directory in which the ranks of one launch find each other.

A launch is one start of a Slurm job. Its directory holds the ranks' messages, the TLS key and the
logs. It is inside the workspace, so a rank that reports here has shown that it sees the workspace.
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

Message = TypeVar("Message")

PREFIX = "slurm-"
"""The start of every rendezvous directory's name. The launch's id follows."""
SCHEDULER = "scheduler"
"""The name of the scheduler's log, and of the message that holds its address."""
ENDED_FILE = "ended"
HEARTBEAT_SECONDS = 5
DEAD_SECONDS = 30
"""A launch without a heartbeat for this long is taken to have been killed."""
RELISTED_PARENTS = 3
"""How many of a missing folder's parents are listed. They include the workspace."""


@dataclass(frozen=True)
class SchedulerAddress:
    """The message in which the scheduler tells the ranks where it listens."""

    address: str


@dataclass(frozen=True)
class NodeReport:
    """The message in which a rank tells the client how many workers to expect from it."""

    node: str
    worker_count: int = 0
    summary: str = ""
    """A description of the workers, for the user."""
    problem: str | None = None
    """The error that keeps the rank from starting workers. The client raises it."""
    is_warning: bool = False
    """Whether to show the summary as a warning."""


def report_name(rank: int) -> str:
    """Returns the name under which a rank posts its `NodeReport`."""
    return f"rank-{rank}"


@dataclass(frozen=True)
class Rendezvous:
    """The rendezvous directory of one launch."""

    folder: Path

    @property
    def workspace(self) -> Path:
        """Returns the root of the workspace that the directory is in."""
        return self.folder.parent.parent

    @property
    def private(self) -> Path:
        """Returns the subfolder that only the job's owner may enter. `end` removes it."""
        return self.folder / "private"

    @property
    def certificate(self) -> Path:
        """Returns the path of the TLS certificate, whose modification time is the heartbeat."""
        return self.private / "certificate.pem"

    @property
    def key(self) -> Path:
        """Returns the path of the certificate's private key."""
        return self.private / "key.pem"

    @property
    def has_ended(self) -> bool:
        """Returns whether any process has ended the launch."""
        return ENDED_FILE in _list_names(self.folder)

    def log(self, name: str) -> Path:
        """Returns the path of the named log, which remains after the launch."""
        return self.folder / f"{name}.log"

    def create(self) -> None:
        """Creates the directory and new TLS credentials. Only rank 0 calls this."""
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.private, ignore_errors=True)
        self.private.mkdir(mode=0o700)
        self._check_private()
        credentials = Credentials.generate()
        self.certificate.write_text(credentials.certificate)
        self.key.touch(0o600)
        self.key.write_text(credentials.key)

    def end(self) -> None:
        """Tells all ranks to stop, and removes the key. Any process may call this, repeatedly."""
        with contextlib.suppress(OSError):
            (self.folder / ENDED_FILE).touch()
        shutil.rmtree(self.private, ignore_errors=True)

    def heartbeat(self) -> None:
        """Records a heartbeat, which shows other launches that this one is alive."""
        with contextlib.suppress(OSError):
            os.utime(self.certificate)

    def end_dead_launches(self) -> None:
        """Ends the workspace's launches that were killed outright, which removes their keys."""
        self.heartbeat()  # This reads the filesystem's clock, which the other heartbeats also used.
        with contextlib.suppress(OSError):
            now = self.certificate.stat().st_mtime
            pattern = f"{PREFIX}*/{self.certificate.relative_to(self.folder)}"
            for certificate in self.folder.parent.glob(pattern):
                if now - certificate.stat().st_mtime > DEAD_SECONDS:
                    Rendezvous(certificate.parent.parent).end()

    def post(self, name: str, message: object) -> None:
        """Writes a message atomically as JSON. After the launch has ended, this does nothing."""
        # The private folder must not be created here, or it would outlive an ended launch.
        with _ignoring_removal():
            temporary = self.private / f".{name}"
            temporary.write_bytes(msgspec.json.encode(message))
            temporary.replace(self.private / f"{name}.json")

    def read(self, names: Iterable[str], message_type: type[Message]) -> dict[str, Message]:
        """Returns the named messages by name, leaving out those that have not been posted."""
        file_names = set(_list_names(self.private))
        messages = {}
        with _ignoring_removal():
            for name in names:
                if f"{name}.json" in file_names:
                    # A scheduler address planted by another user would make workers run their code.
                    self._check_private()
                    content = (self.private / f"{name}.json").read_bytes()
                    messages[name] = msgspec.json.decode(content, type=message_type)
        return messages

    def _check_private(self) -> None:
        status = self.private.lstat()
        is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if status.st_uid != os.geteuid() or is_open_to_others:
            raise WorkspaceError(
                f"{self.private} is open to other users, so it cannot hold the job's key.\n"
                "Put the workspace on a filesystem that keeps owners and permissions."
            )


@contextlib.contextmanager
def _ignoring_removal() -> Iterator[None]:
    """Suppresses the errors that arise when another process removes the private folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


def _list_names(folder: Path) -> list[str]:
    """Returns the names in a folder, or none if the folder is not visible yet.

    Polling must list folders rather than look names up, because NFS remembers for a minute that a
    name was missing. Listing the parents clears that memory for the folder itself.
    """
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    for parent in reversed(folder.parents[:RELISTED_PARENTS]):
        with contextlib.suppress(OSError):
            os.listdir(parent)
    return []
