"""Finds out what the workspace already knows about each day, and which days need counting."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from clickmill.errors import DataError
from clickmill.jobs.options import ReadOptions
from clickmill.jobs.scan.inputs import CountedByName, counted_by_name, find_counted
from clickmill.jobs.session import READ_SETTINGS, Session
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day, check_decompressed_copies
from clickmill.sources.download_records import is_partial
from clickmill.sources.input_splits import cut_day
from clickmill.sources.readers.base import InputSplit
from clickmill.sources.readers.parquet import is_synthetic
from clickmill.sources.readers.text import dialects_of
from clickmill.sources.reading import ReadSettings
from clickmill.sources.synthetic_marker import read_marker
from clickmill.sources.text.dialects import Dialect
from clickmill.sources.text.field_roles import MIN_ASCENDING_IDS
from clickmill.sources.text.row_numbers import refuse_guessed_labels
from clickmill.storage.documents import digest
from clickmill.units import format_names
from clickmill.workspace.layout import RAW
from clickmill.workspace.manifest import CountedDay


class RawFilesGoneError(DataError):
    """A day has to be read, but some of its raw files are missing."""


@dataclass
class DayState:
    """A day, with the settings for reading it, and its counts if they still describe its files."""

    day: Day
    stored_counts: CountedDay | None
    """The manifest's record of the day, or None if the day is new or its files have changed."""
    needs_counting: bool
    """Whether the day has to be counted. Even a counted day may, if its counts are damaged."""
    part_rows: int
    """The largest number of rows in a part."""
    reading: ReadSettings
    schema: Schema
    needs_first_rows: bool = False
    """Whether the counts must record the first row in which each value occurs."""
    side_tables: Path | None = None
    """The folder with the copies of the side tables, if the schema joins any."""

    @property
    def counted(self) -> CountedDay:
        """Returns the manifest's record of the day, which must have been counted."""
        assert self.stored_counts
        return self.stored_counts

    @property
    def parts(self) -> list["DayPart"]:
        """Returns the parts in row order. The day must have been counted."""
        parts = []
        first_row = 0
        for split_index, row_counts in enumerate(self.counted.parts):
            for part_index, row_count in enumerate(row_counts):
                parts.append(DayPart(self, split_index, part_index, row_count, first_row))
                first_row += row_count
        return parts

    @cached_property
    def splits(self) -> list[InputSplit]:
        """Returns the day's input splits. The first use opens the raw files."""
        self.require_files()
        return cut_day(self.day, self.part_rows, self.schema, self.side_tables)

    @cached_property
    def parts_key(self) -> str:
        """Returns a digest that is equal whenever two reads of the day give the same parts."""
        return digest(self.part_rows, [(split.start, split.stop) for split in self.splits])

    @property
    def rows(self) -> int:
        """Returns the number of rows, which is an estimate until the day has been counted."""
        if self.stored_counts:
            return self.stored_counts.rows
        return sum(split.expected_rows for split in self.splits)

    @property
    def labelled(self) -> bool:
        """Returns whether the rows have a label column."""
        if self.stored_counts:
            return self.stored_counts.labelled
        return next(split.labelled for split in self.splits if split.expected_rows)

    @cached_property
    def synthetic(self) -> bool:
        """Returns whether `synth` made the day."""
        if self.stored_counts:
            return self.stored_counts.synthetic
        if read_marker(self.day):
            return True
        first_split = self.splits[0]
        return first_split.text is None and is_synthetic(first_split.file.path)

    @cached_property
    def partial(self) -> bool:
        """Returns whether only some of the day's files have been downloaded."""
        if self.stored_counts:
            return self.stored_counts.partial
        return is_partial(self.day)

    def change_part_rows(self, part_rows: int) -> None:
        """Sets another part size, and forgets the splits and all else that has been cached."""
        if part_rows != self.part_rows:
            self.part_rows = part_rows
            for name, attribute in vars(DayState).items():
                if isinstance(attribute, cached_property):
                    vars(self).pop(name, None)

    def require_files(self) -> None:
        """Raises a RawFilesGoneError unless all of the day's raw files exist."""
        day = self.day
        missing_path = next((path for path in day.files if not path.is_file()), None)
        if missing_path is None:
            return
        advice = "Put it back, name its new path as INPUT, or name the days to keep with --replace."
        if day.folder and any(path.is_file() for path in day.files):
            advice += f" If the day's files were rewritten, name {day.folder} as INPUT."
        raise RawFilesGoneError(
            f"{day.name} has to be read again, and {missing_path} is gone or cannot be reached.\n"
            f"{advice} Finished results are unchanged."
        )


@dataclass(frozen=True)
class DayPart:
    """One part of a counted day."""

    state: DayState
    split_index: int
    """The index of the part's input split within the day."""
    part_index: int
    """The index of the part within that split."""
    rows: int
    """The number of rows in the part."""
    first_row: int
    """The number of the part's first row within the day."""


