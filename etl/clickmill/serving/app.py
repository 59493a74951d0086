"""This module routes HTTP requests.

It is a bare ASGI application, because a web framework would cost more than scoring a row does.
"""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec

from clickmill import __version__
from clickmill.models.shape import ModelInputs
from clickmill.serving import protocol
from clickmill.serving.bodies import Headers, Receive, read_body, read_length_header
from clickmill.serving.inputs import has_raw_columns, read_request_rows
from clickmill.serving.metrics import ServerMetrics
from clickmill.serving.protocol import DATATYPES, DENSE, LINES, SCORE, SPARSE, HttpError
from clickmill.serving.registry import Registry
from clickmill.serving.settings import ServeSettings
from clickmill.serving.version import LoadedVersion
from clickmill.sources.problems import quote_value

JSON_TYPE = b"application/json"
BINARY_TYPE = b"application/octet-stream"
PROMETHEUS_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
JSON_LENGTH_HEADER = b"inference-header-content-length"
"""If a body has binary tensors, this header gives the length of the JSON that precedes them."""
NOT_READY_STATUS = 400
"""The protocol answers "no" to a readiness check with a 4xx status."""
PLATFORM = "onnxruntime_onnx"

SERVER_PATH = "/v2"
LIVE_PATH = "/v2/health/live"
READY_PATH = "/v2/health/ready"
INDEX_PATH = "/v2/repository/index"
METRICS_PATH = "/metrics"
_SERVER_PATHS = SERVER_PATH, LIVE_PATH, READY_PATH, INDEX_PATH, METRICS_PATH
_MODEL_PATH = re.compile(
    r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<number>[^/]+))?(?:/(?P<action>infer|ready|config))?"
)
_HEADER_FOR_STATUS = {
    401: (b"www-authenticate", b"Bearer"),
    429: (b"retry-after", b"1"),
    503: (b"retry-after", b"1"),
}
_CONFIG_DATATYPES = {"BYTES": "TYPE_STRING", "FP32": "TYPE_FP32", "INT32": "TYPE_INT32"}
"""Triton's model configuration has its own names for the protocol's datatypes."""

Send = Callable[[dict[str, Any]], Awaitable[None]]


class Reply(NamedTuple):
    """An HTTP response that is ready to be sent."""

    body: bytes
    content_type: bytes = JSON_TYPE
    json_length: int | None = None
    """The length of the body's JSON part, if binary data follows it."""
    status: int = 200


