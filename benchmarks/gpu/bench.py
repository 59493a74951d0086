"""This module holds what all workloads share: the options, the data folder and a process runner."""

import math
import shlex
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.options import DAYS, Options
from benchmarks.measure import CLICKMILL, ENVIRONMENT, Run
from benchmarks.processes import CHECKOUT, importing_from, run_within
from clickmill.backends.gpu.environment import ON_HOST, VISIBLE_DEVICES, is_simulated, visible_ids

MAX_SECONDS, MAX_SECONDS_IF_SHORT = 1800, 120
"""A process that runs longer than this is assumed to hang. The second limit is for --short."""
MIN_SECONDS = 3
"""No process is started with less time than this left."""


class RunError(Exception):
    """A process produced no measurement. The message says why, and reads on from its name."""


class OutOfTimeError(RunError):
    """The benchmark's deadline prevented a process from starting or finishing."""


@dataclass(frozen=True)
class Bench:
    """The context of one benchmark run, which starts processes and provides synthetic days."""

    options: Options
    data: Path
    """This folder holds all inputs and outputs."""
    baseline: Path | None = None
    """This folder holds the release's package. It is None if there is no working baseline."""

    @property
    def environment(self) -> dict[str, str]:
        """Returns variables that select the same GPUs for every contender, and this checkout."""
        variables = importing_from(CHECKOUT / "etl", ENVIRONMENT)
        if is_simulated():
            return variables | {ON_HOST: "1"}
        granted = visible_ids()
        ids = list(map(str, range(self.options.gpus))) if granted is None else granted
        return variables | {VISIBLE_DEVICES: ",".join(ids[: self.options.gpus])}

    @property
    def baseline_environment(self) -> dict[str, str]:
        """Returns variables that select the release's package, with its own Numba cache."""
        assert self.baseline
        cache = {"NUMBA_CACHE_DIR": str(self.data / "baseline-kernels")}
        return importing_from(self.baseline, ENVIRONMENT) | cache

    def run(self, command: Sequence[object], environment: Mapping[str, str] | None = None) -> Run:
        """Times a whole process, within its time limit and the benchmark's deadline.

        If the process fails or is stopped, this copies its output to stderr and raises RunError.
        """
        limit = MAX_SECONDS_IF_SHORT if self.options.short else MAX_SECONDS
        left = (self.options.deadline or math.inf) - time.time()
        if left < MIN_SECONDS:
            raise OutOfTimeError("was not run, as the time was up")
        with (
            tempfile.TemporaryFile("w+", errors="replace") as stdout,
            tempfile.TemporaryFile("w+", errors="replace") as stderr,
        ):
            ended = run_within(
                min(limit, left),
                command,
                environment=environment or self.environment,
                stdout=stdout,
                stderr=stderr,
            )
            stdout.seek(0)
            stderr.seek(0)
            output, errors = stdout.read(), stderr.read()
        if ended.status == 0:
            return Run(ended.seconds, output)
        print(f"$ {shlex.join(map(str, command))}\n{output}{errors}", file=sys.stderr)
        if ended.status is not None:
            last_words = " ".join(line.strip() for line in errors.strip().splitlines()[-2:])
            raise RunError(f"failed with status {ended.status} ({last_words})")
        if left < limit:
            raise OutOfTimeError(f"was stopped after {ended.seconds:.0f} s, as the time was up")
        raise RunError(f"did not end within {limit} s")

    def raw_days(self, form: str) -> Path:
        """Returns a folder of synthetic days in this file format, generating them on first use."""
        day_rows = self.options.rows // DAYS
        base = self.data / f"{form}-{DAYS}x{day_rows}"
        if not (made := base / "made").exists():
            flags = ["--days", f"0-{DAYS - 1}", "--rows", day_rows, "--format", form]
            self.run([*CLICKMILL, "synth", *flags, "--base-dir", base, "--quiet"])
            made.touch()
        return base / "crit_orig"
