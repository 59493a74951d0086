"""The server beside its peers, on a DLRM trained on synthetic days: `make bench-serve`."""

import argparse
import contextlib
import itertools
import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import redis

from benchmarks.load import load, request_for, serving
from benchmarks.measure import CLICKMILL, Report, describe_machine, memory_of, run
from benchmarks.training import prepared, train
from clickmill.models.stored import Model
from clickmill.runtime.allocation import granted_cores

PEER = Path(__file__).parent / "peers/server.py"
SAMPLE_ROWS, LARGE_ROWS, CLIENTS = 20_000, 1000, 16
LOOK_UP_RATIO, SMALL_RATIO, LINES_MARGIN = 15, 2, 1.3
SWITCHES, MEMORY_MARGIN = 10, 1.1
REST_SECONDS = 0.2
"""ONNX Runtime's threads spin for a while after a request."""


def without_id_checks(path: Path) -> Path:
    """The peer checks nothing, so its graph should not either. DLRM has no other such nodes."""
    model, checks = onnx.load(path, load_external_data=False), {"Sub", "Abs", "ReduceSum", "Equal"}
    nodes = [
        node for node in model.graph.node if node.op_type not in {*checks, "Min", "Max", "Where"}
    ]
    makers = {node.op_type: node for node in reversed(nodes)}
    makers["Add"].input[0], makers["Reciprocal"].output[0] = makers["Cast"].output[0], "score"
    used = {name for node in nodes for name in node.input}
    constants = [each for each in model.graph.initializer if each.name in used]
    graph = onnx.helper.make_graph(nodes, "plain", model.graph.input, model.graph.output, constants)
    model.graph.CopyFrom(graph)
    path.with_name("plain.onnx").write_bytes(model.SerializeToString())
    return path.with_name("plain.onnx")


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.report = options, Report()
        self.base = base = prepared(options, "--min-count", 1, "--fit-days", "0-1")
        for seed in range(2):
            train(base, "dlrm", ["--epochs", 1, "--train-days", seed, "--valid-rows", 1000])
        export = ["export", "--format", "triton", "--model", "dlrm", "--out", base / "triton"]
        run([*CLICKMILL, *export, "--base-dir", base, "--quiet"])
        self.graph = without_id_checks(base / "triton/dlrm/2/model.onnx")
        self.model = Model(base / "models/dlrm/2")
        rows = pd.read_parquet(min((base / "crit_parquet").glob("day_000002*")))[:SAMPLE_ROWS]
        self.dense, self.sparse = self.model.shape.inputs.matrices(rows)
        with next(options.data.glob("text-3x*/crit_orig/day_2")).open("rb") as day:
            self.lines = [line[:-1] for line in itertools.islice(day, SAMPLE_ROWS)]

    def ours(self, port: int, *flags: object) -> list[object]:
        return [*CLICKMILL, "serve", "--base-dir", self.base, "--port", port, "--quiet", *flags]

    def peer(self, threads: int, workers: int = 1) -> Callable[[int], list[object]]:
        return lambda port: [sys.executable, PEER, self.graph, port, threads, workers]

    def requests(self, rows: int, *, as_lines: bool = False) -> list[bytes]:
        found = []
        for some in (slice(first, first + rows) for first in range(0, SAMPLE_ROWS, rows)):
            framed = b"".join(len(line).to_bytes(4, "little") + line for line in self.lines[some])
            arrays = ("dense", "FP32", self.dense[some]), ("sparse", "INT32", self.sparse[some])
            tensors = {name: (kind, each.shape, each.tobytes()) for name, kind, each in arrays}
            found.append(
                request_for("dlrm", {"lines": ("BYTES", [rows], framed)} if as_lines else tensors)
            )
        return found

    def look_up(self) -> None:
        matrix, random = self.model.embeddings, np.random.default_rng(0)
        self.report.table(f"1,000 of {len(matrix):,} vectors", "mapped", "Redis MGET", "ratio")
        store = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", self.base, "--port"]
        with (
            serving(lambda port: [*store, port]) as (port, _),
            redis.Redis("127.0.0.1", port) as client,
        ):
            for first in range(0, len(matrix), 10_000):
                client.mset(
                    {first + at: row.tobytes() for at, row in enumerate(matrix[first:][:10_000])}
                )
            seconds = []
            for rows in random.integers(len(matrix), size=(500, 1000)):
                keys, began = [b"%d" % row for row in rows], time.perf_counter()
                ours, between = self.model.look_up(rows), time.perf_counter()
                theirs, ended = client.mget(keys), time.perf_counter()
                assert ours.tobytes() == b"".join(theirs)
                seconds.append((between - began, ended - between))
        mine, peer = np.median(seconds, axis=0) * 1000
        ratio = self.report.judge(f"{peer / mine:.0f}x", met=peer / mine >= LOOK_UP_RATIO)
        self.report.row("uniformly drawn", f"{mine:.3f} ms", f"{peer:.2f} ms", ratio)

    def race(self, rows: int, clients: int, workers: int = 1) -> None:
        """The peer gets one thread in each process, and then all the cores."""
        tensors, lines = self.requests(rows), self.requests(rows, as_lines=True)

        def ours(port: int) -> list[object]:
            return self.ours(port, "--workers", workers)

        contenders = [(ours, tensors), (ours, lines)]
        contenders += [(self.peer(n, workers), tensors) for n in (1, granted_cores() // workers)]
        loads, scores = [[] for _ in contenders], [{} for _ in contenders]
        with contextlib.ExitStack() as stack:
            ports = [stack.enter_context(serving(command))[0] for command, _ in contenders]
            time.sleep(3 * (workers > 1))  # A port opens before all workers are up.
            turns = list(enumerate(zip(ports, (each[1] for each in contenders), strict=True)))
            for at, (port, requests) in turns:
                load(port, requests, clients, 1, scores[at].__setitem__)
            # In short turns, since the speed of a shared machine drifts.
            for at, (port, requests) in turns * self.options.repeats:
                time.sleep(REST_SECONDS)
                loads[at].append(load(port, requests, clients, self.options.seconds))
        for bodies in scores:  # A ratio means nothing unless all gave the same scores.
            found, expected = (
                np.frombuffer(each[0][-4 * rows :], np.float32) for each in (bodies, scores[0])
            )
            np.testing.assert_allclose(found, expected, 0, 1e-5)
        assert not any(each.failed for of_one in loads for each in of_one)
        figures = [
            [statistics.median(getattr(each, n) for each in of_one) for n in ("rate", "p99")]
            for of_one in loads
        ]
        mine, raw, peer = *figures[:2], max(figures[2:])
        ratio, slower = mine[0] / peer[0], mine[0] / raw[0]
        is_met = ratio >= SMALL_RATIO and mine[1] <= peer[1] if rows == 1 else ratio >= 1
        self.report.row(
            f"{rows:,} x {clients}" + f", {workers} processes" * (workers > 1),
            *(f"{rate:,.0f}/s, {1000 * p99:.1f} ms" for rate, p99 in figures),
            self.report.judge(f"{ratio:.2f}x", met=is_met),
            self.report.judge(f"{slower:.2f}x", met=rows == 1 or slower <= LINES_MARGIN),
        )

    def switch(self) -> None:
        self.report.table("switches", "requests", "failed", "mixed", "p99", "MB after each")
        folder, requests, rows = self.base / "models/dlrm", self.requests(100, as_lines=True), 100
        for number in range(3, 3 + SWITCHES):
            shutil.copytree(folder / str(2 - number % 2), folder / f".{number}")
        newest, memory, first_scores, mixed = 2, [], {}, 0

        def on_reply(index: int, body: bytes) -> bool:
            nonlocal newest, mixed
            version, scores = (
                int(json.loads(body[: -4 * rows])["model_version"]),
                np.frombuffer(body[-4 * rows :], np.float32),
            )
            mixed += not np.allclose(
                scores, first_scores.setdefault((index, version % 2), scores), 0, 1e-5
            )
            if version == newest and index == 0:
                memory.append(memory_of(server) / 1e6)
                if (newest := newest + 1) == 3 + SWITCHES:
                    return True
                (folder / f".{newest}").rename(folder / str(newest))
            return False

        with serving(self.ours) as (port, server):
            load(port, requests, CLIENTS, 1)
            found = load(port, requests, CLIENTS, 120, on_reply)
        assert not np.allclose(first_scores[0, 0], first_scores[0, 1], 0, 1e-3)
        judge = self.report.judge
        self.report.row(
            judge(str(len(memory) - 1), met=len(memory) - 1 == SWITCHES),
            f"{len(found.latencies):,}",
            judge(str(found.failed), met=not found.failed),
            judge(str(mixed), met=not mixed),
            f"{1000 * found.p99:.1f} ms",
            judge(
                ", ".join(f"{n:.0f}" for n in memory),
                met=max(memory[-3:]) <= MEMORY_MARGIN * max(memory[1:4]),
            ),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    if not shutil.which("redis-server"):
        sys.exit("This needs redis-server on the PATH.")
    bench = Bench(parser.parse_args())
    print(describe_machine(["clickmill", "onnxruntime", "uvicorn", "fastapi", "redis", "hiredis"]))
    bench.look_up()
    peers = "FastAPI, 1 thread", "FastAPI, all cores", "to the faster", "lines take"
    bench.report.table("rows x clients", "tensors, with p99", "lines", *peers)
    for rows, clients in (1, CLIENTS), (LARGE_ROWS, 1), (LARGE_ROWS, 4):
        bench.race(rows, clients)
    bench.race(1, CLIENTS, workers=granted_cores())
    bench.switch()
    bench.report.finish()


if __name__ == "__main__":
    main()
