"""This module answers the protocol's calls, whether they arrive over HTTP or gRPC.

Both forms share one token, one queue and one set of metrics. Errors carry an HTTP status, which the
gRPC side translates.
"""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from clickmill import __version__
from clickmill.arrays import Array
from clickmill.models.shape import ModelInputs
from clickmill.serving import protocol
from clickmill.serving.inputs import has_raw_columns, read_request_rows
from clickmill.serving.metrics import ServerMetrics
from clickmill.serving.protocol import (
    DATATYPES,
    DENSE,
    LINES,
    SCORE,
    SPARSE,
    HttpError,
    InferenceRequest,
)
from clickmill.serving.registry import Registry
from clickmill.serving.settings import ServeSettings
from clickmill.serving.version import LoadedVersion
from clickmill.sources.problems import quote_value

PLATFORM = "onnxruntime_onnx"
CANCELLED_STATUS = 499
"""The metrics count a request under this status if it was cancelled, as nginx's logs do."""

_CONFIG_DATATYPES = {"BYTES": "TYPE_STRING", "FP32": "TYPE_FP32", "INT32": "TYPE_INT32"}
"""Triton's model configuration has its own names for the protocol's datatypes."""

Description = dict[str, Any]
"""The content of a reply, under the field names that the protocol's two forms have in common."""


class InferenceService:
    """The models of one worker, behind its token and its limits. Only the event loop uses it."""

    def __init__(self, settings: ServeSettings, registry: Registry, metrics: ServerMetrics) -> None:
        self.settings = settings
        self.metrics = metrics
        self._registry = registry
        self._token = (settings.token or "").encode()
        self._queue_length = 0
        self._version_loader = ThreadPoolExecutor(1)

    @property
    def is_ready(self) -> bool:
        """Returns whether any model is loaded."""
        return bool(self._registry.current)

    def check_token(self, authorization: bytes) -> None:
        """Raises unless this value of the authorization header has the server's token."""
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            raise HttpError(401, "Send this server's token in the header Authorization: Bearer.")

    def enter_queue(self, extra_places: int = 0) -> None:
        """Counts one more request in progress, or raises if the queue is full."""
        max_queue = self.settings.max_queue
        if self._queue_length >= max_queue + extra_places:
            raise HttpError(429, f"The queue of {max_queue:,} requests is full. Try again.")
        self._queue_length += 1

    def leave_queue(self) -> None:
        """Frees the place that `enter_queue` took."""
        self._queue_length -= 1

    async def find_version(self, name: str, number: str | None) -> LoadedVersion:
        """Returns the version that a request names, or else the model's current version.

        An older version is loaded on demand. The name and number are only compared with those that
        the registry has found, so a request cannot make the server open any other path.
        """
        registry = self._registry
        version = registry.loaded.get((name, number)) if number else registry.current.get(name)
        if not version and number and registry.offers(name, number):
            self.enter_queue()
            try:
                version = await asyncio.get_running_loop().run_in_executor(
                    self._version_loader, registry.load_older, name, number
                )
            finally:
                self.leave_queue()
        if version:
            return version
        for (other_name, other_number), reason in list(registry.unavailable.items()):
            if other_name == name and number in (None, other_number):
                raise HttpError(503, f"Version {other_number} of {name} cannot be loaded. {reason}")
        if number and name in registry.current:
            raise HttpError(404, f"Version {quote_value(number)} of {name} is not served.")
        raise HttpError(404, f"No model {quote_value(name)} is served.")

    async def infer(
        self, version: LoadedVersion, read_request: Callable[[], Awaitable[InferenceRequest]]
    ) -> tuple[InferenceRequest, Array]:
        """Reads a request once it has a place in the queue, and returns it with its scores.

        The request is counted in the metrics, also if this raises.
        """
        start_time = time.perf_counter()
        status = 500
        try:
            self.enter_queue()
            try:
                request = await read_request()
                scores = await self._score(version, request)
            finally:
                self.leave_queue()
            status = 200
            return request, scores
        except HttpError as error:
            status = error.status
            raise
        except asyncio.CancelledError:
            status = CANCELLED_STATUS
            raise
        finally:
            seconds = time.perf_counter() - start_time
            self.metrics.models[version.name].record_request(status, seconds)

    async def _score(self, version: LoadedVersion, request: InferenceRequest) -> Array:
        settings = self.settings
        if has_raw_columns(request, version.inputs):
            rows = await version.read_raw_columns(request.inputs, settings.max_rows)
        else:
            rows = read_request_rows(request, version.inputs, settings.max_rows, settings.labelled)
        request.inputs.clear()  # As Python objects, JSON numbers take eight times the memory.
        outcome = await version.batcher.submit(rows, version.score)
        if isinstance(outcome, HttpError):
            # The requests of a batch may share one error, whose traceback must not collect theirs.
            raise HttpError(outcome.status, str(outcome))
        protocol.check_scores(outcome)
        return outcome

    def server_metadata(self) -> Description:
        """Returns the server's name, version and extensions."""
        return {"name": "clickmill", "version": __version__, "extensions": ["binary_tensor_data"]}

    def model_index(self) -> list[Description]:
        """Returns the name and the current version of each model."""
        return [
            {"name": version.name, "version": version.number, "state": "READY"}
            for version in list(self._registry.current.values())
        ]

    def model_metadata(self, version: LoadedVersion) -> Description:
        """Returns a model's versions, inputs and output."""
        return {
            "name": version.name,
            "platform": PLATFORM,
            "versions": self._registry.offered.get(version.name, []),
            "inputs": [
                {"name": name, "datatype": datatype, "shape": shape}
                for name, datatype, shape in _describe_inputs(version.inputs)
            ],
            "outputs": [{"name": SCORE, "datatype": "FP32", "shape": [-1]}],
        }

    def model_config(self, version: LoadedVersion) -> Description:
        """Returns a model's inputs and output in the form of Triton's model configuration."""
        inputs = [
            {"name": name, "data_type": _CONFIG_DATATYPES[datatype], "dims": dims, "optional": True}
            for name, datatype, dims in _describe_inputs(version.inputs)
        ]
        return {
            "name": version.name,
            "platform": PLATFORM,
            "input": inputs,
            "output": [{"name": SCORE, "data_type": "TYPE_FP32", "dims": [-1]}],
            "max_batch_size": 0,
        }


def _describe_inputs(inputs: ModelInputs) -> list[tuple[str, str, list[int]]]:
    """Returns the name, the datatype and the shape of each input that a model advertises."""
    if inputs.schema.log:
        return [(name, "BYTES", [-1]) for name in inputs.schema.log.feature_inputs]
    shapes = {LINES: [-1]}
    if inputs.dense:
        shapes[DENSE] = [-1, len(inputs.dense)]
    shapes[SPARSE] = [-1, len(inputs.sparse)]
    return [(name, DATATYPES[name], shape) for name, shape in shapes.items()]
