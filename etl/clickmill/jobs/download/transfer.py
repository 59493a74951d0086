"""Downloads one file. It resumes a partial download, verifies it, and then moves it into place."""

import hashlib
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from clickmill.errors import DataError, WorkspaceError
from clickmill.sources.download_records import DownloadedFile
from clickmill.storage.documents import digest
from clickmill.storage.files import (
    READ_BYTES,
    ProgressCallback,
    fingerprint_file,
    flush_to_disk,
    stat_times,
)
from clickmill.storage.remote.urls import Location

MAX_DOWNLOADS = 2
"""A file that fails verification after this many downloads is damaged at its source."""


class CheckResult(NamedTuple):
    """The outcome for a file that has passed verification."""

    rows: int
    warning: str = ""
    """A message for the user if part of the verification could not be done."""


@dataclass(frozen=True)
class SourceFile(ABC):
    """A file to download. Each source has a subclass that knows how to verify its files."""

    url: Location
    name: str
    """The destination, relative to the folder of raw days."""
    size: int
    """The size in bytes, which is negative if the source does not report it."""
    version: object
    """A value that changes when the file changes at its source, such as a checksum."""

    @abstractmethod
    def check(self, path: Path, report: ProgressCallback) -> CheckResult:
        """Verifies a local copy and counts its rows, or raises a DataError with what is wrong."""

    @abstractmethod
    def expected_rows(self) -> int:
        """Returns an estimate of the number of rows, from the size alone."""

    def staged_path(self, staging_dir: Path) -> Path:
        """Returns the path that the file is downloaded to before it is moved into place.

        Each version of the file has its own path, so a resumed download never mixes two versions.
        """
        return staging_dir / f"{digest(self.name, self.size, self.version)}.partial"

    def verify_checksum(self, path: Path, algorithm: str, expected: str) -> None:
        """Raises a DataError unless the local copy has this hex digest, by a hashlib algorithm."""
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, algorithm).hexdigest()
        if actual != expected.lower():
            algorithm_name = algorithm.upper().replace("SHA", "SHA-")
            raise DataError(
                f"{self.url} does not have the checksum that its source gives: its "
                f"{algorithm_name} is {actual}, not {expected}.\n"
                "Try again later, or use another source."
            )


class FetchResult(NamedTuple):
    """The outcome of `fetch`."""

    downloaded: DownloadedFile
    warning: str
    """A message for the user, which is usually empty."""
    is_staged: bool = False
    """Whether the file is still in the staging folder, waiting for `move_into_place`."""


def fetch(
    file: SourceFile,
    folder: Path,
    staging_dir: Path,
    report: ProgressCallback,
    *,
    may_replace: bool,
    keep_staged: bool,
) -> FetchResult:
    """Downloads a file into the folder of raw days, unless a valid copy is already there.

    An invalid copy is replaced only with `may_replace`, which says that clickmill downloaded it.
    With `keep_staged`, a new download stays in `staging_dir` for the caller to move into place.
    """
    target = folder / file.name
    if target.exists():
        try:
            return _fetch_result(target, file.check(target, report))
        except DataError as error:
            if not may_replace:
                problem = str(error).partition("\n")[0].replace(str(file.url), str(target))
                raise WorkspaceError(
                    f"{problem}\nWill not overwrite it, because clickmill did not write it. Move "
                    "it away, and run the command again."
                ) from None
    staged_path = file.staged_path(staging_dir)
    check_result = _download_and_verify(file, staged_path, report)
    flush_to_disk(staged_path)
    result = _fetch_result(staged_path, check_result)
    if keep_staged:
        return FetchResult(result.downloaded, result.warning, is_staged=True)
    return FetchResult(
        move_into_place(file, result.downloaded, folder, staging_dir), result.warning
    )


def move_into_place(
    file: SourceFile, downloaded: DownloadedFile, folder: Path, staging_dir: Path
) -> DownloadedFile:
    """Moves a staged download to its destination, and returns its record with the new times."""
    target = folder / file.name
    target.parent.mkdir(exist_ok=True)
    file.staged_path(staging_dir).replace(target)
    fingerprint = replace(downloaded.fingerprint, times=stat_times(target.stat()))
    return DownloadedFile(fingerprint, downloaded.rows)


def _download_and_verify(file: SourceFile, path: Path, report: ProgressCallback) -> CheckResult:
    """Downloads the file to `path`, and starts again from the beginning if it is invalid."""
    download_count = 0
    while True:
        _download(file, path, report)
        download_count += 1
        try:
            return file.check(path, report)
        except DataError as error:
            path.unlink()
            if download_count == MAX_DOWNLOADS:
                message = str(error).replace(str(path), str(file.url))
                raise DataError(f"{message} The download was discarded.") from None


def _download(file: SourceFile, path: Path, report: ProgressCallback) -> None:
    """Downloads the bytes that `path` does not have yet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # This avoids append mode. If Dask runs the task twice at once, both then write the same bytes
    # to the same offsets.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    with open(descriptor, "wb") as output, file.url.open("rb") as source:
        size = output.seek(0, os.SEEK_END)
        source.seek(size)
        while chunk := source.read1(READ_BYTES):
            size += output.write(chunk)
            report(size, size / max(size, file.size))


def _fetch_result(path: Path, check_result: CheckResult) -> FetchResult:
    fingerprint = replace(fingerprint_file(path), times=stat_times(path.stat()))
    return FetchResult(DownloadedFile(fingerprint, check_result.rows), check_result.warning)
