"""What is already known about each of a workspace's days."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from clickmill.errors import DataError
from clickmill.jobs.options import ReadOptions
from clickmill.jobs.scan.inputs import CountedByName, counted_by_name, find_counted
from clickmill.jobs.session import READ_SETTINGS, Session
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day, check_decompressed_copies
from clickmill.sources.download_records import is_partial
from clickmill.sources.input_splits import InputSplit, cut_day, dialects_of
from clickmill.sources.readers.parquet import is_synthetic
from clickmill.sources.reading import ReadSettings
from clickmill.sources.synthetic_marker import read_marker
from clickmill.sources.text.dialects import MIN_RISING_IDS, Dialect
from clickmill.sources.text.row_numbers import refuse_guessed_labels
from clickmill.storage.documents import digest
from clickmill.workspace.layout import RAW
from clickmill.workspace.manifest import CountedDay


class RawFilesGoneError(DataError):
    pass


@dataclass
class DayState:
    """A day, with its counts if they still describe its files."""

    day: Day
    known: CountedDay | None
    needs_counting: bool
    part_rows: int
    reading: ReadSettings
    schema: Schema
    needs_firsts: bool = False
    """Whether its counts must tell where each value first stands."""

    @property
    def counted(self) -> CountedDay:
        assert self.known
        return self.known

    @cached_property
    def splits(self) -> list[InputSplit]:
        self.require_files()
        return cut_day(self.day, self.part_rows, self.schema)

    @cached_property
    def cut(self) -> str:
        """Equal for two readings of a day that give the same parts."""
        return digest(self.part_rows, [(each.start, each.stop) for each in self.splits])

    @property
    def rows(self) -> int:
        """An estimate, until the day is counted."""
        return self.known.rows if self.known else sum(s.expected_rows for s in self.splits)

    @property
    def labelled(self) -> bool:
        if self.known:
            return self.known.labelled
        return next(split.labelled for split in self.splits if split.expected_rows)

    @cached_property
    def synthetic(self) -> bool:
        if self.known or read_marker(self.day):
            return self.known.synthetic if self.known else True
        return self.splits[0].text is None and is_synthetic(self.splits[0].file.path)

    @cached_property
    def partial(self) -> bool:
        return self.known.partial if self.known else is_partial(self.day)

    def require_files(self) -> None:
        day = self.day
        if not (gone := next((path for path in day.files if not path.is_file()), None)):
            return
        advice = "Put it back, name its new place, or name the days to keep with --replace."
        if day.folder and any(path.is_file() for path in day.files):
            advice += f" If the parts were written anew, name {day.folder} as INPUT."
        raise RawFilesGoneError(
            f"{day.name} has to be read again, and {gone} is gone or out of reach.\n"
            f"{advice} Finished results are unchanged."
        )


def survey(session: Session, days: Sequence[Day]) -> list[DayState]:
    if not days:
        raise DataError(
            f"There are no days in {session.layout.root}.\nName click logs as INPUT, put them in "
            f"{RAW}/, fetch some with `clickmill download --days 0`, or try `clickmill demo`."
        )
    reading = session.settings(READ_SETTINGS, ReadSettings)
    counts = counted_by_name(session.workspace)
    sources = [_source(session, day, counts, reading) for day in days]
    kinds = {source.synthetic: source.day.name for source in sources}
    if len(kinds) > 1:
        raise DataError(
            f"{kinds[True]} is synthetic and {kinds[False]} is not, and the two kinds are never "
            "mixed.\nUse another --base-dir, or name the days to keep with --replace."
        )
    _check_short_files(sources)
    for source in sources:
        if not source.known:
            forms = dict.fromkeys(each.description for each in source.splits)
            session.progress.info(f"{source.day.name}: {'; '.join(forms)}")
    if names := [source.day.name for source in sources if source.partial]:
        session.progress.warn(
            f"Only some parts of {', '.join(names)} are here. `clickmill download` adds the rest."
        )
    return sources


def describe_days(session: Session, sources: Sequence[DayState]) -> dict[str, Any]:
    """What the results of `prepare` and `stats` both tell."""
    days = [source.counted for source in sources]
    return {
        "rows": sum(day.rows for day in days),
        "days": tuple(day.name for day in days),
        "partial_days": tuple(day.name for day in days if day.partial),
        "bad_rows": sources[0].reading.bad_rows,
        "pad_short_rows": sources[0].reading.pad_short_rows,
        "rejected_rows": sum(day.rejected for day in days),
        "rejected_files": tuple(
            session.layout.root / day.rejected_file for day in days if day.rejected_file
        ),
        "padded_rows": sum(day.padded for day in days),
        "synthetic": days[0].synthetic,
    }


def _source(session: Session, day: Day, counts: CountedByName, reading: ReadSettings) -> DayState:
    workspace, known = session.workspace, find_counted(day, counts, session.workspace)
    if known is None or not known.holds_under(reading):
        source = DayState(day, None, True, 0, reading, workspace.manifest.schema)
        source.require_files()
        check_decompressed_copies(day)
        source.part_rows = session.options.select(ReadOptions).part_rows or _part_rows(session)
        return source
    if not day.available and any(path.is_file() for path in day.files):
        session.progress.warn(
            f"Some parts of {day.name} are gone, and its results still include them. To leave "
            f"them out, name {day.location} as INPUT."
        )
    whole = len(workspace.intact_files(known.files)) == len(known.files)
    return DayState(
        day, known, day.available and not whole, known.part_rows, reading, workspace.manifest.schema
    )


def _check_short_files(sources: Sequence[DayState]) -> None:
    """Days that are counted already are opened again only to settle a doubt about labels."""

    def dialects(some: Iterable[DayState]) -> dict[str, Dialect]:
        return dialects_of(each for s in some if s.day.available for each in s.splits)

    if all(source.known for source in sources):
        return
    suspects = (s for s in sources if not s.known or s.known.rows < MIN_RISING_IDS)
    if any(dialect.may_be_numbered for dialect in dialects(suspects).values()):
        refuse_guessed_labels(dialects(sources), sources[0].schema)


def _part_rows(session: Session) -> int:
    """The parts that a stopped run has read are of use only at its size."""
    begun = session.workspace.manifest.begun_part_rows
    return begun if begun and session.runtime.fits(begun) else session.runtime.capacity().part_rows
