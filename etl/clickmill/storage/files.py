"""Writes files atomically, and fingerprints them to detect later changes."""

import io
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from isal.isal_zlib import crc32, crc32_combine

from clickmill.storage.cancellation import check_not_cancelled

READ_BYTES = 1 << 20
WRITE_BYTES = 1 << 20
"""Files are written and checksummed in pieces of this size, since small ones cost twice as much."""
MAX_CHECKSUM_THREADS = 8
NO_CHECKSUM = -1
"""Takes the place of the checksum for a file that is identified by its size and times alone."""


class Readable(Protocol):
    """A file that can be read, which is a local path or a URL."""

    def stat(self) -> Any:
        """Returns the file's size and times, under the names that `os.stat` uses."""

    def open(self, mode: Any, buffering: int) -> Any:
        """Opens the file, as `Path.open` does."""


File = TypeVar("File", bound=Readable)
ProgressCallback = Callable[[int, float], None]
"""A function that is called with the number of bytes done so far, and their fraction of all."""


@dataclass(frozen=True)
class FileFingerprint:
    """A record of a file's content, from which a later change can be detected.

    The field names are part of every stored format that holds a fingerprint.
    """

    size: int
    """The size in bytes."""
    checksum: int
    """The CRC-32 of the content, or NO_CHECKSUM."""
    times: tuple[int, int] | None = None
    """The mtime and ctime in nanoseconds. While they are unchanged, the file is not read again."""

    def same_content(self, other: "FileFingerprint") -> bool:
        """Returns whether the sizes and checksums are equal, whatever the times are."""
        return (self.size, self.checksum) == (other.size, other.checksum)


def concat_fingerprints(first: FileFingerprint, second: FileFingerprint) -> FileFingerprint:
    """Returns the fingerprint of the first content followed by the second."""
    if not second.size:
        return first
    checksum = crc32_combine(first.checksum, second.checksum, second.size)
    return FileFingerprint(first.size + second.size, checksum)


def stat_times(status: Any) -> tuple[int, int]:
    """Returns the mtime and ctime of a `stat` result, in nanoseconds."""
    return status.st_mtime_ns, status.st_ctime_ns


def fingerprint_file(path: Readable) -> FileFingerprint:
    """Reads the whole file, and returns its size and checksum without the times."""
    size = checksum = 0
    with path.open("rb", 0) as file:
        while chunk := file.read(READ_BYTES):
            size += len(chunk)
            checksum = crc32(chunk, checksum)
    return FileFingerprint(size, checksum)


def find_intact_files(fingerprints: Mapping[File, FileFingerprint]) -> dict[File, FileFingerprint]:
    """Returns the files that still match their fingerprints, each with its current times.

    A file is read only if it has the recorded size but not the recorded times.
    """
    unchanged = {}
    to_verify = {}
    for path, fingerprint in fingerprints.items():
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        if status.st_size != fingerprint.size:
            continue
        if fingerprint.times == stat_times(status):
            unchanged[path] = fingerprint
        elif fingerprint.checksum != NO_CHECKSUM:
            to_verify[path] = replace(fingerprint, times=stat_times(status))
    pool = ThreadPoolExecutor(min(MAX_CHECKSUM_THREADS, os.cpu_count() or 1))
    try:
        for path, actual in zip(to_verify, pool.map(fingerprint_file, to_verify), strict=True):
            if actual.same_content(to_verify[path]):
                unchanged[path] = to_verify[path]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return unchanged


def copy_file(source: Path, path: Path) -> FileFingerprint:
    """Copies `source` to `path` atomically, and returns the copy's fingerprint."""
    with source.open("rb", buffering=0) as file:
        return write_file(path, iter(lambda: file.read(READ_BYTES), b""))


def flush_to_disk(path: Path) -> None:
    """Calls fsync on a file, or on a folder to make the renames in it durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write_path(path: Path, staging_dir: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path to write to, and renames it to `path` if the block succeeds.

    The temporary file is in `staging_dir`, or else beside `path`. Missing folders are created.
    """
    check_not_cancelled()
    # The name is unique, because Dask may run a task twice at the same time.
    temporary = (staging_dir or path.parent) / f".{uuid.uuid4().hex}.tmp"
    for folder in {path.parent, temporary.parent}:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        check_not_cancelled()
        temporary.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, buffers: Iterable[Any], *, durable: bool = False) -> FileFingerprint:
    """Writes the buffers to `path` atomically, and returns the file's fingerprint.

    With `durable`, the file and its name have reached the disk when this returns.
    """
    with atomic_write_path(path) as temporary, temporary.open("wb", 0) as file:
        fingerprint = _write_buffers(file, buffers, durable=durable)
    if durable:
        flush_to_disk(path.parent)
    return fingerprint


def write_at(
    path: Path, offset: int, buffers: Iterable[Any], *, durable: bool = True
) -> FileFingerprint:
    """Writes the buffers at a byte offset of an existing file, and returns their fingerprint.

    Other processes may write other ranges of the file at the same time. `durable` is the default
    because a process on another node cannot flush what this node has written.
    """
    try:
        with path.open("r+b", 0) as file:
            file.seek(offset)
            return _write_buffers(file, buffers, durable=durable)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _write_buffers(file: io.FileIO, buffers: Iterable[Any], *, durable: bool) -> FileFingerprint:
    target = _ChecksumWriter(file)
    with io.BufferedWriter(target, WRITE_BYTES) as writer:
        writer.writelines(buffers)
    if durable:
        os.fsync(file.fileno())
    return FileFingerprint(target.size, target.checksum)


class _ChecksumWriter(io.RawIOBase):
    """A stream that passes bytes on to an unbuffered file, and keeps their size and CRC-32."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.size = 0
        self.checksum = 0

    def writable(self) -> bool:
        return True

    def write(self, buffer: Any) -> int:
        check_not_cancelled()
        count = self._file.write(buffer)
        self.size += count
        self.checksum = crc32(buffer[:count], self.checksum)
        return count
