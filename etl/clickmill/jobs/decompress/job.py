"""`decompress` extracts the archives and compressed files in crit_orig/.

In this module, "archive" covers both: it is any file that something is extracted from.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.command import Invocation
from clickmill.jobs.decompress.extraction import Extraction, extract_file, plan_extraction
from clickmill.jobs.decompress.options import DecompressOptions
from clickmill.jobs.decompress.result import DecompressResult
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.requirements import check_disk
from clickmill.jobs.scan.inputs import make_day_finder
from clickmill.jobs.session import Session
from clickmill.runtime.allocation import allocated_cores
from clickmill.runtime.tasks import Task, report_progress
from clickmill.sources import compression
from clickmill.sources.file_format import RawFile
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.layout import RAW

STAGING_FOLDER = ".clickmill-unpacking"
"""The folder for unfinished files. It is inside crit_orig/, which may be on another filesystem."""


def execute(invocation: Invocation[DecompressOptions]) -> DecompressResult:
    """Extracts every archive in crit_orig/, and deletes the archives unless --keep is given."""
    with open_session(invocation) as session:
        raw_folder = session.layout.root / RAW
        staging_dir = raw_folder / STAGING_FOLDER
        shutil.rmtree(staging_dir, ignore_errors=True)
        extractions = _plan_extractions(session, raw_folder)
        _check_targets_differ(extractions)
        thread_count = allocated_cores()
        _check_disk_space(raw_folder, extractions, thread_count, keep=session.options.keep)
        try:
            with session.job("decompress"):
                extracted_bytes = _extract_all(session, extractions, staging_dir, thread_count)
        finally:
            shutil.rmtree(staging_dir, ignore_errors=True)
        return DecompressResult(
            files=tuple(extraction.target for extraction in extractions),
            folder=raw_folder,
            unpacked_bytes=extracted_bytes,
            reused=not extractions,
            seconds=session.seconds["decompress"],
        )


def _plan_extractions(session: Session, raw_folder: Path) -> list[Extraction]:
    """Returns one extraction for each compressed file and for each member of an archive."""
    day_finder = make_day_finder(session)
    extractions = []
    for path in day_finder.files_in(raw_folder):
        members = day_finder.list_members(path)
        if members is not None:
            extractions += [plan_extraction(path, RawFile(path, member)) for member in members]
        elif path.suffix in compression.SUFFIXES:
            extraction = plan_extraction(path, RawFile(path))
            if not extraction.codecs:
                raise DataError(
                    f"{path} is not compressed, although its name says so.\n"
                    "If it is a failed download, get it again. If it holds rows, rename it."
                )
            extractions.append(extraction)
    return extractions


def _check_targets_differ(extractions: Sequence[Extraction]) -> None:
    files_by_target: dict[Path, RawFile] = {}
    for extraction in extractions:
        if extraction.target in files_by_target:
            raise DataError(
                f"Both {files_by_target[extraction.target]} and {extraction.file} would be "
                f"unpacked to {extraction.target}.\nMove one of them away."
            )
        files_by_target[extraction.target] = extraction.file


def _check_disk_space(
    raw_folder: Path, extractions: Sequence[Extraction], thread_count: int, *, keep: bool
) -> None:
    needed = sum(
        extraction.expected_size for extraction in extractions if not extraction.target.exists()
    )
    if not keep:
        # Deleting archives frees space, but each thread may be reading one of the largest last.
        archives = {_archive_path(extraction) for extraction in extractions}
        archive_sizes = sorted(archive.stat().st_size for archive in archives)
        needed -= sum(archive_sizes[:-thread_count])
    remedy = "Make room, or leave the days compressed: `prepare` reads them as they are."
    check_disk("decompress", raw_folder, needed, remedy)


def _extract_all(
    session: Session[DecompressOptions],
    extractions: Sequence[Extraction],
    staging_dir: Path,
    thread_count: int,
) -> int:
    """Runs the extractions in parallel, and returns the total size of the extracted files.

    Unless --keep is given, each archive is deleted as soon as all of its files are extracted.
    """
    tasks = [
        Task(
            partial(extract_file, extraction, staging_dir, report_progress),
            weight=extraction.expected_size,
        )
        for extraction in extractions
    ]
    file_counts = Counter(_archive_path(extraction) for extraction in extractions)
    extracted: dict[Path, list[FileFingerprint]] = defaultdict(list)
    extracted_bytes = 0
    for index, fingerprint in session.runtime.transfer("decompress", tasks, thread_count):
        archive = _archive_path(extractions[index])
        extracted[archive].append(fingerprint)
        extracted_bytes += fingerprint.size
        if len(extracted[archive]) == file_counts[archive]:
            _record_file_times(session, extracted[archive])
            if not session.options.keep:
                archive.unlink()
    return extracted_bytes


def _record_file_times(session: Session, extracted: Sequence[FileFingerprint]) -> None:
    """Stores the new files' times with the counted days that have the same content.

    The next command then recognizes those days without reading the files for their checksums.
    """
    times_by_content = {(file.size, file.checksum): file.times for file in extracted}
    for day in session.workspace.manifest.counted:
        day.contents = [
            replace(file, times=times_by_content.get((file.size, file.checksum), file.times))
            for file in day.contents
        ]
    session.workspace.save()


def _archive_path(extraction: Extraction) -> Path:
    return Path(str(extraction.file.path))
