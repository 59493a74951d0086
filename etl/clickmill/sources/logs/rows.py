"""Turns a table of raw cells into the rows that are counted and encoded.

`prepare`, `Transform.apply`, `predict` and the server all come through here, so they derive the
same values. The order is: joins, the row filter, SQL columns, each column's role, and crosses.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array, DistinctColumn, LogRows
from clickmill.log_schema import (
    CATEGORY,
    ID,
    LABEL,
    NUMERIC,
    TIME,
    WEIGHT,
    FileSettings,
    LogColumn,
    LogSchema,
)
from clickmill.sources.logs import categories, numbers, sql, times
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.cells import (
    TEXT,
    Cells,
    as_mask,
    is_empty,
    is_text,
    is_visible_ascii,
    plain_array,
    seldom_repeats,
)
from clickmill.sources.logs.joins import joined_columns, load_side_table
from clickmill.storage.arrow import numbers_to_arrow, text_buffers

FEATURE_ROLES = NUMERIC, CATEGORY, TIME
ALL_ROLES = LABEL, ID, WEIGHT, *FEATURE_ROLES

SideTables = Callable[[str], Sequence[pa.Array]]
"""A function that returns the columns of a side table's copy, given the name of its file."""


def side_tables_in(folder: Path | None) -> SideTables:
    """Returns the loader of the copies in this folder. There is none if nothing is joined."""

    def load(name: str) -> Sequence[pa.Array]:
        assert folder is not None
        return load_side_table(folder / name)

    return load


def convert_rows(
    table: pa.Table,
    schema: LogSchema,
    side_tables: SideTables,
    bad_rows: BadRows,
    *,
    roles: Collection[str] = ALL_ROLES,
    use_filter: bool = True,
) -> tuple[LogRows, Array]:
    """Returns the converted columns of these roles, and the indices of the rows that they hold.

    `table` has the log's columns under the schema's names. The rows that are bad or that fail the
    filter are left out, and the bad ones are added to `bad_rows`.
    """
    columns = {name: _unless_text(table[name]) for name in table.column_names}
    source = RowSource(columns, len(bad_rows.is_bad), schema, bad_rows)
    source.join(side_tables)
    is_kept = ~bad_rows.is_bad
    if use_filter and schema.where:
        condition = source.evaluate("where", schema.where, schema.where_reads)
        is_kept = as_mask(condition) & ~bad_rows.is_bad
    kept = np.flatnonzero(is_kept)
    while True:  # Bad rows are rare, so the good ones are simply converted again without them.
        subset = source.take(kept)
        rows = _convert_columns(subset, schema.with_role(*roles))
        bad_rows.absorb(subset.bad_rows, kept)
        if not subset.bad_rows.is_bad.any():
            return rows, kept
        kept = kept[~subset.bad_rows.is_bad]


