"""`download` fetches raw days from the Hub or a mirror into crit_orig/."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from clickmill.errors import DataError, UsageError
from clickmill.jobs.command import Invocation
from clickmill.jobs.download.options import DownloadOptions
from clickmill.jobs.download.pending import PendingDay, find_pending_days, numbered_day_name
from clickmill.jobs.download.published import DAY_ROWS, LICENCE
from clickmill.jobs.download.recording import DayRecorder
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.download.transfer import FetchResult, SourceFile, fetch
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan, PlannedDay
from clickmill.jobs.planning import make_plan
from clickmill.jobs.requirements import Needs, check_disk
from clickmill.jobs.session import Session
from clickmill.runtime.tasks import Task, report_progress
from clickmill.sources.discovery.names import day_numbers
from clickmill.sources.download_records import read_record
from clickmill.units import format_bytes, format_count
from clickmill.workspace.layout import RAW

THREADS = 8
"""The number of files that one machine downloads at a time, unless --workers is given."""
STAGING_FOLDER = ".clickmill-downloads"
"""The folder inside crit_orig/ that holds unfinished downloads."""


def execute(invocation: Invocation[DownloadOptions]) -> DownloadResult:
    """Downloads the files of the requested days that crit_orig/ lacks."""
    with open_session(invocation) as session:
        download = Download(session)
        download.announce()
        return download.run()


def plan(invocation: Invocation[DownloadOptions]) -> Plan:
    """Returns what `download` would need, and writes nothing."""
    with open_session(invocation, dry_run=True) as session:
        download = Download(session)
        download.announce()
        days = download.planned_days
        rows = sum(day.rows for day in days)
        return make_plan(session, {"prepare": Needs(days)}, rows, False, download.remaining_bytes)


class Download:
    """A download of the requested days, which can be inspected before it is run."""

    def __init__(
        self, session: Session[DownloadOptions], skipped_days: Collection[str] = ()
    ) -> None:
        """Finds the missing files. It contacts the source only if there are any.

        The days in `skipped_days` are not downloaded, even if they are not on disk.
        """
        self._session = session
        self._raw_folder = session.layout.root / RAW
        self._staging_dir = self._raw_folder / STAGING_FOLDER
        self._day_numbers = _requested_day_numbers(session.options)
        self._pending_days = find_pending_days(session, self._day_numbers, skipped_days)
        self._pending_files = [(day, file) for day in self._pending_days for file in day.files]

    @property
    def remaining_bytes(self) -> int:
        """Returns the number of bytes still to download, which excludes those already on disk."""
        remaining = 0
        for _, file in self._pending_files:
            remaining += file.size
            remaining -= _size_on_disk(file.staged_path(self._staging_dir))
            remaining -= _size_on_disk(self._raw_folder / file.name)
        return max(0, remaining)

    @property
    def planned_days(self) -> tuple[PlannedDay, ...]:
        """Returns the days that have files to download, with estimates of those files' rows."""
        return tuple(
            PlannedDay(
                name=day.name,
                rows=sum(file.expected_rows() for file in day.files),
                parts=len(day.files),
                work="download",
            )
            for day in self._pending_days
            if day.files
        )

    def announce(self) -> None:
        """Logs the download's size, source and licence, and raises if the disk is too small."""
        if not self._pending_files:
            return
        self._session.progress.info(
            f"download: {format_bytes(self.remaining_bytes)} in "
            f"{format_count(len(self._pending_files), 'file')} from "
            f"{self._pending_days[0].record.source}\n{LICENCE}"
        )
        remedy = "Make room, take fewer days, or take only some files of each with --max-parts."
        check_disk("download", self._raw_folder, self.remaining_bytes, remedy)

    def run(self) -> DownloadResult:
        """Downloads, verifies and records the missing files."""
        downloaded_bytes = self.remaining_bytes
        with self._session.job("download"):
            self._download_and_record()
            for day in self._pending_days:
                self._warn_of_unexpected_row_count(day)
            if self._staging_dir.is_dir() and not any(self._staging_dir.iterdir()):
                shutil.rmtree(self._staging_dir)
        return self._result(downloaded_bytes)

    def _download_and_record(self) -> None:
        recorders = {
            day.name: DayRecorder(day, self._raw_folder, self._staging_dir)
            for day in self._pending_days
        }
        for recorder in recorders.values():
            recorder.start()
        tasks = [self._fetch_task(day, file) for day, file in self._pending_files]
        for index, result in self._run_tasks(tasks):
            day, file = self._pending_files[index]
            self._session.workspace.check_lease()
            if result.warning:
                self._session.progress.warn(result.warning)
            recorders[day.name].add(file, result)

    def _fetch_task(self, day: PendingDay, file: SourceFile) -> Task[FetchResult]:
        call = partial(
            fetch,
            file,
            self._raw_folder,
            self._staging_dir,
            report_progress,
            may_replace=file.name in day.replaceable_names,
            keep_staged=day.is_replacement,
        )
        return Task(call, weight=max(1, file.size))

    def _run_tasks(self, tasks: Sequence[Task[FetchResult]]) -> Iterator[tuple[int, FetchResult]]:
        """Yields each task's index and result. An error from the Hub gets a hint on revisions."""
        try:
            yield from self._session.runtime.transfer("download", tasks, THREADS)
        except DataError as error:
            if revision := self._pending_days[0].record.revision:
                hint = f"This is revision {revision}, and --revision main takes the newest."
                raise DataError(f"{error} {hint}") from None
            raise

    def _warn_of_unexpected_row_count(self, day: PendingDay) -> None:
        """Warns if a complete day has another number of rows than Criteo published for it."""
        is_complete = len(day.record.files) == day.record.parts
        if not is_complete or day.number >= len(DAY_ROWS):
            return
        row_count = sum(file.rows for file in day.record.files.values())
        if row_count != DAY_ROWS[day.number]:
            self._session.progress.warn(
                f"{day.name} has {row_count:,} rows, where Criteo published "
                f"{DAY_ROWS[day.number]:,}. The copy at {day.record.source} may be a sample, or "
                "cut short."
            )

    def _result(self, downloaded_bytes: int) -> DownloadResult:
        names = [numbered_day_name(number) for number in self._day_numbers]
        records = {}
        for name in names:
            if record := read_record(self._raw_folder, name):
                records[name] = record
        return DownloadResult(
            rows=sum(file.rows for record in records.values() for file in record.files.values()),
            days=tuple(names),
            partial_days=tuple(
                name for name, record in records.items() if len(record.files) < record.parts
            ),
            folder=self._raw_folder,
            revision=next((record.revision for record in records.values()), None),
            downloaded_bytes=downloaded_bytes,
            reused=not self._pending_files,
            seconds=self._session.seconds["download"],
        )


def _requested_day_numbers(options: DownloadOptions) -> Sequence[int]:
    if options.days is None:
        raise UsageError("Name the days to download, such as --days 0-3.")
    numbers = day_numbers(options.days)
    if options.source is None and numbers[-1] >= len(DAY_ROWS):
        raise UsageError(f"The Hub has days 0-{len(DAY_ROWS) - 1}, not {numbers[-1]}.")
    return numbers


def _size_on_disk(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
