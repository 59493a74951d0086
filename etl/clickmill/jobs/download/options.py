"""The options of `download`."""

from collections.abc import Iterator
from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.validation import DAY_NUMBERS, LOCATION, TEXT, whole_number


@dataclass(frozen=True, kw_only=True)
class DownloadOptions(RuntimeOptions):
    """The options that say which days to download, and from where."""

    days: str | None = option(DAY_NUMBERS, "Download these days, such as 0-3.")
    source: str | None = option(
        LOCATION,
        "Download day_N.gz files from this mirror.",
        metavar="URL",
        shown_default="the Hugging Face Hub",
    )
    max_parts: int | None = option(
        whole_number(1), "Download at most this many of each day's files from the Hub."
    )
    revision: str | None = option(
        TEXT,
        "Download this commit or branch from the Hub.",
        metavar="NAME",
        shown_default="the one used before, or main",
    )

    def problems(self) -> Iterator[str]:
        if self.source:
            for flag in self.given_flags("max_parts", "revision"):
                yield f"{flag} is for the Hub, and --source names a mirror. Leave one of them out."
        flags = self.given_flags("max_parts", "revision", "source")
        if flags and self.days is None:
            yield f"{flags[0]} needs the days to download, such as --days 0-3."
        yield from super().problems()


COMMAND = Command("download", DownloadOptions, backend_use=BackendUse.CPU_ONLY)
