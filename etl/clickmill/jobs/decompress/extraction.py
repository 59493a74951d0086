"""Writes the decompressed content of one raw file, or of one archive member, to disk."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from isal.isal_zlib import crc32

from clickmill.errors import DataError, WorkspaceError
from clickmill.sources import compression
from clickmill.sources.discovery.names import without_extensions
from clickmill.sources.discovery.partitions import assign_day
from clickmill.sources.file_format import RawFile, read_head
from clickmill.sources.text.read_ahead import prefetch_one
from clickmill.storage.files import (
    FileFingerprint,
    ProgressCallback,
    atomic_write_path,
    fingerprint_file,
    flush_to_disk,
    stat_times,
)

CHUNK_BYTES = 1 << 21
WRITE_BACK_BYTES = 1 << 25
"""The kernel is asked to start writing to disk each time the file has grown by this much."""


@dataclass(frozen=True)
class Extraction:
    """A plan to decompress one file or archive member to `target`."""

    file: RawFile
    codecs: tuple[str, ...]
    """The file's layers of compression, outermost first, apart from those of its archive."""
    expected_size: int
    """The decompressed size in bytes, which is an estimate if the file has any codecs."""
    target: Path


def plan_extraction(archive: Path, file: RawFile) -> Extraction:
    """Plans the extraction of `file`, which is `archive` itself or one of its members.

    The target is always under the archive's own folder. A member that points elsewhere is refused.
    """
    head = read_head(file)
    name = PurePosixPath(file.member.name if file.member else archive.name)
    if name.is_absolute() or ".." in name.parts:
        raise DataError(
            f"Will not extract {file}: it would be written outside {archive.parent}.\n"
            "Create the archive again with relative names, or give it to `prepare` as it is."
        )
    archive_stem = PurePosixPath(without_extensions(archive.name))
    if file.member and _is_day_named_after_archive(archive_stem, name):
        name = archive_stem / name  # A folder with the archive's name preserves the day's name.
    for _ in head.codecs:
        if name.suffix in compression.SUFFIXES:
            name = name.with_suffix("")
    return Extraction(file, head.codecs, head.size, archive.parent / name)


def extract_file(plan: Extraction, staging_dir: Path, report: ProgressCallback) -> FileFingerprint:
    """Writes the plan's target atomically, and returns its fingerprint.

    An existing target is compared with the content, and never overwritten. On return, the target
    has passed the stream's checksum and reached the disk, so the original can be deleted.
    """
    if plan.target.exists():
        fingerprint = _verify_existing_target(plan, report)
    else:
        fingerprint = _write_target(plan, staging_dir, report)
    flush_to_disk(plan.target.parent)
    return replace(fingerprint, times=stat_times(plan.target.stat()))


def _is_day_named_after_archive(archive_stem: PurePosixPath, member: PurePosixPath) -> bool:
    """Returns whether the member's day takes its name from the archive, as a part file's may."""
    day = assign_day(archive_stem / member, len(member.parts))
    return day.folder == archive_stem and day.name == archive_stem.name


def _verify_existing_target(plan: Extraction, report: ProgressCallback) -> FileFingerprint:
    fingerprint = _decompress_to(lambda _: None, plan, report)
    if not plan.target.is_file() or not fingerprint.same_content(fingerprint_file(plan.target)):
        raise WorkspaceError(
            f"Will not overwrite {plan.target}: it differs from the content of {plan.file}.\n"
            "Remove the one that is wrong."
        )
    flush_to_disk(plan.target)
    return fingerprint


def _write_target(plan: Extraction, staging_dir: Path, report: ProgressCallback) -> FileFingerprint:
    with atomic_write_path(plan.target, staging_dir) as temporary, temporary.open("wb") as file:

        def write(chunk: bytes) -> None:
            file.write(chunk)
            has_crossed_boundary = file.tell() % WRITE_BACK_BYTES < len(chunk)
            if has_crossed_boundary and hasattr(os, "posix_fadvise"):
                # This starts the write-back, so that the final fsync has little to wait for.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        fingerprint = _decompress_to(write, plan, report)
        file.flush()
        os.fsync(file.fileno())
    return fingerprint


def _decompress_to(
    write: Callable[[bytes], None], plan: Extraction, report: ProgressCallback
) -> FileFingerprint:
    size = checksum = 0
    for chunk in _decompressed_chunks(plan):
        write(chunk)
        size += len(chunk)
        checksum = crc32(chunk, checksum)
        report(size, size / max(size, plan.expected_size))
    return FileFingerprint(size, checksum)


def _decompressed_chunks(plan: Extraction) -> Iterator[bytes]:
    """Yields the content in chunks. Another thread decompresses the next chunk meanwhile."""
    with (
        plan.file.opened() as source,
        compression.open_decompressed(source, plan.codecs, plan.file) as stream,
    ):
        yield from prefetch_one(iter(lambda: stream.read(CHUNK_BYTES), b""))
