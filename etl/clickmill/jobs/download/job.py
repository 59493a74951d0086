"""`download`: days from the Hub or a mirror, into crit_orig/."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.errors import DataError, UsageError, WorkspaceError
from clickmill.jobs.command import Invocation
from clickmill.jobs.download.mirror import find_mirror_file
from clickmill.jobs.download.options import DownloadOptions
from clickmill.jobs.download.published import DAY_ROWS, LICENCE
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.download.transfer import FetchResult, SourceFile, fetch, move_into_place
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan, PlannedDay
from clickmill.jobs.planning import make_plan
from clickmill.jobs.requirements import Needs, check_disk
from clickmill.jobs.scan.inputs import finder, named_days
from clickmill.jobs.session import Session
from clickmill.runtime.tasks import Outcome, Task, report_progress
from clickmill.sources import download_records
from clickmill.sources.discovery.names import day_numbers, hub_folder
from clickmill.sources.download_records import DownloadRecord, read_record, write_record
from clickmill.sources.synthetic_marker import read_marker
from clickmill.storage.files import find_intact_files
from clickmill.units import format_bytes
from clickmill.workspace.layout import RAW

THREADS = 8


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
        return make_plan(session, {"prepare": Needs(days)}, rows, False, download.size)


@dataclass(frozen=True)
class _DueDay:
    number: int
    record: DownloadRecord
    files: Sequence[SourceFile]
    ours: Collection[str]
    """The files of earlier downloads."""
    unlisted: Collection[str] = ()
    """Those of them that another revision no longer has."""
    is_replacement: bool = False
    """Whether an earlier revision is there. It stays whole until all of the new one has arrived."""

    @property
    def name(self) -> str:
        return f"day_{self.number}"


class Download:
    """Creating this asks the source what is missing. With nothing missing, it asks nothing."""

    def __init__(self, session: Session[DownloadOptions], spared: Collection[str] = ()) -> None:
        """`spared` are days that need not be on disk."""
        self._session, options = session, session.options
        if options.days is None:
            raise UsageError("Name the days to download, such as --days 0-3.")
        self._numbers = day_numbers(options.days)
        if options.source is None and self._numbers[-1] >= len(DAY_ROWS):
            raise UsageError(f"The Hub has days 0-{len(DAY_ROWS) - 1}, not {self._numbers[-1]}.")
        self._folder = session.layout.root / RAW
        self._drafts = self._folder / ".clickmill-downloads"
        elsewhere = {name: day for name, day in named_days(session).items() if day.available}
        self._present = elsewhere | finder(session).days_in(self._folder)
        self._refuse_synthetic()
        numbers = [n for n in self._numbers if f"day_{n}" not in spared and self._is_missing(n)]
        if options.source is not None:
            self._due = [self._from_mirror(number) for number in numbers]
        else:
            self._due = self._from_hub(numbers) if numbers else []

    @property
    def size(self) -> int:
        """The bytes that are still to come."""
        files = [file for day in self._due for file in day.files]
        held = (
            path
            for file in files
            for path in (file.staged_path(self._drafts), self._folder / file.name)
        )
        return max(0, sum(file.size for file in files) - sum(map(_size_of, held)))

    @property
    def planned_days(self) -> tuple[PlannedDay, ...]:
        return tuple(
            PlannedDay(
                name=day.name,
                rows=sum(file.expected_rows() for file in day.files),
                parts=len(day.files),
                work="download",
            )
            for day in self._due
            if day.files
        )

    def announce(self) -> None:
        if files := sum(len(day.files) for day in self._due):
            self._session.progress.info(
                f"download: {format_bytes(self.size)} in {files:,} file{'s' * (files > 1)} from "
                f"{self._due[0].record.source}\n{LICENCE}"
            )
            remedy = "Make room, take fewer days, or take a taste of each with --max-parts."
            check_disk("download", self._folder, self.size, remedy)

    def run(self) -> DownloadResult:
        session, size = self._session, self.size
        work = [(day, file) for day in self._due for file in day.files]
        with session.job("download"):
            for day in self._due:
                if not day.is_replacement:
                    self._begin(day)
            tasks = [self._task(day, file) for day, file in work]
            waiting: dict[str, list[tuple[SourceFile, FetchResult]]] = defaultdict(list)
            for index, fetched in self._transfer(tasks):
                day, file = work[index]
                session.workspace.check_lease()
                if fetched.warning:
                    session.progress.warn(fetched.warning)
                if not day.is_replacement:
                    self._record(day, file, fetched)
                    continue
                waiting[day.name].append((file, fetched))
                if len(waiting[day.name]) == len(day.files):
                    self._begin(day)
                    for each in waiting[day.name]:
                        self._record(day, *each)
            for day in self._due:
                self._compare_rows(day)
            if self._drafts.is_dir() and not any(self._drafts.iterdir()):
                shutil.rmtree(self._drafts)
        return self._result(size, reused=not work)

    def _task(self, day: _DueDay, file: SourceFile) -> Task[FetchResult]:
        call = partial(fetch, file, self._folder, self._drafts, report_progress)
        call = partial(call, may_replace=file.name in day.ours, keep_staged=day.is_replacement)
        return Task(call, max(1, file.size))

    def _begin(self, day: _DueDay) -> None:
        for name in day.unlisted:
            (self._folder / name).unlink(missing_ok=True)
            del day.record.files[name]
        if day.record.revision:  # So that no part is ever found without the day's record.
            write_record(self._folder, day.name, day.record)

    def _record(self, day: _DueDay, file: SourceFile, fetched: FetchResult) -> None:
        landed = fetched.downloaded
        if fetched.is_staged:
            landed = move_into_place(file, landed, self._folder, self._drafts)
        day.record.files[file.name] = landed
        write_record(self._folder, day.name, day.record)

    def _transfer(self, tasks: Sequence[Task[Outcome]]) -> Iterator[tuple[int, Outcome]]:
        try:
            yield from self._session.runtime.transfer("download", tasks, THREADS)
        except DataError as error:
            if revision := self._due[0].record.revision:
                hint = f"This is revision {revision}, and --revision main takes the newest."
                raise DataError(f"{error} {hint}") from None
            raise

    def _is_missing(self, number: int) -> bool:
        day, options = self._present.get(f"day_{number}"), self._session.options
        if day is None:
            return True
        target = f"day_{number}.gz" if options.source is not None else hub_folder(number)
        if day.location != self._folder / target:
            if download_records.is_partial(day):
                raise WorkspaceError(
                    f"Some parts of {day.name} are in {day}.\nLeave out --source to complete "
                    "them, or delete them first."
                )
            self._session.progress.info(f"{day.name} is there already, as {day}")
            return False
        record = read_record(self._folder, day.name)
        if record is None:  # What another tool fetched is checked, and completed.
            return True
        enough = min(record.parts, options.max_parts or record.parts)
        moved_on = options.revision not in (None, record.revision)
        return moved_on or len(self._whole(record)) < max(enough, len(record.files))

    def _whole(self, record: DownloadRecord) -> set[str]:
        held = find_intact_files(
            {self._folder / name: file.fingerprint for name, file in record.files.items()}
        )
        return {name for name in record.files if self._folder / name in held}

    def _from_mirror(self, number: int) -> _DueDay:
        source, is_only_day = self._session.options.source, len(self._numbers) == 1
        assert source is not None
        file = find_mirror_file(source, number, is_only_day=is_only_day)
        earlier = read_record(self._folder, f"day_{number}")
        record = DownloadRecord(
            download_records.FORMAT, str(file.url), None, 1, earlier.files if earlier else {}
        )
        unlisted = record.files.keys() - {file.name}
        return _DueDay(number, record, [file], set(record.files), unlisted, bool(unlisted))

    def _from_hub(self, numbers: Sequence[int]) -> list[_DueDay]:
        from clickmill.jobs.download.hub import Hub

        options, due = self._session.options, []
        hub = Hub(options.revision or download_records.recorded_revision(self._folder))
        for number in numbers:
            parts, earlier = hub.list_day_files(number), read_record(self._folder, f"day_{number}")
            ours = earlier.files if earlier else {}
            record = DownloadRecord(
                download_records.FORMAT, str(hub.url), hub.revision, len(parts), dict(ours)
            )
            whole = self._whole(earlier) if earlier and earlier.revision == hub.revision else set()
            taste = parts[: options.max_parts]
            wanted = [
                part
                for place, part in enumerate(parts)
                if part.name not in whole
                and (place < len(taste) or (self._folder / part.name).exists())
            ]
            unlisted = ours.keys() - {part.name for part in parts}
            for name in ours.keys() - whole - unlisted:  # Ours still, but not to be trusted.
                record.files[name] = ours[name].as_unverified()
            is_replacement = bool(earlier and ours and earlier.revision != hub.revision)
            due.append(_DueDay(number, record, wanted, set(ours), unlisted, is_replacement))
        return due

    def _refuse_synthetic(self) -> None:
        counted = self._session.workspace.manifest.counted
        names = [day.name for day in counted if day.synthetic]
        names += [name for name, day in self._present.items() if day.available and read_marker(day)]
        if names:
            raise WorkspaceError(
                f"{self._session.layout.root} has the synthetic day {names[0]}, and real days are "
                "never mixed with synthetic ones.\nUse another --base-dir."
            )

    def _compare_rows(self, day: _DueDay) -> None:
        files = day.record.files.values()
        rows = sum(file.rows for file in files)
        if len(files) == day.record.parts and DAY_ROWS[day.number :][:1] not in ((), (rows,)):
            self._session.progress.warn(
                f"{day.name} has {rows:,} rows, where Criteo published {DAY_ROWS[day.number]:,}. "
                f"The copy at {day.record.source} may be a sample, or cut short."
            )

    def _result(self, size: int, *, reused: bool) -> DownloadResult:
        names = [f"day_{number}" for number in self._numbers]
        found = {name: record for name in names if (record := read_record(self._folder, name))}
        files = [file for record in found.values() for file in record.files.values()]
        return DownloadResult(
            rows=sum(file.rows for file in files),
            days=tuple(names),
            partial_days=tuple(
                n for n, record in found.items() if len(record.files) < record.parts
            ),
            folder=self._folder,
            revision=next((record.revision for record in found.values()), None),
            downloaded_bytes=size,
            reused=reused,
            seconds=self._session.seconds["download"],
        )


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
