"""Handles dense columns that another tool has normalized. They are counted as float32 values."""

import numpy as np
import pyarrow as pa

from clickmill.arrays import flip_negatives
from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources.parquet.columns import NamesByRole
from clickmill.storage.arrow import arrow_to_float32, numbers_to_arrow


def has_fractions(batch: pa.RecordBatch, names: NamesByRole, schema: Schema) -> bool:
    """Returns whether any dense column has a value that is not a whole number."""
    columns = map(batch.column, _dense_names(names, schema))
    floats = (arrow_to_float32(column) for column in columns if pa.types.is_floating(column.type))
    return any((values > np.floor(values)).any() for values in floats)


def to_ordered_integers(
    batch: pa.RecordBatch, names: NamesByRole, file_name: str, schema: Schema
) -> pa.RecordBatch:
    """Replaces each dense value with an int32 made of its bits, which sorts as the floats do."""
    for name in _dense_names(names, schema):
        # Adding zero turns -0.0 into 0.0, so that the two count as one value.
        values = arrow_to_float32(batch.column(name)) + np.float32(0)
        if np.isinf(values).any():
            raise DataError(
                f"{file_name}, column {name}: a value is infinite, or too large for float32.\n"
                "Prepare the raw logs again, in another --base-dir."
            )
        integers = numbers_to_arrow(flip_negatives(values.view(np.int32)), np.isnan(values))
        batch = batch.set_column(batch.schema.get_field_index(name), name, integers)
    return batch


def _dense_names(names: NamesByRole, schema: Schema) -> list[str]:
    return [name for role, name in names.items() if schema.is_dense(role)]
