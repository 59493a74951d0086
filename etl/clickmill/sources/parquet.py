"""Reads raw rows from Parquet, matching columns by name."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends import backend
from clickmill.errors import DataError
from clickmill.schema import CRITEO, Block
from clickmill.sources.columns import fill_column, match_columns

BATCH_ROWS = 1 << 16
READ_BUFFER_BYTES = 1 << 18
"""Without one, pyarrow loads a column's whole row group, however large that is."""
DICTIONARY_BYTES_PER_ROW = 3
"""A column chunk this small is mostly dictionary codes, and fastest to read as such."""


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        reason = str(error).strip().splitlines()[0]
        raise DataError(
            f"{path} is damaged or cut short, and cannot be read as Parquet ({reason}).\n"
            "Get the file again."
        ) from None


def open_parquet(path: Path, **options: object) -> pq.ParquetFile:
    return pq.ParquetFile(
        path,
        buffer_size=READ_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        **options,
    )


def describe_parquet(path: Path) -> tuple[bool, list[int]]:
    """Whether the file has labels, and the rows in each row group."""
    with reading_parquet(path), open_parquet(path) as file:
        labelled = CRITEO.label in match_columns(file.schema_arrow, str(path))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return labelled, [group.num_rows for group in groups]


def read_row_groups(path: Path, groups: range, part_rows: int) -> Generator[Block, None, None]:
    """The rows of some row groups, as blocks of nearly equal size."""
    with reading_parquet(path):
        metadata = pq.read_metadata(path)
        with open_parquet(
            path, metadata=metadata, read_dictionary=_coded(metadata, groups)
        ) as file:
            yield from _blocks(file, path, groups, part_rows)


def _coded(metadata: pq.FileMetaData, groups: range) -> list[str]:
    group = max(map(metadata.row_group, groups), key=lambda each: int(each.num_rows))
    return [
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.total_uncompressed_size < DICTIONARY_BYTES_PER_ROW * group.num_rows
    ]


def _blocks(file: pq.ParquetFile, path: Path, groups: range, part_rows: int) -> Iterator[Block]:
    names = match_columns(file.schema_arrow, str(path))
    sizes = [file.metadata.row_group(group).num_rows for group in range(groups.stop)]
    rows_before, rows = sum(sizes[: groups.start]), sum(sizes[groups.start :])
    block_rows = -(-rows // -(-rows // part_rows))
    block = backend().scratch_block(block_rows, labelled=CRITEO.label in names)
    row = 0

    def place(index: int) -> str:
        return f"{path}, row {rows_before + row + index + 1:,}"

    batches = file.iter_batches(
        min(BATCH_ROWS, block_rows), list(groups), list(names.values()), use_threads=False
    )
    for batch in batches:
        while batch.num_rows:
            fitting, batch = batch.slice(0, block_rows - row), batch.slice(block_rows - row)
            for name, stored in names.items():
                fill_column(block, row, name, fitting.column(stored), place)
            row += fitting.num_rows
            if row == block_rows:
                yield block
                rows_before, row = rows_before + row, 0
    if row:
        yield block.head(row)
