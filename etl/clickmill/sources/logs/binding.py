"""Binds a schema to a log: finds where each column comes from, and settles what was left open.

It looks at the first rows once. What it decides is stored with the schema, so that no result can
depend on how later rows are divided into files, parts or requests.
"""

import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from clickmill.errors import DataError, UsageError
from clickmill.log_schema import (
    CATEGORY,
    ID,
    LABEL,
    NUMERIC,
    TIME,
    WEIGHT,
    FileSettings,
    Join,
    LogColumn,
    LogSchema,
)
from clickmill.schema import FULL_PART_ROWS
from clickmill.sources.file_format import FileProbe, RawFile
from clickmill.sources.logs import categories, joins, numbers, sql, times
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.cells import Cells, is_text, plain_array
from clickmill.sources.logs.formats.base import LogFile, RawBatch, fold, match_columns
from clickmill.sources.logs.formats.selection import recognize
from clickmill.sources.logs.rows import FEATURE_ROLES, RowSource
from clickmill.sources.logs.sampling import Sample, read_sample, read_whole_file
from clickmill.sources.logs.sql_types import choose_sql_types, with_types
from clickmill.sources.logs.value_kinds import SampledValues
from clickmill.sources.readers.logs import missing_columns_error
from clickmill.storage.documents import DIGEST_LENGTH
from clickmill.storage.remote.urls import parse_location

SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class BoundSchema:
    """A schema whose bound fields are filled in, and the copies of its side tables."""

    schema: LogSchema
    tables: dict[str, bytes]
    """The content of each copy, by the name of its file."""
    warnings: list[str]


def bind_schema(
    schema: LogSchema, files: Sequence[RawFile], source: str, folder: Path
) -> BoundSchema:
    """Binds a schema to the log in these files. Messages call the schema `source`.

    The paths of its side tables are relative to `folder`.
    """
    mentions = _mentioned_names(schema, source)
    wanted = _distinct_names(
        [
            *(column.name for column in schema.columns if not column.sql and not column.cross),
            *(name for join in schema.joins for name in join.on),
            *(name for names in mentions.values() for name in names),
            *(name for column in schema.columns for name in column.cross),
        ]
    )
    labels = [column.name for column in schema.with_role(LABEL)]
    sample = read_sample(files, schema.file, wanted, labels, SAMPLE_ROWS)
    scope = _Scope(sample, source)

    tables = {}
    bound_joins = []
    for join in schema.joins:
        bound_join, content = _bind_join(join, schema, wanted, scope, folder)
        tables[bound_join.table] = content
        bound_joins.append(bound_join)
    where_reads = scope.known(mentions.get(None, ()))
    schema = replace(
        schema,
        joins=tuple(bound_joins),
        where_reads=where_reads,
        where_inputs=scope.inputs_of(where_reads),
        columns=_bind_names(schema, mentions, scope),
    )

    rows = RowSource(sample.columns, sample.row_count, schema, BadRows(sample.row_count))
    rows.join(lambda name: joins.decode_side_table(pq.ParquetFile(io.BytesIO(tables[name]))))
    types = choose_sql_types(rows, source)
    rows = with_types(rows, dict(types))
    columns = tuple(_settle_column(column, rows, sample) for column in schema.columns)
    warnings = list(_leak_warnings(schema, sample))
    return BoundSchema(replace(schema, types=types, columns=columns), tables, warnings)


def _leak_warnings(schema: LogSchema, sample: Sample) -> Iterator[str]:
    """Yields a sentence for each feature that comes from all the raw columns of a label."""
    for label in schema.with_role(LABEL):
        sources = set(label.reads if label.sql else [label.name])
        if sources and sources <= sample.columns.keys():  # A joined label only shares its key.
            for feature in schema.with_role(*FEATURE_ROLES):
                if sources <= set(feature.inputs):
                    yield (
                        f"The feature {feature.name} comes from the same column as the label "
                        f"{label.name}, so it may give that label away."
                    )


