"""Keeps a workspace to one writer, without file locks: Lustre and NFS may ignore those.

A lease is a numbered file, and the highest number holds. Exclusive creation is atomic on those
filesystems too, so of two runs that find lease 4 dead, just one creates lease 5.
"""

import contextlib
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from clickmill.errors import WorkspaceError
from clickmill.storage import documents

FORMAT = 1
HEARTBEAT_SECONDS = 5.0
EXPIRY_SECONDS = 45.0
UNSIGNED_EXPIRY_SECONDS = 2.0
"""For an empty lease, whose owner is about to write it or died first."""


@dataclass(frozen=True)
class Holder:
    format: int
    host: str
    boot: str
    pid_namespace: str
    pid: int
    started: str
    """Tells the process from a later one with its pid."""
    token: str


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._holder = _this_process()
        self._signature = documents.encode(self._holder)
        self._path = self._acquire()
        self._released = threading.Event()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def check(self) -> None:
        if not self._is_held():
            raise WorkspaceError(
                f"Another run took over {self._folder.parent} while this one was silent.\n"
                "Let it finish, then run the command again."
            )

    def release(self) -> None:
        self._released.set()
        if self._is_held():
            self._path.unlink()

    def _is_held(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (
                self._leases()[-1:] == [self._path] and self._path.read_bytes() == self._signature
            )
        return False

    def _leases(self) -> list[Path]:
        return sorted(self._folder.glob("lease-*[0-9]"), key=_number)

    def _acquire(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        while True:
            earlier = self._leases()
            path = self._folder / f"lease-{_number(earlier[-1]) + 1 if earlier else 0}"
            try:
                if earlier:
                    self._refuse_if_alive(earlier[-1])
                path.touch(exist_ok=False)
            except (FileExistsError, FileNotFoundError):  # Another run got there first.
                continue
            try:
                path.write_bytes(self._signature)
            except OSError:
                path.unlink()
                raise
            for dead in earlier:
                dead.unlink(missing_ok=True)
            return path

    def _refuse_if_alive(self, lease: Path) -> None:
        # Both times come from the filesystem's clock, so the nodes' clocks need not agree.
        with tempfile.TemporaryFile(dir=self._folder) as probe, lease.open("rb") as file:
            silence = os.fstat(probe.fileno()).st_mtime - os.fstat(file.fileno()).st_mtime
            content = file.read()
        try:
            holder = msgspec.json.decode(content, type=Holder)
        except msgspec.DecodeError:
            expiry = EXPIRY_SECONDS if content else UNSIGNED_EXPIRY_SECONDS
            alive, who = silence < expiry, "another run"
        else:
            alive, who = self._is_alive(holder, silence), f"process {holder.pid} on {holder.host}"
        if alive:
            raise WorkspaceError(
                f"{self._folder.parent} is in use by {who}.\nWait for it to finish, or use another "
                f"--base-dir. If it has died, its lease ends within {EXPIRY_SECONDS:.0f} s."
            )

    def _is_alive(self, holder: Holder, silence: float) -> bool:
        me = self._holder
        if holder.host == me.host and me.started:
            if holder.boot != me.boot:  # This node before a restart, or another of the same name.
                return silence < min(EXPIRY_SECONDS, _uptime())
            if holder.pid_namespace == me.pid_namespace:
                with contextlib.suppress(PermissionError):
                    return _start_time(holder.pid) == holder.started
        return silence < EXPIRY_SECONDS

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # `check` reports a lease that is gone.
                os.utime(self._path)


def _number(lease: Path) -> int:
    return int(lease.name.rpartition("-")[2])


def _this_process() -> Holder:
    boot = namespace = started = ""
    with contextlib.suppress(OSError):  # Without /proc, every lease has to expire.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
        started = _start_time(os.getpid())
    host, token = socket.gethostname(), uuid.uuid4().hex
    return Holder(FORMAT, host, boot, namespace, os.getpid(), started, token)


def _uptime() -> float:
    return float(Path("/proc/uptime").read_text().split()[0])


def _start_time(pid: int) -> str:
    """In clock ticks since boot, or "" for a process that has ended."""
    try:
        os.kill(pid, 0)  # Raises PermissionError for another user's process, which /proc may hide.
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (ProcessLookupError, FileNotFoundError):
        return ""
    return "" if state == "Z" else fields[18]


def await_dead_holder(folder: Path, say: Callable[[str], None]) -> None:
    """Return once the lease is free, or has outlasted that of any run that was killed."""
    for second in range(int(EXPIRY_SECONDS + HEARTBEAT_SECONDS)):
        with contextlib.suppress(WorkspaceError):
            Lease(folder).release()
            return
        if not second:
            say("The workspace is in use. Waiting to see whether its holder is still alive.")
        time.sleep(1)