class App:
    """The ASGI application that one worker runs."""

    def __init__(self, settings: ServeSettings, registry: Registry, metrics: ServerMetrics) -> None:
        self._settings = settings
        self._registry = registry
        self._metrics = metrics
        self._token = (settings.token or "").encode()
        self._queue_length = 0
        self._version_loader = ThreadPoolExecutor(1)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        """Answers one HTTP request."""
        try:
            reply = await self._route(
                scope["method"], scope["path"], dict(scope["headers"]), receive
            )
        except HttpError as error:
            reply = _error_reply(error)
        headers = [
            (b"content-type", reply.content_type),
            (b"content-length", b"%d" % len(reply.body)),
        ]
        if reply.json_length:
            headers.append((JSON_LENGTH_HEADER, b"%d" % reply.json_length))
        if reply.status in _HEADER_FOR_STATUS:
            headers.append(_HEADER_FOR_STATUS[reply.status])
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _route(self, method: str, path: str, headers: Headers, receive: Receive) -> Reply:
        if path != "/":
            path = path.removesuffix("/")  # The protocol's OpenAPI file spells one route /v2/.
        if self._token and path not in (LIVE_PATH, READY_PATH):  # Health probes send no token.
            self._check_token(headers)
        if path in _SERVER_PATHS:
            _check_method(method, "POST" if path == INDEX_PATH else "GET")
            return self._server_reply(path)
        match = _MODEL_PATH.fullmatch(path)
        if not match:
            raise HttpError(404, f"There is no route {quote_value(path)}.")
        name, number, action = match.groups()
        _check_method(method, "POST" if action == "infer" else "GET")
        try:
            version = await self._find_version(name, number)
        except HttpError as error:
            if action == "ready" and error.status == 503:
                error.status = NOT_READY_STATUS
            raise
        if action != "infer":
            return self._model_reply(version, action)
        start_time = time.perf_counter()
        try:
            reply = await self._infer(version, headers, receive)
        except HttpError as error:
            reply = _error_reply(error)
        self._metrics.models[name].record_request(reply.status, time.perf_counter() - start_time)
        return reply

    def _check_token(self, headers: Headers) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            raise HttpError(401, "Send this server's token in the header Authorization: Bearer.")

    async def _find_version(self, name: str, number: str | None) -> LoadedVersion:
        """Returns the version that a request names, or else the model's current version.

        An older version is loaded on demand. The name and number are only compared with those that
        the registry has found, so a request cannot make the server open any other path.
        """
        registry = self._registry
        version = registry.loaded.get((name, number)) if number else registry.current.get(name)
        if not version and number and number in registry.offered.get(name, ()):
            self._enter_queue()
            try:
                version = await asyncio.get_running_loop().run_in_executor(
                    self._version_loader, registry.load_older, name, number
                )
            finally:
                self._queue_length -= 1
        if version:
            return version
        for (other_name, other_number), reason in list(registry.unavailable.items()):
            if other_name == name and number in (None, other_number):
                raise HttpError(503, f"Version {other_number} of {name} cannot be loaded. {reason}")
        if number and name in registry.current:
            raise HttpError(404, f"Version {quote_value(number)} of {name} is not served.")
        raise HttpError(404, f"No model {quote_value(name)} is served.")

    def _enter_queue(self) -> None:
        """Counts one more request in progress, or raises if the queue is full."""
        max_queue = self._settings.max_queue
        if self._queue_length >= max_queue:
            raise HttpError(429, f"The queue of {max_queue:,} requests is full. Try again.")
        self._queue_length += 1

    async def _infer(self, version: LoadedVersion, headers: Headers, receive: Receive) -> Reply:
        settings = self._settings
        self._enter_queue()
        try:
            body = await read_body(receive, headers, settings.max_body)
            request = protocol.read_request(body, read_length_header(headers, JSON_LENGTH_HEADER))
            if has_raw_columns(request, version.inputs):
                rows = await version.read_raw_columns(request.inputs, settings.max_rows)
            else:
                rows = read_request_rows(
                    request, version.inputs, settings.max_rows, settings.labelled
                )
            request.inputs.clear()  # As Python objects, JSON numbers take eight times the memory.
            outcome = await version.batcher.submit(rows, version.score)
        finally:
            self._queue_length -= 1
        if isinstance(outcome, HttpError):
            return _error_reply(outcome)
        protocol.check_scores(outcome)
        body, json_length = protocol.write_reply(request, version.name, version.number, outcome)
        return Reply(body, BINARY_TYPE if json_length else JSON_TYPE, json_length)

    def _server_reply(self, path: str) -> Reply:
        """Answers a route that does not name a model."""
        if path == METRICS_PATH:
            return Reply(self._metrics.render(), PROMETHEUS_TYPE)
        if path == LIVE_PATH:
            return _json_reply({"live": True})
        if path == READY_PATH:
            if not self._registry.current:
                raise HttpError(NOT_READY_STATUS, "No model is loaded yet.")
            return _json_reply({"ready": True})
        if path == INDEX_PATH:
            index = [
                {"name": version.name, "version": version.number, "state": "READY"}
                for version in list(self._registry.current.values())
            ]
            return _json_reply(index)
        return _json_reply(
            {"name": "clickmill", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

    def _model_reply(self, version: LoadedVersion, action: str | None) -> Reply:
        """Answers a request for a model's readiness, configuration or metadata."""
        if action == "ready":
            return _json_reply({"name": version.name, "ready": True})
        inputs = _describe_inputs(version.inputs)
        content: dict[str, Any] = {"name": version.name, "platform": PLATFORM}
        if action == "config":
            content["input"] = [
                {
                    "name": name,
                    "data_type": _CONFIG_DATATYPES[datatype],
                    "dims": dims,
                    "optional": True,
                }
                for name, datatype, dims in inputs
            ]
            content["output"] = [{"name": SCORE, "data_type": "TYPE_FP32", "dims": [-1]}]
            content["max_batch_size"] = 0
        else:
            content["versions"] = self._registry.offered.get(version.name, [])
            content["inputs"] = [
                {"name": name, "datatype": datatype, "shape": shape}
                for name, datatype, shape in inputs
            ]
            content["outputs"] = [{"name": SCORE, "datatype": "FP32", "shape": [-1]}]
        return _json_reply(content)


def _describe_inputs(inputs: ModelInputs) -> list[tuple[str, str, list[int]]]:
    """Returns the name, the datatype and the shape of each input that a model advertises."""
    if inputs.schema.log:
        return [(name, "BYTES", [-1]) for name in inputs.schema.log.feature_inputs]
    shapes = {LINES: [-1]}
    if inputs.dense:
        shapes[DENSE] = [-1, len(inputs.dense)]
    shapes[SPARSE] = [-1, len(inputs.sparse)]
    return [(name, DATATYPES[name], shape) for name, shape in shapes.items()]


def _check_method(method: str, allowed: str) -> None:
    if method == "HEAD":
        method = "GET"
    if method != allowed:
        raise HttpError(405, f"This route only accepts {allowed}.")


def _json_reply(content: Any) -> Reply:
    return Reply(msgspec.json.encode(content))


def _error_reply(error: HttpError) -> Reply:
    # The message may quote a lone surrogate from the request, which UTF-8 cannot encode.
    message = str(error).encode(errors="replace").decode()
    return Reply(msgspec.json.encode({"error": message}), status=error.status)
