"""This program checks the GPU backend on this machine's GPU, and prints one report.

Options that are not listed here are passed to the benchmark: see `python -m benchmarks.gpu --help`.
"""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.folders import data_folder
from benchmarks.gpu.options import parse_options
from benchmarks.gpu_check.report import describe_setting, format_report
from benchmarks.gpu_check.running import FAILED, Section, run_sections
from benchmarks.gpu_check.sections import TOTAL_SECONDS, all_sections
from benchmarks.processes import CHECKOUT, importing_from

FIGURES, REPORT = "figures.md", "report.txt"
"""These files in the log folder hold the benchmark's tables and the final report."""
WIND_UP_SECONDS = 12
"""The benchmark stops this long before the deadline, so that it can print its last table."""
VARIABLES = {
    "PYTHONUNBUFFERED": "1",  # A section's log must be complete even if the section is killed.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # A warning from any plugin would fail the tests.
}


def check(sections: Sequence[Section], logs: Path, seconds: float) -> int:
    """Runs the sections in `seconds`, prints and saves the report, and returns the exit status."""
    began, setting = time.monotonic(), describe_setting()
    (logs / FIGURES).unlink(missing_ok=True)
    outcomes = run_sections(
        sections,
        seconds=began + seconds - time.monotonic(),
        logs=logs,
        environment=importing_from(CHECKOUT / "etl", os.environ) | VARIABLES,
    )
    report = format_report(setting, outcomes, logs / FIGURES, time.monotonic() - began)
    print(f"\n{report}", flush=True)
    (logs / REPORT).write_text(f"{report}\n")
    return 1 if any(each.verdict == FAILED for each in outcomes) else 0


def main() -> None:
    """Parses the options and runs all sections, then exits with status 1 if any of them failed."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--logs",
        type=Path,
        default=CHECKOUT / "bench-data/gpu-check",
        metavar="FOLDER",
        help="Where the report and the logs go. The default is bench-data/gpu-check.",
    )
    parser.add_argument(
        "--patience",
        type=float,
        default=1,
        metavar="FACTOR",
        help="Multiply every time limit by this, on a machine with a slower card or fewer cores.",
    )
    options, passed_on = parser.parse_known_args()
    if not options.patience > 0:
        parser.error("--patience must be more than 0.")
    benchmark_options = parse_options(passed_on)  # A bad option fails now, not minutes later.
    logs, seconds = options.logs.absolute(), TOTAL_SECONDS * options.patience
    logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"This takes up to {seconds:.0f} s. The logs are in {logs}.", file=sys.stderr)
    with data_folder(benchmark_options) as data:
        deadline = round(time.time() + seconds - WIND_UP_SECONDS)
        benchmark = ["--short", *passed_on, "--data", data, "--deadline", deadline]
        status = check(all_sections(benchmark, logs / FIGURES, options.patience), logs, seconds)
    sys.exit(status)


if __name__ == "__main__":
    main()
