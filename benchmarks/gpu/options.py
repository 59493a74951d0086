"""This module defines and validates the GPU benchmark's command-line options."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import CHECKOUT
from clickmill.backends.gpu.environment import is_simulated

RELEASE = "da5fbbe"
"""The speedup targets are relative to the CPU backend of this commit."""
DAYS = 4
TARGET_ROWS, HOST_BUILD_ROWS, MIN_ROWS = 32_000_000, 100_000, 20_000
"""These are the default row counts on a GPU and with the kernels' host build, and the minimum."""
WORKLOADS = "text", "transform", "cluster", "train", "gzip", "parquet", "trial"
"""The workloads with a target come first, so that a deadline cuts off the others first."""
DEFAULT_TRIAL = CHECKOUT.parent / "shared/gpu"


@dataclass(frozen=True)
class Options:
    """The parsed options. The help texts in `parse_options` describe each field."""

    rows: int
    only: Sequence[str]
    short: bool
    repeats: int
    warm_up: bool
    gpus: int
    data: Path | None
    baseline: Path | None
    no_baseline: bool
    trial: Path | None
    deadline: float | None
    set_up_only: bool


def parse_options(arguments: Sequence[str] | None = None) -> Options:
    """Parses the arguments and fills in the defaults, or exits with a usage error."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description="Times the GPU backend beside its targets and its peers.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--rows",
        type=int,
        default=HOST_BUILD_ROWS if is_simulated() else TARGET_ROWS,
        help=f"The number of synthetic rows, in {DAYS} days. The default is %(default)s.",
    )
    add("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="The workloads to run.")
    add("--short", action="store_true", help="Time one run each, without the slowest contenders.")
    add("--repeats", type=_positive, help="The number of timed runs. The default is 3.")
    add(
        "--no-warm-up",
        dest="warm_up",
        action="store_false",
        help="Make no untimed runs. The first timed runs may then compile kernels.",
    )
    add("--gpus", type=_positive, default=1, help="The number of GPUs. The default is 1.")
    add(
        "--data",
        type=_path,
        metavar="FOLDER",
        help="Keep the files here. The default is a temporary folder, in memory if there is room.",
    )
    add(
        "--baseline",
        type=_path,
        metavar="FOLDER",
        help=f"A checkout of {RELEASE}. By default it is taken from git's history.",
    )
    add("--no-baseline", action="store_true", help="Compare with this checkout's CPU backend only.")
    add(
        "--trial",
        type=_path,
        metavar="FOLDER",
        help="The trial's scripts. The default is ../shared/gpu, if that exists.",
    )
    add("--deadline", type=float, metavar="UNIX_TIME", help="Leave out what is not done by then.")
    add(
        "--set-up-only",
        action="store_true",
        help="Make the rows in --data and compile the CPU's kernels, for a run that follows.",
    )
    given = parser.parse_args(arguments)
    if given.rows < MIN_ROWS or given.rows % DAYS:
        parser.error(f"--rows must be a multiple of {DAYS}, and at least {MIN_ROWS}.")
    if given.baseline and not (given.baseline / "etl/clickmill").is_dir():
        parser.error(f"--baseline must be a checkout, but {given.baseline} has no etl/clickmill.")
    if given.trial and not (given.trial / "prepare.py").is_file():
        parser.error(f"--trial must hold the trial's scripts, but {given.trial} has no prepare.py.")
    if given.set_up_only and not given.data:
        parser.error("--set-up-only needs --data.")
    if not given.trial and (DEFAULT_TRIAL / "prepare.py").is_file():
        given.trial = DEFAULT_TRIAL
    given.repeats = given.repeats or (1 if given.short else 3)
    return Options(**vars(given))


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("It must be at least 1.")
    return int(text)
