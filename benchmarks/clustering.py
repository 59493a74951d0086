"""These benchmarks compare `KMeans.fit` and `cluster` with scikit-learn and faiss."""

import argparse
import json
import math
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
"""Each entry has the number of clusters, the most iterations to run, and the minimum speedup of
the whole process. The last one shows the fixed costs, and has no such target.
"""
CLUSTER_RATIOS = {8: 6, 64: 8}
"""This maps the number of clusters to the minimum speedup of `cluster` over scikit-learn."""
INERTIA_MARGIN = 0.01
"""The inertias may differ by this fraction."""
STARTS_TO_TRY = 100
ITERATION_MARGIN = 1.2


def prepared_rows(options: argparse.Namespace) -> tuple[Path, np.ndarray]:
    """Prepares the days, and returns the workspace and its dense columns as one array."""
    base = prepared_workspace(options, all_rows(options, "text"))
    return base, pl.read_parquet(base / "crit_parquet", columns=DENSE).to_numpy(order="c")


def lasting_start(rows: np.ndarray, k: int, max_iterations: int) -> tuple[np.ndarray, int]:
    """Returns `k` random rows as initial centers, and how many iterations every library will run.

    That is `max_iterations`, unless KMeans converges too soon from every start that is tried. The
    libraries round differently, so clickmill's own fit has to last a fifth longer.
    """
    with_margin = math.ceil(max_iterations * ITERATION_MARGIN)
    best_start, most_iterations = rows[:k], 0
    for seed in range(STARTS_TO_TRY):
        start = rows[np.random.default_rng(seed).choice(len(rows), k, replace=False)]
        iterations = clickmill.KMeans(k, init=start, max_iter=with_margin, tol=0).fit(rows).n_iter_
        if iterations == with_margin:
            return start, max_iterations
        if iterations > most_iterations:
            best_start, most_iterations = start, iterations
    return best_start, max(1, int(most_iterations / ITERATION_MARGIN))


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

    for k, max_iterations, target in FITS:
        start, iterations = lasting_start(rows, k, max_iterations)
        np.save(start_path, start)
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
