"""This module applies a transform to an Arrow table of a user's raw rows."""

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
    table = flatten(table)
    names = match_columns(schema.inputs, table.column_names, source)
    if absent := [name for name in schema.feature_inputs if name not in names]:
        raise missing_columns_error(source, absent, table.column_names)
    roles = [*FEATURE_ROLES, ID, WEIGHT]
    if names.keys() >= set(schema.inputs_of(LABEL)):
        roles.append(LABEL)
    bad_rows = BadRows(table.num_rows)
    rows, _ = convert_rows(
        pa.table({name: table[actual] for name, actual in names.items()}),
        schema,
        side_tables_in(folder / SIDE_TABLES),
        bad_rows,
        roles=roles,
        use_filter=filter_rows and names.keys() >= set(schema.where_inputs),
    )
    for row in bad_rows.rows:
        raise bad_rows.problem(row).to_error(f"{source}, row {row + 1:,}", skippable=False)
    return rows
