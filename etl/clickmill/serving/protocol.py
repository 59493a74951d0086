"""The bodies of the Open Inference Protocol, with Triton's binary tensors."""

import json
import math
from typing import Any

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.sources.problems import shown

LINES, DENSE, SPARSE, SCORE = "lines", "dense", "sparse", "score"
DATATYPES = {LINES: "BYTES", DENSE: "FP32", SPARSE: "INT32"}
LENGTH_BYTES = CELL_BYTES = 4

_CELLS: dict[str, Any] = {"BYTES": str, "FP32": float, "INT32": int}
_INT32 = np.iinfo(np.int32)


class Refusal(Exception):  # noqa: N818
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Parameters(msgspec.Struct, frozen=True):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str | None = None
    labelled: bool | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class Tensor(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: _Parameters | None = None
    data: Any = None
    """A list, or once the request is read, perhaps binary data."""


class Request(msgspec.Struct):
    inputs: list[Tensor]
    id: str | None = None
    parameters: _Parameters | None = None
    outputs: list[_Output] | None = None

    @property
    def labelled(self) -> bool | None:
        return self.parameters.labelled if self.parameters else None

    @property
    def wants_binary(self) -> bool:
        own = self.outputs[0].parameters if self.outputs else None
        if own and own.binary_data is not None:
            return own.binary_data
        return bool(self.parameters and self.parameters.binary_data_output)


_decoder = msgspec.json.Decoder(Request)


def read_request(body: bytes, header_bytes: int | None) -> Request:
    end = len(body) if header_bytes is None else header_bytes
    if end > len(body):
        raise Refusal(400, "Inference-Header-Content-Length is longer than the body.")
    request, view = _decoded(body[:end]), memoryview(body)
    for tensor in request.inputs:
        if not tensor.parameters or (size := tensor.parameters.binary_data_size) is None:
            continue
        if not 0 <= size <= len(body) - end:
            raise Refusal(
                400, f"{shown(tensor.name)}: the body lacks its {size:,} bytes of binary data."
            )
        tensor.data, end = view[end : end + size], end + size
    if end < len(body):
        raise Refusal(400, f"The body has {len(body) - end:,} bytes that no input claims.")
    for output in request.outputs or ():
        if output.name != SCORE:
            raise Refusal(400, f'There is no output {shown(output.name)}. Ask for "{SCORE}".')
        if output.parameters and (
            output.parameters.classification or output.parameters.shared_memory_region
        ):
            raise Refusal(400, "This server offers neither classification nor shared memory.")
    return request


def count_rows(tensor: Tensor, columns: int | None, most: int) -> int:
    """`columns` is None for a vector."""
    name, shape, wanted = tensor.name, tensor.shape, DATATYPES[tensor.name]
    if tensor.datatype != wanted:
        raise Refusal(400, f"{name}: the datatype must be {wanted}, not {shown(tensor.datatype)}.")
    if not shape or shape[0] < 0 or shape[1:] != ([] if columns is None else [columns]):
        sides = "[n]" if columns is None else f"[n, {columns}]"
        raise Refusal(400, f"{name}: the shape must be {sides}, not {shape[:8]}.")
    if shape[0] > most:
        raise Refusal(
            413, f"{name} has {shape[0]:,} rows, and the limit is {most:,}. Send fewer at a time."
        )
    return shape[0]


def numbers_of(tensor: Tensor) -> Array:
    is_float, count = tensor.datatype == "FP32", math.prod(tensor.shape)
    dtype = np.dtype(np.float32 if is_float else np.int32)
    if isinstance(tensor.data, memoryview):
        if len(tensor.data) != count * CELL_BYTES:
            raise _wrong_size(tensor, f"{len(tensor.data):,} bytes")
        return np.frombuffer(tensor.data, dtype).reshape(tensor.shape)
    cells = cells_of(tensor)
    if not is_float and cells and not _INT32.min <= min(cells) <= max(cells) <= _INT32.max:
        at = next(at for at, cell in enumerate(cells) if not _INT32.min <= cell <= _INT32.max)
        row, column = divmod(at, tensor.shape[1])
        place = f"{tensor.name}, row {row + 1}, id {column + 1}"
        raise Refusal(400, f"{place}: it is out of the range of INT32.")
    with np.errstate(over="ignore"):
        return np.array(cells, dtype).reshape(tensor.shape)


def cells_of(tensor: Tensor) -> list[Any]:
    """Of JSON data, which may be flat or by rows."""
    data, kind = tensor.data, _CELLS[tensor.datatype]
    is_nested = (
        len(tensor.shape) == 2 and isinstance(data, list) and data and isinstance(data[0], list)
    )
    try:
        cells: list[Any] = msgspec.convert(data, list[list[kind]] if is_nested else list[kind])  # type: ignore[valid-type]
    except (msgspec.ValidationError, OverflowError) as error:
        raise Refusal(400, f"{tensor.name}: its data is not {tensor.datatype} ({error}).") from None
    if is_nested:
        if {*map(len, cells)} != {tensor.shape[1]}:
            raise _wrong_size(tensor, "rows of another length")
        cells = [cell for row in cells for cell in row]
    if len(cells) != math.prod(tensor.shape):
        raise _wrong_size(tensor, f"{len(cells):,} values")
    return cells


def check_scores(scores: Array) -> None:
    if np.count_nonzero(is_finite := np.isfinite(scores)) < len(scores):
        place = f"{DENSE}, row {is_finite.argmin() + 1}"
        raise Refusal(400, f"{place}: a value is so large that the model gives no score.")


def write_reply(
    request: Request, name: str, version: str, scores: Array
) -> tuple[bytes, int | None]:
    """The body, and where binary data follows, the length of its JSON."""
    output: dict[str, Any] = {"name": SCORE, "datatype": "FP32", "shape": [len(scores)]}
    reply = {"model_name": name, "model_version": version, "outputs": [output]}
    if request.id is not None:
        reply["id"] = request.id.encode(errors="replace").decode()
    if not request.wants_binary:
        output["data"] = scores.tolist()
        return msgspec.json.encode(reply), None
    output["parameters"] = {"binary_data_size": scores.nbytes}
    header = msgspec.json.encode(reply)
    return header + scores.tobytes(), len(header)


def _decoded(text: bytes) -> Request:
    try:
        try:
            return _decoder.decode(text)
        except msgspec.DecodeError:  # Python writes NaN, which should be named rather than unread.
            return msgspec.convert(json.loads(text), Request)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is no inference request: {str(error)[:200]}.") from None


def _wrong_size(tensor: Tensor, found: str) -> Refusal:
    return Refusal(
        400, f"{tensor.name}: its data has {found}, which does not fit the shape {tensor.shape}."
    )
