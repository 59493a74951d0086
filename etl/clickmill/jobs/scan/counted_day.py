"""Sums up what the tasks found in a day's input splits, and saves the rows that they rejected."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from clickmill.backends.steps import ListTotals
from clickmill.counts.parts import PartSummary
from clickmill.errors import DataError
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.scan.staging import StagedSplit, read_rejections
from clickmill.jobs.session import Session
from clickmill.schema import Schema
from clickmill.sources.file_format import RawFile
from clickmill.sources.input_splits import no_rows_error
from clickmill.sources.problems import Rejection
from clickmill.storage import documents
from clickmill.storage.documents import digest
from clickmill.storage.files import FileFingerprint, concat_fingerprints, write_file
from clickmill.units import format_count
from clickmill.workspace.manifest import CountedDay, schema_key

REJECTED_FORMAT = 1
"""The format version of each line in a file of rejected rows."""


def summarize_day(
    session: Session,
    state: DayState,
    staged_splits: Sequence[StagedSplit],
    prefixes: Sequence[Path],
) -> CountedDay:
    """Returns the manifest's record of a day that has just been read, and saves its rejected rows.

    The record's `files` is empty, and the caller fills it once the counts are merged. `prefixes`
    has the path prefix of each split's scratch files. This raises a DataError if the day has no
    valid row.
    """
    parts = [part for staged in staged_splits for part in staged.parts]
    rejected_count = sum(staged.position.rejected for staged in staged_splits)
    padded_count = sum(staged.position.padded for staged in staged_splits)
    stored_path = session.layout.stored_path

    rejected_file = None
    if rejected_count:
        path = session.run_folder / "rejected" / f"{state.day.name}.jsonl"
        _write_rejections(path, _day_rejections(state, staged_splits, prefixes))
        if not parts:
            raise _all_rejected_error(state, *next(_day_rejections(state, staged_splits, prefixes)))
        session.progress.warn(
            f"Rejected {format_count(rejected_count, 'row')} of {state.day.name}. "
            f"The rejected rows are kept in {path}"
        )
        rejected_file = stored_path(path)
    if not parts and state.schema.log and state.schema.log.where:
        raise DataError(
            f"No row of {state.day} meets the schema's condition, {state.schema.log.where}.\n"
            "Change `where`, or name the days to keep with --replace."
        )
    if not parts:
        raise no_rows_error(state.day)

    contents = _join_by_file(state, (staged.content for staged in staged_splits))
    stored_files = _join_by_file(state, (staged.stored for staged in staged_splits))
    times = {split.file: split.file_times for split in state.splits}
    checksums = [(content.size, content.checksum) for content in contents.values()]
    return CountedDay(
        name=state.day.name,
        key=digest(checksums, rejected_count, padded_count, *schema_tags(state)),
        # The members of an archive have the same path, so they overwrite each other here. That is
        # harmless, because each has the fingerprint of the whole archive.
        sources={
            stored_path(file.path): replace(fingerprint, times=times[file])
            for file, fingerprint in stored_files.items()
        },
        contents=list(contents.values()),
        labelled=state.labelled,
        synthetic=state.synthetic,
        partial=state.partial,
        reading=state.reading,
        rejected=rejected_count,
        rejected_file=rejected_file,
        padded=padded_count,
        clicks=sum(part.clicks for part in parts),
        nulls={
            column: sum(part.nulls[index] for part in parts)
            for index, column in enumerate(state.schema.features)
        },
        part_rows=state.part_rows,
        cut=state.parts_key,
        parts=[[part.rows for part in staged.parts] for staged in staged_splits],
        files={},
        fractional=state.splits[0].fractional,
        first_nulls=_first_nulls(parts, state.schema) if state.needs_first_rows else None,
        partitions=state.day.partitions_key(state.schema),
        schema=schema_key(state.schema),
        lists={
            column: ListTotals.total([part.lists[column] for part in parts])
            for column in state.schema.lists
        },
    )


def schema_tags(state: DayState) -> list[str]:
    """Returns what a cache key of the rows needs beside their bytes, unless they are Criteo's."""
    key = schema_key(state.schema)
    return [key, state.day.partitions_key(state.schema)] if key else []


def part_start_rows(parts: Sequence[PartSummary]) -> list[int]:
    """Returns the index of each part's first row within the day."""
    return [0, *itertools.accumulate(part.rows for part in parts[:-1])]


def _first_nulls(parts: Sequence[PartSummary], schema: Schema) -> dict[str, int]:
    """Returns the row index of the first null in each column that has one."""
    first_nulls: dict[str, int] = {}
    for part, start_row in zip(parts, part_start_rows(parts), strict=True):
        columns = zip(schema.features, part.nulls, part.first_nulls, strict=True)
        for column, null_count, row_in_part in columns:
            if null_count:
                first_nulls.setdefault(column, start_row + row_in_part)
    return first_nulls


def _join_by_file(
    state: DayState, split_fingerprints: Iterable[FileFingerprint]
) -> dict[RawFile, FileFingerprint]:
    """Joins the fingerprints that the tasks took of their splits into one for each file."""
    by_file: dict[RawFile, FileFingerprint] = {}
    for split, fingerprint in zip(state.splits, split_fingerprints, strict=True):
        if split.file in by_file:
            by_file[split.file] = concat_fingerprints(by_file[split.file], fingerprint)
        else:
            by_file[split.file] = fingerprint
    return by_file


def _day_rejections(
    state: DayState, staged_splits: Sequence[StagedSplit], prefixes: Sequence[Path]
) -> Iterator[tuple[RawFile, Rejection]]:
    """Yields each rejected row with its file, and with its line number in that file.

    A task cannot know that number, because it does not see the lines before its split.
    """
    lines_before: dict[RawFile, int] = defaultdict(int)
    for split, staged, prefix in zip(state.splits, staged_splits, prefixes, strict=True):
        for rejection in read_rejections(prefix, staged):
            yield split.file, replace(rejection, line=lines_before[split.file] + rejection.line)
        lines_before[split.file] += staged.position.lines


def _write_rejections(path: Path, rejections: Iterable[tuple[RawFile, Rejection]]) -> None:
    records = (
        {"format": REJECTED_FORMAT, "file": str(file), **asdict(rejection)}
        for file, rejection in rejections
    )
    write_file(path, (documents.encode(record) + b"\n" for record in records), durable=True)


def _all_rejected_error(state: DayState, file: RawFile, first: Rejection) -> DataError:
    return DataError(
        f"Every row of {state.day.name} is bad. The first is {file}, line {first.line}, column "
        f"{first.column}: {first.reason}.\n"
        "Check that this is a raw click log. Without --bad-rows skip, the error has more detail."
    )