def _unless_text(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Returns `plain_array`, but leaves text in its chunks, which `Cells` takes without a copy."""
    return column if is_text(column.type) else plain_array(column)


class RowSource:
    """The columns that a schema's entries can name: the log's, the joined and the derived ones."""

    def __init__(
        self, columns: Mapping[str, pa.Array], row_count: int, schema: LogSchema, bad_rows: BadRows
    ) -> None:
        self.columns = dict(columns)
        self.row_count = row_count
        self.schema = schema
        self.bad_rows = bad_rows
        self._definitions = {column.name: column for column in schema.columns}
        self._sql_columns: dict[str, pa.Array] = {}

    def take(self, rows: Array) -> "RowSource":
        """Returns the rows with these indices, none of which is marked as bad yet."""
        columns = self.columns
        if len(rows) < self.row_count:
            indices = numbers_to_arrow(rows)
            columns = {name: column.take(indices) for name, column in columns.items()}
        return RowSource(columns, len(rows), self.schema, BadRows(len(rows)))

    def join(self, side_tables: SideTables) -> None:
        """Adds the columns of each side table whose key is among the columns."""
        for join in self.schema.joins:
            if self.columns.keys() >= set(join.on):
                side_table = side_tables(join.table)
                self.columns |= joined_columns(join, side_table, self.columns, self.bad_rows)

    def settings(self, name: str) -> FileSettings:
        """Returns the settings of the file that a column comes from, with its own missing words."""
        settings = self.schema.file
        for join in self.schema.joins:
            if name in join.columns:
                settings = join.file
        definition = self._definitions.get(name)
        return definition.settings_in(settings) if definition else settings

    def cells(self, name: str, column: pa.Array | None = None) -> Cells:
        """Returns the distinct cells of the named column, or of `column` under that name."""
        return Cells.of(name, self.columns[name] if column is None else column, self.bad_rows)

    def derive(self, column: LogColumn) -> pa.Array:
        """Runs a column's SQL, and returns its result, which later entries can name too."""
        values = self.evaluate(column.name, column.sql, column.reads)
        self.add_derived(column.name, values)
        return values

    def add_derived(self, name: str, values: pa.Array) -> None:
        """Adds the result of some SQL as a column, unless a raw column has its name."""
        if name not in self.columns:
            self.columns[name] = self._sql_columns[name] = values

    def evaluate(self, name: str, expression: str, reads: Sequence[str]) -> pa.Array:
        """Returns an expression's value for each row."""
        return sql.evaluate(name, expression, self.sql_table(reads), self.bad_rows)

    def sql_table(self, names: Sequence[str]) -> pa.Table:
        """Returns the named columns in the types that the schema gives them for SQL."""
        for name in names:
            if name not in self._sql_columns:
                self._sql_columns[name] = self._with_sql_type(name, dict(self.schema.types)[name])
        columns = {name: self._sql_columns[name] for name in names}
        return pa.table(columns or {"row": np.zeros(self.row_count, np.int8)})

    def _with_sql_type(self, name: str, sql_type: str) -> pa.Array:
        settings = self.settings(name)
        definition = self._definitions.get(name)
        if definition and (definition.sql or definition.cross):  # The entry is not for this column.
            definition = None
        if sql_type == "list":
            separator = definition.list if definition and definition.list else True
            lists = categories.to_lists(
                name,
                plain_array(self.columns[name]),
                separator,
                settings.missing or (),
                self.bad_rows,
            )
            return lists.cast(pa.large_list(TEXT))

        cells = self.cells(name)
        remedy = f'Correct it, or give the column another type than "{sql_type}" under [types].'
        if sql_type == "float":
            if not definition or definition.role not in (NUMERIC, WEIGHT):
                numbers.reject_inexact_integers(cells, remedy)
            if pa.types.is_float32(cells.values.type):  # Its 0.1 is to equal the 0.1 in the SQL.
                cells = cells.with_values(cells.values.cast(TEXT))
            values = pa.array(numbers.to_numbers(cells, settings), from_pandas=True)
        elif sql_type in numbers.INTEGER_TYPES:
            values = numbers.to_integers(cells, settings, sql_type, remedy)
        elif sql_type == "boolean":
            values = numbers.to_booleans(cells, settings, remedy)
        elif sql_type == "time":
            values = times.to_times(cells, definition.format if definition else "", settings)
        else:
            whole_numbers = bool(definition and definition.whole_numbers)
            values = cells.texts(settings.missing or (), whole_numbers=whole_numbers)
        return cells.expand(values)


def _convert_columns(source: RowSource, wanted: Sequence[LogColumn]) -> LogRows:
    """Converts the wanted columns. It also runs the SQL of others, on which they may depend."""
    names = {column.name for column in wanted}
    features: dict[str, DistinctColumn] = {}
    carried: dict[str, pa.Array] = {}
    labels: list[Array] = []
    for column in source.schema.columns:
        if column.cross or not source.columns.keys() >= set(column.inputs):
            continue
        raw = source.derive(column) if column.sql else source.columns[column.name]
        if column.name not in names:
            continue
        raw = _unless_text(raw)
        settings = source.settings(column.name)
        if column.role == LABEL:
            labels.append(numbers.to_labels(source.cells(column.name, raw), column, settings))
            if len(labels) > 1:
                carried[column.name] = pa.array(labels[-1].astype(np.int32))
        elif column.role == ID:
            carried[column.name] = _to_ids(column, plain_array(raw), source.bad_rows)
        elif column.role == WEIGHT:
            carried[column.name] = numbers.to_weights(source.cells(column.name, raw), settings)
        elif column.role == TIME:
            cells = source.cells(column.name, raw)
            values = times.to_times(cells, column.format, settings)
            carried[column.name] = cells.expand(values).cast(times.OUTPUT_TIMESTAMP)
            for part in column.parts:
                texts = times.time_part(values, part).cast(TEXT)
                features[column.part_name(part)] = categories.category_column(texts, cells.indices)
        else:
            features[column.name] = _to_feature(source, column, raw)

    for column in wanted:
        if column.cross:
            features[column.name] = _cross(source, column, features)
    first_label = labels[0] if labels else np.zeros(source.row_count, np.uint8)
    return LogRows(first_label, features, carried, labelled=bool(labels))


def _to_feature(source: RowSource, column: LogColumn, raw: pa.Array) -> DistinctColumn:
    settings = source.settings(column.name)
    if column.list:
        return categories.list_column(raw, column, settings.missing or (), source.bad_rows)
    if column.role == NUMERIC and seldom_repeats(raw):
        cells = Cells.one_for_each_row(column.name, plain_array(raw), source.bad_rows)
    else:
        cells = source.cells(column.name, raw)
    if column.role == NUMERIC:
        values = numbers.to_numbers(cells, settings, is_derived=bool(column.sql))
        return numbers.numeric_column(cells, values)
    texts = cells.texts(settings.missing or (), whole_numbers=bool(column.whole_numbers))
    texts = categories.with_boolean_spelling(texts, column.booleans)
    return categories.category_column(texts, cells.indices)


def _cross(
    source: RowSource, column: LogColumn, features: Mapping[str, DistinctColumn]
) -> DistinctColumn:
    """Crosses categories. Any other column that the cross names is read as a category first."""
    parts = []
    for name in column.cross:
        part = features.get(name)
        if part is None or part.texts is None:
            as_category = LogColumn(name=name, role="category", whole_numbers=True)
            part = _to_feature(source, as_category, source.columns[name])
        parts.append(part)
    cells = source.cells(column.name, categories.cross_texts(parts))
    return categories.category_column(cells.texts(()), cells.indices)


def _to_ids(column: LogColumn, raw: pa.Array, bad_rows: BadRows) -> pa.Array:
    """Returns ids in the type that binding chose, so that all output files have the same one."""
    data_type = pa.type_for_alias(column.type)
    if raw.type == data_type and not is_text(data_type):
        return raw
    if is_text(raw.type) and is_text(data_type) and _needs_no_cleaning(raw):
        return raw.cast(options=pc.CastOptions(data_type, allow_invalid_utf8=True))
    if is_text(raw.type):  # Ids seldom repeat, so they are not searched for distinct values.
        cells = Cells.one_for_each_row(column.name, raw, bad_rows)
        values = cells.texts((), whole_numbers=not is_text(data_type))
    else:
        cells = Cells.of(column.name, raw, bad_rows)
        values = cells.texts((), whole_numbers=True)
    reason = f"is not of the type {column.type}, as the first ids were"
    remedy = 'Correct it, or give the column type = "string" in the schema.'
    values = numbers.cast_values(cells, values, data_type, reason, remedy)
    return values if is_text(raw.type) else cells.expand(values)


def _needs_no_cleaning(texts: pa.Array) -> bool:
    return is_visible_ascii(text_buffers(texts)) and not is_empty(texts).any()
