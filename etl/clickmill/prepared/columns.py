"""Reads single columns of a prepared file, as distinct values and a code for each row."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.steps import UnsupportedEncodingError
from clickmill.errors import DataError
from clickmill.prepared.table import TableFile
from clickmill.sources.column_names import match_names
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.arrow import arrow_null_mask, arrow_values
from clickmill.transform.residuals import MISSING, NO_RESIDUAL, NumberDecoder


class CodedValues(NamedTuple):
    """A column in which each row has the value `values[code]`. Values may repeat."""

    values: Array
    """The values as float64, with NaN for a null or a missing cell."""
    codes: Array
    """The codes as uint32. They are valid until this thread reads the next column."""


class _OpenFile:
    """A Parquet file whose footer has been read."""

    def __init__(self, path: Path, stack: ExitStack, buffer: str) -> None:
        self._file = stack.enter_context(path.open("rb"))
        self._buffer = buffer
        self.parquet = stack.enter_context(open_parquet(path))
        fields = self.parquet.metadata.schema
        self.indices = {fields.column(index).path: index for index in range(len(fields))}

    def read(self, name: str, *, is_own: bool = True) -> CodedValues:
        if is_own:
            with suppress(UnsupportedEncodingError):
                footer, index = self.parquet.metadata, self.indices[name]
                values, codes = host().read_codes(self._file, footer, index, self._buffer)
                return CodedValues(values.astype(np.float64), codes)
        column = self.parquet.read([name], use_threads=False)[name].combine_chunks()
        cells = np.full(len(column), np.nan)
        if column.null_count < len(column):
            cells = arrow_values(column, column.type.to_pandas_dtype()).astype(np.float64)
            cells[arrow_null_mask(column)] = np.nan
        values, codes = np.unique(cells, return_inverse=True)
        return CodedValues(values, codes.astype(np.uint32))


class ColumnReader:
    """A reader for the columns of one file of a table. `open_columns` creates it."""

    def __init__(self, file: TableFile, stack: ExitStack) -> None:
        self._file = file
        self._rows = _OpenFile(file.path, stack, "codes")
        self._residuals = None
        if file.residuals and file.residuals.stat().st_size:
            self._residuals = _OpenFile(file.residuals, stack, "residuals")

    def prepared(self, name: str) -> CodedValues:
        """Returns a column's numbers or ids as the file has them."""
        if self._file.is_external:
            [name] = stored_names(self._file, self._rows.parquet.schema_arrow, [name])
        return self._rows.read(name, is_own=not self._file.is_external)

    def raw(self, name: str, decode: NumberDecoder | None) -> CodedValues:
        """Returns a dense column's raw numbers, to about six digits."""
        return self.prepared_and_raw(name, decode)[1]

    def prepared_and_raw(
        self, name: str, decode: NumberDecoder | None
    ) -> tuple[Array, CodedValues]:
        """Returns the prepared value for each of the first codes, and the column's raw numbers.

        The later codes are those of residuals. `decode` is None for another tool's rows.
        """
        prepared, codes = self.prepared(name)
        if decode is None:
            return prepared, CodedValues(prepared, codes)
        assert self._file.residuals
        numbers = decode(prepared)
        if self._residuals and name in self._residuals.indices:
            residuals, overrides = self._residuals.read(name)
            [no_override] = np.flatnonzero(residuals == NO_RESIDUAL).tolist() or [-1]
            host().override_codes(codes, overrides, no_override, len(numbers))
            residuals[(residuals == MISSING) | (residuals == NO_RESIDUAL)] = np.nan
            numbers = np.concatenate([numbers, residuals])
        return prepared, CodedValues(numbers, codes)


@contextmanager
def open_columns(file: TableFile) -> Iterator[ColumnReader]:
    """Opens a file of a table, together with its residuals."""
    with ExitStack() as stack:
        yield ColumnReader(file, stack)


def stored_names(file: TableFile, arrow_schema: pa.Schema, columns: Sequence[str]) -> list[str]:
    """Returns the names under which the file stores these columns, which must be numeric.

    Another tool may use other names than the schema's, as the Hugging Face Hub's copies do.
    """
    numeric_names = {field.name for field in arrow_schema if _is_numeric(field.type)}
    names = {name: name for name in numeric_names}
    if not numeric_names.issuperset(columns):
        with suppress(DataError):
            feature_indices = match_names(arrow_schema.names, str(file.path), file.schema)
            names = {
                file.schema.features[index]: name
                for index, name in zip(feature_indices, arrow_schema.names, strict=True)
                if index >= 0 and name in numeric_names
            }
    for name in columns:
        if name not in names:
            raise DataError(
                f"{file.path} has no numeric column {name}.\nChoose others with --columns."
            )
    return [names[name] for name in columns]


def _is_numeric(data_type: pa.DataType) -> bool:
    """Returns whether the type holds numbers. A column of only nulls counts as numeric."""
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_null
    return any(check(data_type) for check in checks)
