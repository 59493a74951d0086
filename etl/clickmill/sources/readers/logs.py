"""Reads a user's own log in any of its formats, by the schema that the user gave."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import pyarrow as pa
from msgspec import structs

from clickmill.errors import DataError
from clickmill.log_schema import LABEL, NUMERIC, WEIGHT, LogSchema
from clickmill.schema import Schema
from clickmill.sources.file_format import FileProbe
from clickmill.sources.logs.formats.base import Batches, LogFile, RawBatch, match_columns
from clickmill.sources.logs.formats.selection import recognize
from clickmill.sources.logs.rows import ALL_ROLES, convert_rows, side_tables_in
from clickmill.sources.problems import Rejection
from clickmill.sources.readers.base import FileInfo, InputSplit, Items, Reader, ReadState, Span
from clickmill.units import format_names


@dataclass(frozen=True)
class LogDetails:
    """Where a file has the columns that the schema reads."""

    file: LogFile
    names: Mapping[str, str]
    """The file's name of each column that it has, by the schema's name."""
    constants: Mapping[str, str]
    """The value of each column that comes from the file's partition folders."""

    @classmethod
    def of(cls, file: LogFile, wanted: Iterable[str]) -> "LogDetails":
        """Finds as many of the wanted columns as the file and its folders have."""
        wanted = list(wanted)
        source = str(file.file)
        names = match_columns(wanted, file.columns, source)
        partitions = dict(file.file.partitions)
        keys = match_columns(set(wanted) - names.keys(), list(partitions), source)
        return cls(file, names, {name: partitions[keys[name]] for name in wanted if name in keys})

    def absent(self, names: Iterable[str]) -> list[str]:
        """Returns those of the names that neither the file nor its folders have."""
        return [name for name in names if name not in self.names and name not in self.constants]

    def require(self, names: Iterable[str]) -> None:
        """Raises a DataError unless all of these columns are there."""
        if absent := self.absent(names):
            raise missing_columns_error(str(self.file.file), absent, self.file.columns)

    def schema_for_file(self, log: LogSchema) -> LogSchema:
        """Returns the schema with a decimal comma, if it names no mark and the file has that."""
        numeric = [column.name for column in log.with_role(NUMERIC, WEIGHT) if not column.sql]
        numeric += [name for name, sql_type in log.types if sql_type == "float"]
        if log.file.decimal or self.file.decimal_commas.isdisjoint(map(self.names.get, numeric)):
            return log
        return structs.replace(log, file=structs.replace(log.file, decimal=","))

    def file_info(self, *, labelled: bool, description: str) -> FileInfo:
        """Returns what `Reader.inspect` has to return for this file."""
        used = set(self.names.values())
        return FileInfo(
            description=description,
            labelled=labelled,
            expected_rows=self.file.expected_rows,
            codecs=self.file.codecs,
            is_sequential=self.file.is_sequential,
            unused_columns=tuple(name for name in self.file.columns if name not in used),
            details=self,
        )


class LogReader(Reader):
    """The reader for every schema that comes from a schema file. Its blocks are `LogRows`."""

    def recognizes(self, first_bytes: bytes) -> bool:
        """Accepts any file. `inspect` tells the formats apart."""
        return True

    def inspect(self, probe: FileProbe, schema: Schema) -> FileInfo:
        log = _log_of(schema)
        label_inputs = [name for name in log.inputs_of(LABEL) if name not in log.feature_inputs]
        file = recognize(probe, log.file, log.inputs, label_inputs)
        details = LogDetails.of(file, log.inputs)
        if not file.expected_rows:
            return details.file_info(labelled=False, description="empty")
        labelled = bool(schema.label) and not details.absent(label_inputs)
        description = f"{file.description}, {'with' if labelled else 'without'} labels"

        absent_features = details.absent(log.feature_inputs)
        if file.may_omit_columns and len(absent_features) < len(log.feature_inputs):
            unseen = details.absent(name for name in log.inputs if name not in label_inputs)
            details = replace(details, names={**details.names, **{name: name for name in unseen}})
            if absent_features:
                description += f", and without {format_names(absent_features)} in its first lines"
        details.require(log.feature_inputs)
        if len(details.absent(label_inputs)) < len(label_inputs):  # It has only some of the labels.
            details.require(label_inputs)
        return details.file_info(labelled=labelled, description=description)

    def split(self, info: FileInfo, file_size: int, part_rows: int, schema: Schema) -> list[Span]:
        details: LogDetails = info.details
        return details.file.spans(file_size, part_rows)

    def read(self, split: InputSplit, state: ReadState) -> Items:
        details: LogDetails = split.info.details
        log = details.schema_for_file(_log_of(split.schema))
        roles = list(ALL_ROLES)
        use_filter = True
        if split.schema.label and not split.labelled:  # Such rows are there to be scored.
            roles = [role for role in roles if role not in (LABEL, WEIGHT)]
            use_filter = not details.absent(log.where_inputs)
        names = [*log.inputs_of(*roles), *(log.where_inputs if use_filter else ())]
        if split.expected_rows:
            details.require(names)
        side_tables = side_tables_in(split.side_tables)
        with closing(read_batches(split, state, names)) as batches:
            for batch in batches:
                rows, _ = convert_rows(
                    batch.table,
                    log,
                    side_tables,
                    batch.bad_rows,
                    roles=roles,
                    use_filter=use_filter,
                )
                rejections = reject_bad_rows(batch, state)
                del batch  # The raw cells are freed before the rows are counted.
                yield from rejections
                if len(rows):
                    yield rows


def read_batches(split: InputSplit, state: ReadState, names: Iterable[str]) -> Batches:
    """Yields the split's raw rows, with those of the named columns that it has."""
    details: LogDetails = split.info.details
    wanted = set(names)
    in_file = {name: actual for name, actual in details.names.items() if name in wanted}
    constants = {name: value for name, value in details.constants.items() if name in wanted}

    def with_constants(batch: RawBatch) -> RawBatch:
        row_count = len(batch.bad_rows.is_bad)
        columns = dict(zip(batch.table.column_names, batch.table.columns, strict=True))
        columns |= {name: pa.repeat(value, row_count) for name, value in constants.items()}
        return replace(batch, table=pa.table(columns))

    with closing(details.file.read(split, state, in_file)) as batches:
        yield from map(with_constants, batches)


def reject_bad_rows(batch: RawBatch, state: ReadState) -> list[Rejection]:
    """Returns the batch's bad rows if they are to be skipped, and otherwise raises at one."""
    rejections = []
    for row in batch.bad_rows.rows:
        problem = batch.bad_rows.problem(row)
        line = batch.line_of(row)
        if not state.skip_bad_rows:
            raise problem.to_error(batch.locate(line))
        rejections.append(Rejection(line, problem.column, problem.reason, batch.text_of(row)))
    state.position.rejected += len(rejections)
    return rejections


def missing_columns_error(source: str, absent: Sequence[str], columns: Sequence[str]) -> DataError:
    """Returns the error to raise for rows that lack columns of the schema."""
    return DataError(
        f"{source} has no column {format_names(absent)}. Its columns are {format_names(columns)}.\n"
        "Add what is missing, or change the schema."
    )


def _log_of(schema: Schema) -> LogSchema:
    assert schema.log is not None
    return schema.log
