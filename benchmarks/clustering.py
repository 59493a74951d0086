"""These benchmarks compare `KMeans.fit` and `cluster` with scikit-learn and faiss."""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import clickmill
from benchmarks.forms import DENSE
from benchmarks.inputs import all_rows, prepared_workspace
from benchmarks.measure import CLICKMILL, MAX_MEMORY, PEERS, Report, Run, inertia, run, side_by_side

FITS = (8, 50, 4), (64, 50, 6), (8, 10, None)
"""Each entry has the number of clusters, the number of iterations and the minimum speedup of the
whole process. The last one shows the fixed costs, and has no such target.
"""
CLUSTER_RATIOS = {8: 6, 64: 8}
"""This maps the number of clusters to the minimum speedup of `cluster` over scikit-learn."""
INERTIA_MARGIN = 0.01
"""The inertias may differ by this fraction."""


def prepared_rows(options: argparse.Namespace) -> tuple[Path, np.ndarray]:
    """Prepares the days, and returns the workspace and its dense columns as one array."""
    base = prepared_workspace(options, all_rows(options, "text"))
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
    the faster baseline is reported for the whole process, and for the fit alone. The memory target
    leaves out the array of rows, which belongs to the caller.
    """
    report.table(
        "KMeans.fit",
        "clickmill",
        "scikit-learn",
        "faiss",
        "ratio",
        "ratio, fit alone",
        "peak GB",
        "clickmill's GB beside the rows",
    )
    _, rows = prepared_rows(options)
    rows_path, start_path = options.data / "rows.npy", options.data / "start.npy"
    np.save(rows_path, rows)

    def fit(name: str, iterations: int, watch: bool) -> Run:
        arguments = [name, rows_path, start_path, iterations, options.data / f"{name}.npy"]
        return run([sys.executable, PEERS / "kmeans.py", "fit", *arguments], watch=watch)

    for k, iterations, target in FITS:
        np.save(start_path, lasting_start(rows, k, iterations))
        names = "clickmill", "sklearn", "faiss"
        timings = side_by_side({n: partial(fit, n, iterations) for n in names}, options.repeats)
        answers = [[json.loads(each.output) for each in t.runs] for t in timings.values()]
        for name, each in zip(names, answers, strict=True):
            done = {answer["iterations"] for answer in each}
            assert done == {iterations}, f"{name} ran {min(done)} of {iterations} iterations."
        found = [inertia(rows, np.load(options.data / f"{name}.npy")) for name in names]
        np.testing.assert_allclose(found, found[0], rtol=INERTIA_MARGIN)
        whole = [timing.seconds for timing in timings.values()]
        alone = [statistics.median(answer["fit_seconds"] for answer in each) for each in answers]
        ratio, ratio_alone = (min(seconds[1:]) / seconds[0] for seconds in (whole, alone))
        peaks = [timing.watched.peak_memory for timing in timings.values()]
        own_memory = peaks[0] - rows.nbytes
        report.row(
            f"k = {k}, {iterations} iterations",
            *timings.values(),
            report.judge_speedup(ratio, target) if target else f"{ratio:.2f}x",
            f"{ratio_alone:.2f}x",
            " / ".join(f"{peak / 1e9:.2f}" for peak in peaks),
            report.judge(f"{own_memory / 1e9:.2f}", met=own_memory < MAX_MEMORY),
        )
    rows_path.unlink()


def bench_cluster(options: argparse.Namespace, report: Report) -> None:
    """Times `cluster` and scikit-learn's KMeans from Parquet files to convergence.

    Each uses its own default initialization, so their iterations and inertias are compared too.
    """
    report.table(
        "cluster", "clickmill", "scikit-learn", "ratio", "iterations", "inertia, to its", "peak GB"
    )
    base, rows = prepared_rows(options)
    result = base / "clusters" / "kmeans.json"

    def ours(k: int, watch: bool) -> Run:
        result.unlink(missing_ok=True)
        return run([*CLICKMILL, "cluster", "-k", k, "--base-dir", base, "--quiet"], watch=watch)

    def theirs(k: int, watch: bool) -> Run:
        command = [sys.executable, PEERS / "kmeans.py", "converge", base / "crit_parquet", k]
        return run(command, watch=watch)

    for k, target in CLUSTER_RATIOS.items():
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
            report.judge_speedup(ratio, target),
            " / ".join(str(fit["iterations"]) for fit in fits),
            report.judge(f"{excess:+.2%}", met=excess <= INERTIA_MARGIN),
            report.judge_memory(mine, peer),
        )
