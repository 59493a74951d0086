"""Reads the columns of --keep that Criteo's readers pass over, such as the Id in Kaggle's files.

The reader for users' logs reads them in a pass of its own, and `join_chunks` lines the rows up.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import pyarrow as pa

from clickmill.errors import DataError
from clickmill.jobs.row_output.chunks import PART_ROWS, chunk_result, split_step, write_chunk
from clickmill.jobs.session import Step
from clickmill.log_schema import LogColumn, LogSchema
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day
from clickmill.sources.input_splits import cut_day
from clickmill.sources.readers.base import InputSplit, ReadState
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.storage.documents import digest
from clickmill.units import format_names
from clickmill.workspace.journal import TaskResult

UNALIGNED_ROWS = (
    "The columns of --keep cannot be lined up with the other cells, as happens with a stray quote "
    "or a repeated header.\nRemove that from the input, or keep only the label and the features."
)


def sort_kept_columns(schema: Schema, keep: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the names that the schema's own reader gives, in its spelling, and the others."""
    known = schema.log.inputs if schema.log else schema.fields(labelled=True)
    by_lower_case = {name.lower(): name for name in known}
    names = list(dict.fromkeys(by_lower_case.get(name.lower(), name) for name in keep))
    own = [name for name in names if schema.log or name in known]
    return own, [name for name in names if name not in own]


def in_given_order(keep: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns the names that `sort_kept_columns` gave, in the order in which --keep has them."""
    given = [name.lower() for name in keep]
    return sorted(names, key=lambda name: given.index(name.lower()))


def kept_steps(days: Sequence[Day], names: Sequence[str], chunk_folder: Path) -> Iterator[Step]:
    """Yields the steps that write these columns of the days, in row order."""
    columns = tuple(LogColumn(name=name, role="category", inputs=(name,)) for name in names)
    schema = Schema.from_log(LogSchema(columns=columns))
    for day in days if names else ():
        try:
            splits = cut_day(day, PART_ROWS, schema)
        except DataError:
            raise DataError(
                f"--keep names {format_names(names)}, and {day} has no header with that.\n"
                "Name columns that every input has."
            ) from None
        for split in splits:
            yield split_step(
                split, digest(names), partial(_write_columns, tuple(names)), chunk_folder
            )


def _write_columns(names: Sequence[str], split: InputSplit, chunk_path: Path) -> TaskResult:
    reader = SplitReader(split, ReadSettings())
    try:
        row_count = write_chunk(chunk_path, reader.read_with(partial(_read_columns, names)))
    except DataError as error:  # Its advice is for schema files.
        raise DataError(f"{str(error).splitlines()[0]}\n{UNALIGNED_ROWS}") from None
    return chunk_result(chunk_path, row_count)


def _read_columns(
    names: Sequence[str], split: InputSplit, state: ReadState
) -> Generator[pa.Table, None, None]:
    from clickmill.jobs.row_output.log_rows import kept_column
    from clickmill.sources.readers.logs import read_batches

    with closing(read_batches(split, state, names)) as batches:
        for batch in batches:
            yield pa.table({name: kept_column(batch, name) for name in names})
