"""This program runs the GPU workloads in order. One that fails does not stop the others."""

import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial

from benchmarks.gpu.bench import Bench, OutOfTimeError, RunError
from benchmarks.gpu.clustering import bench_cluster
from benchmarks.gpu.folders import data_folder, is_in_memory
from benchmarks.gpu.jobs import START_UP
from benchmarks.gpu.machine import find_cards, library_versions, reasons_not_to_judge
from benchmarks.gpu.options import DAYS, parse_options
from benchmarks.gpu.preparing import bench_form, bench_text, bench_transform
from benchmarks.gpu.setting_up import set_up
from benchmarks.gpu.training import bench_train
from benchmarks.gpu.trial import bench_trial
from benchmarks.gpu.verdicts import Verdicts
from benchmarks.measure import describe_machine

WITH_TARGETS: dict[str, Callable[[Bench, Verdicts], None]] = {
    "text": bench_text,
    "transform": bench_transform,
    "cluster": bench_cluster,
    "train": bench_train,
}
WITHOUT_TARGETS: dict[str, Callable[[Bench, Verdicts], None]] = {
    "gzip": partial(bench_form, form="gzip"),
    "parquet": partial(bench_form, form="parquet"),
    "trial": bench_trial,
}


def introduce(bench: Bench, cards: list[str], driver: str | None, baseline: str) -> Verdicts:
    """Prints the machine and the conditions of the run, and returns the report for the workloads.

    `baseline` is a sentence that says where the baseline comes from.
    """
    options, reasons = bench.options, reasons_not_to_judge(bench, cards)
    place = "in memory" if is_in_memory(bench.data) else "NOT in memory"
    runs = "one run" if options.repeats == 1 else f"the median (range) of {options.repeats} runs"
    print(", ".join(filter(None, [*cards, driver, describe_machine([]) + library_versions()])))
    print(f"{options.rows:,} synthetic rows in {DAYS} days lie in {bench.data}, {place}.")
    print(f"Each time is {runs}. {baseline}")
    print(
        f'"Start-up aside" is the job\'s own time less its stage "{START_UP}", in which CUDA '
        "starts and the kernels load."
    )
    if reasons:
        print(f"No speed target is judged: {'; '.join(reasons)}.")
    sys.stdout.flush()
    return Verdicts(judges_speed=not reasons)


def run_workload(bench: Bench, verdicts: Verdicts, name: str) -> None:
    """Runs one workload, and records an exception as a failure instead of raising it.

    Running out of time is not a failure for a workload that has no target.
    """
    verdicts.begin(name)
    print(f"Timing {name}.", file=sys.stderr)
    try:
        (WITH_TARGETS | WITHOUT_TARGETS)[name](bench, verdicts)
    except RunError as error:
        is_excused = isinstance(error, OutOfTimeError) and name in WITHOUT_TARGETS
        (verdicts.note if is_excused else verdicts.fail)(f"A step before {name} {error}.")
    except Exception as error:  # GPU time may be scarce, so the other workloads must still run.
        traceback.print_exc()
        verdicts.fail(f"The benchmark of {name} raised {error!r}.")
    verdicts.end()


def main() -> None:
    """Sets up and runs the selected workloads, and exits with an error on any failure or miss."""
    options = parse_options()
    # SIGTERM must also remove the temporary files, which may be taking up memory.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with data_folder(options) as data:
        try:
            bench = Bench(options, data)
            cards, driver = find_cards(bench)
            bench, baseline = set_up(bench)
        except RunError as error:
            sys.exit(f"Setting up {error}.")
        if options.set_up_only:
            print(baseline)
            return
        verdicts = introduce(bench, cards, driver, baseline)
        for name in WITH_TARGETS | WITHOUT_TARGETS:
            if name in options.only:
                run_workload(bench, verdicts, name)
    print(file=sys.stderr)
    if verdicts.problems:
        sys.exit(f"Failed or missed: {' '.join(verdicts.problems)}")
    print("Nothing failed, and no target that was judged was missed.", file=sys.stderr)


if __name__ == "__main__":
    main()
