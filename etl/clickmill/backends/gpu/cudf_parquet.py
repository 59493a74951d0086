"""Decodes Parquet with cuDF.

This goes through pylibcudf, cuDF's thin layer: unlike the DataFrame one, it takes a stream, and
does not read a file's name as a pattern.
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
from clickmill.backends.gpu.parquet_in import Decoded
from clickmill.backends.steps import UnsupportedEncodingError

_CUDF_ERRORS = RuntimeError, ValueError, TypeError, IndexError, ArithmeticError
"""What pylibcudf makes of C++ exceptions, a lack of memory aside."""


def decode(device: Device, path: Path, groups: range, names: Sequence[str]) -> list[Decoded]:
    stream = device.stream.native
    try:
        builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([str(path)]))
        options = builder.use_pandas_metadata(False).use_arrow_schema(False).build()
        options.set_column_names(list(names))
        options.set_row_groups([list(groups)])
        table = plc.io.parquet.read_parquet(options, stream=stream)
    except _CUDF_ERRORS as error:  # Damage, which pyarrow words better, or a rare codec.
        logging.getLogger(__name__).info("cuDF left %s to pyarrow: %s", path, error)
        raise UnsupportedEncodingError from None
    columns = dict(zip(table.column_names(False), table.columns, strict=True))
    return [_decoded(columns[name], stream) for name in names]


def _decoded(column: plc.Column, stream: Any) -> Decoded:
    nulls = _as_array(plc.unary.is_null(column, stream=stream), np.bool_)
    if column.type().id() in (plc.TypeId.INT32, plc.TypeId.UINT32):
        return Decoded(_as_array(column, np.uint32), nulls)
    if column.type().id() != plc.TypeId.STRING:
        raise UnsupportedEncodingError
    keys = plc.strings.convert.convert_integers.hex_to_integers(
        column, plc.DataType(plc.TypeId.UINT32), stream=stream
    )
    is_hex = plc.strings.convert.convert_integers.is_hex(column, stream=stream)
    lengths = plc.strings.attributes.count_bytes(column, stream=stream)
    return Decoded(
        _as_array(keys, np.uint32), nulls, _as_array(lengths, np.int32), _as_array(is_hex, np.bool_)
    )


def _as_array(column: plc.Column, dtype: DTypeLike) -> Any:
    """A view of the column's bytes, which keeps them alive."""
    return cupy.asarray(column.data()).view(dtype)[column.offset() :][: column.size()]
