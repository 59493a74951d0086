"""Reads raw rows from Parquet files, whose columns are matched by name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends.parquet_chunks import PARQUET_MAGIC
from clickmill.backends.steps import RowGroups, UnsupportedEncodingError
from clickmill.errors import DataError
from clickmill.schema import LABEL_ROLE, Schema
from clickmill.sources.column_names import MIN_LABEL_ROWS
from clickmill.sources.discovery.partitions import Partitions
from clickmill.sources.file_format import FileProbe, RawFile, is_parquet, nested_format_error
from clickmill.sources.parquet import columns, float_columns
from clickmill.sources.parquet.fast_path import can_use_fast_path
from clickmill.sources.parquet.files import open_parquet, read_footer
from clickmill.sources.parquet.names import match_parquet_names
from clickmill.sources.parquet.partition_columns import Constants, parse_constants
from clickmill.sources.parquet.prepared_ids import refuse_ids
from clickmill.sources.parquet.slow_path import (
    BATCH_ROWS,
    SAMPLE_ROWS,
    read_first_rows,
    read_with_pyarrow,
)
from clickmill.sources.readers.base import FileInfo, InputSplit, Items, Reader, ReadState, Span
from clickmill.storage.files import NO_CHECKSUM, FileFingerprint, fingerprint_file
from clickmill.storage.remote.urls import Location


class ParquetFormat(NamedTuple):
    """The columns and row groups of a Parquet file."""

    names: columns.NamesByRole
    """The name of each role's column. It is empty for a file without rows."""
    group_rows: list[int]
    """The number of rows in each row group."""
    constants: Constants = ()
    """The columns that the file lacks, and whose values come from its partition folders."""


