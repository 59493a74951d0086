"""This benchmark (`make bench`) compares clickmill with other libraries on the same synthetic days.

It prints Markdown tables, and exits with status 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import clickmill
from benchmarks.describing import bench_dbscan, bench_stats
from benchmarks.exporting import bench_exports, bench_torchrec
from benchmarks.forms import DAYS, DENSE, bench_decompress, bench_forms
from benchmarks.measure import (
    CLICKMILL,
    Report,
    Run,
    bytes_in,
    check_same_rows,
    describe_machine,
    emptied,
    inertia,
    run,
    side_by_side,
    synthetic_days,
)
from benchmarks.training import bench_learning, bench_train

PEERS = Path(__file__).parent / "peers"
CLUSTERS = 8, 64

PREPARE_RATIOS = {"text": 3, "gzip": 3, "parquet": 1.25}
"""This maps each input format to the minimum speedup over the faster baseline."""
PREPARE_MEMORY = 1.5e9
"""The peak memory of `prepare` must stay below this many bytes."""
FITS = (8, 40, 3), (64, 40, 3), (8, 10, 0)
"""Each entry has the number of clusters, the number of iterations and the minimum speedup. The last
one shows the fixed costs, and has no target.
"""
CLUSTER_RATIO, INERTIA_MARGIN = 4, 0.01
"""These targets are the minimum speedup of `cluster` over scikit-learn, and the fraction by which
the inertias may differ.
"""


def bench_prepare(options: argparse.Namespace, report: Report) -> None:
    """Compares `prepare` with Polars and DuckDB in time, peak memory and output size.

    Each input format is measured separately. The prepared rows must match those from Polars, and
    clickmill's output must be the smallest.
    """
    report.table("prepare from", "clickmill", "Polars", "DuckDB", "ratio", "peak GB", "output MB")
    outputs = {name: options.data / f"out-{name}" for name in ("clickmill", "polars", "duckdb")}

    def prepare(name: str, raw: Path, watch: bool) -> Run:
        out = emptied(outputs[name])
        if name == "clickmill":
            return run([*CLICKMILL, "prepare", raw, "--base-dir", out, "--quiet"], watch=watch)
        files = sorted(path for path in raw.rglob("[!.]*") if path.is_file())
        return run([sys.executable, PEERS / "prepare.py", name, out, *files], watch=watch)

    for form, target in PREPARE_RATIOS.items():
        raw = synthetic_days(options.data, form, DAYS, options.rows // DAYS)
        timings = side_by_side({n: partial(prepare, n, raw) for n in outputs}, options.repeats)
        ours, *peers = timings.values()
        folders = [outputs["clickmill"] / "crit_parquet", outputs["polars"], outputs["duckdb"]]
        check_same_rows(*folders[:2])
        ratio = min(peer.seconds for peer in peers) / ours.seconds
        peaks = [timing.watched.peak_memory for timing in timings.values()]
        sizes = list(map(bytes_in, folders))
        report.row(
            form,
            *timings.values(),
            report.judge(f"{ratio:.1f}x", met=ratio >= target),
            report.judge(
                " / ".join(f"{n / 1e9:.2f}" for n in peaks), met=peaks[0] < PREPARE_MEMORY
            ),
            report.judge(" / ".join(f"{n / 1e6:.0f}" for n in sizes), met=sizes[0] == min(sizes)),
        )


def bench_engines(options: argparse.Namespace, report: Report) -> None:
    """Compares the native and NVTabular engines in time, peak memory and scratch space.

    Both prepare the same text files, and their rows must match. There is no speed target.
    """
    report.table("prepare from", "native", "--engine nvtabular", "ratio", "peak GB", "scratch GB")
    raw = synthetic_days(options.data, "text", DAYS, options.rows // DAYS)
    outputs = {name: options.data / f"out-{name}" for name in ("native", "nvtabular")}

    def prepare(name: str, watch: bool) -> Run:
        out = emptied(outputs[name])
        command = [*CLICKMILL, "prepare", raw, "--base-dir", out, "--engine", name, "--quiet"]
        return run(command, watch=watch, scratch=out / ".clickmill/scratch")

    timings = side_by_side({name: partial(prepare, name) for name in outputs}, options.repeats)
    check_same_rows(*(out / "crit_parquet" for out in outputs.values()))
    ours, theirs = timings.values()
    peaks = [(each.watched.peak_memory, each.watched.peak_scratch) for each in (ours, theirs)]
    sizes = [" / ".join(f"{n / 1e9:.2f}" for n in pair) for pair in zip(*peaks, strict=True)]
    report.row("text", ours, theirs, f"{theirs.seconds / ours.seconds:.0f}x", *sizes)


def prepared_rows(options: argparse.Namespace) -> tuple[Path, np.ndarray]:
    """Prepares synthetic days, and returns the workspace and its dense columns as one array."""
    raw = synthetic_days(options.data, "text", DAYS, options.rows // DAYS)
    base = emptied(options.data / "out-clickmill")
    run([*CLICKMILL, "prepare", raw, "--base-dir", base, "--quiet"])
    return base, pl.read_parquet(base / "crit_parquet", columns=DENSE).to_numpy(order="c")


def lasting_start(rows: np.ndarray, k: int, iterations: int) -> np.ndarray:
    """Returns `k` random rows as initial centers from which KMeans does not converge early.

    This makes every library run the same number of iterations.
    """
    for seed in range(100):
        start = rows[np.random.default_rng(seed).choice(len(rows), k, replace=False)]
        more = iterations + iterations // 5
        if clickmill.KMeans(k, init=start, max_iter=more, tol=0).fit(rows).n_iter_ == more:
            return start
    sys.exit(f"No start lasts {iterations} iterations on so few rows.")


def bench_fit(options: argparse.Namespace, report: Report) -> None:
    """Times a fixed number of KMeans iterations in clickmill, scikit-learn and faiss.

    All three start from the same centers, and must reach nearly the same inertia. The speedup over
    the faster baseline is reported for the whole process, and for the fit alone.
    """
    report.table("KMeans.fit", "clickmill", "scikit-learn", "faiss", "ratio", "ratio, fit alone")
    _, rows = prepared_rows(options)
    rows_path, start_path = options.data / "rows.npy", options.data / "start.npy"
    np.save(rows_path, rows)

    def fit(name: str, iterations: int, watch: bool) -> Run:
        arguments = [name, rows_path, start_path, iterations, options.data / f"{name}.npy"]
        return run([sys.executable, PEERS / "kmeans.py", "fit", *arguments])

    for k, iterations, target in FITS:
        np.save(start_path, lasting_start(rows, k, iterations))
        names = "clickmill", "sklearn", "faiss"
        timings = side_by_side({n: partial(fit, n, iterations) for n in names}, options.repeats)
        answers = [[json.loads(each.output) for each in t.runs] for t in timings.values()]
        assert {answer["iterations"] for each in answers for answer in each} == {iterations}
        found = [inertia(rows, np.load(options.data / f"{name}.npy")) for name in names]
        np.testing.assert_allclose(found, found[0], rtol=INERTIA_MARGIN)
        whole = [timing.seconds for timing in timings.values()]
        alone = [statistics.median(answer["fit_seconds"] for answer in each) for each in answers]
        ratios = [min(seconds[1:]) / seconds[0] for seconds in (whole, alone)]
        report.row(
            f"k = {k}, {iterations} iterations",
            *timings.values(),
            *(report.judge(f"{ratio:.1f}x", met=ratio >= target) for ratio in ratios),
        )
    rows_path.unlink()


def bench_cluster(options: argparse.Namespace, report: Report) -> None:
    """Times `cluster` and scikit-learn's KMeans from Parquet files to convergence.

    Each uses its own default initialization, so their iterations and inertias are compared too.
    """
    report.table("cluster", "clickmill", "scikit-learn", "ratio", "iterations", "inertia, to its")
    base, rows = prepared_rows(options)
    result = base / "clusters" / "kmeans.json"

    def ours(k: int, watch: bool) -> Run:
        result.unlink(missing_ok=True)
        return run([*CLICKMILL, "cluster", "-k", k, "--base-dir", base, "--quiet"])

    def theirs(k: int, watch: bool) -> Run:
        return run([sys.executable, PEERS / "kmeans.py", "converge", base / "crit_parquet", k])

    for k in CLUSTERS:
        contenders = {"clickmill": partial(ours, k), "sklearn": partial(theirs, k)}
        mine, peer = side_by_side(contenders, options.repeats).values()
        fits = json.loads(result.read_text()), json.loads(peer.runs[-1].output)
        assert fits[0]["converged"]
        excess = inertia(rows, fits[0]["centers"]) / inertia(rows, fits[1]["centers"]) - 1
        ratio = peer.seconds / mine.seconds
        report.row(
            f"k = {k}",
            mine,
            peer,
            report.judge(f"{ratio:.1f}x", met=ratio >= CLUSTER_RATIO),
            " / ".join(str(fit["iterations"]) for fit in fits),
            report.judge(f"{excess:+.2%}", met=excess <= INERTIA_MARGIN),
        )


def main() -> None:
    """Runs the benchmarks that --only selects, or all of them, and prints the report."""
    benchmarks = {"prepare": bench_prepare, "fit": bench_fit, "cluster": bench_cluster}
    benchmarks |= {
        "stats": bench_stats,
        "dbscan": bench_dbscan,
        "engines": bench_engines,
        "torchrec": bench_torchrec,
        "exports": bench_exports,
        "train": bench_train,
        "learning": bench_learning,
        "forms": bench_forms,
        "decompress": bench_decompress,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    options, report = parser.parse_args(), Report()
    print(describe_machine(["clickmill", "polars", "duckdb", "scikit-learn", "faiss-cpu"]))
    print(
        f"{options.rows:,} synthetic rows in {DAYS} days. Median (range) of {options.repeats} runs."
    )
    for name in options.only:
        benchmarks[name](options, report)
    report.finish()


if __name__ == "__main__":
    main()
