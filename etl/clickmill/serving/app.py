"""This module routes HTTP requests.

It is a bare ASGI application, because a web framework would cost more than scoring a row does.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from clickmill.serving import protocol
from clickmill.serving.bodies import Headers, Receive, read_body, read_length_header
from clickmill.serving.protocol import HttpError, InferenceRequest
from clickmill.serving.service import InferenceService
from clickmill.serving.version import LoadedVersion
from clickmill.sources.problems import quote_value

JSON_TYPE = b"application/json"
BINARY_TYPE = b"application/octet-stream"
PROMETHEUS_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
JSON_LENGTH_HEADER = b"inference-header-content-length"
"""If a body has binary tensors, this header gives the length of the JSON that precedes them."""
NOT_READY_STATUS = 400
"""The protocol answers "no" to a readiness check with a 4xx status."""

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

    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._settings = service.settings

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
        if self._settings.token and path not in (LIVE_PATH, READY_PATH):  # Probes send no token.
            self._service.check_token(headers.get(b"authorization", b""))
        if path in _SERVER_PATHS:
            _check_method(method, "POST" if path == INDEX_PATH else "GET")
            return self._server_reply(path)
        match = _MODEL_PATH.fullmatch(path)
        if not match:
            raise HttpError(404, f"There is no route {quote_value(path)}.")
        name, number, action = match.groups()
        _check_method(method, "POST" if action == "infer" else "GET")
        try:
            version = await self._service.find_version(name, number)
        except HttpError as error:
            if action == "ready" and error.status == 503:
                error.status = NOT_READY_STATUS
            raise
        if action == "infer":
            return await self._infer(version, headers, receive)
        return self._model_reply(version, action)

    async def _infer(self, version: LoadedVersion, headers: Headers, receive: Receive) -> Reply:
        async def read_request() -> InferenceRequest:
            body = await read_body(receive, headers, self._settings.max_body)
            return protocol.read_request(body, read_length_header(headers, JSON_LENGTH_HEADER))

        request, scores = await self._service.infer(version, read_request)
        body, json_length = protocol.write_reply(request, version.name, version.number, scores)
        return Reply(body, BINARY_TYPE if json_length else JSON_TYPE, json_length)

    def _server_reply(self, path: str) -> Reply:
        """Answers a route that does not name a model."""
        if path == METRICS_PATH:
            return Reply(self._service.metrics.render(), PROMETHEUS_TYPE)
        if path == LIVE_PATH:
            return _json_reply({"live": True})
        if path == READY_PATH:
            if not self._service.is_ready:
                raise HttpError(NOT_READY_STATUS, "No model is loaded yet.")
            return _json_reply({"ready": True})
        if path == INDEX_PATH:
            return _json_reply(self._service.model_index())
        return _json_reply(self._service.server_metadata())

    def _model_reply(self, version: LoadedVersion, action: str | None) -> Reply:
        """Answers a request for a model's readiness, configuration or metadata."""
        if action == "ready":
            return _json_reply({"name": version.name, "ready": True})
        if action == "config":
            return _json_reply(self._service.model_config(version))
        return _json_reply(self._service.model_metadata(version))


def _check_method(method: str, allowed: str) -> None:
    if method == "HEAD":
        method = "GET"
    if method != allowed:
        raise HttpError(405, f"This route only accepts {allowed}.")


def _json_reply(content: Any) -> Reply:
    return Reply(msgspec.json.encode(content))


def _error_reply(error: HttpError) -> Reply:
    return Reply(msgspec.json.encode({"error": error.message}), status=error.status)
