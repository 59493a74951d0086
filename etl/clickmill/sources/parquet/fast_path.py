"""Recognises Parquet that is laid out as Criteo publishes it, which the backends can decode."""

import pyarrow as pa

from clickmill.backends.steps import RowGroups
from clickmill.schema import Schema

MAX_GROUP_BYTES_PER_PART_CELL = 3.75
"""A row group is held whole, as it is stored. This admits the published parts of double size."""

_CATEGORY_TYPES = pa.string(), pa.large_string(), pa.string_view(), pa.int32(), pa.uint32()


def is_ordinary(stored: RowGroups, part_rows: int, schema: Schema) -> bool:
    """Tells whether `Backend.read_parquet` may try these row groups."""
    fields = stored.metadata.schema.to_arrow_schema()
    max_group_bytes = schema.row_bytes(MAX_GROUP_BYTES_PER_PART_CELL) * part_rows
    for group in map(stored.metadata.row_group, stored.groups):
        size = sum(group.column(at).total_compressed_size for at in range(group.num_columns))
        if size > max_group_bytes or group.num_columns != len(fields):
            return False
    return all(
        fields.field(name).type
        in (_CATEGORY_TYPES if schema.is_categorical(role) else [pa.int32()])
        for role, name in stored.names.items()
    )
