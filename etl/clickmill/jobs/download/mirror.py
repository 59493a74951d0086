"""Locates and verifies the files of a mirror, which has one day_N.gz file for each day."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clickmill.criteo import CRITEO
from clickmill.errors import DataError, ResourceError, UsageError
from clickmill.jobs.download.published import GZIP_BYTES_PER_ROW
from clickmill.jobs.download.transfer import CheckResult, SourceFile
from clickmill.sources import compression
from clickmill.sources.file_format import RawFile, detect_text_format
from clickmill.storage.files import READ_BYTES, ProgressCallback
from clickmill.storage.remote.base import without_secrets
from clickmill.storage.remote.urls import Location, parse_location

MAX_CHECKSUM_FILE_BYTES = 1 << 16
_HEX_DIGITS_BY_ALGORITHM = {"sha256": 64, "md5": 32}
"""The checksums to look for, in order of preference."""


@dataclass(frozen=True)
class MirrorFile(SourceFile):
    """One day's gzip file on a mirror."""

    def check(self, path: Path, report: ProgressCallback) -> CheckResult:
        """Verifies the gzip CRC, and also the mirror's checksum if it publishes one."""
        line_count = _count_gzip_lines(path, report)
        warning = ""
        try:
            if published := _published_checksum(self.url):
                algorithm, expected = published
                self.verify_checksum(path, algorithm, expected)
        except ResourceError as error:  # The checksum file could not be fetched.
            warning = f"{self.name} passed its CRC, but {str(error).splitlines()[0]}"
        dialect = detect_text_format(RawFile(path), CRITEO).dialect
        if dialect is None:
            raise DataError(f"{path} contains no rows.\nName another mirror with --source.")
        return CheckResult(line_count - dialect.head_lines, warning)

    def expected_rows(self) -> int:
        return max(0, self.size) // GZIP_BYTES_PER_ROW


def find_mirror_file(source: str, day: int, *, is_only_day: bool) -> MirrorFile:
    """Returns the mirror's file for a day, after asking the mirror for its size and version.

    `source` is a template that contains {day}, or a folder of day_N.gz files. If only one day is
    being downloaded, it may also be that day's .gz file.
    """
    url = parse_location(source.replace("{day}", str(day)))
    if "{day}" not in source:
        if not url.name.endswith(".gz"):
            url /= f"day_{day}.gz"
        elif not is_only_day:
            raise UsageError(
                f"--source {without_secrets(source)} is one file, but --days names several days.\n"
                "Write {day} where the day's number goes."
            )
    if isinstance(url, Path) and not url.is_file():
        raise DataError(f"{url} does not exist.\nCheck --source and --days.")
    status = url.stat()
    return MirrorFile(url, f"day_{day}.gz", status.st_size, version=(str(url), status.st_mtime_ns))


def _count_gzip_lines(path: Path, report: ProgressCallback) -> int:
    """Decompresses the whole file, which verifies its CRC, and returns its number of lines."""
    with path.open("rb") as file:
        head = file.read(compression.SIGNATURE_BYTES)
        if compression.detect_format(head) != "gzip":
            hint = " It looks like a web page." if head.lstrip().startswith(b"<") else ""
            raise DataError(
                f"{path} is not a gzip file.{hint}\n"
                "Check the address, or name another mirror with --source."
            )
        file.seek(0)
        line_count = 0
        ends_with_newline = True
        with compression.open_decompressed(file, ["gzip"], path) as stream:
            while chunk := stream.read(READ_BYTES):
                line_count += chunk.count(b"\n")
                ends_with_newline = chunk.endswith(b"\n")
                report(0, 0)  # Reporting is what lets the user interrupt a long check.
    return line_count if ends_with_newline else line_count + 1


def _published_checksum(url: Location) -> tuple[str, str] | None:
    """Returns the algorithm and the hex digest that the mirror publishes for the file, if any.

    It looks beside the file for the output of sha256sum or md5sum, under names such as
    day_0.gz.sha256 and SHA256SUMS.
    """
    for algorithm, digit_count in _HEX_DIGITS_BY_ALGORITHM.items():
        checksum = rf"^([0-9a-fA-F]{{{digit_count}}})"
        patterns_by_file = {
            f"{url.name}.{algorithm}": rf"{checksum}(?:\s|$)",
            f"{algorithm.upper()}SUMS": rf"{checksum} [ *](?:.*/)?{re.escape(url.name)}\r?$",
        }
        for name, pattern in patterns_by_file.items():
            if match := re.search(pattern, _read_checksum_file(url.with_name(name)), re.MULTILINE):
                return algorithm, match[1]
    return None


def _read_checksum_file(url: Location) -> str:
    """Returns the file's text, or "" if it is missing or too large to be a list of checksums."""
    with suppress(DataError, OSError):
        if url.stat().st_size <= MAX_CHECKSUM_FILE_BYTES:
            with url.open("rb") as file:
                return file.read(MAX_CHECKSUM_FILE_BYTES).decode(errors="replace")
    return ""
