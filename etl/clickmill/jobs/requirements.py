"""Estimates what a job needs, and refuses one that cannot fit before it starts.

The constants are measured on Terabyte-shaped rows; docs/scale.md has the measurements.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clickmill.errors import ResourceError
from clickmill.jobs.plan import PlannedDay
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.runtime import sizing
from clickmill.schema import Schema
from clickmill.units import format_bytes
from clickmill.workspace.layout import PARQUET, RAW

CODES_BYTES_PER_CELL = 1.375
PART_COUNTS_BYTES_PER_CELL = 0.225
PARQUET_BYTES_PER_CELL = 1.025
NVTABULAR_BYTES_PER_CELL = 0.25
"""What its raw Parquet takes beyond the staged parts that it replaces."""
DISTINCT_VALUES_PER_COLUMN = 0.425
"""The factor in Heaps' law for an average column."""
COUNT_BYTES = 6
VOCABULARY_BYTES = 13
FILE_BYTES = 8192
"""Headers and footers of a part's file."""


@dataclass(frozen=True)
class DayWork:
    source: DayState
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
    session: Session, work: Sequence[DayWork], vocabulary: tuple[Sequence[DayState], int] | None
) -> Needs:
    """`vocabulary` is the days and the min_count of a fit that is due."""
    schema = session.workspace.manifest.schema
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
    codes = writing * schema.row_bytes(CODES_BYTES_PER_CELL) + files
    parquet = writing * schema.row_bytes(PARQUET_BYTES_PER_CELL) + files
    kept = COUNT_BYTES * sum(_distinct_values(rows, schema) for rows in counting)
    if vocabulary:
        sources, min_count = vocabulary
        kept += VOCABULARY_BYTES * _distinct_values(
            sum(s.rows for s in sources) // min_count, schema
        )
    scratch = codes + max(writing, sum(counting)) * schema.row_bytes(PART_COUNTS_BYTES_PER_CELL)
    memory = sizing.CLIENT_BYTES + sizing.workers_bytes(workers, part_rows)
    return Needs(days, memory, scratch, parquet + kept, freed_bytes=parquet)


def new_rows_needs(session: Session, days: Sequence[PlannedDay]) -> Needs:
    """For preparing days that are not on disk yet."""
    schema = session.workspace.manifest.schema
    rows, capacity = sum(day.rows for day in days), session.runtime.capacity()
    parquet = rows * schema.row_bytes(PARQUET_BYTES_PER_CELL)
    return Needs(
        tuple(replace(day, work=f"{day.work}, count, write") for day in days),
        sizing.CLIENT_BYTES + sizing.workers_bytes(capacity.slots, min(rows, capacity.part_rows)),
        rows
        * (schema.row_bytes(CODES_BYTES_PER_CELL) + schema.row_bytes(PART_COUNTS_BYTES_PER_CELL)),
        parquet + COUNT_BYTES * sum(_distinct_values(day.rows, schema) for day in days),
        freed_bytes=parquet,
    )


def check_room(session: Session, job: str, needs: Needs, downloads: int = 0) -> None:
    """Refuse the job if a disk is too small. What a stopped run has written counts as room."""
    if not needs.scratch_bytes and not needs.output_bytes:
        return
    work_dir = session.work_directory(job)
    if job == "prepare":
        work_dir.follow_parquet_link()
    demands = {
        work_dir.parquet_staging_dir: needs.output_bytes,
        work_dir.scratch: needs.scratch_bytes,
    }
    demands = {folder: size - bytes_in(folder) for folder, size in demands.items()}
    if _disk(work_dir.scratch) == _disk(work_dir.parquet_staging_dir):
        demands[work_dir.scratch] -= needs.freed_bytes
    if job == "prepare" and _disk(session.layout.root / PARQUET) != _disk(
        work_dir.parquet_staging_dir
    ):
        demands[session.layout.root / PARQUET] = needs.output_bytes
    demands[session.layout.root / RAW] = downloads
    remedy = (
        f"It would write {format_bytes(needs.output_bytes)} of results and "
        f"{format_bytes(needs.scratch_bytes)} of scratch. Make room, take fewer days, or put the "
        "scratch on another disk with --scratch-dir."
    )
    check_disks(job, demands, remedy)


def check_disks(job: str, demands: dict[Path, int], remedy: str) -> None:
    for folder in demands:
        needed = sum(size for other, size in demands.items() if _disk(other) == _disk(folder))
        check_disk(job, folder, needed, remedy)


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_existing(folder)).free


def check_disk(job: str, folder: Path, needed: int, remedy: str) -> None:
    free = free_bytes(folder)
    if needed > free:
        raise ResourceError(
            f"{job} needs about {format_bytes(needed)} on the disk of {_existing(folder)}, and "
            f"{format_bytes(free)} is free.\n{remedy}"
        )


def _planned_day(work: DayWork) -> PlannedDay:
    source = work.source
    if source.needs_counting:
        parts = sum(-(-each.expected_rows // each.part_rows) for each in source.splits)
    else:
        parts = sum(map(len, source.counted.parts))
    steps = ["count"] * source.needs_counting + ["write"] * bool(work.rows_to_write)
    return PlannedDay(
        name=source.day.name, rows=source.rows, parts=parts, work=", ".join(steps) or "done"
    )


def _distinct_values(rows: int, schema: Schema) -> int:
    """Heaps' law, through Criteo's 74 million values in day 0 and 883 million in all days."""
    return int(DISTINCT_VALUES_PER_COLUMN * schema.width * rows**0.8)


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _disk(path: Path) -> int:
    return _existing(path).stat().st_dev


def bytes_in(folder: Path) -> int:
    return sum(
        os.path.getsize(os.path.join(parent, name))
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.startswith(".")
    )