class ParquetReader(Reader):
    """The reader for Parquet. Its input splits are ranges of row groups."""

    def recognizes(self, first_bytes: bytes) -> bool:
        return first_bytes.startswith(PARQUET_MAGIC)

    def inspect(self, probe: FileProbe, schema: Schema) -> FileInfo:
        file = probe.file
        if probe.is_wrapped:  # Reading Parquet takes random access.
            raise nested_format_error(file, "Parquet")
        parquet = describe_parquet(
            file.path, schema, file.partitions, may_be_prepared=probe.may_be_prepared
        )
        roles = [*parquet.names, *(constant.role for constant in parquet.constants)]
        labelled = LABEL_ROLE in roles
        row_count = sum(parquet.group_rows)
        if not row_count:
            description = "Parquet, empty"
        elif labelled:
            description = "Parquet, with labels"
        else:
            description = "Parquet, without labels"
        return FileInfo(
            description=description,
            labelled=labelled,
            expected_rows=row_count,
            is_sequential=False,
            constants=parquet.constants,
            details=parquet,
        )

    def split(self, info: FileInfo, file_size: int, part_rows: int, schema: Schema) -> list[Span]:
        return group_spans(info.details.group_rows, part_rows)

    def read(self, split: InputSplit, state: ReadState) -> Items:
        """Lets the backend decode the pages if it can, and otherwise uses pyarrow."""
        state.stored, state.content = parquet_fingerprints(split)
        if not split.expected_rows:
            return
        path = split.file.path
        schema = split.schema
        groups = range(split.start, split.stop)
        names = split.info.details.names
        row_groups = RowGroups(path, read_footer(path), groups, names, state.only_for_counting)
        # The blocks are of nearly equal size.
        block_count = -(-row_groups.rows // split.part_rows)
        block_rows = -(-row_groups.rows // block_count)
        if not split.fractional and can_use_fast_path(row_groups, split.part_rows, schema):
            # If the backend gives up midway, pyarrow continues from the position.
            with suppress(UnsupportedEncodingError):
                blocks = state.backend.read_parquet(row_groups, schema, block_rows, split.part_rows)
                for block in blocks:
                    state.position.lines += len(block)
                    yield block
                return
        yield from read_with_pyarrow(
            state.backend,
            row_groups,
            block_rows,
            state.position,
            schema,
            skip_bad_rows=state.skip_bad_rows,
            fractional=split.fractional,
        )

    def is_normalized(self, file: RawFile, info: FileInfo, schema: Schema) -> bool:
        """Looks for a dense value with a fraction. Normalized rows usually show one at once."""
        with open_parquet(file.path) as parquet:
            arrow_schema = parquet.schema_arrow
            float_names = {
                role: name
                for role, name in info.details.names.items()
                if schema.is_dense(role) and pa.types.is_floating(arrow_schema.field(name).type)
            }
            if not float_names:
                return False
            batches = parquet.iter_batches(
                BATCH_ROWS, columns=list(float_names.values()), use_threads=False
            )
            return any(float_columns.has_fractions(batch, float_names, schema) for batch in batches)


def group_spans(group_rows: Sequence[int], part_rows: int) -> list[Span]:
    """Joins consecutive row groups while they fit one part. A row group is never divided."""
    spans = [Span(0, 0, 0)]
    for group, row_count in enumerate(group_rows):
        last = spans[-1]
        if last.expected_rows and last.expected_rows + row_count > part_rows:
            spans.append(Span(group, group + 1, row_count))
        else:
            spans[-1] = Span(last.start, group + 1, last.expected_rows + row_count)
    return spans


def describe_parquet(
    path: Location, schema: Schema, partitions: Partitions = (), *, may_be_prepared: bool = False
) -> ParquetFormat:
    """Finds the column of each role, in the file or in the partitions above it.

    It raises a DataError if the columns do not fit the schema. Unless `may_be_prepared` is set, it
    also refuses rows that are already prepared.
    """
    footer = read_footer(path)
    file_name = str(path)
    if not may_be_prepared and b"clickmill.transform" in (footer.metadata or {}):
        raise DataError(
            f"{path} is prepared already: clickmill wrote it.\nUse the raw logs. To cluster "
            "these rows, pass their workspace as --base-dir."
        )
    with open_parquet(path, metadata=footer, pre_buffer=False) as file:
        group_rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        if not any(group_rows):
            return ParquetFormat({}, group_rows)
        arrow_schema = file.schema_arrow
        match = match_parquet_names(arrow_schema, partitions, file_name, schema)
        names = columns.check_column_types(
            arrow_schema, match.roles, file_name, schema, partial(_is_empty_column, file)
        )
        if not may_be_prepared:
            refuse_ids(arrow_schema, names, partial(_read_column, file), file_name, schema)
    if match.is_numbered and LABEL_ROLE not in {*names, *match.partition_values}:
        _check_first_column_is_not_label(path, names, schema)
    categorical = [name for role, name in names.items() if schema.is_categorical(role)]
    has_hex_strings = any(columns.is_text(arrow_schema.field(name).type) for name in categorical)
    constants = parse_constants(
        match.partition_values, file_name, schema, has_decimal_hashes=not has_hex_strings
    )
    return ParquetFormat(names, group_rows, constants)


def is_synthetic(path: Location) -> bool:
    """Returns whether the file is Parquet whose metadata says that its rows are synthetic."""
    if not is_parquet(RawFile(path)):
        return False
    return bool((read_footer(path).metadata or {}).get(b"clickmill.synthetic") == b"true")


def parquet_fingerprints(split: InputSplit) -> tuple[FileFingerprint, FileFingerprint]:
    """Returns the stored and the content fingerprint. The first split covers the whole file."""
    if split.start > 0:
        return FileFingerprint(0, 0), FileFingerprint(0, 0)
    path = split.file.path
    mtime, ctime = split.file_times
    if not isinstance(path, Path) and mtime == ctime:
        # For a remote file, equal times stand for the server's version tag. That identifies the
        # content, and a checksum would cost a second transfer.
        size = split.file_size
        return FileFingerprint(size, NO_CHECKSUM), FileFingerprint(size, mtime)
    fingerprint = fingerprint_file(path)
    return fingerprint, fingerprint


def _read_column(file: pq.ParquetFile, name: str) -> Iterator[pa.Array]:
    batches = file.iter_batches(SAMPLE_ROWS, columns=[name], use_threads=False)
    return (batch.column(name) for batch in batches)


def _is_empty_column(file: pq.ParquetFile, name: str) -> bool:
    """Returns whether the column has no value. Writers give such a column an arbitrary type."""
    return all(map(columns.is_all_missing, _read_column(file, name)))


def _check_first_column_is_not_label(
    path: Location, names: columns.NamesByRole, schema: Schema
) -> None:
    """Raises a DataError if the column that is taken for the first feature has only 0 and 1."""
    first_role = min(names)
    sample = read_first_rows(path, {first_role: names[first_role]}, schema)
    cells = columns.to_cells(sample.column(0))
    if len(cells) >= MIN_LABEL_ROWS and all(cell in (0, 1, b"0", b"1") for cell in cells):
        raise DataError(
            f"{path} has the {len(schema.features)} numbered columns of a log without labels, but "
            "the first is always 0 or 1, so it may have labels and lack a column.\nRestore the "
            "missing column, or give the columns their names."
        )
