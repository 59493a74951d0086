"""Estimates the memory and disk space that a job needs, and refuses one that cannot fit on disk.

The constants were measured on rows shaped like the Terabyte logs. docs/scale.md has the figures.
"""

import math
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

CODES_BYTES_PER_CELL = 1.225
"""The size of the bit-packed codes in a staged part, for each cell."""
PART_COUNTS_BYTES_PER_CELL = 0.225
"""The size of the counts in a staged part, for each cell."""
PARQUET_BYTES_PER_CELL = 0.825
"""The size of prepared Parquet, for each cell."""
COUNTS_BYTES_PER_VALUE = 6
"""The size of a day's counts, for each distinct value."""
VOCABULARY_BYTES_PER_VALUE = 13
"""The size of a transform's vocabularies, for each value that has an id."""
FILE_OVERHEAD_BYTES = 8192
"""The size of the headers and footers in the file of one part."""
HEAPS_FACTOR = 0.425
HEAPS_EXPONENT = 0.8
"""By Heaps' law, an average column has `HEAPS_FACTOR * rows**HEAPS_EXPONENT` distinct values."""


@dataclass(frozen=True)
class DayWork:
    """A day, and the number of its rows that a job has to write as Parquet."""

    state: DayState
    rows_to_write: int


@dataclass(frozen=True)
class Needs:
    """The estimated resources for the work that a job has left to do."""

    days: tuple[PlannedDay, ...] = ()
    """The work for each day, as a dry run shows it."""
    memory_bytes: int = 0
    """The peak memory use, which is 0 if there is nothing to compute."""
    scratch_bytes: int = 0
    """The peak size of the temporary files."""
    output_bytes: int = 0
    """The size of the new results."""
    freed_bytes: int = 0
    """The scratch space that is freed while the output grows, which helps if they share a disk."""
    writes_prepared_rows: bool = False
    """Whether the output goes to crit_parquet/, which may be a link to another disk."""


