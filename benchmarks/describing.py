"""These benchmarks compare `stats` with DuckDB, and DBSCAN with two other implementations."""

import argparse
import json
import sys
from functools import partial

import numpy as np
import polars as pl

from benchmarks.inputs import DAYS, chosen_days, prepared_workspace
from benchmarks.measure import (
    CLICKMILL,
    PEERS,
    Report,
    Run,
    emptied,
    run,
    side_by_side,
    synthetic_days,
)

STATS_RATIO, STATS_SECONDS = 3, 5
"""These targets are the minimum speedup over DuckDB, and the time limit after a `prepare`."""
DBSCAN_ROWS, DBSCAN_EPS, DBSCAN_RATIO = 100_000, 1.0, 8
"""DBSCAN_RATIO is the minimum speedup over the faster baseline."""


def bench_stats(options: argparse.Namespace, report: Report) -> None:
    """Times `stats` and DuckDB on the same text files, and then `stats` on a prepared workspace.

    The distinct counts, quantiles and top values must equal DuckDB's. After a `prepare`, `stats`
    reuses the stored counts, so that case has a time limit instead of a baseline.
    """
    report.table("stats", "clickmill", "DuckDB", "ratio")
    raw = synthetic_days(options.data, "text", DAYS, options.rows // DAYS)
    base = options.data / "out-clickmill"

    def ours(watch: bool) -> Run:
        return run([*CLICKMILL, "stats", raw, "--base-dir", emptied(base), "--quiet"])

    def theirs(watch: bool) -> Run:
        return run([sys.executable, PEERS / "stats.py", *sorted(raw.glob("[!.]*"))])

    def after_prepare(watch: bool) -> Run:
        (base / "stats.json").unlink(missing_ok=True)
        (base / ".clickmill/described.json").unlink(missing_ok=True)
        return run([*CLICKMILL, "stats", "--base-dir", base, "--quiet"])

    mine, peer = side_by_side({"ours": ours, "theirs": theirs}, options.repeats).values()
    columns = json.loads((base / "stats.json").read_text())["columns"]
    for name, expected in json.loads(peer.watched.output).items():
        column = columns[name]
        top = [
            [int(each["value"], 16), each["count"], each["clicks"]]
            for each in column.get("top", ())
        ]
        found = {"top": top} if top else {"quantiles": list(column["quantiles"].values())}
        assert found | {"distinct": column["distinct"]} == expected, name
    ratio = peer.seconds / mine.seconds
    report.row("from text", mine, peer, report.judge(f"{ratio:.1f}x", met=ratio >= STATS_RATIO))
    run([*CLICKMILL, "prepare", raw, "--base-dir", emptied(base), "--quiet"])
    [alone] = side_by_side({"ours": after_prepare}, options.repeats).values()
    report.row("after prepare", report.judge(str(alone), met=alone.seconds < STATS_SECONDS), "", "")


def bench_dbscan(options: argparse.Namespace, report: Report) -> None:
    """Compares DBSCAN's time and peak memory with those of scikit-learn and the `dbscan` package.

    All three cluster the dense columns of the same prepared rows. clickmill must find the same
    noise and number of clusters as scikit-learn. The package's results differ slightly from both.
    """
    report.table("DBSCAN", "clickmill", "scikit-learn", "dbscan", "ratio", "peak GB")
    base = prepared_workspace(options, chosen_days(options, "text", 1, DBSCAN_ROWS))

    def fit(name: str, watch: bool) -> Run:
        if name != "clickmill":
            given = name, base / "crit_parquet", DBSCAN_EPS, 5, options.data / f"{name}.npy"
            return run([sys.executable, PEERS / "dbscan_peers.py", *given], watch=watch)
        emptied(base / "clusters")
        flags = "--algorithm", "dbscan", "--eps", DBSCAN_EPS, "--labels", "--quiet"
        return run([*CLICKMILL, "cluster", *flags, "--base-dir", base], watch=watch)

    names = "clickmill", "sklearn", "dbscan"
    ours, *peers = side_by_side({n: partial(fit, n) for n in names}, options.repeats).values()
    labels = pl.read_parquet(base / "clusters/dbscan-labels")["cluster"].to_numpy()
    expected = np.load(options.data / "sklearn.npy")
    np.testing.assert_array_equal(labels == -1, expected == -1)
    assert labels.max() == expected.max()
    np.testing.assert_allclose(np.load(options.data / "dbscan.npy").max(), labels.max(), rtol=0.05)
    ratio = min(peer.seconds for peer in peers) / ours.seconds
    peaks = report.judge_memory(ours, *peers)
    shown = report.judge_speedup(ratio, DBSCAN_RATIO)
    report.row(f"{DBSCAN_ROWS:,} rows, eps {DBSCAN_EPS}", ours, *peers, shown, peaks)
