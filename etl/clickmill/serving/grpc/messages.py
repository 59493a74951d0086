"""This module defines the protocol's protobuf messages, with the fields that the server uses.

The names and numbers are those of the Open Inference Protocol, and of Triton's extensions for
streams, configurations and the index. A parser skips the fields that are left out. The messages
have a descriptor pool of their own, so a client's definitions can be imported beside them.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "inference"
SERVICE = f"{PACKAGE}.GRPCInferenceService"

_MODEL = ["string name = 1", "string version = 2"]
_TENSOR = ["string name = 1", "string datatype = 2", "repeated int64 shape = 3"]
_FIELDS = {
    "ServerLiveRequest": [],
    "ServerLiveResponse": ["bool live = 1"],
    "ServerReadyRequest": [],
    "ServerReadyResponse": ["bool ready = 1"],
    "ServerMetadataRequest": [],
    "ServerMetadataResponse": [
        "string name = 1",
        "string version = 2",
        "repeated string extensions = 3",
    ],
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": ["bool ready = 1"],
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": [
        "string name = 1",
        "repeated string versions = 2",
        "string platform = 3",
        "repeated TensorMetadata inputs = 4",
        "repeated TensorMetadata outputs = 5",
    ],
    "TensorMetadata": _TENSOR,
    "ModelInferRequest": [
        "string model_name = 1",
        "string model_version = 2",
        "string id = 3",
        "repeated ParametersEntry parameters = 4",
        "repeated InferInputTensor inputs = 5",
        "repeated InferRequestedOutputTensor outputs = 6",
        "repeated bytes raw_input_contents = 7",
    ],
    "InferInputTensor": [*_TENSOR, "InferTensorContents contents = 5"],
    "InferRequestedOutputTensor": ["string name = 1", "repeated ParametersEntry parameters = 2"],
    # On the wire, a map is a repeated message with a key and a value.
    "ParametersEntry": ["string key = 1", "InferParameter value = 2"],
    "InferParameter": [
        "oneof bool bool_param = 1",
        "oneof int64 int64_param = 2",
        "oneof string string_param = 3",
    ],
    "InferTensorContents": [
        "repeated bool bool_contents = 1",
        "repeated int32 int_contents = 2",
        "repeated int64 int64_contents = 3",
        "repeated uint32 uint_contents = 4",
        "repeated uint64 uint64_contents = 5",
        "repeated float fp32_contents = 6",
        "repeated double fp64_contents = 7",
        "repeated bytes bytes_contents = 8",
    ],
    "ModelInferResponse": [
        "string model_name = 1",
        "string model_version = 2",
        "string id = 3",
        "repeated InferOutputTensor outputs = 5",
        "repeated bytes raw_output_contents = 6",
    ],
    "InferOutputTensor": _TENSOR,
    "ModelStreamInferResponse": [
        "string error_message = 1",
        "ModelInferResponse infer_response = 2",
    ],
    "ModelConfigRequest": _MODEL,
    "ModelConfigResponse": ["ModelConfig config = 1"],
    "ModelConfig": [
        "string name = 1",
        "string platform = 2",
        "int32 max_batch_size = 4",
        "repeated ModelInput input = 5",
        "repeated ModelOutput output = 6",
    ],
    "ModelInput": [
        "string name = 1",
        "DataType data_type = 2",
        "repeated int64 dims = 4",
        "bool optional = 8",
    ],
    "ModelOutput": ["string name = 1", "DataType data_type = 2", "repeated int64 dims = 3"],
    "RepositoryIndexRequest": [],
    "RepositoryIndexResponse": ["repeated ModelIndex models = 1"],
    "ModelIndex": [*_MODEL, "string state = 3"],
}
"""Each field is written as in a .proto file. Those marked `oneof` exclude each other."""
_DATA_TYPES = {"TYPE_INVALID": 0, "TYPE_INT32": 8, "TYPE_FP32": 11, "TYPE_STRING": 13}
"""These are the values of the enum DataType that a model's configuration can have."""

Message = Any
"""The message classes are made at run time, so a type checker does not know their fields."""


def _add_field(message: Message, declaration: str) -> None:
    *modifiers, type_name, name, _, number = declaration.split()
    field = message.field.add(name=name, number=int(number))
    field.label = field.LABEL_REPEATED if "repeated" in modifiers else field.LABEL_OPTIONAL
    if type_name.islower():
        field.type = field.Type.Value(f"TYPE_{type_name.upper()}")
    else:
        field.type = field.TYPE_MESSAGE if type_name in _FIELDS else field.TYPE_ENUM
        field.type_name = f".{PACKAGE}.{type_name}"
    if "oneof" in modifiers:
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
        field.oneof_index = 0


def _make_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(
        name="inference.proto", package=PACKAGE, syntax="proto3"
    )
    data_types = file.enum_type.add(name="DataType")
    for name, number in _DATA_TYPES.items():
        data_types.value.add(name=name, number=number)
    for name, declarations in _FIELDS.items():
        message = file.message_type.add(name=name)
        for declaration in declarations:
            _add_field(message, declaration)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{PACKAGE}.{name}"))
        for name in _FIELDS
    }


MESSAGES = _make_classes()
"""This holds the class of each message, by name."""
