"""Unpacks a raw file to disk."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from isal.isal_zlib import crc32

from clickmill.errors import DataError, WorkspaceError
from clickmill.sources import compression
from clickmill.sources.discovery.names import without_extensions
from clickmill.sources.discovery.partitions import home_of
from clickmill.sources.file_format import RawFile, read_head
from clickmill.sources.text.read_ahead import one_ahead
from clickmill.storage.files import (
    FileFingerprint,
    Report,
    fingerprint_file,
    flush_to_disk,
    replacing,
    times_of,
)

CHUNK_BYTES = 1 << 21
WRITE_BACK_BYTES = 1 << 25


@dataclass(frozen=True)
class Unpacking:
    file: RawFile
    codecs: tuple[str, ...]
    expected_size: int
    target: Path


def plan_unpacking(archive: Path, file: RawFile) -> Unpacking:
    """Whatever an archive calls a member, it lands under the archive's own folder."""
    head = read_head(file)
    name = PurePosixPath(file.member.name if file.member else archive.name)
    if name.is_absolute() or ".." in name.parts:
        raise DataError(
            f"{file} would land outside {archive.parent}, so the archive stays packed.\n"
            "Pack it again with relative names, or give it to `prepare` as it is."
        )
    folder = PurePosixPath(without_extensions(archive.name))
    if file.member and _is_named_after(folder, name):
        name = folder / name  # These parts are named after the archive, and must keep that name.
    for _ in head.codecs:
        name = name.with_suffix("") if name.suffix in compression.SUFFIXES else name
    return Unpacking(file, head.codecs, head.size, archive.parent / name)


def _is_named_after(archive: PurePosixPath, member: PurePosixPath) -> bool:
    home = home_of(archive / member, len(member.parts))
    return home.folder == archive and home.name == archive.name


def unpack(work: Unpacking, drafts: Path, report: Report) -> FileFingerprint:
    """The target is on the disk, and has passed the stream's checksum, once this returns."""
    if work.target.exists():
        file_fingerprint = _copy(work, lambda _: None, report)
        if not work.target.is_file() or not file_fingerprint.same_content(
            fingerprint_file(work.target)
        ):
            raise WorkspaceError(
                f"{work.target} differs from what {work.file} holds, so both are left alone.\n"
                "Remove the one that is wrong."
            )
        flush_to_disk(work.target)
    else:
        with replacing(work.target, drafts) as temporary, temporary.open("wb") as file:

            def write(chunk: bytes) -> None:
                file.write(chunk)
                # This starts the writing to disk, so that little is left for fsync to wait for.
                if file.tell() % WRITE_BACK_BYTES < len(chunk) and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

            file_fingerprint = _copy(work, write, report)
            file.flush()
            os.fsync(file.fileno())
    flush_to_disk(work.target.parent)
    return replace(file_fingerprint, times=times_of(work.target.stat()))


def _copy(work: Unpacking, write: Callable[[bytes], None], report: Report) -> FileFingerprint:
    size = checksum = 0
    for chunk in _chunks(work):
        write(chunk)
        size, checksum = size + len(chunk), crc32(chunk, checksum)
        report(size, size / max(size, work.expected_size))
    return FileFingerprint(size, checksum)


def _chunks(work: Unpacking) -> Iterator[bytes]:
    """Another thread inflates the next chunk while this one is written."""
    with (
        work.file.opened() as source,
        compression.inflated(source, work.codecs, work.file) as stream,
    ):
        yield from one_ahead(iter(lambda: stream.read(CHUNK_BYTES), b""))
