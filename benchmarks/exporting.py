"""These benchmarks time `prepare` with each recipe, and `export` to each format."""

import argparse
import sys
from functools import partial

import numpy as np

from benchmarks.inputs import DAYS
from benchmarks.measure import CLICKMILL, Report, Run, emptied, run, side_by_side, synthetic_days

TORCHREC_DAYS, TORCHREC_ROWS, TORCHREC_RATIO = 24, 1_000_000, 20
"""TorchRec's scripts require exactly 24 days. TORCHREC_ROWS is the total over all days, and
TORCHREC_RATIO is the minimum speedup over those scripts.
"""
EXPORTS = {
    "torchrec": [["torchrec"], ["torchrec", "--shuffle"]],
    "dlrm": [["dlrm"]],
    "nvtabular": [["merlin"], ["hugectr"], ["parquet", "--shuffle", "--shards", 8], ["csv"]],
    "bars-x4": [["parquet", "--split", "8:1:1"]],
    "hash": [],
    "raw": [],
}
"""This maps each recipe to the exports that are timed with it, as the arguments after --format."""


def in_turn(commands: list[list[object]], watch: bool) -> Run:
    """Runs the commands one after another, and returns their total time and highest peak memory."""
    runs = [run(command, watch=watch) for command in commands]
    return Run(sum(each.seconds for each in runs), "", max(each.peak_memory for each in runs))


def bench_torchrec(options: argparse.Namespace, report: Report) -> None:
    """Compares `prepare` plus `export --format torchrec` with TorchRec's preprocessing scripts.

    It measures the time and peak memory of converting text to .npy files. Every array that
    clickmill writes must equal TorchRec's.
    """
    report.table("TorchRec's files", "clickmill", "TorchRec", "ratio", "peak GB")
    rows = -(-TORCHREC_ROWS // TORCHREC_DAYS)
    raw = synthetic_days(options.data, "text", TORCHREC_DAYS, rows)
    work, theirs = options.data / "out-clickmill", options.data / "out-torchrec"

    def ours(watch: bool) -> Run:
        common = ["--base-dir", emptied(work), "--quiet"]
        prepare = [*CLICKMILL, "prepare", raw, "--recipe", "torchrec", *common]
        export = [*CLICKMILL, "export", "--format", "torchrec", "--out", work / "npy", *common]
        return in_turn([prepare, export], watch)

    def peer(watch: bool) -> Run:
        emptied(theirs).mkdir()
        scripts = {"npy_preproc_criteo": raw, "contiguous_preproc_criteo": theirs}
        module = [sys.executable, "-W", "ignore", "-m"]
        commands = [
            [
                *module,
                f"torchrec.datasets.scripts.{name}",
                "--input_dir",
                at,
                "--output_dir",
                theirs,
            ]
            for name, at in scripts.items()
        ]
        return in_turn(commands, watch)

    mine, its = side_by_side({"clickmill": ours, "torchrec": peer}, options.repeats).values()
    for path in (work / "npy").iterdir():
        name = path.name.replace("sparse", "sparse_contig_freq")
        np.testing.assert_array_equal(np.load(path), np.load(theirs / name), err_msg=name)
    ratio = its.seconds / mine.seconds
    report.row(
        f"{rows * TORCHREC_DAYS:,} rows",
        mine,
        its,
        report.judge_speedup(ratio, TORCHREC_RATIO),
        report.judge_memory(mine, its),
    )


def bench_exports(options: argparse.Namespace, report: Report) -> None:
    """Measures the time and peak memory of each recipe and export, with no baseline or target."""
    report.table("command", "clickmill", "peak GB")
    raw = synthetic_days(options.data, "text", DAYS, options.rows // DAYS)
    work = options.data / "out-clickmill"

    def once(command: list[object], watch: bool) -> Run:
        is_export = command[0] == "export"
        out = emptied(work / "export" if is_export else work)
        rest = ["--out", out] if is_export else [raw]
        return run([*CLICKMILL, *command, *rest, "--base-dir", work, "--quiet"], watch=watch)

    for recipe, exports in EXPORTS.items():
        for command in (
            ["prepare", "--recipe", recipe],
            *(["export", "--format", *e] for e in exports),
        ):
            [timing] = side_by_side({"": partial(once, command)}, options.repeats).values()
            report.row(
                " ".join(map(str, command)), timing, f"{timing.watched.peak_memory / 1e9:.2f}"
            )
