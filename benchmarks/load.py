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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import uvloop

from benchmarks.measure import ENVIRONMENT

START_TIMEOUT_SECONDS = 120
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)

ServerCommand = Callable[[int], Sequence[object]]
"""A function that returns the command line of a server that listens on the given port."""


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


@contextlib.contextmanager
def running_server(command: ServerCommand) -> Iterator[tuple[int, int]]:
    """Starts a server on a free port, and yields that port and its process id once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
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


def run_load(
    port: int,
    requests: Sequence[bytes],
    client_count: int,
    seconds: float,
    on_reply: Callable[[int, bytes], object] = lambda *_: None,
) -> LoadResult:
    """Cycles through `requests` for `seconds`. A client sends its next one on each reply.

    `on_reply` gets the request's index and the body of each successful reply. If it returns True,
    the test ends early.
    """
    result = LoadResult()
    next_requests = itertools.cycle(enumerate(requests))

    async def run_client() -> None:
        nonlocal deadline
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (send_time := time.perf_counter()) < deadline:
            index, request = next(next_requests)
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_CONTENT_LENGTH.search(headers)[1]))
            result.latencies.append(time.perf_counter() - send_time)
            if not headers.startswith(b"HTTP/1.1 200"):
                result.failed += 1
            elif on_reply(index, body) is True:
                deadline = 0
        writer.close()

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    start_time = time.perf_counter()
    deadline = start_time + seconds
    uvloop.run(run_clients())
    result.seconds = time.perf_counter() - start_time
    return result
