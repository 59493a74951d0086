"""Decodes and encodes Parquet with cuDF.

This goes through pylibcudf, cuDF's thin layer: unlike the DataFrame one, it takes a stream, writes
required columns and our own metadata, and does not read a file's name as a pattern.
"""

import io
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pylibcudf as plc
from numpy.typing import DTypeLike

from clickmill.backends import UnusualChunkError
from clickmill.backends.gpu.columns import Decoded, checked_block, expanded
from clickmill.backends.gpu.device import failure, stream, xp
from clickmill.schema import Array, Block, Codes

_CUDF_ERRORS = RuntimeError, ValueError, TypeError, IndexError, ArithmeticError
"""What pylibcudf makes of C++ exceptions, a lack of memory aside."""


def read_groups(path: Path, groups: range, names: Mapping[int, str]) -> Block:
    try:
        builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([str(path)]))
        options = builder.use_pandas_metadata(False).use_arrow_schema(False).build()
        options.set_column_names(list(names.values()))
        options.set_row_groups([list(groups)])
        table = plc.io.parquet.read_parquet(options, stream=stream())
    except _CUDF_ERRORS as error:  # Damage, which pyarrow words better, or a rare codec.
        logging.getLogger(__name__).warning("cuDF left %s to pyarrow: %s", path, error)
        raise UnusualChunkError from None
    columns = dict(zip(table.column_names(False), table.columns, strict=True))
    decoded = {role: _decoded(columns[name]) for role, name in names.items()}
    return checked_block(decoded, table.tbl.num_rows())


def _decoded(column: plc.Column) -> Decoded:
    nulls = _as_array(plc.unary.is_null(column, stream=stream()), np.bool_)
    if column.type().id() in (plc.TypeId.INT32, plc.TypeId.UINT32):
        return Decoded(_as_array(column, np.uint32), nulls)
    if column.type().id() != plc.TypeId.STRING:
        raise UnusualChunkError
    keys = plc.strings.convert.convert_integers.hex_to_integers(
        column, plc.DataType(plc.TypeId.UINT32), stream=stream()
    )
    is_hex = plc.strings.convert.convert_integers.is_hex(column, stream=stream())
    lengths = plc.strings.attributes.count_bytes(column, stream=stream())
    return Decoded(
        _as_array(keys, np.uint32), nulls, _as_array(lengths, np.int32), _as_array(is_hex, np.bool_)
    )


def _as_array(column: plc.Column, dtype: DTypeLike) -> Any:
    """A view of the column's bytes, which keeps them alive."""
    return xp.asarray(column.data()).view(dtype)[column.offset() :][: column.size()]


def encode_parquet(
    columns: Mapping[str, tuple[Array, Codes]], metadata: Mapping[str, str]
) -> Iterator[Any]:
    arrays = [expanded(values, codes) for values, codes in columns.values()]
    table = plc.Table([plc.Column.from_cuda_array_interface(a, stream=stream()) for a in arrays])
    schema = plc.io.types.TableInputMetadata(table)
    for field, name in zip(schema.column_metadata, columns, strict=True):
        field.set_name(name).set_nullability(False)
    content = io.BytesIO()
    sink = plc.io.SinkInfo([content])
    builder = plc.io.parquet.ParquetWriterOptions.builder(sink, table).metadata(schema)
    builder = builder.key_value_metadata([dict(metadata)])
    options = builder.compression(plc.io.types.CompressionType.ZSTD).build()
    try:
        plc.io.parquet.write_parquet(options, stream=stream())
    except _CUDF_ERRORS as error:
        raise failure(error) from None
    yield content.getbuffer()
