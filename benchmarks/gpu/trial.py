"""This module runs the prototype scripts in the --trial folder.

The GPU backend was built from these scripts, and they do less work than it does.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.bench import Bench, RunError
from benchmarks.gpu.contenders import CPU, Sample, missing
from benchmarks.gpu.jobs import prepared
from benchmarks.gpu.verdicts import Verdicts
from benchmarks.measure import Run, emptied, usable_cores
from clickmill.backends.gpu.environment import is_simulated

TRIAL = "trial"


def without_trial(bench: Bench) -> str | None:
    """Returns the reason to skip the prototype if there is no --trial folder, or None."""
    return None if bench.options.trial else "no --trial was given"


def prepare_by_trial(bench: Bench, files: Sequence[Path], out: Path) -> Sample:
    """Times the prototype's prepare.py, and reads the stage times from its output."""
    threads = 1 if is_simulated() else usable_cores()  # The prototype's host build has no atomics.
    ran = _run(bench, "prepare.py", emptied(out), "zstd", threads, *files)
    found = re.findall(r"([a-z][a-z ]*) (\d+\.\d+) s\b", ran.output)
    if not found:
        raise RunError(f"printed no times ({ran.output.strip()})")
    stages = {name: float(seconds) for name, seconds in found}
    return Sample(ran.seconds, sum(stages.values()), stages)


def bench_trial(bench: Bench, verdicts: Verdicts) -> None:
    """Runs the prototype's kmeans.py and train.py, and copies their output into the report.

    They time single steps on device-resident rows, so no other contender is comparable.
    """
    print("\nThe trial's Lloyd passes and training steps, without loading, in its own words:")
    too_slow = "its bfloat16 steps take minutes on a CPU" if is_simulated() else None
    obstacles = {"kmeans.py": missing("sklearn"), "train.py": missing("torch") or too_slow}
    for script, obstacle in obstacles.items():
        if reason := without_trial(bench) or obstacle:
            verdicts.note(f"Left out: {script}, as {reason}.")
            continue
        try:
            ran = _run(bench, script, prepared(bench, CPU) / "crit_parquet")
        except RunError as error:
            verdicts.note(f"{script} {error}.")
            continue
        for line in ran.output.splitlines():
            verdicts.note(f"{script}: {line}")


def _run(bench: Bench, script: str, *arguments: object) -> Run:
    assert bench.options.trial
    variables = bench.environment | {"ON_HOST": "1" if is_simulated() else "0"}
    # With -B, Python writes no bytecode into the prototype's folder.
    return bench.run([sys.executable, "-B", bench.options.trial / script, *arguments], variables)
