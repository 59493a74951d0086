"""Reads raw rows from Parquet, matching columns by name."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends import host
from clickmill.backends.steps import Backend, Position, RowGroups, Rows, UnusualChunkError
from clickmill.errors import DataError
from clickmill.remote.urls import Place
from clickmill.schema import CRITEO, LABEL_ROLE, Block
from clickmill.sources import columns, fractions
from clickmill.sources.chunks import is_ordinary
from clickmill.sources.headers import match_file_names
from clickmill.sources.problems import Rejection, as_text

BATCH_ROWS = 1 << 16
SAMPLE_ROWS = 4096
READ_BUFFER_BYTES = 1 << 18
"""Without one, pyarrow loads a column's whole row group, however large that is."""
DICTIONARY_BYTES_PER_ROW = 3
"""A column chunk this small is mostly dictionary codes, and fastest to read as such."""


@contextmanager
def open_parquet(path: Place, **options: object) -> Iterator[pq.ParquetFile]:
    """Damage that shows while the file is open is reported as such."""
    try:
        with ExitStack() as stack:
            is_local = isinstance(path, Path)
            yield stack.enter_context(
                pq.ParquetFile(
                    path if is_local else stack.enter_context(path.open("rb")),
                    buffer_size=READ_BUFFER_BYTES,
                    pre_buffer=not is_local,  # Few large requests, rather than many small ones.
                    page_checksum_verification=True,
                    **options,
                )
            )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        reason = str(error).strip().splitlines()[0]
        raise DataError(
            f"{path} is damaged or cut short, and cannot be read as Parquet ({reason}).\n"
            "Get the file again."
        ) from None


def describe_parquet(path: Place, *, may_be_prepared: bool = False) -> tuple[bool, list[int]]:
    """Whether the file has labels, and the rows in each row group."""
    with open_parquet(path) as file:
        if not may_be_prepared and b"clickmill.transform" in (file.metadata.metadata or {}):
            raise DataError(
                f"{path} is prepared already: clickmill wrote it.\nGive the raw logs. To cluster "
                "these rows, give their workspace as --base-dir."
            )
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return LABEL_ROLE in _names(file, path), [group.num_rows for group in groups]


def is_synthetic(path: Place) -> bool:
    with open_parquet(path) as file:
        return bool((file.metadata.metadata or {}).get(b"clickmill.synthetic") == b"true")


def is_normalized(path: Place) -> bool:
    with open_parquet(path) as file:
        names = _names(file, path)
        batches = file.iter_batches(SAMPLE_ROWS, columns=list(names.values()), use_threads=False)
        return fractions.has_fractions(next(batches), names)


def read_row_groups(
    backend: Backend,
    path: Place,
    groups: range,
    part_rows: int,
    position: Position,
    *,
    skip_bad_rows: bool,
    fractional: bool = False,
) -> Generator[Rows | Rejection, None, None]:
    """The rows of some row groups, as blocks of nearly equal size."""
    with open_parquet(path) as file:
        metadata, names = file.metadata, _names(file, path)
    sizes = [metadata.row_group(group).num_rows for group in range(groups.stop)]
    rows_before, rows = sum(sizes[: groups.start]), sum(sizes[groups.start :])
    block_rows = -(-rows // -(-rows // part_rows))
    stored = RowGroups(path, metadata, groups, names)
    if not fractional and is_ordinary(stored, part_rows):
        with suppress(UnusualChunkError):
            for part in backend.read_parquet(stored, CRITEO, block_rows, part_rows):
                position.lines += len(part)
                yield part
            return
    block, row = host().scratch_block(CRITEO, block_rows, labelled=LABEL_ROLE in names), 0
    short_hashes = cache(lambda: _has_short_hashes(path, names))
    with open_parquet(path, metadata=metadata, read_dictionary=_coded(metadata, groups)) as file:
        batches = file.iter_batches(
            min(BATCH_ROWS, block_rows), list(groups), list(names.values()), use_threads=False
        )
        if fractional:
            batches = (fractions.as_integers(batch, names, str(path)) for batch in batches)
        for rest in _after(batches, position.lines):
            while rest.num_rows:
                batch, rest = rest.slice(0, block_rows - row), rest.slice(block_rows - row)
                faults = columns.fill_rows(block, row, batch, names)
                if faults and short_hashes():
                    faults = columns.fill_rows(block, row, batch, names, short_hashes=True)
                bad = np.flatnonzero(np.any(list(faults.values()), axis=0))
                for index in map(int, bad):
                    line = position.lines + index + 1
                    problem = columns.row_problem(batch, names, faults, index)
                    if not skip_bad_rows:
                        raise problem.at(f"{path}, row {rows_before + line:,}")
                    yield Rejection(line, problem.column, problem.reason, _as_line(batch, index))
                if faults:
                    _close_gaps(block, row, np.delete(np.arange(batch.num_rows), bad))
                position.lines += batch.num_rows
                position.rejected += len(bad)
                row += batch.num_rows - len(bad)
                if row == block_rows:
                    yield backend.from_host(block)
                    row = 0
    if row:
        yield backend.from_host(block.head(row))


def _after(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch.slice(min(rows, batch.num_rows))
        rows = max(0, rows - batch.num_rows)


def _names(file: pq.ParquetFile, path: Place) -> columns.Names:
    schema = file.schema_arrow
    return columns.typed_columns(schema, match_file_names(schema.names, str(path)), str(path))


def _has_short_hashes(path: Place, names: columns.Names) -> bool:
    """Decided from the file's first rows, whichever of its stretches asks."""
    with open_parquet(path) as file:
        batches = file.iter_batches(SAMPLE_ROWS, columns=list(names.values()), use_threads=False)
        return columns.has_short_hashes(next(batches), names, str(path))


def _coded(metadata: pq.FileMetaData, groups: range) -> list[str]:
    group = max(map(metadata.row_group, groups), key=lambda each: int(each.num_rows))
    return [
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.total_uncompressed_size < DICTIONARY_BYTES_PER_ROW * group.num_rows
    ]


def _as_line(batch: pa.RecordBatch, index: int) -> str:
    cells = (columns.cells_of(column)[0] for column in batch.slice(index, 1).columns)
    return "\t".join(
        as_text(cell) if isinstance(cell, bytes) else "" if cell is None else str(cell)
        for cell in cells
    )


def _close_gaps(block: Block, row: int, kept: np.ndarray) -> None:
    for array in block.labels, block.keys, block.missing:
        array[..., row : row + len(kept)] = array[..., row + kept]