class _Scope:
    """The columns that can be named so far, each with the log's columns that it comes from."""

    def __init__(self, sample: Sample, source: str) -> None:
        self.sample = sample
        self.source = source
        self.inputs: dict[str, tuple[str, ...]] = {name: (name,) for name in sample.columns}

    def known(self, names: Iterable[str]) -> tuple[str, ...]:
        """Returns the scope's spelling of those names that it has."""
        matches = match_columns(names, list(self.inputs), self.source)
        return tuple(dict.fromkeys(matches.values()))

    def require(self, names: Sequence[str]) -> tuple[str, ...]:
        """Returns the scope's spelling of each name, or raises a DataError if it lacks one."""
        matches = match_columns(names, list(self.inputs), self.source)
        if absent := [name for name in names if name not in matches]:
            raise missing_columns_error(self.sample.source, absent, self.sample.files[0].columns)
        return tuple(matches[name] for name in names)

    def inputs_of(self, names: Iterable[str]) -> tuple[str, ...]:
        """Returns the log's columns that these come from."""
        return tuple(dict.fromkeys(raw for name in names for raw in self.inputs[name]))


def _mentioned_names(schema: LogSchema, source: str) -> dict[str | None, list[str]]:
    """Returns the names in each column's SQL by the column's name, and in `where` under None."""
    expressions: dict[str | None, str] = {None: schema.where}
    expressions |= {column.name: column.sql for column in schema.columns}
    mentions = {}
    for name, expression in expressions.items():
        try:
            if expression:
                mentions[name] = sql.referenced_names(expression)
        except sql.SqlError as error:
            raise UsageError(
                f"{source}, {name or 'where'}: the SQL cannot be run: {error}.\nCorrect it."
            ) from None
    return mentions


def _distinct_names(names: Sequence[str]) -> list[str]:
    """Returns the names without repeats. As in SQL, letter case makes no difference."""
    by_folded: dict[str, str] = {}
    for name in names:
        by_folded.setdefault(fold(name), name)
    return list(by_folded.values())


def _bind_names(
    schema: LogSchema, mentions: dict[str | None, list[str]], scope: _Scope
) -> tuple[LogColumn, ...]:
    """Fills in each column's `reads` and `inputs`. Crosses come last, as in reading."""
    plain_names = [column.name for column in schema.columns if not column.sql and not column.cross]
    if len(_distinct_names(plain_names)) < len(plain_names):
        raise UsageError(
            f"{scope.source}: two columns have names that differ only in letter case.\n"
            "Leave one out, or rename it in the log."
        )
    scope.require(plain_names)
    bound = {}
    for column in schema.columns:
        if not column.cross:
            reads = scope.known(mentions[column.name]) if column.sql else ()
            inputs = scope.inputs_of(reads if column.sql else [column.name])
            bound[column.name] = replace(column, reads=reads, inputs=inputs)
            scope.inputs.setdefault(column.name, inputs)
    for column in list(bound.values()):
        scope.inputs |= dict.fromkeys(map(column.part_name, column.parts), column.inputs)
        if column.role == CATEGORY:
            scope.inputs[column.name] = column.inputs
    for column in schema.columns:
        if column.cross:
            cross = scope.require(column.cross)
            inputs = scope.inputs[column.name] = scope.inputs_of(cross)
            bound[column.name] = replace(column, cross=cross, inputs=inputs)
    return tuple(bound[column.name] for column in schema.columns)


def _bind_join(
    join: Join, schema: LogSchema, wanted: Sequence[str], scope: _Scope, folder: Path
) -> tuple[Join, bytes]:
    """Reads a side table, and adds its wanted columns to the scope."""
    on = scope.require(join.on)
    keys = join.right_on or join.on
    path = parse_location(join.path, folder)
    if not path.is_file():
        raise DataError(
            f"The side table {path} does not exist.\nCorrect its path in {scope.source}."
        )
    file = recognize(FileProbe(RawFile(path)), join.file, _distinct_names([*keys, *wanted]))
    if absent := set(keys) - match_columns(keys, file.columns, str(path)).keys():
        raise missing_columns_error(str(path), sorted(absent), file.columns)
    key_names = set(map(fold, keys))
    names = match_columns(wanted, file.columns, str(path))
    names = {name: actual for name, actual in names.items() if fold(name) not in key_names}
    if clashes := [name for name in names if name in scope.inputs]:
        raise DataError(
            f'Both the log and the side table {path} have a column "{clashes[0]}".\n'
            "Rename it in one of them."
        )

    used = [column for column in schema.columns if column.name in names and not column.sql]
    table = _read_side_table(file, [*keys, *names], used, join.file)
    key_columns = {name: plain_array(table[name]) for name in keys}
    key = joins.key_column(key_columns, BadRows(len(table)))
    content = joins.encode_side_table(key, table.select(list(names)), str(path))
    scope.inputs |= dict.fromkeys(names, scope.inputs_of(on))
    file_name = f"{hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]}.parquet"
    # The copy replaces the path, which may hold a secret and must not get into a model.
    return Join(on=on, file=join.file, columns=tuple(names), table=file_name), content


