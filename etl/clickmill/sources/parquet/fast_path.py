"""Recognizes Parquet that is laid out as Criteo publishes it, which the backends can decode."""

from pathlib import Path

import pyarrow as pa

from clickmill.backends.steps import RowGroups
from clickmill.schema import FULL_PART_ROWS, Schema

MAX_GROUP_BYTES_PER_PART_CELL = 3.75
"""The limit on a row group's stored size, in bytes for each cell of a full part.

The fast path keeps a remote row group in memory, and one column chunk of a local one. This admits
the published files of double size.
"""
MIN_GROUP_ROWS = 2048
"""pyarrow is faster if the row groups have fewer rows than this on average."""

_CATEGORICAL_TYPES = pa.string(), pa.large_string(), pa.string_view(), pa.int32(), pa.uint32()


def can_use_fast_path(row_groups: RowGroups, part_rows: int, schema: Schema) -> bool:
    """Returns whether the row groups have the size and types that `Backend.read_parquet` needs."""
    arrow_schema = row_groups.metadata.schema.to_arrow_schema()
    if isinstance(row_groups.path, Path):
        part_rows = max(part_rows, FULL_PART_ROWS)
    if row_groups.rows < MIN_GROUP_ROWS * (len(row_groups.groups) - 1):
        return False
    max_group_bytes = schema.row_bytes(MAX_GROUP_BYTES_PER_PART_CELL) * part_rows
    for group in map(row_groups.metadata.row_group, row_groups.groups):
        chunks = map(group.column, range(group.num_columns))
        size = sum(chunk.total_compressed_size for chunk in chunks)
        if size > max_group_bytes or group.num_columns != len(arrow_schema):
            return False
    for role, name in row_groups.names.items():
        allowed_types = _CATEGORICAL_TYPES if schema.is_categorical(role) else [pa.int32()]
        if arrow_schema.field(name).type not in allowed_types:
            return False
    return True
