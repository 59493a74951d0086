"""These benchmarks compare `prepare` with Polars, DuckDB and its own NVTabular engine."""

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.inputs import DAYS, all_rows
from benchmarks.measure import (
    CLICKMILL,
    PEERS,
    Report,
    Run,
    bytes_in,
    check_same_rows,
    emptied,
    run,
    side_by_side,
    synthetic_days,
)

PREPARE_RATIOS = {"text": 7, "gzip": 5.5, "parquet": 3}
"""This maps each input format to the minimum speedup over the faster baseline."""


def bench_prepare(options: argparse.Namespace, report: Report) -> None:
    """Compares `prepare` with Polars and DuckDB in time, peak memory and output size.

    Each input format is measured separately. The prepared rows must match those from Polars, and
    clickmill's output must be the smallest.
    """
    titles = ["clickmill", "Polars", "DuckDB"]
    if options.skip_duckdb:
        titles.remove("DuckDB")
        print("\nDuckDB was skipped, so each ratio is to Polars, which may not be the faster one.")
    report.table("prepare from", *titles, "ratio", "peak GB", "output MB")
    outputs = {name: options.data / f"out-{name}" for name in map(str.lower, titles)}

    def prepare(name: str, raw: Path, watch: bool) -> Run:
        out = emptied(outputs[name])
        if name == "clickmill":
            return run([*CLICKMILL, "prepare", raw, "--base-dir", out, "--quiet"], watch=watch)
        files = sorted(path for path in raw.rglob("[!.]*") if path.is_file())
        return run([sys.executable, PEERS / "prepare.py", name, out, *files], watch=watch)

    for form, target in PREPARE_RATIOS.items():
        raw = all_rows(options, form)
        timings = side_by_side({n: partial(prepare, n, raw) for n in outputs}, options.repeats)
        ours, *peers = timings.values()
        folders = [outputs["clickmill"] / "crit_parquet", *list(outputs.values())[1:]]
        check_same_rows(*folders[:2])
        ratio = min(peer.seconds for peer in peers) / ours.seconds
        sizes = list(map(bytes_in, folders))
        report.row(
            form,
            *timings.values(),
            report.judge_speedup(ratio, target),
            report.judge_memory(ours, *peers),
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