def _read_side_table(
    file: LogFile, names: Sequence[str], used: Sequence[LogColumn], settings: FileSettings
) -> pa.Table:
    """Reads a side table. Its numbers and times are checked now, while their lines are known."""
    tables = []
    with closing(read_whole_file(file, names, FULL_PART_ROWS)) as batches:
        for batch in batches:
            tables.append(pa.table({name: _checked_column(batch, name) for name in names}))
            for column in used:
                _check_cells(batch, column, settings)
            for row in batch.bad_rows.rows:
                location = batch.locate(batch.line_of(row))
                raise batch.bad_rows.problem(row).to_error(location, skippable=False)
    if not tables:
        raise DataError(f"The side table {file.file} holds no rows.\nGet it again.")
    return pa.concat_tables(tables, promote_options="permissive")


def _check_cells(batch: RawBatch, column: LogColumn, settings: FileSettings) -> None:
    if column.role not in (NUMERIC, WEIGHT, TIME):
        return
    settings = column.settings_in(settings)
    cells = Cells.of(column.name, batch.table[column.name], batch.bad_rows)
    if column.role == TIME:
        times.to_times(cells, column.format, settings)
    else:
        numbers.to_numbers(cells, settings)


def _checked_column(batch: RawBatch, name: str) -> pa.Array:
    """Returns a column of a side table, and reports any text in it that is not UTF-8."""
    column = plain_array(batch.table[name])
    if not is_text(column.type):
        return column
    return Cells.one_for_each_row(name, column, batch.bad_rows).decoded()


def _settle_column(column: LogColumn, rows: RowSource, sample: Sample) -> LogColumn:
    """Decides an id's type, and whether a category holds whole numbers or booleans."""
    if column.cross:
        return column
    values = rows.derive(column) if column.sql else rows.columns[column.name]
    if column.role == ID and not column.type:
        data_type = values.type if column.sql else sample.types.get(column.name, values.type)
        return replace(column, type=_id_type(data_type))
    if column.role != CATEGORY:
        return column
    missing = rows.settings(column.name).missing or ()
    if column.list:
        lists = categories.to_lists(column.name, values, column.list, missing, rows.bad_rows)
        values = plain_array(pc.list_flatten(lists))
    cells = Cells.of(column.name, values, BadRows(len(values)))
    # A stray "nan" is a value of a category, but says nothing about the kind of its other values.
    sampled = SampledValues(cells, FileSettings(missing=(*missing, *numbers.DEFAULT_MISSING)))
    if sampled.is_boolean and not column.list:
        column = replace(column, booleans=_boolean_spellings(sampled.texts.drop_null()[0].as_py()))
    if column.whole_numbers is None:
        column = replace(column, whole_numbers=sampled.is_whole)
    return column


def _boolean_spellings(example: str) -> tuple[str, str]:
    """Returns false and true in the letter case of the example."""
    if example.isupper():
        return "FALSE", "TRUE"
    return ("False", "True") if example.istitle() else ("false", "true")


def _id_type(data_type: pa.DataType) -> str:
    """Returns the name of the type in which ids are written. Any unusual type becomes text."""
    is_kept = pa.types.is_integer(data_type) or data_type in (pa.float64(), pa.bool_(), pa.date32())
    if pa.types.is_timestamp(data_type) and not data_type.tz:
        is_kept = True
    return str(data_type) if is_kept else "string"
