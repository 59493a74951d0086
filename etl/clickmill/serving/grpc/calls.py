"""This module routes gRPC calls to the service, and turns its errors into gRPC statuses."""

import asyncio
from functools import partial

import grpc

from clickmill.serving import bodies
from clickmill.serving.grpc import tensors
from clickmill.serving.grpc.arrivals import Arrivals
from clickmill.serving.grpc.messages import MESSAGES, SERVICE, Message
from clickmill.serving.grpc.statuses import Context, abort
from clickmill.serving.grpc.streams import Streams
from clickmill.serving.protocol import HttpError, InferenceRequest
from clickmill.serving.service import Description, InferenceService
from clickmill.sources.problems import quote_value

OPEN_METHODS = f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady"
"""Health probes send no token."""
EXTRA_QUEUE_PLACES = 16
"""This many messages are still read when the queue is full.

Only a message says which model it is for, and the metrics count refusals by model.
"""
QUESTIONS = (
    "ServerLive",
    "ServerReady",
    "ServerMetadata",
    "ModelReady",
    "ModelMetadata",
    "ModelConfig",
    "RepositoryIndex",
)
"""These are the methods that score nothing."""


class Router(grpc.GenericRpcHandler):  # type: ignore[misc]
    """The handler that grpcio asks how to answer each call."""

    def __init__(self, service: InferenceService, idle_seconds: float) -> None:
        self._service = service
        self._settings = service.settings
        self._arrivals = Arrivals()
        self.may_reply = asyncio.Event()
        """While this is clear, the replies of ModelInfer wait."""
        self.may_reply.set()
        self.streams = Streams(self._infer, self._arrivals, service.settings, idle_seconds)
        # On the wire, a unary request is a stream of one message. Declared as a stream, it is read
        # by the handler, which can then limit the time and the number of messages in transit.
        unary = grpc.stream_unary_rpc_method_handler
        handlers = {name: unary(partial(self._answer_question, name)) for name in QUESTIONS}
        handlers["ModelInfer"] = unary(self._answer_inference)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self.streams.answer)
        self._handlers = {f"/{SERVICE}/{name}": handler for name, handler in handlers.items()}

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        """Returns the handler of a call. A call that is refused never has its message read."""
        try:
            if self._settings.token and details.method not in OPEN_METHODS:
                authorization = dict(details.invocation_metadata).get("authorization", "")
                self._service.check_token(authorization.encode(errors="replace"))
            if details.method not in self._handlers:
                name = quote_value(details.method.removeprefix(f"/{SERVICE}/"))
                raise HttpError(501, f"This server does not implement {name}.")
        except HttpError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return self._handlers[details.method]

    async def _answer_inference(self, _: object, context: Context) -> bytes | None:
        try:
            message = await self._read_inference(context)
            reply: bytes = (await self._infer(message)).SerializeToString()
        except HttpError as error:
            await abort(context, error)
            return None
        if not self.may_reply.is_set():
            await self.may_reply.wait()
        return reply

    async def _read_inference(self, context: Context) -> Message:
        self._service.enter_queue(EXTRA_QUEUE_PLACES)
        try:
            data = await _read_message(context)
            await self._arrivals.wait_for_others(len(data))
        finally:
            self._service.leave_queue()
        return tensors.parse_message("ModelInferRequest", data, self._settings.max_body)

    async def _infer(self, message: Message) -> Message:
        async def read_request() -> InferenceRequest:
            return tensors.read_request(message)

        service = self._service
        version = await service.find_version(message.model_name, message.model_version or None)
        request, scores = await service.infer(version, read_request)
        return tensors.write_reply(request, version.name, version.number, scores)

    async def _answer_question(self, method: str, _: object, context: Context) -> bytes | None:
        try:
            fields = await self._reply_fields(method, context)
        except HttpError as error:
            await abort(context, error)
            return None
        reply: bytes = MESSAGES[f"{method}Response"](**fields).SerializeToString()
        return reply

    async def _reply_fields(self, method: str, context: Context) -> Description:
        service = self._service
        # The health checks need no token, so they must not make the server collect a message.
        if method == "ServerLive":
            return {"live": True}
        if method == "ServerReady":
            return {"ready": service.is_ready}
        data = await _read_message(context)
        request = tensors.parse_message(f"{method}Request", data, self._settings.max_body)
        if method == "ServerMetadata":
            return service.server_metadata()
        if method == "RepositoryIndex":
            return {"models": service.model_index()}
        try:
            version = await service.find_version(request.name, request.version or None)
        except HttpError as error:
            if method == "ModelReady" and error.status in (404, 503):
                return {"ready": False}
            raise
        if method == "ModelReady":
            return {"ready": True}
        if method == "ModelConfig":
            return {"config": service.model_config(version)}
        return service.model_metadata(version)


async def _read_message(context: Context) -> bytes:
    try:
        async with asyncio.timeout(bodies.BODY_TIMEOUT_SECONDS):
            data: bytes = await context.read()
    except TimeoutError:
        raise bodies.timeout_error() from None
    if data is grpc.aio.EOF:
        raise HttpError(400, "The call ended without a message.")
    return data


async def _refuse(error: HttpError, _: object, context: Context) -> None:
    await abort(context, error)
