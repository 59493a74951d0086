"""This part of `make bench-serve` compares HTTP with gRPC, on one server and the same rows.

It uses two pairs of clients. The light ones send ready-made bytes, and so show what the server can
do. tritonclient's show what a Python program gets, with its own work on the same cores.
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from types import ModuleType

import numpy as np
import psutil
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from benchmarks.load import (
    LoadResult,
    Send,
    ServerCommand,
    build_request,
    free_port,
    grpc_client,
    http_client,
    run_clients,
    running_server,
)
from benchmarks.measure import PEERS, Report

MODEL = "dlrm"
WARM_UP_SECONDS = 0.3
REST_SECONDS = 0.05
CASES = (1, 1), (1, 16), (100, 4), (1000, 1), (1000, 4)
"""Each case has the rows in a request, and the number of clients."""
MAX_REQUESTS = 200
"""The clients cycle through at most this many different requests."""

Arrays = dict[str, np.ndarray]
"""These are the input tensors of one request."""
Contender = Callable[[float], LoadResult]
"""A function that runs a load test for the given seconds."""


def _binary_tensors(arrays: Arrays) -> dict[str, tuple[str, Sequence[int], bytes]]:
    return {
        name: (
            np_to_triton_dtype(array.dtype),
            array.shape,
            serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes(),
        )
        for name, array in arrays.items()
    }


def _grpc_message(arrays: Arrays) -> bytes:
    message = service_pb2.ModelInferRequest(model_name=MODEL)
    for name, (datatype, shape, data) in _binary_tensors(arrays).items():
        message.inputs.add(name=name, datatype=datatype, shape=shape)
        message.raw_input_contents.append(data)
    return message.SerializeToString()


def _triton_inputs(library: ModuleType, arrays: Arrays) -> list[object]:
    inputs = []
    for name, array in arrays.items():
        tensor = library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array))
    return inputs


def _triton_contender(
    library: ModuleType, port: int, requests: Sequence[Arrays], client_count: int
) -> Contender:
    """Returns a load test with tritonclient: the blocking client if it is alone, or else aio's."""
    address = f"127.0.0.1:{port}"
    inputs = [_triton_inputs(library, arrays) for arrays in requests]

    @contextlib.asynccontextmanager
    async def connect() -> AsyncIterator[Send]:
        async with library.aio.InferenceServerClient(address) as client:
            yield partial(client.infer, MODEL)

    def run_alone(seconds: float) -> LoadResult:
        result, next_inputs = LoadResult(), itertools.cycle(inputs)
        with library.InferenceServerClient(address) as client:
            start_time = time.perf_counter()
            while (send_time := time.perf_counter()) < start_time + seconds:
                client.infer(MODEL, next(next_inputs))
                result.latencies.append(time.perf_counter() - send_time)
            result.seconds = time.perf_counter() - start_time
        return result

    return run_alone if client_count == 1 else partial(run_clients, connect, inputs, client_count)


def _take_turns(
    contenders: Sequence[Contender], pid: int, options: argparse.Namespace
) -> list[tuple[float, float]]:
    """Returns each contender's median rate, and the server's median CPU seconds for a request."""
    server = psutil.Process(pid)
    rates, costs = ([[] for _ in contenders] for _ in range(2))
    for contender in contenders:
        contender(WARM_UP_SECONDS)
    for _ in range(options.repeats):
        for index, contender in enumerate(contenders):
            time.sleep(REST_SECONDS)
            before = server.cpu_times()
            result = contender(options.seconds)
            after = server.cpu_times()
            assert not result.failed
            rates[index].append(result.rate)
            cpu_seconds = after.user + after.system - before.user - before.system
            costs[index].append(cpu_seconds / len(result.latencies))
    medians = map(statistics.median, rates), map(statistics.median, costs)
    return list(zip(*medians, strict=True))


def _cell(rate: float, cpu_seconds: float) -> str:
    return f"{rate:,.0f}/s, {1e6 * cpu_seconds:,.0f} µs"


def _check_same_scores(port: int, grpc_port: int, arrays: Arrays) -> None:
    """Asserts that the light clients get the scores that tritonclient does, over either form."""
    message = _grpc_message(arrays)

    async def ask(connect: Callable[[], object], request: bytes) -> bytes:
        async with connect() as send:
            return await send(request)

    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
        scores = client.infer(MODEL, _triton_inputs(tritonclient.grpc, arrays)).as_numpy("score")
    for connect, request in [
        (partial(http_client, port), build_request(MODEL, _binary_tensors(arrays))),
        (partial(grpc_client, grpc_port), message),
        (partial(grpc_client, grpc_port, streaming=True), message),
    ]:
        assert asyncio.run(ask(connect, request)).endswith(scores.tobytes())


def compare_protocols(
    command: ServerCommand, sample: Arrays, options: argparse.Namespace, report: Report
) -> None:
    """Reports the rate and the server's CPU time for a request. `command` starts one worker."""
    report.table(
        "rows x clients",
        "light HTTP, with server CPU",
        "light gRPC",
        "light gRPC stream",
        "gRPC / HTTP",
        "tritonclient.http",
        "tritonclient.grpc",
        "gRPC / HTTP",
    )
    sample_rows = len(next(iter(sample.values())))
    grpc_port = free_port()
    with running_server(lambda port: [*command(port), "--grpc-port", grpc_port]) as (port, pid):
        for row_count, client_count in CASES:
            requests = [
                {name: array[start : start + row_count] for name, array in sample.items()}
                for start in range(0, sample_rows, row_count)[:MAX_REQUESTS]
            ]
            _check_same_scores(port, grpc_port, requests[0])
            bodies = [build_request(MODEL, _binary_tensors(arrays)) for arrays in requests]
            messages = [_grpc_message(arrays) for arrays in requests]
            light_clients = [
                (partial(http_client, port), bodies),
                (partial(grpc_client, grpc_port), messages),
                (partial(grpc_client, grpc_port, streaming=True), messages),
            ]
            contenders = [
                *(partial(run_clients, *each, client_count) for each in light_clients),
                _triton_contender(tritonclient.http, port, requests, client_count),
                _triton_contender(tritonclient.grpc, grpc_port, requests, client_count),
            ]
            cells = []
            results = _take_turns(contenders, pid, options)
            for group in results[: len(light_clients)], results[len(light_clients) :]:
                ratio = group[1][0] / group[0][0]
                cells += [_cell(*each) for each in group]
                cells.append(report.judge(f"{ratio:.2f}x", met=ratio >= 1))
            report.row(f"{row_count:,} x {client_count}", *cells)
    _measure_grpcio_alone({name: array[:1] for name, array in sample.items()}, options, report)


def _measure_grpcio_alone(arrays: Arrays, options: argparse.Namespace, report: Report) -> None:
    """Reports what a call costs in a grpcio server that does nothing, which bounds the others."""
    report.table("rows x clients", "light gRPC, to a grpcio server that does nothing")
    script = PEERS / "grpc_server.py"
    with running_server(lambda port: [sys.executable, script, port]) as (port, pid):
        for row_count, client_count in CASES:
            if row_count == 1:
                connect, messages = partial(grpc_client, port), [_grpc_message(arrays)]
                contender = partial(run_clients, connect, messages, client_count)
                [result] = _take_turns([contender], pid, options)
                report.row(f"1 x {client_count}", _cell(*result))
