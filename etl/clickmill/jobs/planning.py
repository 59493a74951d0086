"""Estimates what a job needs, and refuses one that cannot fit before it starts.

The constants are measured on Terabyte-shaped rows; docs/scale.md has the measurements.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import ResourceError
from clickmill.jobs.results import PlannedDay
from clickmill.jobs.session import Session
from clickmill.jobs.survey import Source
from clickmill.runtime import sizing
from clickmill.units import format_bytes

CODES_BYTES_PER_ROW = 55
PART_COUNTS_BYTES_PER_ROW = 9
PARQUET_BYTES_PER_ROW = 36
COUNT_BYTES = 6
VOCABULARY_BYTES = 13
FILE_BYTES = 8192
"""Headers and footers of a part's file."""


@dataclass(frozen=True)
class DayWork:
    source: Source
    rows_to_write: int


@dataclass(frozen=True)
class Needs:
    days: tuple[PlannedDay, ...] = ()
    memory_bytes: int = 0
    scratch_bytes: int = 0
    output_bytes: int = 0
    freed_bytes: int = 0
    """Scratch that is freed as the output grows."""


def day_needs(
    session: Session, work: Sequence[DayWork], vocabulary: tuple[Sequence[Source], int] | None
) -> Needs:
    """`vocabulary` is the days and the min_count of a fit that is due."""
    days = tuple(map(_planned_day, work))
    reading = [each.source for each in work if each.rows_to_write or each.source.needs_counting]
    if not reading and not vocabulary:
        return Needs(days)
    part_rows = max((min(source.part_rows, source.rows) for source in reading), default=0)
    workers = session.runtime.capacity(part_rows).slots
    counting = [source.rows for source in reading if source.needs_counting]
    writing = sum(each.rows_to_write for each in work)
    files = FILE_BYTES * sum(
        day.parts for day, each in zip(days, work, strict=True) if each.rows_to_write
    )
    codes = writing * CODES_BYTES_PER_ROW + files
    parquet = writing * PARQUET_BYTES_PER_ROW + files
    kept = COUNT_BYTES * sum(map(_distinct_values, counting))
    if vocabulary:
        sources, min_count = vocabulary
        kept += VOCABULARY_BYTES * _distinct_values(sum(s.rows for s in sources) // min_count)
    scratch = codes + max(writing, sum(counting)) * PART_COUNTS_BYTES_PER_ROW
    memory = sizing.CLIENT_BYTES + sizing.workers_bytes(workers, part_rows)
    return Needs(days, memory, scratch, parquet + kept, freed_bytes=parquet)


def check_room(session: Session, job: str, needs: Needs) -> None:
    """Refuse the job if a disk is too small. What a stopped run has written counts as room."""
    if not needs.scratch_bytes and not needs.output_bytes:
        return
    site = session.worksite(job)
    demands = {site.scratch: needs.scratch_bytes, site.drafts: needs.output_bytes}
    held = {folder: _bytes_in(folder) for folder in demands}
    if _existing(site.scratch).stat().st_dev == _existing(site.drafts).stat().st_dev:
        demands = {site.drafts: sum(demands.values()) - needs.freed_bytes}
        held = {site.drafts: sum(held.values())}
    for folder, needed in demands.items():
        free = shutil.disk_usage(_existing(folder)).free
        if needed - held[folder] > free:
            raise ResourceError(
                f"{job} needs about {format_bytes(needed - held[folder])} on the disk of "
                f"{_existing(folder)}, and {format_bytes(free)} is free. It would write "
                f"{format_bytes(needs.output_bytes)} of results and "
                f"{format_bytes(needs.scratch_bytes)} of scratch.\nMake room, take fewer days, or "
                "put the scratch on another disk with --scratch-dir."
            )


def _planned_day(work: DayWork) -> PlannedDay:
    source = work.source
    if source.needs_counting:
        parts = sum(-(-each.expected_rows // each.part_rows) for each in source.stretches)
    else:
        parts = sum(map(len, source.counted.parts))
    steps = ["count"] * source.needs_counting + ["write"] * bool(work.rows_to_write)
    return PlannedDay(
        name=source.day.name, rows=source.rows, parts=parts, work=", ".join(steps) or "done"
    )


def _distinct_values(rows: int) -> int:
    """Heaps' law, through the published 74 million values of day 0 and 883 million of all days."""
    return int(17 * rows**0.8)


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _bytes_in(folder: Path) -> int:
    return sum(
        os.path.getsize(os.path.join(parent, name))
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.startswith(".")
    )
