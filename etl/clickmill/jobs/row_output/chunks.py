"""Runs the tasks of `predict` and `assign`, each of which writes a chunk of the output."""

import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.errors import DataError, UsageError
from clickmill.jobs.session import Session, Step
from clickmill.runtime.tasks import Task
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.readers.base import InputSplit
from clickmill.sources.reading import ReadSettings
from clickmill.storage.documents import digest
from clickmill.storage.files import atomic_write_path, fingerprint_file
from clickmill.workspace.details import Details
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import OUTPUTS
from clickmill.workspace.work_directory import JOURNAL_FILE

PART_ROWS = 200_000
"""The number of raw rows that one task takes, where the input can be split."""


class ChunkDetails(Details, frozen=True, kw_only=True):
    """What a task records in the task journal. The field names are a stored format."""

    rows: int
    """The number of rows that have a result."""
    rejected: int
    """The number of bad rows, whose result is null."""


def find_days(session: Session, inputs: Sequence[str], schema: Schema) -> list[Day]:
    """Returns the days in the order of the inputs, and in natural order within each input."""
    if not inputs:
        raise UsageError("There are no rows to read. Name click logs as INPUT.")
    result_paths = [session.layout.root / name for name in OUTPUTS]
    return DayFinder(schema, result_paths).find_in_order(inputs)


def read_settings(bad_rows: str | None, pad_short_rows: bool | None) -> ReadSettings:
    """Returns how to parse raw rows.

    For `--bad-rows`, `null` and `skip` mean the same. The reader skips the row and the task writes
    a null for it, because leaving it out would shift every later result.
    """
    return ReadSettings("stop" if bad_rows in (None, "stop") else "skip", bool(pad_short_rows))


def chunk_folder_for(output_path: Path) -> Path:
    """Returns the hidden folder, beside the output, to which the tasks write their chunks."""
    return output_path.with_name(f".{output_path.name}.pieces")


@contextmanager
def chunk_journal(session: Session, folder: Path) -> Iterator[Journal]:
    """Yields the journal of the folder of chunks, which stays only if there is work to resume."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield Journal(folder / JOURNAL_FILE, session.layout)
    except DataError:
        if not any(folder.glob("*.parquet")):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


def split_step(
    split: InputSplit, key: str, write: Callable[[InputSplit, Path], TaskResult], folder: Path
) -> Step:
    """Returns the step that calls `write(split, path)`. `key` covers its other inputs."""
    key = digest(key, str(split.file), split.file_size, split.file_times, split.start, split.stop)
    call = partial(write, split, folder / f"{key}.parquet")
    return Step(key, Task(call, weight=split.expected_rows), order=split.file.reading_order)


def write_chunk(path: Path, tables: Iterable[pa.Table]) -> int:
    """Writes the tables to one Parquet file, and returns their number of rows."""
    remaining = iter(tables)
    first = next(remaining, pa.Table.from_batches([], pa.schema([])))
    row_count = 0
    with (
        atomic_write_path(path) as temporary_path,
        pq.ParquetWriter(temporary_path, first.schema, use_dictionary=False) as writer,
    ):
        for table in itertools.chain([first], remaining):
            writer.write_table(table if table.schema == first.schema else table.cast(first.schema))
            row_count += len(table)
    return row_count


def chunk_result(path: Path, row_count: int, rejected: int = 0) -> TaskResult:
    """Returns the result of a task that has written a chunk."""
    details = ChunkDetails(rows=row_count - rejected, rejected=rejected)
    return TaskResult({path: fingerprint_file(path)}, details.to_dict())


def chunk_paths(task_results: Sequence[TaskResult]) -> list[Path]:
    """Returns the chunks that these tasks wrote, in order."""
    return [path for result in task_results for path in result.files]


def count_rows(task_results: Sequence[TaskResult]) -> ChunkDetails:
    """Returns the totals of these tasks."""
    chunks = [ChunkDetails.from_result(result) for result in task_results]
    return ChunkDetails(
        rows=sum(chunk.rows for chunk in chunks), rejected=sum(chunk.rejected for chunk in chunks)
    )
