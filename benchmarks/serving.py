"""`make bench-serve` compares the server with FastAPI and Redis, and its HTTP with its gRPC.

The model is a DLRM of synthetic days.
"""

import argparse
import contextlib
import itertools
import json
import shutil
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pandas as pd
import redis

from benchmarks.load import LoadResult, build_request, run_load, running_server
from benchmarks.measure import CLICKMILL, Report, describe_machine, memory_of, run
from benchmarks.protocols import compare_protocols
from benchmarks.training import prepared, train
from clickmill.models.stored import Model
from clickmill.runtime.allocation import allocated_cores

BASELINE_SCRIPT = Path(__file__).parent / "peers/server.py"
SAMPLE_ROWS = 20_000
LARGE_REQUEST_ROWS = 1000
CLIENT_COUNT = 16
SWITCH_COUNT = 10
REDIS_BATCH_ROWS = 10_000
SCORE_BYTES = 4
REST_SECONDS = 0.2
"""Servers take turns with this pause, because ONNX Runtime's threads spin after a request."""

# These are the targets that the report checks.
MIN_LOOK_UP_SPEEDUP = 15
MIN_SINGLE_ROW_SPEEDUP = 2
MAX_LINES_SLOWDOWN = 1.3
MAX_MEMORY_GROWTH = 1.1


class Summary(NamedTuple):
    """The median requests per second and p99 latency of one server's load tests."""

    rate: float
    p99: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f}/s, {1000 * self.p99:.1f} ms"


def summarize(results: list[LoadResult]) -> Summary:
    """Returns the medians over several load tests."""
    return Summary(
        statistics.median(result.rate for result in results),
        statistics.median(result.p99 for result in results),
    )


def scores_in(body: bytes, row_count: int) -> np.ndarray:
    """Returns the binary scores at the end of a reply."""
    return np.frombuffer(body[-SCORE_BYTES * row_count :], np.float32)


def without_id_checks(path: Path) -> Path:
    """Copies an exported DLRM graph without its range checks on ids, and returns the new path.

    The baseline validates nothing, so its graph should not either. In a DLRM, only those checks use
    the operators that are removed.
    """
    model = onnx.load(path, load_external_data=False)
    check_operators = {"Sub", "Abs", "ReduceSum", "Equal", "Min", "Max", "Where"}
    nodes = [node for node in model.graph.node if node.op_type not in check_operators]
    first_node = {node.op_type: node for node in reversed(nodes)}
    first_node["Add"].input[0] = first_node["Cast"].output[0]
    first_node["Reciprocal"].output[0] = "score"
    used_names = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in model.graph.initializer if tensor.name in used_names]
    graph = onnx.helper.make_graph(nodes, "plain", model.graph.input, model.graph.output, constants)
    model.graph.CopyFrom(graph)
    output_path = path.with_name("plain.onnx")
    output_path.write_bytes(model.SerializeToString())
    return output_path


