"""This module defines `clickmill.Transform`, which applies a fitted transform without Dask."""

import os
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from clickmill.arrays import Block
from clickmill.errors import UsageError
from clickmill.schema import LABEL_ROLE, Schema
from clickmill.sources.column_names import match_names
from clickmill.sources.parquet.columns import check_column_types, fill_rows, row_problem
from clickmill.sources.parquet.prepared_ids import refuse_ids_in_table
from clickmill.storage.arrow import numbers_to_arrow
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import check_files, read_metadata

_SOURCE = "The table"
"""Error messages call the input this, where they would otherwise name a file."""


class Transform:
    """A recipe that `prepare` has fitted, which prepares further rows in the same way.

    It holds what the fit learned, such as each dense column's mean and deviation, and each
    categorical column's vocabulary. It needs only the transform/ folder, and no workspace or Dask
    cluster. Open one with `Transform.load`, since the class cannot be called directly.

    Example:
        >>> import clickmill
        >>> import pyarrow.parquet as pq
        >>> transform = clickmill.Transform.load("work/transform")
        >>> prepared = transform.apply(pq.read_table("new_rows.parquet"))
        >>> prepared.column_names[:3]
        ['label', 'I1', 'I2']
    """

    _encoder: Encoder
    _folder: Path

    def __init__(self) -> None:
        raise UsageError("A Transform comes from `prepare`. Open it with Transform.load(dir).")

    @classmethod
    def load(cls, dir: str | os.PathLike[str]) -> Self:  # noqa: A002
        """Opens a fitted transform, and verifies the checksums of its look-up files.

        Those files are memory-mapped, so processes that load the same folder share their memory.

        Args:
            dir: The transform/ folder of a prepared workspace, or a copy of that folder.

        Raises:
            UsageError: `dir` is not a path.
            WorkspaceError: The folder is not a transform, a file in it is missing or damaged, or
                its format is one that this version of clickmill does not read.

        Example:
            >>> transform = clickmill.Transform.load("work/transform")
        """
        if not isinstance(dir, str | os.PathLike):
            raise UsageError(f"load takes the path of a transform/ folder, not {dir!r}.")
        folder = Path(dir).expanduser()
        metadata = read_metadata(folder)
        check_files(folder, metadata, metadata.look_up_files)
        transform = cls.__new__(cls)
        transform._encoder = Encoder(metadata, folder)
        transform._folder = folder.absolute()
        return transform

    def apply(self, table: pa.Table, *, filter_rows: bool = True) -> pa.Table:
        """Prepares raw rows, and returns exactly the values that `prepare` would write for them.

        The transform learns nothing from the rows. A category that is not in its vocabulary gets
        the id for rare values. Target encoding treats all rows as new, so for the rows of the fit
        it differs from `prepare`, which leaves their own labels out.

        Args:
            table: The raw rows. Columns are matched by name, such as `I1` and `C1`, or the Hugging
                Face Hub's `integer_feature_1` and `categorical_feature_1`. Dense columns hold
                whole numbers, and categorical ones hold hex strings or 32-bit integers. A null is
                a missing cell. The label may be absent, and any other column is ignored. With a
                schema of your own, the table has the log's raw columns, as text or in any fitting
                type. Joins, SQL, crosses and the parts of times are derived here.
            filter_rows: Whether to leave out the rows that fail the schema's `where`, as `prepare`
                does. That happens only if the table has the columns of the condition.

        Returns:
            A table with the rows in the same order, and the columns of a prepared file. It has the
            labels, ids and weights only if the input does.

        Raises:
            UsageError: `table` is not a `pyarrow.Table`.
            DataError: A feature is absent or has the wrong type, a cell is invalid, or the rows
                have already been prepared.

        Example:
            >>> row = {f"I{n}": [5] for n in range(1, 14)}
            >>> row |= {f"C{n}": ["68fd1e64"] for n in range(1, 27)}
            >>> transform.apply(pyarrow.table(row)).shape
            (1, 39)
        """
        if not isinstance(table, pa.Table):
            raise UsageError(f"apply takes a pyarrow.Table, not {type(table).__name__}.")
        if log := self._encoder.schema.log:
            from clickmill.transform.log_table import parse_log_table

            rows = parse_log_table(table, log, self._folder, _SOURCE, filter_rows=filter_rows)
            return self._encoder.as_table(self._encoder.encode_log_rows(rows))
        block = parse_table(table, self._encoder.schema, _SOURCE)
        return _encode_as_table(block, self._encoder)


def parse_table(table: pa.Table, schema: Schema, source: str) -> Block:
    """Validates a table of raw rows that messages call `source`, and converts its cells to keys."""
    roles = match_names(table.column_names, source, schema)
    names = check_column_types(table.schema, roles, source, schema)
    refuse_ids_in_table(table, names, source, schema)
    block = Block.empty(schema, table.num_rows, labelled=LABEL_ROLE in names)
    start = 0
    for batch in table.to_batches():
        if bad_cells := fill_rows(block, start, batch, names, schema):
            first_bad_row = min(int(is_bad.argmax()) for is_bad in bad_cells.values())
            problem = row_problem(batch, names, bad_cells, first_bad_row, schema)
            raise problem.to_error(f"{source}, row {start + first_bad_row + 1:,}", skippable=False)
        start += batch.num_rows
    return block


def _encode_as_table(block: Block, encoder: Encoder) -> pa.Table:
    """Encodes a block as a table with the columns and types of a prepared Parquet file."""
    schema = encoder.schema
    columns = {schema.label: block.labels.astype(np.int32)} if block.labelled else {}
    columns |= encoder.encode(block)
    nullable = {column.name for column in encoder.metadata.columns if column.is_optional}
    missing = dict(zip(schema.features, block.missing, strict=True))
    arrays = {
        name: numbers_to_arrow(values, missing[name] if name in nullable else None)
        for name, values in columns.items()
    }
    return encoder.as_table(arrays)