def inspect_days(session: Session, days: Sequence[Day]) -> list[DayState]:
    """Returns the state of each day, and logs the file formats of the new ones.

    Raises a DataError if there are no days, or if they cannot be used together.
    """
    if not days:
        raise DataError(
            f"There are no days in {session.layout.root}.\nName click logs as INPUT, put them in "
            f"{RAW}/, fetch some with `clickmill download --days 0`, or try `clickmill demo`."
        )
    reading = session.settings(READ_SETTINGS, ReadSettings)
    counted_days = counted_by_name(session.workspace)
    states = [_inspect_day(session, day, counted_days, reading) for day in days]
    _refuse_mix_of_real_and_synthetic(states)
    _check_short_files(states)
    for state in states:
        if not state.stored_counts:
            file_formats = dict.fromkeys(split.description for split in state.splits)
            session.progress.info(f"{state.day.name}: {'; '.join(file_formats)}")
    _warn_of_renamed_labels(session, states)
    if partial_names := [state.day.name for state in states if state.partial]:
        session.progress.warn(
            f"Only some parts of {', '.join(partial_names)} are here. "
            "`clickmill download` adds the rest."
        )
    return states


def describe_days(session: Session, states: Sequence[DayState]) -> dict[str, Any]:
    """Returns the fields of `DaysRead`, as keywords for the result of `prepare` or `stats`."""
    days = [state.counted for state in states]
    return {
        "rows": sum(day.rows for day in days),
        "days": tuple(day.name for day in days),
        "partial_days": tuple(day.name for day in days if day.partial),
        "bad_rows": states[0].reading.bad_rows,
        "pad_short_rows": states[0].reading.pad_short_rows,
        "rejected_rows": sum(day.rejected for day in days),
        "rejected_files": tuple(
            session.layout.root / day.rejected_file for day in days if day.rejected_file
        ),
        "padded_rows": sum(day.padded for day in days),
        "synthetic": days[0].synthetic,
    }


def _inspect_day(
    session: Session, day: Day, counted_days: CountedByName, reading: ReadSettings
) -> DayState:
    workspace = session.workspace
    schema = workspace.manifest.schema
    side_tables = session.layout.side_tables if schema.log else None
    counted = find_counted(day, counted_days, workspace)
    if counted is None or not counted.is_valid_for(reading):
        state = DayState(day, None, True, 0, reading, schema, side_tables=side_tables)
        # These checks come first, because choosing the part size may connect to a cluster.
        state.require_files()
        check_decompressed_copies(day)
        state.part_rows = _choose_part_rows(session)
        return state
    if not day.available and any(path.is_file() for path in day.files):
        session.progress.warn(
            f"Some parts of {day.name} are gone, and its results still include them. To leave "
            f"them out, name {day.location} as INPUT."
        )
    counts_are_intact = len(workspace.intact_files(counted.files)) == len(counted.files)
    needs_counting = day.available and not counts_are_intact
    return DayState(
        day, counted, needs_counting, counted.part_rows, reading, schema, side_tables=side_tables
    )


def _choose_part_rows(session: Session) -> int:
    """Returns the part size for a new day.

    The size of an interrupted run is preferred, because its staged parts are useless at any other.
    """
    if given_size := session.options.select(ReadOptions).part_rows:
        return given_size
    interrupted_size = session.workspace.manifest.begun_part_rows
    if interrupted_size and session.runtime.fits(interrupted_size):
        return interrupted_size
    return session.runtime.capacity().part_rows


def _refuse_mix_of_real_and_synthetic(states: Sequence[DayState]) -> None:
    synthetic_names = [state.day.name for state in states if state.synthetic]
    real_names = [state.day.name for state in states if not state.synthetic]
    if synthetic_names and real_names:
        raise DataError(
            f"{synthetic_names[-1]} is synthetic and {real_names[-1]} is not, and a workspace "
            "cannot mix the two.\nUse another --base-dir, or name the days to keep with --replace."
        )


def _warn_of_renamed_labels(session: Session, states: Sequence[DayState]) -> None:
    """Warns of each new day that lacks the label, and has a column that a labelled day lacks."""
    unlabelled = [state for state in states if not state.stored_counts and not state.labelled]
    if not unlabelled or not (label := states[0].schema.label):
        return
    labelled = [state for state in states if state.labelled and state.day.available]
    for state in filter(_unused_columns, unlabelled):
        known = {name.casefold() for name in _unused_columns(labelled[-1])} if labelled else set()
        if unknown := [name for name in _unused_columns(state) if name.casefold() not in known]:
            session.progress.warn(
                f"{state.day.name} has no column for the label {label}, so its rows get no labels. "
                f"The schema does not know its column {format_names(unknown)}. If that is the "
                "label, give it the name that the schema reads."
            )


def _unused_columns(state: DayState) -> list[str]:
    names = (name for split in state.splits for name in split.info.unused_columns)
    return list(dict.fromkeys(names))


def _check_short_files(states: Sequence[DayState]) -> None:
    """Refuses a file so short that its row numbers may have been mistaken for labels.

    Longer days that are counted already are opened only if there is such a file to compare.
    """
    if all(state.stored_counts for state in states):
        return
    new_or_short = (
        state for state in states if not state.stored_counts or state.rows < MIN_ASCENDING_IDS
    )
    if any(dialect.label_may_be_index for dialect in _text_dialects(new_or_short).values()):
        refuse_guessed_labels(_text_dialects(states), states[0].schema)


def _text_dialects(states: Iterable[DayState]) -> dict[str, Dialect]:
    return dialects_of(split for state in states if state.day.available for split in state.splits)
