"""This module decodes gRPC requests into the form that HTTP's have, and encodes the scores."""

import numpy as np
from google.protobuf.message import DecodeError

from clickmill.arrays import Array
from clickmill.serving import protocol
from clickmill.serving.bodies import decompress
from clickmill.serving.grpc.messages import MESSAGES, Message
from clickmill.serving.protocol import SCORE, HttpError, InferenceRequest, Parameters, Tensor
from clickmill.serving.raw_columns import BYTES, NUMBER_TYPES
from clickmill.sources.problems import quote_value

MAX_TENSORS = 10_000
"""An empty tensor takes two bytes, so the size limit alone would admit millions of them."""

_GZIP_FIRST_BYTE = 0x1F
_DEFLATE_METHOD = 8
"""The low four bits of zlib's first byte have this value."""
_CONTENTS = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    BYTES: ("bytes_contents", np.object_),
}
"""For each datatype, this is the field of `contents` that holds it, and that field's type."""


def parse_message(name: str, data: bytes, max_bytes: int) -> Message:
    """Returns the message of the type `name` in `data`, which may be compressed.

    grpcio does not say whether a message is compressed, but its first byte does. gzip's is invalid
    in protobuf, and zlib's would start an integer field with an odd number, which no request has.
    """
    if data and (data[0] == _GZIP_FIRST_BYTE or data[0] & 0x0F == _DEFLATE_METHOD):
        data = decompress(data, max_bytes)
    try:
        return MESSAGES[name].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise HttpError(400, f"The message is not a {name}.") from None


def read_request(message: Message) -> InferenceRequest:
    """Converts a ModelInferRequest. Every tensor gets its data in the protocol's binary form."""
    inputs, outputs, raw_contents = message.inputs, message.outputs, message.raw_input_contents
    if max(len(inputs), len(outputs), len(message.parameters)) > MAX_TENSORS:
        raise HttpError(400, f"A request can have at most {MAX_TENSORS:,} tensors and parameters.")
    if raw_contents and len(raw_contents) != len(inputs):
        raise HttpError(
            400,
            f"The request has {len(inputs):,} inputs and {len(raw_contents):,} raw_input_contents. "
            "Give one for each input.",
        )
    tensors = []
    for index, tensor in enumerate(inputs):
        if not raw_contents:
            data = _typed_to_binary(tensor)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise HttpError(
                400, f"{quote_value(tensor.name)}: give either contents or raw_input_contents."
            )
        else:
            data = raw_contents[index]
        tensors.append(Tensor(tensor.name, tensor.shape[:], tensor.datatype, data=memoryview(data)))
    for output in outputs:
        parameters = {entry.key: entry.value for entry in output.parameters}
        unset = MESSAGES["InferParameter"]()
        protocol.check_output(
            output.name,
            parameters.get("classification", unset).int64_param,
            parameters.get("shared_memory_region", unset).string_param,
        )
    return InferenceRequest(tensors, message.id, _read_parameters(message))


def write_reply(request: InferenceRequest, name: str, version: str, scores: Array) -> Message:
    """Returns a ModelInferResponse. As Triton's do, it always has its data in the raw form."""
    reply = MESSAGES["ModelInferResponse"](model_name=name, model_version=version, id=request.id)
    reply.outputs.add(name=SCORE, datatype="FP32").shape.append(len(scores))
    reply.raw_output_contents.append(scores.tobytes())
    return reply


def _read_parameters(message: Message) -> Parameters | None:
    parameters = None
    for entry in message.parameters:
        if entry.key == "labelled":
            if not entry.value.HasField("bool_param"):
                raise HttpError(400, 'The parameter "labelled" must be true or false.')
            parameters = Parameters(labelled=entry.value.bool_param)
    return parameters


def _typed_to_binary(tensor: Message) -> bytes:
    """Returns a tensor's `contents` as the bytes that its raw form would have."""
    name, datatype = quote_value(tensor.name), tensor.datatype
    if datatype not in _CONTENTS:
        if datatype in NUMBER_TYPES:
            raise HttpError(400, f"{name}: {datatype} data belongs in raw_input_contents.")
        return b""  # The check of the inputs reports the datatype.
    field_name, field_type = _CONTENTS[datatype]
    if any(field.name != field_name for field, _ in tensor.contents.ListFields()):
        raise HttpError(400, f"{name}: {datatype} data belongs in {field_name}.")
    values = getattr(tensor.contents, field_name)
    if datatype == BYTES:
        return protocol.join_elements(values)
    wide: Array = np.fromiter(values, field_type, len(values))
    narrow = wide.astype(NUMBER_TYPES[datatype], copy=False)
    if narrow.dtype != wide.dtype and (narrow != wide).any():
        raise HttpError(400, f"{name}: a value is out of the range of {datatype}.")
    return narrow.tobytes()
