"""This module starts servers on loopback, and runs load tests against them.

The clients share the cores with the server, so they send ready-made requests and do little else.
"""

import asyncio
import contextlib
import itertools
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import uvloop

from benchmarks.http2 import GrpcConnection
from benchmarks.measure import ENVIRONMENT

START_TIMEOUT_SECONDS = 120
GRPC_SERVICE = "inference.GRPCInferenceService"
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)

ServerCommand = Callable[[int], Sequence[object]]
"""A function that returns the command line of a server that listens on the given port."""
Send = Callable[[Any], Awaitable[Any]]
"""A function that sends a request, and returns its reply, or None if it failed."""
Connect = Callable[[], contextlib.AbstractAsyncContextManager[Send]]
"""A function that opens one client."""


@dataclass
class LoadResult:
    """The duration, latencies and number of failed requests of one load test."""

    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    failed: int = 0

    @property
    def rate(self) -> float:
        """Returns the requests per second."""
        return len(self.latencies) / self.seconds

    @property
    def p99(self) -> float:
        """Returns the 99th percentile of the latencies, in seconds."""
        return float(np.quantile(self.latencies, 0.99))


def free_port() -> int:
    """Returns a loopback port that was free a moment ago."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_server(command: ServerCommand) -> Iterator[tuple[int, int]]:
    """Starts a server on a free port, and yields that port and its process id once it listens."""
    port = free_port()
    arguments = [str(argument) for argument in command(port)]
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with subprocess.Popen(arguments, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"This server did not start: {arguments}")
                time.sleep(0.02)
            yield port, process.pid
        finally:
            process.terminate()


def _is_listening(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def build_request(model: str, inputs: dict[str, tuple[str, Sequence[int], bytes]]) -> bytes:
    """Returns a whole HTTP request, given each binary tensor's datatype, shape and data."""
    tensors = [
        {
            "name": name,
            "datatype": datatype,
            "shape": shape,
            "parameters": {"binary_data_size": len(data)},
        }
        for name, (datatype, shape, data) in inputs.items()
    ]
    json_part = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
    body = json_part + b"".join(data for _, _, data in inputs.values())
    headers = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\n"
        "Host: 127.0.0.1\r\n"
        f"Content-Length: {len(body)}\r\n"
        f"Inference-Header-Content-Length: {len(json_part)}\r\n\r\n"
    )
    return headers.encode() + body


@contextlib.asynccontextmanager
async def http_client(port: int) -> AsyncIterator[Send]:
    """Opens a connection that takes whole HTTP requests, and returns the replies' bodies."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def send(request: bytes) -> bytes | None:
        writer.write(request)
        headers = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(_CONTENT_LENGTH.search(headers)[1]))
        return body if headers.startswith(b"HTTP/1.1 200") else None

    with contextlib.closing(writer):
        yield send


@contextlib.asynccontextmanager
async def grpc_client(port: int, *, streaming: bool = False) -> AsyncIterator[Send]:
    """Opens a connection that takes serialized ModelInferRequests, and returns the replies."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    method = "ModelStreamInfer" if streaming else "ModelInfer"
    with contextlib.closing(writer):
        yield GrpcConnection(reader, writer, f"/{GRPC_SERVICE}/{method}", streaming).call


def run_load(
    port: int,
    requests: Sequence[bytes],
    client_count: int,
    seconds: float,
    on_reply: Callable[[int, bytes], object] = lambda *_: None,
) -> LoadResult:
    """Runs a load test with whole HTTP requests. See `run_clients`."""
    return run_clients(partial(http_client, port), requests, client_count, seconds, on_reply)


def run_clients(
    connect: Connect,
    requests: Sequence[Any],
    client_count: int,
    seconds: float,
    on_reply: Callable[[int, Any], object] = lambda *_: None,
) -> LoadResult:
    """Cycles through `requests` for `seconds`. A client sends its next one on each reply.

    `on_reply` gets the request's index and the body of each successful reply. If it returns True,
    the test ends early.
    """
    result = LoadResult()
    next_requests = itertools.cycle(enumerate(requests))

    async def run_client() -> None:
        nonlocal deadline
        async with connect() as send:
            while (send_time := time.perf_counter()) < deadline:
                index, request = next(next_requests)
                reply = await send(request)
                result.latencies.append(time.perf_counter() - send_time)
                if reply is None:
                    result.failed += 1
                elif on_reply(index, reply) is True:
                    deadline = 0

    async def run_all() -> None:
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    start_time = time.perf_counter()
    deadline = start_time + seconds
    uvloop.run(run_all())
    result.seconds = time.perf_counter() - start_time
    return result
