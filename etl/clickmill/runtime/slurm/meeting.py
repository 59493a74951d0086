"""The folder in which the ranks of one launch find each other, and leave their logs.

It is in the workspace, so a rank that reports here has shown that it sees the workspace.
"""

import contextlib
import datetime
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from clickmill.errors import WorkspaceError

Note = TypeVar("Note")

PREFIX = "slurm-"
VALID_DAYS = 366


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

    def post(self, name: str, note: Invitation | Arrival) -> None:
        # Never through mkdir: the folder may just have been removed for good.
        with contextlib.suppress(FileNotFoundError):
            draft = self.private / f".{name}"
            draft.write_bytes(msgspec.json.encode(note))
            draft.replace(self.private / f"{name}.json")

    def read(self, name: str, kind: type[Note]) -> Note | None:
        if f"{name}.json" not in _names_in(self.private):
            return None
        with contextlib.suppress(FileNotFoundError):
            self._check_private()  # An address from someone else would have us run their code.
            return msgspec.json.decode((self.private / f"{name}.json").read_bytes(), type=kind)
        return None

    def _check_private(self) -> None:
        status = self.private.lstat()
        if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise WorkspaceError(
                f"{self.private} is open to other users, so it cannot hold the job's key.\n"
                "Put the workspace on a filesystem that keeps owners and permissions."
            )

    def _write_certificate(self) -> None:
        """Not Dask's Security.temporary, which a node whose clock is a second slow would refuse."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "clickmill")])
        times = now - datetime.timedelta(days=1), now + datetime.timedelta(days=VALID_DAYS)
        builder = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), *times
        )
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        self.certificate.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
        self.key.touch(0o600)
        self.key.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))


def end_earlier(own: Meeting) -> None:
    """Launches that were killed outright. One that still ran would have held the workspace."""
    with contextlib.suppress(OSError):
        began = own.certificate.stat().st_mtime
        for certificate in own.folder.parent.glob(f"{PREFIX}*/private/{own.certificate.name}"):
            if certificate.stat().st_mtime < began:
                Meeting(certificate.parent.parent).end()


def _names_in(folder: Path) -> list[str]:
    """By listing: NFS remembers for a minute that a name which was looked up is missing."""
    for each in folder.parent.parent, folder.parent:
        with contextlib.suppress(OSError):
            os.listdir(each)
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []
