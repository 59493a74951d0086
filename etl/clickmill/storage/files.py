"""Atomic writes, and stamps that tell whether a file is still what it was."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from isal.isal_zlib import crc32, crc32_combine

READ_BYTES = 1 << 20
UNREAD = -1
"""The checksum of a file that is known by its size and times alone."""


class Readable(Protocol):
    """A path or a URL."""

    def stat(self) -> Any: ...

    def open(self, mode: Any, buffering: int) -> Any: ...


File = TypeVar("File", bound=Readable)
Report = Callable[[int, float], None]
"""Hears how many bytes are done, and what share of all that is."""


@dataclass(frozen=True)
class FileFingerprint:
    size: int
    checksum: int
    """CRC-32 of the content."""
    times: tuple[int, int] | None = None
    """Modification and change time, in ns. While they stand, the content need not be read."""

    def same_content(self, other: "FileFingerprint") -> bool:
        return (self.size, self.checksum) == (other.size, other.checksum)


def joined(first: FileFingerprint, second: FileFingerprint) -> FileFingerprint:
    """Of the one content followed by the other."""
    if not second.size:
        return first
    return FileFingerprint(
        first.size + second.size, crc32_combine(first.checksum, second.checksum, second.size)
    )


def times_of(status: Any) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


def fingerprint_file(path: Readable) -> FileFingerprint:
    size = checksum = 0
    with path.open("rb", 0) as file:
        while chunk := file.read(READ_BYTES):
            size, checksum = size + len(chunk), crc32(chunk, checksum)
    return FileFingerprint(size, checksum)


def intact(file_fingerprints: Mapping[File, FileFingerprint]) -> dict[File, FileFingerprint]:
    """The files that still have their stamped content, each with its present times."""
    held, doubtful = {}, {}
    for path, file_fingerprint in file_fingerprints.items():
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        if status.st_size != file_fingerprint.size:
            continue
        if file_fingerprint.times == times_of(status):
            held[path] = file_fingerprint
        elif file_fingerprint.checksum != UNREAD:
            doubtful[path] = replace(file_fingerprint, times=times_of(status))
    readers = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for path, found in zip(doubtful, readers.map(fingerprint_file, doubtful), strict=True):
            if found.same_content(doubtful[path]):
                held[path] = doubtful[path]
    finally:
        readers.shutdown(wait=False, cancel_futures=True)
    return held


def copy_file(source: Path, path: Path) -> FileFingerprint:
    with source.open("rb", buffering=0) as file:
        return write_file(path, iter(lambda: file.read(READ_BYTES), b""))


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """A temporary name, beside `path` or in `drafts`, that becomes `path` if the block succeeds."""
    # Unique, because Dask may run a task twice at once.
    temporary = (drafts or path.parent) / f".{uuid.uuid4().hex}.tmp"
    for folder in {path.parent, temporary.parent}:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, buffers: Iterable[Any], *, durable: bool = False) -> FileFingerprint:
    """Write all of the buffers to `path`, or nothing."""
    size = checksum = 0
    with replacing(path) as temporary, temporary.open("wb") as file:
        for buffer in buffers:
            size, checksum = size + file.write(buffer), crc32(buffer, checksum)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    if durable:
        flush_to_disk(path.parent)
    return FileFingerprint(size, checksum)


def write_at(
    path: Path, offset: int, buffers: Iterable[Any], *, durable: bool = True
) -> FileFingerprint:
    """Into a file that other processes write other parts of."""
    size = checksum = 0
    try:
        with path.open("r+b") as file:
            file.seek(offset)
            for buffer in buffers:
                size, checksum = size + file.write(buffer), crc32(buffer, checksum)
            if durable:  # No other process can flush what this node has written.
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    return FileFingerprint(size, checksum)
