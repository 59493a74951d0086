"""A mirror of day_N.gz files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from clickmill.criteo import CRITEO
from clickmill.errors import DataError, ResourceError, UsageError
from clickmill.jobs.download.published import GZIP_BYTES_PER_ROW
from clickmill.jobs.download.transfer import Checked, Wanted
from clickmill.sources import compression
from clickmill.sources.file_format import RawFile, text_form
from clickmill.storage.files import READ_BYTES, Report, times_of
from clickmill.storage.remote.urls import Location, place_at, without_secrets

MAX_CHECKSUM_FILE_BYTES = 1 << 16
_DIGITS = {"sha256": 64, "md5": 32}


@dataclass(frozen=True)
class MirrorDay(Wanted):
    def check(self, path: Path, report: Report) -> Checked:
        with path.open("rb") as file:
            if compression.kind_of(head := file.read(compression.SIGNATURE_BYTES)) != "gzip":
                found = "a web page" if head.lstrip().startswith(b"<") else "something else"
                raise DataError(
                    f"{path} is no gzip file, but {found}.\n"
                    "Check the address, or name another mirror with --source."
                )
            file.seek(0)
            lines, last = 0, b"\n"
            with compression.inflated(file, ["gzip"], path) as stream:
                while chunk := stream.read(READ_BYTES):
                    lines, last = lines + chunk.count(b"\n"), chunk[-1:]
                    report(0, 0)  # Lets a long check be stopped.
        warning = ""
        try:
            for algorithm, expected in islice(_given_checksums(self.url), 1):
                self.check_digest(path, algorithm, expected)
        except ResourceError as error:
            warning = f"{self.name} passed its CRC, but {str(error).splitlines()[0]}"
        dialect = text_form(RawFile(path), CRITEO).dialect
        if dialect is None:
            raise DataError(f"{path} holds no rows.\nName another mirror with --source.")
        return Checked(lines + (last != b"\n") - dialect.head_lines, warning)

    def expected_rows(self) -> int:
        return max(0, self.size) // GZIP_BYTES_PER_ROW


def mirror_day(source: str, day: int, *, is_only_day: bool) -> MirrorDay:
    """`source` has {day} in it, or is the folder of the files, or is the one file wanted."""
    url = place_at(source.replace("{day}", str(day)))
    if "{day}" not in source and not url.name.endswith(".gz"):
        url /= f"day_{day}.gz"
    elif "{day}" not in source and not is_only_day:
        raise UsageError(
            f"--source {without_secrets(source)} is one file, and several days are wanted.\n"
            "Write {day} where the day's number goes."
        )
    if isinstance(url, Path) and not url.is_file():
        raise DataError(f"{url} does not exist.\nCheck --source and --days.")
    status = url.stat()
    return MirrorDay(url, f"day_{day}.gz", status.st_size, (str(url), times_of(status)[0]))


def _given_checksums(url: Location) -> Iterator[tuple[str, str]]:
    """From the files that sha256sum and md5sum write, where the mirror has them."""
    for algorithm, digits in _DIGITS.items():
        checksum = rf"^([0-9a-fA-F]{{{digits}}})"
        lists = {
            f"{url.name}.{algorithm}": rf"{checksum}(?:\s|$)",
            f"{algorithm.upper()}SUMS": rf"{checksum} [ *](?:.*/)?{re.escape(url.name)}\r?$",
        }
        for name, pattern in lists.items():
            if match := re.search(pattern, _small_text(url.with_name(name)), re.MULTILINE):
                yield algorithm, match[1]


def _small_text(url: Location) -> str:
    with suppress(DataError, OSError):  # The mirror has none.
        if url.stat().st_size <= MAX_CHECKSUM_FILE_BYTES:
            with url.open("rb") as file:
                return file.read(MAX_CHECKSUM_FILE_BYTES).decode(errors="replace")
    return ""
