"""Measures `evaluate` beside `predict` followed by pandas and scikit-learn, as whole processes.

Both get the AUC, the log loss and the calibration of two versions on the same raw rows, and the
values must agree. Only `evaluate` also computes intervals and looks for training rows.

    python -m benchmarks.evaluating --data DIR
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.measure import CLICKMILL, Run, emptied, run, side_by_side, synthetic_days

VERSIONS = "deepfm/1", "deepfm/2"
PEER = """
import json, sys
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

found = []
for path in sys.argv[1:]:
    rows = pd.read_parquet(path)
    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    calibration = scores.sum(dtype=float) / labels.sum()
    found.append([roc_auc_score(labels, scores), log_loss(labels, scores), calibration])
print(json.dumps(found))
"""


def in_turn(commands):
    """Returns a contender that runs these commands, and whose output is that of the last."""

    def go(watch):
        runs = [run(command, watch=watch) for command in commands]
        peak = max(each.peak_memory for each in runs)
        return Run(sum(each.seconds for each in runs), runs[-1].output, peak)

    return go


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    folder = emptied(arguments.data.absolute() / "evaluating")
    common = ["--base-dir", folder, "--quiet"]
    for command in [
        "synth --days 0 --rows 300000 --seed 1",
        "prepare",
        "train --model deepfm --valid-fraction 0.1 --epochs 1 --seeds 0-1",
    ]:
        run([*CLICKMILL, *command.split(), *common])

    day = synthetic_days(arguments.data.absolute(), "text", 1, arguments.rows)
    own = [*CLICKMILL, "evaluate", *VERSIONS, "--input", day, "--json", *common]
    files = [folder / f"{index}.parquet" for index in range(len(VERSIONS))]
    peer = [
        [*CLICKMILL, "predict", day, "--model", version, "--keep=label", "--out", file, *common]
        for version, file in zip(VERSIONS, files, strict=True)
    ]
    contenders = {
        "evaluate": in_turn([own]),
        "predict and scikit-learn": in_turn([*peer, [sys.executable, "-c", PEER, *files]]),
        "evaluate with groups and slices": in_turn([[*own, "--group-by=C1", "--slice=C2"]]),
    }
    timings = side_by_side(contenders, arguments.repeats)

    result, expected, _ = (json.loads(each.watched.output) for each in timings.values())
    error = max(
        abs(model[name] - value)
        for model, values in zip(result["models"].values(), expected, strict=True)
        for name, value in zip(["auc", "log_loss", "calibration"], values, strict=True)
    )
    print(f"{arguments.rows:,} synthetic rows. The figures differ by at most {error:.1e}.")
    for name, timing in timings.items():
        print(f"{name}: {timing.seconds:.1f} s, {timing.watched.peak_memory / 1e9:.2f} GB")
    return 0 if error < 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
