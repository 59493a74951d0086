"""Has the contenders of one workload take turns, so that a slow spell falls on all of them."""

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
    """What one run of a contender gave."""

    seconds: float
    """The time of the whole process."""
    working_seconds: float | None = None
    """The time without start-up, where the contender tells it."""
    stages: Mapping[str, float] = field(default_factory=dict)
    result: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], Sample]
    is_peer: bool = False
    """A peer's failure is reported, but it does not fail the benchmark."""
    needs_warm_up: bool = False
    """Its first run is not timed, since that builds GPU kernels."""
    left_out: str | None = None
    """The reason why it does not run here."""


@dataclass(frozen=True)
class Timed:
    samples: Sequence[Sample]

    def median(self, key: Callable[[Sample], float] = lambda each: each.seconds) -> Sample:
        """Returns the middle run, or the later of the two middle ones, in the order of the key."""
        return sorted(self.samples, key=key)[len(self.samples) // 2]

    def __str__(self) -> str:
        times = [each.seconds for each in self.samples]
        spread = f" ({min(times):.2f}-{max(times):.2f})" if len(times) > 1 else ""
        return f"{self.median().seconds:.2f} s{spread}"

    @property
    def stages(self) -> str:
        return ", ".join(f"{name} {time:.2f}" for name, time in self.median().stages.items())


def missing(*modules: str) -> str | None:
    """Returns the reason to leave out a contender that imports these modules, if there is one."""
    absent = [name for name in modules if not find_spec(name)]
    return f"{absent[0]} is not installed" if absent else None


def without_rapids(bench: Bench, *modules: str) -> str | None:
    """Returns the reason to leave out a contender that starts a Dask-CUDA cluster, if any."""
    if is_simulated():
        return "it needs a real GPU"
    return missing(*modules, "dask_cuda") or (NOT_IF_SHORT if bench.options.short else None)


def take_turns(
    bench: Bench, verdicts: Verdicts, contenders: Sequence[Contender]
) -> dict[str, Timed]:
    """Returns the timings of those that ran to the end. One that fails does not stop the others."""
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
            os.sync()  # No run pays for the writes that the last one left behind.
            sample = each.run()
        except RunError as error:
            is_excused = each.is_peer or isinstance(error, OutOfTimeError)
            (verdicts.note if is_excused else verdicts.fail)(f"{each.name} {error}.")
            running.remove(each)
            del samples[each.name]  # Its last output is not whole, so it cannot be checked.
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
    """Judges the GPU's whole process against the baseline's, or without one against the CPU's."""
    other = BASELINE if bench.baseline else CPU
    ratio = None
    if GPU in timed and other in timed:
        ratio = timed[other].median().seconds / timed[GPU].median().seconds
    against = "the baseline" if bench.baseline else "this checkout's CPU backend"
    verdicts.speed(ratio, target, f"times as fast as {against}")
