"""A fitted Transform, ready to apply. It loads without Dask."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from clickmill.backends import backend
from clickmill.counts.parts import read_part
from clickmill.errors import UsageError
from clickmill.schema import CRITEO, DENSE_ZERO_KEY, LABEL_ROLE, Array, Block
from clickmill.sources.columns import fill_rows, row_problem, typed_columns
from clickmill.sources.headers import match_names
from clickmill.storage.arrow import numbers_array
from clickmill.storage.files import Stamp, write_file
from clickmill.transform.description import Description, check_files, read_description
from clickmill.transform.vocabulary import MISSING_ID, LookUp, vocabulary_files

PARQUET_FORMAT = 1


class Encoder:
    """Turns keys into output values. Batch work and `Transform.apply` both go through it."""

    def __init__(self, description: Description, folder: Path) -> None:
        self._scales = description.dense
        self._look_ups = {
            name: LookUp.open(folder / vocabulary_files(name)[1], vocabulary).loaded()
            for name, vocabulary in description.categorical.items()
        }

    def encode(self, column: str, keys: Array) -> Array:
        if column == CRITEO.label:
            return keys.astype(np.int32)
        if column in self._scales:
            return self._scales[column].apply(keys)
        return self._look_ups[column](keys)

    def encode_missing(self, column: str) -> Array:
        if column in self._scales:
            return self._scales[column].apply(np.array([DENSE_ZERO_KEY], np.uint32))
        return np.array([MISSING_ID], np.int32)

    def write_part(self, staged: Path, path: Path, metadata: Mapping[str, str]) -> Stamp:
        columns = {}
        for name, column in read_part(staged).items():
            values = self.encode(name, column.keys)
            if column.has_missing:
                values = np.concatenate([values, self.encode_missing(name)])
            columns[name] = values, column.codes
        return write_file(path, backend().encode_parquet(columns, metadata))


class Transform:
    """The means, deviations and vocabularies that `prepare` fitted. Get one with `load`."""

    _encoder: Encoder

    def __init__(self) -> None:
        raise UsageError("A Transform comes from `prepare`. Open it with Transform.load(dir).")

    @classmethod
    def load(cls, dir: str | os.PathLike[str]) -> Self:  # noqa: A002
        """Open a workspace's transform/ folder, or a copy of it, and check it."""
        if not isinstance(dir, str | os.PathLike):
            raise UsageError(f"load takes the path of a transform/ folder, not {dir!r}.")
        folder = Path(dir).expanduser()
        description = read_description(folder)
        names = [vocabulary_files(column)[1] for column in CRITEO.categorical]
        check_files(folder, description, names)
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
        roles = match_names(table.column_names, "The table")
        names = typed_columns(table.schema, roles, "The table")
        block, row = Block.empty(table.num_rows, labelled=LABEL_ROLE in names), 0
        for batch in table.to_batches():
            if faults := fill_rows(block, row, batch, names):
                first = min(int(bad.argmax()) for bad in faults.values())
                place = f"The table, row {row + first + 1:,}"
                raise row_problem(batch, names, faults, first).at(place, skippable=False)
            row += batch.num_rows
        columns = {}
        if block.labelled:
            columns[CRITEO.label] = self._encoder.encode(CRITEO.label, block.labels)
        for name, keys, missing in zip(CRITEO.features, block.keys, block.missing, strict=True):
            values = self._encoder.encode(name, keys)
            columns[name] = np.where(missing, self._encoder.encode_missing(name), values)
        arrays = [numbers_array(values) for values in columns.values()]
        fields = [
            pa.field(name, array.type, nullable=False)
            for name, array in zip(columns, arrays, strict=True)
        ]
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields))
