"""These benchmarks build a synthetic power-law graph, and time an epoch on it."""

import json
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.graphs.commands import clickmill
from benchmarks.measure import PEERS, Report, emptied, run

NODES, EDGES, CLASSES = 1_000_000, 20_000_000, 10
DEGREE_EXPONENT = 2.5
SAME_CLASS_SHARE = 0.7
REPEATS = 2


def graph_files(data: Path) -> list:
    """Writes a Chung-Lu graph whose edges mostly stay in a class, and returns the flags for it."""
    edges_file, nodes_file = data / "power-law-edges.csv", data / "power-law-nodes.csv"
    if not nodes_file.exists():
        random = np.random.default_rng(0)
        bounds = np.cumsum(np.arange(1, NODES + 1) ** (-1 / (DEGREE_EXPONENT - 1)))
        draws = random.random((2, EDGES * 11 // 10))
        ranks = bounds.searchsorted(draws * bounds[-1])
        # A node's class is its rank modulo the number of classes.
        is_same = random.random(ranks.shape[1]) < SAME_CLASS_SHARE
        ranks[1] += is_same * (ranks[0] % CLASSES - ranks[1] % CLASSES)
        low, high = ranks.min(0), ranks.max(0)
        pairs = random.permutation(np.unique((low * NODES + high)[low != high]))[:EDGES]
        names = random.permutation(NODES)
        data.mkdir(parents=True, exist_ok=True)
        ends = {"source": names[pairs // NODES], "target": names[pairs % NODES]}
        csv.write_csv(pa.table(ends), edges_file)
        classes = np.argsort(names) % CLASSES
        csv.write_csv(pa.table({"id": np.arange(NODES), "class": classes}), nodes_file)
    return ["--edges", edges_file, "--nodes", nodes_file]


def build(data: Path, report: Report) -> None:
    """Measures the time and the peak memory of all processes, without and with a partition."""
    files = graph_files(data)
    report.table("Options", "Edges", "Seconds", "Peak memory", "METIS saw", "Cut", "Random cut")
    for flags, limit in ("", 2e9), ("--memory-limit=750MB", 750e6), ("--parts=4", 2e9):
        base = emptied(data / "power-law")
        result = clickmill(base, f"graph build {flags}", *files, watch=True)
        cuts = (result[name] / result["edges"] for name in ("edge_cut", "random_edge_cut"))
        report.row(
            flags,
            f"{result['edges']:,}",
            f"{result['wall']:.1f}",
            report.judge(f"{result['peak'] / 1e9:.2f} GB", met=result["peak"] < limit),
            f"{result['partitioned_edges']:,}",
            *(f"{cut:.1%}" for cut in cuts),
        )


def epoch(data: Path, pyg_python: str, report: Report) -> None:
    """Times an epoch of `classify` beside PyTorch Geometric, at the better of its two set-ups."""
    base = data / "power-law"
    clickmill(base, "graph build", *graph_files(data))
    seconds: dict[str, list] = {"clickmill": [], "PyG": [], "PyG with a loader process": []}
    accuracies = {}
    for _ in range(REPEATS):
        ours = clickmill(base, "graph train --task=classify --epochs=1")
        seconds["clickmill"].append(ours["train_examples"] / ours["samples_per_second"])
        accuracies["clickmill"] = ours["accuracy"]
        for workers, name in enumerate(list(seconds)[1:]):
            command = [pyg_python, PEERS / "graphsage.py", base / "graph", workers]
            theirs = json.loads(run(command).output)
            seconds[name].append(theirs["seconds"])
            accuracies[name] = theirs["accuracy"]
    report.table("Trainer", "Seconds of an epoch", "Accuracy")
    for name, times in seconds.items():
        spread = f"{median(times):.1f} ({min(times):.1f}-{max(times):.1f})"
        report.row(name, spread, f"{accuracies[name]:.4f}")
    own, *peers = map(median, seconds.values())
    print(f"\n{theirs['versions']}: {report.judge_speedup(min(peers) / own, 1.5)}")