class ServingBenchmark:
    """Two trained versions of a DLRM, sample rows for them, and the measurements that use them."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.report = Report()
        self.base = base = prepared(options, "--min-count", 1, "--fit-days", "0-1")
        for day in range(2):
            train(base, "dlrm", ["--epochs", 1, "--train-days", day, "--valid-rows", 1000])
        export = ["export", "--format", "triton", "--model", "dlrm", "--out", base / "triton"]
        run([*CLICKMILL, *export, "--base-dir", base, "--quiet"])
        self.graph = without_id_checks(base / "triton/dlrm/2/model.onnx")
        self.model = Model(base / "models/dlrm/2")
        rows = pd.read_parquet(min((base / "crit_parquet").glob("day_000002*")))[:SAMPLE_ROWS]
        columns = {name: rows[name].to_numpy() for name in rows}
        self.dense, self.sparse = self.model.shape.inputs.matrices(columns, len(rows))
        with next(options.data.glob("text-3x*/crit_orig/day_2")).open("rb") as raw_day:
            self.lines = [line[:-1] for line in itertools.islice(raw_day, SAMPLE_ROWS)]

    def clickmill_command(self, port: int, workers: int | None = None) -> list[object]:
        """Returns the command line of `clickmill serve`."""
        command = [*CLICKMILL, "serve", "--base-dir", self.base, "--port", port, "--quiet"]
        if workers:
            command += ["--workers", workers]
        return command

    def baseline_command(self, port: int, threads: int, workers: int) -> list[object]:
        """Returns the command line of the FastAPI server."""
        return [sys.executable, BASELINE_SCRIPT, self.graph, port, threads, workers]

    def redis_command(self, port: int) -> list[object]:
        """Returns the command line of a Redis that saves nothing."""
        flags = ["--bind", "127.0.0.1", "--save", "", "--dir", self.base, "--port", port]
        return ["redis-server", *flags]

    def requests(self, row_count: int, *, as_lines: bool = False) -> list[bytes]:
        """Returns the sample as HTTP requests of `row_count` rows each."""
        requests = []
        for start in range(0, SAMPLE_ROWS, row_count):
            rows = slice(start, start + row_count)
            if as_lines:
                data = b"".join(len(line).to_bytes(4, "little") + line for line in self.lines[rows])
                inputs = {"lines": ("BYTES", [row_count], data)}
            else:
                dense, sparse = self.dense[rows], self.sparse[rows]
                inputs = {
                    "dense": ("FP32", dense.shape, dense.tobytes()),
                    "sparse": ("INT32", sparse.shape, sparse.tobytes()),
                }
            requests.append(build_request("dlrm", inputs))
        return requests

    def measure_look_up(self) -> None:
        """Compares looking embeddings up in the memory-mapped file with Redis's MGET."""
        matrix = self.model.embeddings
        random = np.random.default_rng(0)
        self.report.table(f"1,000 of {len(matrix):,} vectors", "mapped", "Redis MGET", "ratio")
        seconds = []
        with (
            running_server(self.redis_command) as (port, _),
            redis.Redis("127.0.0.1", port) as client,
        ):
            for start in range(0, len(matrix), REDIS_BATCH_ROWS):
                vectors = matrix[start : start + REDIS_BATCH_ROWS]
                client.mset({row: vector.tobytes() for row, vector in enumerate(vectors, start)})
            for rows in random.integers(len(matrix), size=(500, 1000)):
                keys = [b"%d" % row for row in rows]
                start_time = time.perf_counter()
                from_file = self.model.look_up(rows)
                middle_time = time.perf_counter()
                from_redis = client.mget(keys)
                end_time = time.perf_counter()
                assert from_file.tobytes() == b"".join(from_redis)
                seconds.append((middle_time - start_time, end_time - middle_time))
        file_ms, redis_ms = np.median(seconds, axis=0) * 1000
        speedup = redis_ms / file_ms
        self.report.row(
            "uniformly drawn",
            f"{file_ms:.3f} ms",
            f"{redis_ms:.2f} ms",
            self.report.judge(f"{speedup:.0f}x", met=speedup >= MIN_LOOK_UP_SPEEDUP),
        )

    def measure_throughput(self, row_count: int, client_count: int, workers: int = 1) -> None:
        """Compares clickmill on tensors and lines with FastAPI on one thread and on all cores."""
        tensor_requests = self.requests(row_count)
        clickmill = partial(self.clickmill_command, workers=workers)
        baseline = partial(self.baseline_command, workers=workers)
        servers = [
            (clickmill, tensor_requests),
            (clickmill, self.requests(row_count, as_lines=True)),
            (partial(baseline, threads=1), tensor_requests),
            (partial(baseline, threads=allocated_cores() // workers), tensor_requests),
        ]
        results = [[] for _ in servers]
        first_scores = []
        with contextlib.ExitStack() as stack:
            targets = []
            for command, requests in servers:
                port, _ = stack.enter_context(running_server(command))
                targets.append((port, requests))
            if workers > 1:
                time.sleep(3)  # A port opens before all workers are up.
            for port, requests in targets:  # This warms each server up.
                bodies = {}
                run_load(port, requests, client_count, 1, bodies.__setitem__)
                first_scores.append(scores_in(bodies[0], row_count))
            # The servers take short turns, because the speed of a shared machine drifts.
            for _ in range(self.options.repeats):
                for index, (port, requests) in enumerate(targets):
                    time.sleep(REST_SECONDS)
                    result = run_load(port, requests, client_count, self.options.seconds)
                    assert not result.failed
                    results[index].append(result)
        for scores in first_scores:  # A ratio means nothing unless all gave the same scores.
            np.testing.assert_allclose(scores, first_scores[0], 0, 1e-5)

        tensors, lines, *baselines = map(summarize, results)
        best_baseline = max(baselines)
        speedup = tensors.rate / best_baseline.rate
        lines_slowdown = tensors.rate / lines.rate
        if row_count == 1:
            is_fast_enough = speedup >= MIN_SINGLE_ROW_SPEEDUP and tensors.p99 <= best_baseline.p99
            lines_are_fast_enough = True
        else:
            is_fast_enough = speedup >= 1
            lines_are_fast_enough = lines_slowdown <= MAX_LINES_SLOWDOWN
        title = f"{row_count:,} x {client_count}"
        if workers > 1:
            title += f", {workers} processes"
        self.report.row(
            title,
            *map(str, [tensors, lines, *baselines]),
            self.report.judge(f"{speedup:.2f}x", met=is_fast_enough),
            self.report.judge(f"{lines_slowdown:.2f}x", met=lines_are_fast_enough),
        )

    def measure_protocols(self) -> None:
        """Compares HTTP with gRPC on raw lines."""
        command = partial(self.clickmill_command, workers=1)
        sample = {"lines": np.array(self.lines, object)}
        compare_protocols(command, sample, self.options, self.report)

    def measure_version_switches(self) -> None:
        """Switches versions under load, and checks the replies and the server's memory."""
        self.report.table("switches", "requests", "failed", "mixed", "p99", "MB after each")
        folder = self.base / "models/dlrm"
        row_count = 100
        requests = self.requests(row_count, as_lines=True)
        newest = 2
        last = newest + SWITCH_COUNT
        # Odd versions are copies of version 1, and even ones of version 2. They start out hidden.
        for number in range(newest + 1, last + 1):
            shutil.copytree(folder / ("1" if number % 2 else "2"), folder / f".{number}")
        megabytes = []
        first_scores = {}
        mixed_count = 0

        def on_reply(index: int, body: bytes) -> bool:
            nonlocal newest, mixed_count
            version = int(json.loads(body[: -SCORE_BYTES * row_count])["model_version"])
            scores = scores_in(body, row_count)
            expected = first_scores.setdefault((index, version % 2), scores)
            if not np.allclose(scores, expected, 0, 1e-5):
                mixed_count += 1
            if version == newest and index == 0:
                megabytes.append(memory_of(server_pid) / 1e6)
                newest += 1
                if newest > last:
                    return True
                (folder / f".{newest}").rename(folder / str(newest))
            return False

        with running_server(self.clickmill_command) as (port, server_pid):
            run_load(port, requests, CLIENT_COUNT, 1)
            result = run_load(port, requests, CLIENT_COUNT, 120, on_reply)
        # A mix-up would go unnoticed if both versions gave the same scores.
        assert not np.allclose(first_scores[0, 0], first_scores[0, 1], 0, 1e-3)
        switch_count = len(megabytes) - 1
        is_memory_steady = max(megabytes[-3:]) <= MAX_MEMORY_GROWTH * max(megabytes[1:4])
        self.report.row(
            self.report.judge(str(switch_count), met=switch_count == SWITCH_COUNT),
            f"{len(result.latencies):,}",
            self.report.judge(str(result.failed), met=not result.failed),
            self.report.judge(str(mixed_count), met=not mixed_count),
            f"{1000 * result.p99:.1f} ms",
            self.report.judge(", ".join(f"{size:.0f}" for size in megabytes), met=is_memory_steady),
        )


def main() -> None:
    """Runs every measurement, and prints the report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    parser.add_argument("--only-grpc", action="store_true", help="only compare HTTP with gRPC")
    options = parser.parse_args()
    if not options.only_grpc and not shutil.which("redis-server"):
        sys.exit("This benchmark needs redis-server on the PATH.")
    benchmark = ServingBenchmark(options)
    packages = ["clickmill", "onnxruntime", "uvicorn", "grpcio", "tritonclient"]
    print(describe_machine([*packages, "fastapi", "redis", "hiredis"]))
    benchmark.measure_protocols()
    if options.only_grpc:
        benchmark.report.finish()
    benchmark.measure_look_up()
    benchmark.report.table(
        "rows x clients",
        "tensors, with p99",
        "lines",
        "FastAPI, 1 thread",
        "FastAPI, all cores",
        "speedup over FastAPI",
        "slowdown with lines",
    )
    benchmark.measure_throughput(1, CLIENT_COUNT)
    benchmark.measure_throughput(LARGE_REQUEST_ROWS, 1)
    benchmark.measure_throughput(LARGE_REQUEST_ROWS, 4)
    benchmark.measure_throughput(1, CLIENT_COUNT, workers=allocated_cores())
    benchmark.measure_version_switches()
    benchmark.report.finish()


if __name__ == "__main__":
    main()
