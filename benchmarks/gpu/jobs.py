"""This module runs a clickmill job, and reads the time of each stage from its run record."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.bench import Bench, RunError
from benchmarks.gpu.contenders import BASELINE, GPU, Sample
from benchmarks.measure import CLICKMILL, emptied

START_UP = "compare with the CPU"
"""In this stage CUDA starts, the kernels load, and a small block is compared with the CPU."""

_FINISHED_STAGE = re.compile(r"^\S+ \S+ ([^:\n]+): (.*, )?(\d+\.\d) s$", re.MULTILINE)
_RATE = re.compile(r"(\d[\d,]*) rows, ([1-9][\d,]*) rows/s")


def stage_seconds(log: str) -> dict[str, float]:
    """Returns the duration of each stage in a job's log, in seconds.

    The log rounds times to 0.1 s, so a time is computed from the row count and rate where the log
    has them.
    """
    stages: dict[str, float] = {}
    for name, details, rounded in _FINISHED_STAGE.findall(log):
        seconds = float(rounded)
        if found := _RATE.search(details):
            rows, rate = (int(each.replace(",", "")) for each in found.groups())
            seconds = rows / rate
        stages[name] = stages.get(name, 0) + seconds
    return stages


def run_job(bench: Bench, contender: str, base: Path, arguments: Sequence[object]) -> Sample:
    """Times a job in the workspace `base`, as the contender GPU, CPU or BASELINE.

    Raises RunError if the job reused an earlier result or ran on a different backend.
    """
    backend, runs = "gpu" if contender == GPU else "cpu", emptied(base / "runs")
    for checkpoints in "scratch", "training":  # No contender may resume another's failed run.
        emptied(base / ".clickmill" / checkpoints)
    ran = bench.run(
        [*CLICKMILL, *arguments, "--base-dir", base, "--backend", backend, "--json", "--quiet"],
        bench.baseline_environment if contender == BASELINE else None,
    )
    result = json.loads(ran.output[ran.output.index("{") :])
    if result["reused"]:
        raise RunError("reused an earlier result, so its time means nothing")
    if result["backend"] != backend:
        raise RunError(f"ran on the backend {result['backend']}")
    [folder] = runs.iterdir()
    # The baseline's run record has no stage times, so they are read from its log.
    stages = json.loads((folder / "run.json").read_text()).get("stage_seconds")
    stages = stages or stage_seconds((folder / "log.txt").read_text())
    working = result["seconds"] - stages[START_UP] if START_UP in stages else None
    rest = {
        "between stages": max(0, result["seconds"] - sum(stages.values())),
        "outside the job": ran.seconds - result["seconds"],
    }
    return Sample(ran.seconds, working, stages | rest, result)


def output_folder(bench: Bench, workload: str, contender: str) -> Path:
    """Returns the folder to which a contender writes its output for this workload."""
    return bench.data / f"out-{workload}-{bench.options.rows}-{contender}"


def prepared(bench: Bench, contender: str) -> Path:
    """Returns the workspace that CPU or BASELINE prepared from text, preparing it if necessary."""
    base = output_folder(bench, "text", contender)
    if not (base / "transform").exists() or not (base / "crit_parquet").exists():
        run_job(bench, contender, emptied(base), ["prepare", bench.raw_days("text")])
    return base
