"""This module decodes requests and encodes replies of the Open Inference Protocol (KServe v2).

It supports Triton's binary tensor extension, in which raw tensor data follows the JSON.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.sources.problems import quote_value

LINES, DENSE, SPARSE, SCORE = "lines", "dense", "sparse", "score"
"""These are the names of the three input tensors and the output tensor."""
DATATYPES = {LINES: "BYTES", DENSE: "FP32", SPARSE: "INT32"}
LENGTH_BYTES = 4
"""In a binary BYTES tensor, each element starts with its length in this many bytes."""

_PYTHON_TYPES: dict[str, Any] = {"BYTES": str, "FP32": float, "INT32": int}
_INT32 = np.iinfo(np.int32)
_MAX_QUOTED_DIMENSIONS = 8
_MAX_QUOTED_CHARACTERS = 200


class HttpError(Exception):
    """An error that the server answers with the HTTP status `status` and a JSON message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def message(self) -> str:
        """Returns the text without any lone surrogate that it quotes, which UTF-8 cannot encode."""
        return str(self).encode(errors="replace").decode()


class Parameters(msgspec.Struct, frozen=True):
    """The parameters that a request, an input or an output can have. Others are ignored."""

    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str | None = None
    labelled: bool | None = None


class _RequestedOutput(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class Tensor(msgspec.Struct):
    """An input tensor of a request, as the client sent it."""

    name: str
    shape: list[int]
    datatype: str
    parameters: Parameters | None = None
    data: Any = None
    """This is the list from the JSON. For a binary tensor, `read_request` sets a memoryview."""


class InferenceRequest(msgspec.Struct):
    """A decoded inference request."""

    inputs: list[Tensor]
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[_RequestedOutput] | None = None

    @property
    def labelled(self) -> bool | None:
        """Returns whether the lines start with a label, or None if the request does not say."""
        return self.parameters.labelled if self.parameters else None

    @property
    def wants_binary(self) -> bool:
        """Returns whether to reply in binary. The output's parameter overrides the request's."""
        output_parameters = self.outputs[0].parameters if self.outputs else None
        if output_parameters and output_parameters.binary_data is not None:
            return output_parameters.binary_data
        return bool(self.parameters and self.parameters.binary_data_output)


_decoder = msgspec.json.Decoder(InferenceRequest)


def read_request(body: bytes, json_length: int | None) -> InferenceRequest:
    """Decodes a request body, and gives each binary tensor its part of the body without copying.

    `json_length` is the length of the JSON at the start of the body, or None if it is all JSON.
    """
    offset = len(body) if json_length is None else json_length
    if offset > len(body):
        raise HttpError(400, "Inference-Header-Content-Length is longer than the body.")
    request = _decode_json(body[:offset])
    view = memoryview(body)
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None:
            continue
        if not 0 <= size <= len(body) - offset:
            raise HttpError(
                400,
                f"{quote_value(tensor.name)}: the body lacks its {size:,} bytes of binary data.",
            )
        tensor.data = view[offset : offset + size]
        offset += size
    if offset < len(body):
        raise HttpError(400, f"The body has {len(body) - offset:,} bytes that belong to no input.")
    for output in request.outputs or ():
        parameters = output.parameters or Parameters()
        check_output(output.name, parameters.classification, parameters.shared_memory_region)
    return request


def check_output(name: str, classification: int, shared_memory_region: str | None) -> None:
    """Raises unless a requested output, with these two parameters, is the plain score."""
    if name != SCORE:
        raise HttpError(400, f'There is no output {quote_value(name)}. Ask for "{SCORE}".')
    if classification or shared_memory_region:
        raise HttpError(400, "This server supports neither classification nor shared memory.")


def join_elements(elements: Iterable[bytes]) -> bytes:
    """Returns the binary form of a BYTES tensor with these elements."""
    return b"".join(len(each).to_bytes(LENGTH_BYTES, "little") + each for each in elements)


def count_rows(tensor: Tensor, column_count: int | None, max_rows: int) -> int:
    """Checks a tensor's datatype and shape, and returns its number of rows.

    `column_count` is the required width of a matrix, or None if the tensor must be a vector.
    """
    name, shape = tensor.name, tensor.shape
    if tensor.datatype != DATATYPES[name]:
        raise HttpError(
            400,
            f"{name}: the datatype must be {DATATYPES[name]}, not {quote_value(tensor.datatype)}.",
        )
    row_shape = [] if column_count is None else [column_count]
    if not shape or shape[0] < 0 or shape[1:] != row_shape:
        expected = "[n]" if column_count is None else f"[n, {column_count}]"
        raise HttpError(
            400, f"{name}: the shape must be {expected}, not {shape[:_MAX_QUOTED_DIMENSIONS]}."
        )
    row_count = shape[0]
    if row_count > max_rows:
        raise HttpError(
            413,
            f"{name} has {row_count:,} rows, and the limit is {max_rows:,}. Send fewer at a time.",
        )
    return row_count


def tensor_to_array(tensor: Tensor) -> Array:
    """Returns the data of an FP32 or INT32 tensor as an array of the tensor's shape."""
    is_float = tensor.datatype == "FP32"
    dtype = np.dtype(np.float32 if is_float else np.int32)
    if isinstance(tensor.data, memoryview):
        if len(tensor.data) != math.prod(tensor.shape) * dtype.itemsize:
            raise _wrong_size_error(tensor, f"{len(tensor.data):,} bytes")
        return np.frombuffer(tensor.data, dtype).reshape(tensor.shape)
    values = json_values(tensor)
    if not is_float:
        _check_int32_range(tensor, values)
    with np.errstate(over="ignore"):  # Too large a float becomes infinite, and is rejected later.
        return np.array(values, dtype).reshape(tensor.shape)


def json_values(tensor: Tensor) -> list[Any]:
    """Returns a tensor's JSON data as a flat list, after checking its type and length.

    A matrix may be sent either flat or as a list of rows.
    """
    data = tensor.data
    value_type = _PYTHON_TYPES[tensor.datatype]
    starts_with_list = isinstance(data, list) and len(data) > 0 and isinstance(data[0], list)
    is_nested = len(tensor.shape) == 2 and starts_with_list
    list_type = list[list[value_type]] if is_nested else list[value_type]  # type: ignore[valid-type]
    try:
        values: list[Any] = msgspec.convert(data, list_type)
    except (msgspec.ValidationError, OverflowError) as error:
        raise HttpError(
            400, f"{tensor.name}: its data is not {tensor.datatype} ({error})."
        ) from None
    if is_nested:
        if set(map(len, values)) != {tensor.shape[1]}:
            raise _wrong_size_error(tensor, "rows of another length")
        values = [value for row in values for value in row]
    if len(values) != math.prod(tensor.shape):
        raise _wrong_size_error(tensor, f"{len(values):,} values")
    return values


def check_scores(scores: Array) -> None:
    """Raises if a score is not finite, which happens when a dense value overflows the network."""
    is_finite = np.isfinite(scores)
    if np.count_nonzero(is_finite) < len(scores):
        row = is_finite.argmin() + 1
        raise HttpError(
            400, f"{DENSE}, row {row}: a value is so large that the model gives no score."
        )


def write_reply(
    request: InferenceRequest, name: str, version: str, scores: Array
) -> tuple[bytes, int | None]:
    """Returns the reply's body, and the length of its JSON if binary data follows that."""
    output: dict[str, Any] = {"name": SCORE, "datatype": "FP32", "shape": [len(scores)]}
    reply = {"model_name": name, "model_version": version, "outputs": [output]}
    if request.id is not None:
        reply["id"] = request.id.encode(errors="replace").decode()  # It may hold a lone surrogate.
    if not request.wants_binary:
        output["data"] = scores.tolist()
        return msgspec.json.encode(reply), None
    output["parameters"] = {"binary_data_size": scores.nbytes}
    json_part = msgspec.json.encode(reply)
    return json_part + scores.tobytes(), len(json_part)


def _decode_json(text: bytes) -> InferenceRequest:
    try:
        try:
            return _decoder.decode(text)
        except msgspec.DecodeError:
            # Python clients write NaN, which is not valid JSON. The standard library reads it, so
            # that validation can name the row and column instead of reporting a syntax error.
            return msgspec.convert(json.loads(text), InferenceRequest)
    except (ValueError, RecursionError) as error:
        reason = str(error)[:_MAX_QUOTED_CHARACTERS]
        raise HttpError(400, f"The body is not an inference request: {reason}.") from None


def _check_int32_range(tensor: Tensor, values: list[int]) -> None:
    if not values or (min(values) >= _INT32.min and max(values) <= _INT32.max):
        return
    for index, value in enumerate(values):
        if not _INT32.min <= value <= _INT32.max:
            row, column = divmod(index, tensor.shape[1])
            location = f"{tensor.name}, row {row + 1}, id {column + 1}"
            raise HttpError(400, f"{location}: it is out of the range of INT32.")


def _wrong_size_error(tensor: Tensor, actual: str) -> HttpError:
    return HttpError(
        400, f"{tensor.name}: its data has {actual}, which does not fit the shape {tensor.shape}."
    )
