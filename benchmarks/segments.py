"""This benchmark measures what categories and flags for missing cells add to `cluster`."""

import argparse
import json
from functools import partial

from benchmarks.inputs import all_rows, prepared_workspace
from benchmarks.measure import CLICKMILL, Report, Run, emptied, run, side_by_side

MAX_SLOWDOWN = 3
"""With five categories added, a fit may take this many times as long."""
CATEGORIES = "C6,C9,C17,C20,C25"
CASES = {
    "13 numeric columns": ("--columns", "all", "--missing", "zero"),
    "and 5 categories": ("--columns", f"all,{CATEGORIES}", "--missing", "zero"),
    "and 5 categories of many values": ("--columns", "all,C1,C2,C3,C4,C5", "--missing", "zero"),
    "13 numeric columns with flags": ("--columns", "all", "--missing", "flag"),
}


def bench_segments(options: argparse.Namespace, report: Report) -> None:
    """Times whole `cluster` commands with k = 8, including their profiles."""
    report.table("segments", "clickmill", "to numeric", "iterations", "peak GB")
    base = prepared_workspace(options, all_rows(options, "text"))
    iterations = {}

    def fit(case: str, watch: bool) -> Run:
        emptied(base / "clusters")
        flags = "--name", "segments", *CASES[case], "--quiet"
        result = run([*CLICKMILL, "cluster", *flags, "--base-dir", base], watch=watch)
        iterations[case] = json.loads((base / "clusters/segments.json").read_text())["iterations"]
        return result

    timings = side_by_side({case: partial(fit, case) for case in CASES}, options.repeats)
    numeric, *_ = timings.values()
    for case, timing in timings.items():
        ratio = timing.seconds / numeric.seconds
        shown = report.judge(f"{ratio:.1f}x", met=ratio <= MAX_SLOWDOWN)
        report.row(case, timing, shown, str(iterations[case]), report.judge_memory(timing))
