"""The routes, as a bare ASGI application: a framework would cost more than scoring a row does."""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec

from clickmill import __version__
from clickmill.serving import protocol
from clickmill.serving.bodies import Headers, Receive, length_in, read_body
from clickmill.serving.inputs import rows_of
from clickmill.serving.metrics import Metrics
from clickmill.serving.protocol import DATATYPES, DENSE, LINES, SCORE, SPARSE, Refusal
from clickmill.serving.registry import Registry
from clickmill.serving.settings import ServeSettings
from clickmill.serving.version import Version
from clickmill.sources.problems import shown

JSON, JSON_LENGTH = b"application/json", b"inference-header-content-length"
NOT_READY = 400
"""The protocol's "false" is a 4xx."""
PLATFORM = "onnxruntime_onnx"
LIVE, READY, INDEX = "/v2/health/live", "/v2/health/ready", "/v2/repository/index"

_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config))?")
_HINTS = {
    401: (b"www-authenticate", b"Bearer"),
    429: (b"retry-after", b"1"),
    503: (b"retry-after", b"1"),
}

Send = Callable[[dict[str, Any]], Awaitable[None]]


class Reply(NamedTuple):
    body: bytes
    kind: bytes = JSON
    json_bytes: int | None = None
    status: int = 200


class App:
    def __init__(self, settings: ServeSettings, registry: Registry, metrics: Metrics) -> None:
        self._settings, self._registry, self._metrics = settings, registry, metrics
        self._token, self._queued = (settings.token or "").encode(), 0
        self._loader = ThreadPoolExecutor(1)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        try:
            reply = await self._route(
                scope["method"], scope["path"], dict(scope["headers"]), receive
            )
        except Refusal as refusal:
            reply = _refused(refusal)
        headers = [(b"content-type", reply.kind), (b"content-length", b"%d" % len(reply.body))]
        if reply.json_bytes:
            headers.append((JSON_LENGTH, b"%d" % reply.json_bytes))
        if reply.status in _HINTS:
            headers.append(_HINTS[reply.status])
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _route(self, method: str, path: str, headers: Headers, receive: Receive) -> Reply:
        path = path.removesuffix("/") or path  # The protocol's OpenAPI file writes /v2/.
        if self._token and path not in (LIVE, READY):  # Probes carry none.
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                raise Refusal(
                    401, "The header Authorization must be Bearer and this server's token."
                )
        match = _MODEL.fullmatch(path)
        wanted = "POST" if path == INDEX or (match and match[3] == "infer") else "GET"
        if not match and path not in ("/v2", "/metrics", LIVE, READY, INDEX):
            raise Refusal(404, f"There is no route {shown(path)}.")
        if method.replace("HEAD", "GET") != wanted:
            raise Refusal(405, f"This route takes {wanted}.")
        if not match:
            return self._about_server(path)
        name, number, route = match.groups()
        try:
            version = await self._version(name, number)
        except Refusal as refusal:
            if route == "ready" and refusal.status == 503:
                refusal.status = NOT_READY
            raise
        if route != "infer":
            return self._about_model(version, route)
        began = time.perf_counter()
        try:
            reply = await self._infer(version, headers, receive)
        except Refusal as refusal:
            reply = _refused(refusal)
        self._metrics.models[name].note_request(reply.status, time.perf_counter() - began)
        return reply

    async def _version(self, name: str, number: str | None) -> Version:
        """Names are only ever looked up among those that the registry found."""
        registry = self._registry
        found = registry.loaded.get((name, number)) if number else registry.newest.get(name)
        if not found and number and number in registry.offered.get(name, ()):
            self._enter_queue()
            try:
                loop = asyncio.get_running_loop()
                found = await loop.run_in_executor(self._loader, registry.older, name, number)
            finally:
                self._queued -= 1
        if found:
            return found
        for key, reason in list(registry.hindered.items()):
            if key == (name, number or key[1]):
                raise Refusal(503, f"Version {key[1]} of {name} cannot be loaded. {reason}")
        if number and name in registry.newest:
            raise Refusal(404, f"Version {shown(number)} of {name} is not served.")
        raise Refusal(404, f"No model {shown(name)} is served.")

    def _enter_queue(self) -> None:
        if self._queued >= (most := self._settings.max_queue):
            raise Refusal(429, f"The queue of {most:,} requests is full. Try again.")
        self._queued += 1

    async def _infer(self, version: Version, headers: Headers, receive: Receive) -> Reply:
        settings = self._settings
        self._enter_queue()
        try:
            body = await read_body(receive, headers, settings.max_body)
            request = protocol.read_request(body, length_in(headers, JSON_LENGTH))
            rows = rows_of(request, version.inputs, settings.max_rows, settings.labelled)
            request.inputs.clear()  # As Python objects, JSON's numbers take eight times the room.
            outcome = await version.batcher.submit(rows, version.score)
        finally:
            self._queued -= 1
        if isinstance(outcome, Refusal):
            return _refused(outcome)
        protocol.check_scores(outcome)
        body, json_bytes = protocol.write_reply(request, version.name, version.number, outcome)
        return Reply(body, b"application/octet-stream" if json_bytes else JSON, json_bytes)

    def _about_server(self, path: str) -> Reply:
        models = dict(self._registry.newest)
        if path == "/metrics":
            return Reply(self._metrics.text(), b"text/plain; version=0.0.4; charset=utf-8")
        if path == READY and not models:
            raise Refusal(NOT_READY, "No model is loaded yet.")
        answers = {
            "/v2": {
                "name": "clickmill",
                "version": __version__,
                "extensions": ["binary_tensor_data"],
            },
            LIVE: {"live": True},
            READY: {"ready": True},
            INDEX: [{"name": n, "version": v.number, "state": "READY"} for n, v in models.items()],
        }
        return _json(answers[path])

    def _about_model(self, version: Version, route: str | None) -> Reply:
        if route == "ready":
            return _json({"name": version.name, "ready": True})
        dense, sparse = len(version.inputs.dense), len(version.inputs.sparse)
        shapes = {LINES: [-1], **({DENSE: [-1, dense]} if dense else {}), SPARSE: [-1, sparse]}
        about: dict[str, Any] = {"name": version.name, "platform": PLATFORM}
        if route == "config":
            kinds = {name: f"TYPE_{kind}" for name, kind in DATATYPES.items()} | {
                LINES: "TYPE_STRING"
            }
            about["input"] = [
                {"name": n, "data_type": kinds[n], "dims": s, "optional": True}
                for n, s in shapes.items()
            ]
            about["output"] = [{"name": SCORE, "data_type": "TYPE_FP32", "dims": [-1]}]
            return _json(about | {"max_batch_size": 0})
        about["versions"] = self._registry.offered.get(version.name, [])
        about["inputs"] = [
            {"name": n, "datatype": DATATYPES[n], "shape": s} for n, s in shapes.items()
        ]
        return _json(about | {"outputs": [{"name": SCORE, "datatype": "FP32", "shape": [-1]}]})


def _json(content: Any) -> Reply:
    return Reply(msgspec.json.encode(content))


def _refused(refusal: Refusal) -> Reply:
    text = str(refusal).encode(errors="replace").decode()
    return Reply(msgspec.json.encode({"error": text}), status=refusal.status)
