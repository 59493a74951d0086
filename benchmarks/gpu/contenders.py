"""This module times the contenders of one workload, which are the programs being compared.

Their runs alternate, so that a temporary slowdown of the machine affects all of them.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from benchmarks.gpu.bench import Bench, OutOfTimeError, RunError
from benchmarks.gpu.verdicts import Verdicts
from clickmill.backends.gpu.environment import is_simulated

GPU, CPU, BASELINE = "GPU", "CPU", "baseline"
NOT_IF_SHORT = "the short form has no time for it"


@dataclass(frozen=True)
class Sample:
    """The measurements from one run of a contender."""

    seconds: float
    """This is the wall-clock time of the whole process."""
    working_seconds: float | None = None
    """This is the time excluding start-up, or None if the contender does not report it."""
    stages: Mapping[str, float] = field(default_factory=dict)
    """This maps each stage's name to its duration in seconds."""
    result: Mapping[str, Any] = field(default_factory=dict)
    """This is the result that the contender printed as JSON."""


@dataclass(frozen=True)
class Contender:
    """A program or backend to time, with a function that runs it once."""

    name: str
    run: Callable[[], Sample]
    is_peer: bool = False
    """This marks an external program. Its failure is reported, but does not fail the benchmark."""
    needs_warm_up: bool = False
    """If this is set, an untimed run comes first, because the first run compiles GPU kernels."""
    left_out: str | None = None
    """This is the reason why the contender is skipped, or None if it runs."""


@dataclass(frozen=True)
class Timed:
    """The timed runs of one contender, which print as their median time and range."""

    samples: Sequence[Sample]

    def median(self, key: Callable[[Sample], float] = lambda each: each.seconds) -> Sample:
        """Returns the median run by `key`. Of two middle runs, it returns the higher one."""
        return sorted(self.samples, key=key)[len(self.samples) // 2]

    def __str__(self) -> str:
        times = [each.seconds for each in self.samples]
        spread = f" ({min(times):.2f}-{max(times):.2f})" if len(times) > 1 else ""
        return f"{self.median().seconds:.2f} s{spread}"

    @property
    def stages(self) -> str:
        """Returns the stage times of the median run, formatted for a table cell."""
        return ", ".join(f"{name} {time:.2f}" for name, time in self.median().stages.items())


def missing(*modules: str) -> str | None:
    """Returns the reason to skip a contender if one of these modules is not installed, or None."""
    absent = [name for name in modules if not find_spec(name)]
    return f"{absent[0]} is not installed" if absent else None


def without_rapids(bench: Bench, *modules: str) -> str | None:
    """Returns the reason to skip a contender that starts a Dask-CUDA cluster, or None."""
    if is_simulated():
        return "it needs a real GPU"
    return missing(*modules, "dask_cuda") or (NOT_IF_SHORT if bench.options.short else None)


def take_turns(
    bench: Bench, verdicts: Verdicts, contenders: Sequence[Contender]
) -> dict[str, Timed]:
    """Runs the warm-ups and then alternating timed runs, and returns the timings by name.

    A contender that fails is reported and omitted from the result, and the others continue.
    """
    samples: dict[str, list[Sample]] = {}
    for each in contenders:
        if each.left_out:
            verdicts.note(f"Left out: {each.name}, as {each.left_out}.")
        else:
            samples[each.name] = []
    running = [each for each in contenders if each.name in samples]
    turns = [(each, False) for each in running if each.needs_warm_up and bench.options.warm_up]
    turns += [(each, True) for each in running] * bench.options.repeats
    for each, is_timed in turns:
        if each not in running:
            continue
        try:
            os.sync()  # This keeps the previous run's pending writes out of this run's time.
            sample = each.run()
        except RunError as error:
            is_excused = each.is_peer or isinstance(error, OutOfTimeError)
            (verdicts.note if is_excused else verdicts.fail)(f"{each.name} {error}.")
            running.remove(each)
            del samples[each.name]  # Its last output is incomplete, so it cannot be checked.
            continue
        timed = Timed([sample])
        kind = "run" if is_timed else "warm-up"
        print(f"{each.name}, {kind}: {timed} {timed.stages}", file=sys.stderr)
        if is_timed:
            samples[each.name].append(sample)
        for sentence in sample.result.get("fallbacks", ()):
            if not is_simulated():  # The heading says once that no GPU was used.
                verdicts.note(f"{each.name} fell back: {sentence}")
    return {name: Timed(found) for name, found in samples.items()}


def judge_ratio(
    bench: Bench, verdicts: Verdicts, timed: Mapping[str, Timed], target: float
) -> None:
    """Checks the GPU's speedup over the baseline against the target, in whole-process time.

    If there is no baseline, the GPU is compared with this checkout's CPU backend.
    """
    other = BASELINE if bench.baseline else CPU
    ratio = None
    if GPU in timed and other in timed:
        ratio = timed[other].median().seconds / timed[GPU].median().seconds
    against = "the baseline" if bench.baseline else "this checkout's CPU backend"
    verdicts.speed(ratio, target, f"times as fast as {against}")
