"""These helpers call a test's server over gRPC, with tritonclient and its own messages."""

import contextlib
import queue

import grpc
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, serialize_byte_tensor

SERVICE = "/inference.GRPCInferenceService/"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
"""By default, all channels to one address share a connection."""
CONTENTS = {
    "BYTES": "bytes_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "INT32": "int_contents",
}


def connect(server, **options):
    """Returns a tritonclient with a connection of its own."""
    return triton.InferenceServerClient(server.grpc_address, channel_args=OWN_CONNECTION, **options)


def inputs_of(arrays, library=triton):
    """Returns tritonclient's inputs for NumPy arrays, which are given by name."""
    inputs = []
    for name, array in arrays.items():
        tensor = library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array))
    return inputs


def message_of(model, arrays, *, typed=False):
    """Returns a ModelInferRequest, with its data in `contents` or else in the raw form."""
    message = service_pb2.ModelInferRequest(model_name=model)
    for name, array in arrays.items():
        datatype = np_to_triton_dtype(array.dtype)
        tensor = message.inputs.add(name=name, datatype=datatype, shape=array.shape)
        if typed:
            values = [v.encode() if isinstance(v, str) else v for v in array.ravel().tolist()]
            getattr(tensor.contents, CONTENTS[datatype]).extend(values)
        elif datatype == "BYTES":
            message.raw_input_contents.append(serialize_byte_tensor(array).item())
        else:
            message.raw_input_contents.append(array.tobytes())
    return message


def score(client, model, arrays, *, typed=False, **options):
    """Returns the scores. `infer` only sends the raw form, so typed data goes through the stub."""
    if typed:
        reply = client._client_stub.ModelInfer(message_of(model, arrays, typed=True))
        return triton.InferResult(reply).as_numpy("score")
    return client.infer(model, inputs_of(arrays), **options).as_numpy("score")


def failure(call, *arguments, **options):
    """Returns the name of the status with which a call fails, and its message."""
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        call(*arguments, **options)
    error = caught.value
    if isinstance(error, grpc.RpcError):
        return error.code().name, error.details()
    return error.status().removeprefix("StatusCode."), error.message()


@contextlib.contextmanager
def slow_calls(server, method, count=1):
    """Begins calls without sending a message. Yields each call, with a queue for its messages."""
    with grpc.insecure_channel(server.grpc_address, OWN_CONNECTION) as channel:
        begin = channel.stream_stream(SERVICE + method)
        queues = [queue.SimpleQueue() for _ in range(count)]
        calls = [begin(iter(each.get, None)) for each in queues]  # A discarded call is cancelled.
        try:
            yield list(zip(calls, queues, strict=True))
        finally:
            for each in queues:
                each.put(None)
