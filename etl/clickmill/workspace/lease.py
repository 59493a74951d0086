"""Limits a workspace to one writer. It does not use file locks, which Lustre and NFS may ignore.

A lease is a numbered file, and the one with the highest number is the current lease. Exclusive
creation is atomic on those filesystems too. If two runs both find that lease 4 has expired, only
one of them can create lease 5.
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
"""The holder touches its lease file this often."""
EXPIRY_SECONDS = 45.0
"""A lease expires this long after its last heartbeat, unless its process can be checked."""
EMPTY_LEASE_EXPIRY_SECONDS = 2.0
"""An empty lease file expires sooner. Its creator is about to write it, or died before it could."""

_START_TIME_FIELD = 18
"""The index of `starttime` among the fields of /proc/PID/stat that follow the process state."""


@dataclass(frozen=True)
class LeaseHolder:
    """The identity of the process that holds a lease, which is the content of the lease file."""

    format: int
    host: str
    boot: str
    """The kernel's boot id, which changes when the node restarts."""
    pid_namespace: str
    """The namespace in which `pid` is valid. A container may have its own."""
    pid: int
    started: str
    """The process's start time, which distinguishes it from a later process with the same pid."""
    token: str
    """A random value that distinguishes two leases of the same process."""


class Lease:
    """The exclusive right to write to a workspace, which a background thread keeps renewing.

    Creating it acquires the lease, or raises a WorkspaceError if a live process holds it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._holder = _this_process()
        self._content = documents.encode(self._holder)
        self._path = self._acquire()
        self._released = threading.Event()
        threading.Thread(target=self._send_heartbeats, name="lease", daemon=True).start()

    def check(self) -> None:
        """Raises a WorkspaceError if this process no longer holds the lease."""
        if not self._is_current():
            raise WorkspaceError(
                f"Another run took over {self._folder.parent} while this one was unresponsive.\n"
                "Let it finish, then run the command again."
            )

    def release(self) -> None:
        """Stops the heartbeat, and deletes the lease file unless another run has taken over."""
        self._released.set()
        if self._is_current():
            self._path.unlink()

    def _is_current(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            leases = self._lease_files()
            if leases and leases[-1] == self._path:
                return self._path.read_bytes() == self._content
        return False

    def _lease_files(self) -> list[Path]:
        return sorted(self._folder.glob("lease-*[0-9]"), key=_lease_number)

    def _acquire(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        while True:
            earlier_leases = self._lease_files()
            number = _lease_number(earlier_leases[-1]) + 1 if earlier_leases else 0
            path = self._folder / f"lease-{number}"
            try:
                if earlier_leases:
                    self._raise_if_alive(earlier_leases[-1])
                path.touch(exist_ok=False)
            except (FileExistsError, FileNotFoundError):  # Another run got there first.
                continue
            try:
                path.write_bytes(self._content)
            except OSError:
                path.unlink()
                raise
            for expired in earlier_leases:
                expired.unlink(missing_ok=True)
            return path

    def _raise_if_alive(self, lease: Path) -> None:
        # Both times come from the filesystem's clock, so the nodes' clocks need not agree.
        with tempfile.TemporaryFile(dir=self._folder) as probe, lease.open("rb") as file:
            age_seconds = os.fstat(probe.fileno()).st_mtime - os.fstat(file.fileno()).st_mtime
            content = file.read()
        try:
            holder = msgspec.json.decode(content, type=LeaseHolder)
        except msgspec.DecodeError:
            expiry_seconds = EXPIRY_SECONDS if content else EMPTY_LEASE_EXPIRY_SECONDS
            is_alive = age_seconds < expiry_seconds
            holder_name = "another run"
        else:
            is_alive = self._is_alive(holder, age_seconds)
            holder_name = f"process {holder.pid} on {holder.host}"
        if is_alive:
            raise WorkspaceError(
                f"{self._folder.parent} is in use by {holder_name}.\n"
                "Wait for it to finish, or use another --base-dir. If it has died, its lease "
                f"expires within {EXPIRY_SECONDS:.0f} s."
            )

    def _is_alive(self, holder: LeaseHolder, age_seconds: float) -> bool:
        """Looks for the holder's process if it is visible, and otherwise trusts its heartbeat."""
        this_process = self._holder
        if holder.host == this_process.host and this_process.started:
            if holder.boot != this_process.boot:
                # The holder ran on this node before a restart, or runs on another node with the
                # same name. Only the latter can have sent a heartbeat since this node booted.
                return age_seconds < min(EXPIRY_SECONDS, _uptime())
            if holder.pid_namespace == this_process.pid_namespace:
                with contextlib.suppress(PermissionError):
                    return _start_time(holder.pid) == holder.started
        return age_seconds < EXPIRY_SECONDS

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # If the lease is gone, `check` reports that.
                os.utime(self._path)


def wait_for_free_lease(folder: Path, log: Callable[[str], None]) -> None:
    """Waits until the lease is free, or for as long as that of a killed run could take to expire.

    It returns in both cases, and leaves the lease for the caller to acquire.
    """
    for seconds_waited in range(int(EXPIRY_SECONDS + HEARTBEAT_SECONDS)):
        with contextlib.suppress(WorkspaceError):
            Lease(folder).release()
            return
        if seconds_waited == 0:
            log("The workspace is in use. Waiting to see whether the other run is still alive.")
        time.sleep(1)


def _lease_number(lease: Path) -> int:
    return int(lease.name.rpartition("-")[2])


def _this_process() -> LeaseHolder:
    boot = namespace = started = ""
    # Without /proc, no process can be checked, and a dead run's lease has to expire.
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
        started = _start_time(os.getpid())
    return LeaseHolder(
        format=FORMAT,
        host=socket.gethostname(),
        boot=boot,
        pid_namespace=namespace,
        pid=os.getpid(),
        started=started,
        token=uuid.uuid4().hex,
    )


def _uptime() -> float:
    """Returns the number of seconds since this node booted."""
    return float(Path("/proc/uptime").read_text().split()[0])


def _start_time(pid: int) -> str:
    """Returns the process's start time in clock ticks since boot, or "" if it has ended."""
    try:
        os.kill(pid, 0)  # Raises PermissionError for another user's process, which /proc may hide.
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (ProcessLookupError, FileNotFoundError):
        return ""
    is_zombie = state == "Z"
    return "" if is_zombie else fields[_START_TIME_FIELD]
