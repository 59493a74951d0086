"""`decompress`: unpacks the archives and compressed files in crit_orig/."""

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
from clickmill.jobs.scan.inputs import finder
from clickmill.jobs.session import Session
from clickmill.runtime.allocation import allocated_cores
from clickmill.runtime.tasks import Task, report_progress
from clickmill.sources import compression
from clickmill.sources.file_format import RawFile
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.layout import RAW


def execute(invocation: Invocation[DecompressOptions]) -> DecompressResult:
    """Unpacks the archives and compressed files in crit_orig/."""
    with open_session(invocation) as session:
        return run_decompress(session)


def run_decompress(session: Session[DecompressOptions]) -> DecompressResult:
    folder, keep = session.layout.root / RAW, session.options.keep
    # Beside the days, because crit_orig/ may be a link to another filesystem.
    drafts = folder / ".clickmill-unpacking"
    shutil.rmtree(drafts, ignore_errors=True)
    work, threads = _find_work(session, folder), allocated_cores()
    _check_room(folder, work, kept=len(work) if keep else threads)
    file_counts, size = Counter(map(_archive, work)), 0
    unpacked: dict[Path, list[FileFingerprint]] = defaultdict(list)
    tasks = [
        Task(partial(extract_file, each, drafts, report_progress), each.expected_size)
        for each in work
    ]
    try:
        with session.job("decompress"):
            for index, file_fingerprint in session.runtime.transfer("decompress", tasks, threads):
                archive, size = _archive(work[index]), size + file_fingerprint.size
                unpacked[archive].append(file_fingerprint)
                if len(unpacked[archive]) == file_counts[archive]:
                    _vouch_for_content(session, unpacked[archive])
                    if not keep:
                        archive.unlink()
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
    return DecompressResult(
        files=tuple(each.target for each in work),
        folder=folder,
        unpacked_bytes=size,
        reused=not work,
        seconds=session.seconds["decompress"],
    )


def _archive(work: Extraction) -> Path:
    return Path(str(work.file.path))


def _find_work(session: Session, folder: Path) -> list[Extraction]:
    found, work = finder(session), []
    for path in found.files_in(folder):
        members = found.list_members(path)
        if members is not None:
            work += [plan_extraction(path, RawFile(path, member)) for member in members]
        elif path.suffix in compression.SUFFIXES:
            plan = plan_extraction(path, RawFile(path))
            if not plan.codecs:
                raise DataError(
                    f"{path} is not compressed, whatever its name says.\n"
                    "If it is a failed download, get it again. If it holds rows, rename it."
                )
            work.append(plan)
    targets: dict[Path, Extraction] = {}
    for each in work:
        if (other := targets.setdefault(each.target, each)) is not each:
            raise DataError(
                f"Both {other.file} and {each.file} would be unpacked to {each.target}.\n"
                "Move one of them away."
            )
    return work


def _check_room(folder: Path, work: Sequence[Extraction], kept: int) -> None:
    """All but `kept` archives are gone by the time that the last one is unpacked."""
    sizes = sorted(archive.stat().st_size for archive in set(map(_archive, work)))
    needed = sum(each.expected_size for each in work if not each.target.exists())
    remedy = "Make room, or leave the days packed: `prepare` reads them as they are."
    check_disk("decompress", folder, needed - sum(sizes[:-kept]), remedy)


def _vouch_for_content(session: Session, file_fingerprints: Sequence[FileFingerprint]) -> None:
    """Spares the next command from reading the files to learn that their days are not new."""
    times = {
        (file_fingerprint.size, file_fingerprint.checksum): file_fingerprint.times
        for file_fingerprint in file_fingerprints
    }
    for day in session.workspace.manifest.counted:
        day.contents = [
            replace(each, times=times.get((each.size, each.checksum), each.times))
            for each in day.contents
        ]
    session.workspace.save()
