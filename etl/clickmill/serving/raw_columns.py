"""This module reads a request that has one named tensor for each raw column.

A tensor has the shape [n]. Any column may be sent as BYTES, spelled as in a CSV file, and then an
empty string is a missing cell. A column may also be sent as numbers, with NaN for a missing cell.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickmill.errors import DataError, UsageError
from clickmill.models.stored import Model
from clickmill.schema import Schema
from clickmill.serving.inputs import InputMatrices, RequestRows
from clickmill.serving.protocol import LENGTH_BYTES, HttpError, Tensor
from clickmill.sources.problems import quote_value
from clickmill.transform.fitted import parse_table
from clickmill.workspace.layout import TRANSFORM

BYTES = "BYTES"
NUMBER_TYPES = {
    "BOOL": "bool",
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""The NumPy type of each of the protocol's other datatypes."""

_SOURCE = "The request"


def raw_column_names(schema: Schema) -> tuple[str, ...]:
    """Returns the raw columns that a model with this schema needs."""
    return schema.log.feature_inputs if schema.log else schema.features


def read_raw_columns(tensors: Sequence[Tensor], model: Model, max_rows: int) -> RequestRows:
    """Returns the rows in these tensors, or raises an HttpError. Other columns are ignored."""
    schema = model.transform_metadata.schema
    row_counts = {_count_rows(tensor, max_rows) for tensor in tensors}
    if len(row_counts) > 1:
        raise HttpError(400, "The inputs differ in shape: they must all have as many rows.")
    needed = {name.casefold() for name in raw_column_names(schema)}
    used = [tensor for tensor in tensors if tensor.name.casefold() in needed] or tensors
    names = [tensor.name.encode(errors="replace").decode() for tensor in used]
    table = pa.table([_to_arrow(tensor) for tensor in used], names=names)
    try:
        if not schema.log:
            return parse_table(table, schema, _SOURCE)
        from clickmill.transform.log_table import parse_log_table

        folder = model.files_folder / TRANSFORM
        rows = parse_log_table(table, schema.log, folder, _SOURCE, filter_rows=False)
    except (DataError, UsageError) as error:
        raise HttpError(400, str(error).splitlines()[0]) from None
    columns = model.encoder.encode_log_rows(rows)
    return InputMatrices(*model.shape.inputs.matrices(columns, len(rows)))


def _count_rows(tensor: Tensor, max_rows: int) -> int:
    name = quote_value(tensor.name)
    if not tensor.shape or tensor.shape[0] < 0 or tensor.shape[1:] not in ([], [1]):
        raise HttpError(400, f"{name}: the shape must be [n]. Send a list as one text in each row.")
    if tensor.shape[0] > max_rows:
        raise HttpError(
            413,
            f"{name} has {tensor.shape[0]:,} rows, and the limit is {max_rows:,}. Send fewer at a "
            "time.",
        )
    return tensor.shape[0]


def _to_arrow(tensor: Tensor) -> pa.Array:
    name = quote_value(tensor.name)
    if tensor.datatype != BYTES and tensor.datatype not in NUMBER_TYPES:
        raise HttpError(400, f"{name}: there is no datatype {quote_value(tensor.datatype)}.")
    try:
        if isinstance(tensor.data, memoryview):
            column = _from_binary(tensor.data, tensor.datatype, tensor.shape[0])
        else:
            column = _from_json(tensor.data, tensor.datatype)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise HttpError(400, f"{name}: its data is not {tensor.datatype} ({error}).") from None
    if len(column) != tensor.shape[0]:
        raise HttpError(
            400, f"{name}: its data has {len(column):,} values, and its shape is {tensor.shape}."
        )
    return column


def _from_binary(data: memoryview, datatype: str, row_count: int) -> pa.Array:
    if datatype != BYTES:
        return pa.array(np.frombuffer(data, NUMBER_TYPES[datatype]))
    cells: list[bytes] = []
    position = 0
    while position < len(data) and len(cells) <= row_count:
        start = position + LENGTH_BYTES
        position = start + int.from_bytes(data[position:start], "little")
        cells.append(bytes(data[start:position]))
    if position > len(data):
        raise ValueError("an element is cut short")
    return pa.array(cells, pa.binary())


def _from_json(data: Any, datatype: str) -> pa.Array:
    """Converts JSON values, of which null is a missing cell. Floats keep all of their digits."""
    value_type: Any = int
    arrow_type = pa.uint64() if datatype.startswith("UINT") else pa.int64()
    if datatype == BYTES:
        value_type, arrow_type = str, pa.string()
    elif datatype == "BOOL":
        value_type, arrow_type = bool, pa.bool_()
    elif datatype.startswith("FP"):
        value_type, arrow_type = float, pa.float64()
    return pa.array(msgspec.convert(data, list[value_type | None]), arrow_type)
