"""Dense columns that another tool has normalized. They are counted as float32, by their bits."""

import numpy as np
import pyarrow as pa

from clickmill.arrays import flip_negatives
from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources.parquet.columns import Names
from clickmill.storage.arrow import arrow_to_float32, numbers_to_arrow


def _dense(names: Names, schema: Schema) -> list[str]:
    return [name for role, name in names.items() if schema.is_dense(role)]


def has_fractions(batch: pa.RecordBatch, names: Names, schema: Schema) -> bool:
    columns = map(batch.column, _dense(names, schema))
    floats = (arrow_to_float32(column) for column in columns if pa.types.is_floating(column.type))
    return any((values > np.floor(values)).any() for values in floats)


def as_integers(batch: pa.RecordBatch, names: Names, where: str, schema: Schema) -> pa.RecordBatch:
    """The dense columns become integers that are in the same order."""
    for name in _dense(names, schema):
        values = arrow_to_float32(batch.column(name)) + np.float32(
            0
        )  # -0.0 is no value of its own.
        if np.isinf(values).any():
            raise DataError(
                f"{where}, column {name}: a value is infinite, or beyond float32.\n"
                "Prepare the raw logs again, in another --base-dir."
            )
        integers = numbers_to_arrow(flip_negatives(values.view(np.int32)), np.isnan(values))
        batch = batch.set_column(batch.schema.get_field_index(name), name, integers)
    return batch
