"""This module applies a transform to an Arrow table of a user's raw rows."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from clickmill.arrays import LogRows
from clickmill.log_schema import ID, LABEL, WEIGHT, LogSchema
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.formats.base import match_columns
from clickmill.sources.logs.formats.parquet import flatten
from clickmill.sources.logs.rows import FEATURE_ROLES, convert_rows, side_tables_in
from clickmill.sources.readers.logs import missing_columns_error
from clickmill.transform.metadata import SIDE_TABLES


def parse_log_table(
    table: pa.Table, schema: LogSchema, folder: Path, source: str, *, filter_rows: bool
) -> LogRows:
    """Converts raw rows for the transform in `folder`, and raises a DataError at a bad one.

    The table needs the columns that the features come from. Labels, ids and weights are converted
    if it has their columns, and the schema's filter is applied if it has that one's.
    """
    table = _select_columns(table, schema, schema.inputs, source)
    names = set(table.column_names)
    roles = [*FEATURE_ROLES, ID, WEIGHT]
    if names >= set(schema.inputs_of(LABEL)):
        roles.append(LABEL)
    use_filter = filter_rows and names >= set(schema.where_inputs)
    return _convert(table, schema, folder / SIDE_TABLES, source, roles, use_filter=use_filter)


def parse_log_features(
    table: pa.Table, schema: LogSchema, side_tables: Path, source: str
) -> LogRows:
    """Converts only the features of raw rows, and raises a DataError at a bad one."""
    table = _select_columns(table, schema, schema.feature_inputs, source)
    return _convert(table, schema, side_tables, source, FEATURE_ROLES, use_filter=False)


def _select_columns(
    table: pa.Table, schema: LogSchema, wanted: Sequence[str], source: str
) -> pa.Table:
    """Returns those of the wanted columns that the table has, under the schema's names."""
    table = flatten(table)
    names = match_columns(wanted, table.column_names, source)
    if absent := [name for name in schema.feature_inputs if name not in names]:
        raise missing_columns_error(source, absent, table.column_names)
    return pa.table({name: table[actual] for name, actual in names.items()})


def _convert(
    table: pa.Table,
    schema: LogSchema,
    side_tables: Path,
    source: str,
    roles: Sequence[str],
    *,
    use_filter: bool,
) -> LogRows:
    bad_rows = BadRows(table.num_rows)
    rows, _ = convert_rows(
        table, schema, side_tables_in(side_tables), bad_rows, roles=roles, use_filter=use_filter
    )
    for row in bad_rows.rows:
        raise bad_rows.problem(row).to_error(f"{source}, row {row + 1:,}", skippable=False)
    return rows
