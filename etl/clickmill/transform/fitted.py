"""A fitted Transform, ready to apply. It loads without Dask."""

import os
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from clickmill.arrays import Block
from clickmill.errors import UsageError
from clickmill.schema import LABEL_ROLE
from clickmill.sources.column_names import match_names
from clickmill.sources.parquet.columns import fill_rows, row_problem, typed_columns
from clickmill.sources.parquet.prepared_ids import refuse_ids_in_table
from clickmill.storage.arrow import numbers_to_arrow
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import check_files, read_metadata


class Transform:
    """A recipe as `prepare` fitted it. Get one with `load`."""

    _encoder: Encoder

    def __init__(self) -> None:
        raise UsageError("A Transform comes from `prepare`. Open it with Transform.load(dir).")

    @classmethod
    def load(cls, dir: str | os.PathLike[str]) -> Self:  # noqa: A002
        """Open a workspace's transform/ folder, or a copy of it, and check it."""
        if not isinstance(dir, str | os.PathLike):
            raise UsageError(f"load takes the path of a transform/ folder, not {dir!r}.")
        folder = Path(dir).expanduser()
        description = read_metadata(folder)
        check_files(folder, description, description.look_up_files)
        transform = cls.__new__(cls)
        transform._encoder = Encoder(description, folder)
        return transform

    def apply(self, table: pa.Table) -> pa.Table:
        """Prepare raw rows, exactly as `prepare` does.

        Columns go by their output names or the Hub's. Categories are hex strings or 32-bit
        integers. The label may be absent, and any other column is left out.
        """
        if not isinstance(table, pa.Table):
            raise UsageError(f"apply takes a pyarrow.Table, not {type(table).__name__}.")
        schema = self._encoder.schema
        roles = match_names(table.column_names, "The table", schema)
        names = typed_columns(table.schema, roles, "The table", schema)
        refuse_ids_in_table(table, names, "The table", schema)
        block, row = Block.empty(schema, table.num_rows, labelled=LABEL_ROLE in names), 0
        for batch in table.to_batches():
            if faults := fill_rows(block, row, batch, names, schema):
                first = min(int(bad.argmax()) for bad in faults.values())
                place = f"The table, row {row + first + 1:,}"
                raise row_problem(batch, names, faults, first, schema).at(place, skippable=False)
            row += batch.num_rows
        columns = {schema.label: block.labels.astype(np.int32)} if block.labelled else {}
        columns |= self._encoder.encode(block)
        optional = {each.name for each in self._encoder.description.columns if each.is_optional}
        missing = dict(zip(schema.features, block.missing, strict=True))
        arrays = [
            numbers_to_arrow(values, missing[name] if name in optional else None)
            for name, values in columns.items()
        ]
        fields = [
            pa.field(name, array.type, nullable=name in optional)
            for name, array in zip(columns, arrays, strict=True)
        ]
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields))