def day_needs(
    session: Session, work: Sequence[DayWork], pending_fit: tuple[Sequence[DayState], int] | None
) -> Needs:
    """Returns the needs for counting the days that need it, and writing the given rows.

    If the job will also fit a transform, `pending_fit` has the days and the `min_count` of the fit.
    """
    schema = session.workspace.manifest.schema
    planned_days = tuple(map(_planned_day, work))
    to_read = [day.state for day in work if day.rows_to_write or day.state.needs_counting]
    if not to_read and not pending_fit:
        return Needs(planned_days)

    part_rows = max((min(state.part_rows, state.rows) for state in to_read), default=0)
    worker_count = session.runtime.capacity(part_rows).slots
    memory_bytes = sizing.CLIENT_BYTES + sizing.workers_bytes(worker_count, part_rows)

    rows_to_count = [state.rows for state in to_read if state.needs_counting]
    rows_to_write = sum(day.rows_to_write for day in work)
    file_count = sum(
        planned.parts for planned, day in zip(planned_days, work, strict=True) if day.rows_to_write
    )
    overhead_bytes = FILE_OVERHEAD_BYTES * file_count
    codes_bytes = rows_to_write * schema.row_bytes(CODES_BYTES_PER_CELL) + overhead_bytes
    staged_rows = max(rows_to_write, sum(rows_to_count))
    scratch_bytes = codes_bytes + staged_rows * schema.row_bytes(PART_COUNTS_BYTES_PER_CELL)

    parquet_bytes = rows_to_write * schema.row_bytes(PARQUET_BYTES_PER_CELL) + overhead_bytes
    output_bytes = parquet_bytes + _counts_bytes(rows_to_count, schema)
    if pending_fit:
        fit_days, min_count = pending_fit
        fit_rows = sum(state.rows for state in fit_days)
        output_bytes += VOCABULARY_BYTES_PER_VALUE * _distinct_values(fit_rows // min_count, schema)
    return Needs(planned_days, memory_bytes, scratch_bytes, output_bytes, freed_bytes=parquet_bytes)


def new_rows_needs(session: Session, days: Sequence[PlannedDay]) -> Needs:
    """Returns the needs for counting and writing days that are not on disk yet."""
    schema = session.workspace.manifest.schema
    row_count = sum(day.rows for day in days)
    capacity = session.runtime.capacity()
    workers_bytes = sizing.workers_bytes(capacity.slots, min(row_count, capacity.part_rows))
    codes_bytes = row_count * schema.row_bytes(CODES_BYTES_PER_CELL)
    parquet_bytes = row_count * schema.row_bytes(PARQUET_BYTES_PER_CELL)
    return Needs(
        days=tuple(replace(day, work=f"{day.work}, count, write") for day in days),
        memory_bytes=sizing.CLIENT_BYTES + workers_bytes,
        scratch_bytes=codes_bytes + row_count * schema.row_bytes(PART_COUNTS_BYTES_PER_CELL),
        output_bytes=parquet_bytes + _counts_bytes([day.rows for day in days], schema),
        freed_bytes=parquet_bytes,
        writes_prepared_rows=True,
    )


def check_disk_space(session: Session, job: str, needs: Needs, download_bytes: int = 0) -> None:
    """Raises a ResourceError if a disk is too small for the job and any downloads before it.

    The files that an interrupted run of the job has left count as already written.
    """
    if not needs.scratch_bytes and not needs.output_bytes:
        return
    work_dir = session.work_directory(job)
    if needs.writes_prepared_rows:
        work_dir.follow_parquet_link()
    staging_dir = work_dir.parquet_staging_dir
    parquet_dir = session.layout.root / PARQUET
    demands = {
        staging_dir: needs.output_bytes - bytes_in(staging_dir),
        work_dir.scratch: needs.scratch_bytes - bytes_in(work_dir.scratch),
    }
    if _disk_id(work_dir.scratch) == _disk_id(staging_dir):
        demands[work_dir.scratch] -= needs.freed_bytes
    if needs.writes_prepared_rows and _disk_id(parquet_dir) != _disk_id(staging_dir):
        demands[parquet_dir] = needs.output_bytes  # The commit will have to copy the files.
    demands[session.layout.root / RAW] = download_bytes
    remedy = (
        f"It would write {format_bytes(needs.output_bytes)} of results and "
        f"{format_bytes(needs.scratch_bytes)} of scratch. Make room, take fewer days, or put the "
        "scratch on another disk with --scratch-dir."
    )
    check_disks(job, demands, remedy)


def check_disks(job: str, demands: dict[Path, int], remedy: str) -> None:
    """Raises a ResourceError unless each disk can take the bytes of all its folders together."""
    for folder in demands:
        disk_id = _disk_id(folder)
        needed_bytes = sum(size for other, size in demands.items() if _disk_id(other) == disk_id)
        check_disk(job, folder, needed_bytes, remedy)


def check_disk(job: str, folder: Path, needed_bytes: int, remedy: str) -> None:
    """Raises a ResourceError that ends with `remedy` if the folder's disk has too little room."""
    available_bytes = free_bytes(folder)
    if needed_bytes > available_bytes:
        raise ResourceError(
            f"{job} needs about {format_bytes(needed_bytes)} on the disk of "
            f"{_nearest_existing(folder)}, and {format_bytes(available_bytes)} is free.\n{remedy}"
        )


def free_bytes(folder: Path) -> int:
    """Returns the free space on the disk of a folder, which need not exist yet."""
    return shutil.disk_usage(_nearest_existing(folder)).free


def bytes_in(folder: Path) -> int:
    """Returns the total size of the files under a folder, without hidden (temporary) files."""
    return sum(
        os.path.getsize(os.path.join(parent, name))
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.startswith(".")
    )


def _planned_day(work: DayWork) -> PlannedDay:
    state = work.state
    steps = []
    if state.needs_counting:
        steps.append("count")
        part_count = sum(math.ceil(split.expected_rows / split.part_rows) for split in state.splits)
    else:
        part_count = sum(map(len, state.counted.parts))
    if work.rows_to_write:
        steps.append("write")
    description = ", ".join(steps) if steps else "done"
    return PlannedDay(name=state.day.name, rows=state.rows, parts=part_count, work=description)


def _counts_bytes(rows_by_day: Sequence[int], schema: Schema) -> int:
    return COUNTS_BYTES_PER_VALUE * sum(_distinct_values(rows, schema) for rows in rows_by_day)


def _distinct_values(row_count: int, schema: Schema) -> int:
    """Estimates the number of distinct values in all columns together.

    The curve passes through Criteo's 74 million values in day 0, and 883 million in all days.
    """
    return int(HEAPS_FACTOR * schema.width * row_count**HEAPS_EXPONENT)


def _nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def _disk_id(path: Path) -> int:
    return _nearest_existing(path).stat().st_dev
