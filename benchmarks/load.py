"""Starts servers on loopback, and loads them with ready-made requests.

The clients share the cores with the server, so they do as little as they can.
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

START_SECONDS = 120
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)


@dataclass
class Load:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    failed: int = 0

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def p99(self) -> float:
        return float(np.quantile(self.latencies, 0.99))


@contextlib.contextmanager
def serving(command: Callable[[int], Sequence[object]]) -> Iterator[tuple[int, int]]:
    """The port that `command` is given, and its process's id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words, deadline = list(map(str, command(port))), time.monotonic() + START_SECONDS
    with subprocess.Popen(words, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        try:
            while not _answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"It did not start: {words}")
                time.sleep(0.02)
            yield port, process.pid
        finally:
            process.terminate()


def _answers(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def request_for(model: str, inputs: dict[str, tuple[str, Sequence[int], bytes]]) -> bytes:
    tensors = [
        {
            "name": name,
            "datatype": kind,
            "shape": shape,
            "parameters": {"binary_data_size": len(data)},
        }
        for name, (kind, shape, data) in inputs.items()
    ]
    head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(data for *_, data in inputs.values())])
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: 127.0.0.1"]
    lines += [f"Content-Length: {len(body)}", f"Inference-Header-Content-Length: {len(head)}"]
    return "\r\n".join([*lines, "", ""]).encode() + body


def load(
    port: int,
    requests: Sequence[bytes],
    clients: int,
    seconds: float,
    on_reply: Callable[[int, bytes], object] = lambda *_: None,
) -> Load:
    """Each client asks again as soon as it has its reply. `on_reply` may end the load with True."""
    found, turns = Load(), itertools.cycle(enumerate(requests))

    async def client() -> None:
        nonlocal deadline
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (asked := time.perf_counter()) < deadline:
            index, request = next(turns)
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_LENGTH.search(head)[1]))
            found.latencies.append(time.perf_counter() - asked)
            if not head.startswith(b"HTTP/1.1 200"):
                found.failed += 1
            elif on_reply(index, body) is True:
                deadline = 0
        writer.close()

    async def together() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    began = time.perf_counter()
    deadline = began + seconds
    uvloop.run(together())
    found.seconds = time.perf_counter() - began
    return found
