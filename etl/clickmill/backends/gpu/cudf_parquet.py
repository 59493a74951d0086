"""This module decodes Parquet with cuDF.

It goes through pylibcudf, cuDF's low-level API. Unlike the DataFrame API, that one takes a CUDA
stream, and does not treat a file's name as a glob pattern.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import pylibcudf as plc
from numpy.typing import DTypeLike

from clickmill.backends.gpu.device import Device
from clickmill.backends.gpu.parquet_in import DecodedColumn
from clickmill.backends.steps import UnsupportedEncodingError

_CUDF_ERRORS = RuntimeError, ValueError, TypeError, IndexError, ArithmeticError
"""pylibcudf turns C++ exceptions into these, apart from running out of memory."""


def decode(device: Device, path: Path, groups: range, names: Sequence[str]) -> list[DecodedColumn]:
    """Decodes the named columns of some row groups, on the task's stream."""
    stream = device.stream.native
    try:
        builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([str(path)]))
        options = builder.use_pandas_metadata(False).use_arrow_schema(False).build()
        options.set_column_names(list(names))
        options.set_row_groups([list(groups)])
        table = plc.io.parquet.read_parquet(options, stream=stream)
    except _CUDF_ERRORS as error:
        # The file is damaged, which pyarrow reports more clearly, or it has a rare codec.
        logging.getLogger(__name__).info("cuDF could not read %s, so pyarrow will: %s", path, error)
        raise UnsupportedEncodingError from None
    columns = dict(zip(table.column_names(False), table.columns, strict=True))
    return [_convert_column(columns[name], stream) for name in names]


def _convert_column(column: plc.Column, stream: Any) -> DecodedColumn:
    """Converts a column of 32-bit integers or hex strings to device arrays."""
    nulls = _as_array(plc.unary.is_null(column, stream=stream), np.bool_)
    if column.type().id() in (plc.TypeId.INT32, plc.TypeId.UINT32):
        return DecodedColumn(_as_array(column, np.uint32), nulls)
    if column.type().id() != plc.TypeId.STRING:
        raise UnsupportedEncodingError
    keys = plc.strings.convert.convert_integers.hex_to_integers(
        column, plc.DataType(plc.TypeId.UINT32), stream=stream
    )
    is_hex = plc.strings.convert.convert_integers.is_hex(column, stream=stream)
    lengths = plc.strings.attributes.count_bytes(column, stream=stream)
    return DecodedColumn(
        _as_array(keys, np.uint32), nulls, _as_array(lengths, np.int32), _as_array(is_hex, np.bool_)
    )


def _as_array(column: plc.Column, dtype: DTypeLike) -> Any:
    """Returns a CuPy view of the column's values, which keeps their memory alive."""
    return cupy.asarray(column.data()).view(dtype)[column.offset() :][: column.size()]
