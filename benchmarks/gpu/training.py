"""This workload times `train --model dlrm`, and compares the AUC on the GPU and on the CPU."""

import sys
from functools import partial

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.contenders import CPU, GPU, Contender, Sample, missing, take_turns
from benchmarks.gpu.jobs import output_folder, run_job
from benchmarks.gpu.options import DAYS
from benchmarks.gpu.verdicts import Verdicts
from benchmarks.measure import emptied
from clickmill.backends.gpu.environment import is_simulated

BATCH_ROWS, MAX_VALID_ROWS = 8192, 1_000_000
RATE, AUC_MARGIN = 4, 0.002
"""These targets are the minimum rate in millions of samples per second, and the maximum AUC gap."""


def bench_train(bench: Bench, verdicts: Verdicts) -> None:
    """Trains DLRM for one epoch of day 0 on each backend, and checks the GPU's rate and AUC.

    Both models are evaluated on the same rows of day 1.
    """
    if reason := missing("torch") or _without_cuda(bench):
        verdicts.note(f"Left out: train, as {reason}.")
        return
    base, day_rows = emptied(output_folder(bench, "train", CPU)), bench.options.rows // DAYS
    # The fit leaves the validation day out, so that `train` has no rows to prepare again.
    run_job(bench, CPU, base, ["prepare", bench.raw_days("text"), "--fit-days", f"0,2-{DAYS - 1}"])
    valid_rows = min(day_rows, MAX_VALID_ROWS)
    # Without a holdout neither backend stops early, so both take the same steps.
    flags = ["--train-days", 0, "--epochs", 1, "--holdout-rows", 0, "--batch-size", BATCH_ROWS]
    flags += ["--valid-days", 1, "--valid-rows", valid_rows]

    def train(name: str) -> Sample:
        emptied(base / "models")
        return run_job(bench, name, base, ["train", "--model", "dlrm", *flags])

    timed = take_turns(bench, verdicts, [Contender(n, partial(train, n)) for n in (GPU, CPU)])
    verdicts.table("train --model dlrm", "whole process", "M samples/s", "AUC", "log loss")
    rates, aucs = {}, {}
    for name, each in timed.items():
        result = each.median(lambda sample: -sample.result["samples_per_second"]).result
        rates[name], aucs[name] = result["samples_per_second"] / 1e6, result["auc"]
        figures = f"{rates[name]:.3f}", f"{aucs[name]:.4f}", f"{result['log_loss']:.4f}"
        verdicts.row(name, each, *figures)
    verdicts.note(
        f"One epoch over {day_rows:,} rows in batches of {BATCH_ROWS:,}, judged on {valid_rows:,} "
        "others. The rate includes loading, but not start-up, evaluations or checkpoints."
    )
    verdicts.speed(rates.get(GPU), RATE, "million samples/s")
    gap = aucs[GPU] - aucs[CPU] if GPU in aucs and CPU in aucs else None
    verdicts.within("The GPU's AUC", gap, AUC_MARGIN, ".4f")


def _without_cuda(bench: Bench) -> str | None:
    """Returns the reason to skip training if torch is not a CUDA build, or None.

    Importing torch here also loads its libraries into the page cache before the timed runs.
    """
    if is_simulated():
        return None
    ran = bench.run([sys.executable, "-c", "import torch; print(torch.version.cuda)"])
    return "this torch is not a CUDA build" if ran.output.split()[-1] == "None" else None
