"""These benchmarks measure the throughput of `train`, and the quality of the models it trains."""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import CLICKMILL, Report, Run, emptied, run, side_by_side, synthetic_days

PEER = Path(__file__).parent / "peers/train.py"
DAY_ROWS, BATCH_ROWS = 500_000, 2048
RACES = ("dlrm", "torchrec", 1.2, ["--dropout", 0]), ("deepfm", "rechub", 3, [])
"""Each entry has a model, its baseline, the minimum speedup, and flags that match the baseline."""
MODELS = "lr", "fm", "wdl", "deepfm", "dcn", "dcnv2", "dlrm"
CLEAR_GAIN, RANK_MARGIN = 0.01, 0.003
"""A model's AUC must exceed that of logistic regression by CLEAR_GAIN. Its AUC on two ranks must be
within RANK_MARGIN of its AUC on one.
"""


def prepared(options: argparse.Namespace, *flags: object) -> Path:
    """Prepares three synthetic days with these flags in a new workspace, and returns its path."""
    raw, base = synthetic_days(options.data, "text", 3, DAY_ROWS), options.data / "out-clickmill"
    run([*CLICKMILL, "prepare", raw, "--base-dir", emptied(base), "--quiet", *flags])
    return base


def train(base: Path, model: str, flags: list[object], watch: bool = False) -> Run:
    """Runs `train` with day 2 as the validation day. The run's output is the result as JSON."""
    command = [*CLICKMILL, "train", "--model", model, "--valid-days", 2, "--base-dir", base]
    return run([*command, *flags, "--json", "--quiet"], watch=watch)


def bench_train(options: argparse.Namespace, report: Report) -> None:
    """Compares training throughput and peak memory with TorchRec's DLRM and Torch-RecHub's DeepFM.

    Each program trains for one epoch on day 0 with the same batch size, and reports its own samples
    per second.
    """
    report.table("thousand samples/s", "clickmill", "peer", "ratio", "peak GB")
    base = prepared(options, "--min-count", 1, "--fit-days", "0-1")
    epoch = ["--train-days", 0, "--epochs", 1, "--batch-size", BATCH_ROWS, "--holdout-rows", 0]
    for model, peer, target, flags in RACES:
        theirs = [
            "env",
            "GLOO_SOCKET_IFNAME=lo",
            "TQDM_DISABLE=1",
            sys.executable,
            PEER,
            peer,
            base,
            "day_000000",
        ]
        contenders = {
            "clickmill": partial(train, base, model, [*epoch, *flags]),
            peer: lambda watch, command=theirs: run([*command, BATCH_ROWS], watch=watch),
        }
        timings = side_by_side(contenders, options.repeats).values()
        rates = [
            [json.loads(r.output)["samples_per_second"] / 1000 for r in t.runs] for t in timings
        ]
        ratio = statistics.median(rates[0]) / statistics.median(rates[1])
        report.row(
            f"{model}, beside {peer}",
            *(f"{statistics.median(r):.1f} ({min(r):.1f}-{max(r):.1f})" for r in rates),
            report.judge(f"{ratio:.2f}x", met=ratio >= target),
            " / ".join(f"{timing.watched.peak_memory / 1e9:.2f}" for timing in timings),
        )


def bench_learning(options: argparse.Namespace, report: Report) -> None:
    """Trains every model once, and reports its validation AUC, log loss and speed.

    DeepFM and DLRM are also trained on two ranks. The targets are CLEAR_GAIN and RANK_MARGIN.
    """
    report.table("model", "ranks", "AUC", "log loss", "best epoch", "thousand samples/s", "seconds")
    base, aucs = prepared(options, "--fit-days", "0-1"), {}
    for model, ranks in *((model, 1) for model in MODELS), ("deepfm", 2), ("dlrm", 2):
        ran = train(base, model, ["--workers", ranks])
        found = json.loads(ran.output)
        auc = aucs[model, ranks] = found["auc"]
        is_clear = model == "lr" or auc >= aucs["lr", 1] + CLEAR_GAIN
        report.row(
            model,
            ranks,
            report.judge(f"{auc:.4f}", met=is_clear and abs(auc - aucs[model, 1]) <= RANK_MARGIN),
            f"{found['log_loss']:.4f}",
            f"{found['best_epoch']:.2f}",
            f"{found['samples_per_second'] / 1000:.0f}",
            f"{ran.seconds:.0f}",
        )
