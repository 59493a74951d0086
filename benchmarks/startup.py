"""This benchmark times a small `run` with an empty kernel cache, and again with a warm one."""

import argparse
import compileall
import shutil
import sys
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

from benchmarks.inputs import chosen_days
from benchmarks.measure import CLICKMILL, ENVIRONMENT, Report, Run, emptied, run, side_by_side
from benchmarks.processes import CHECKOUT, importing_from

ROWS = 10_000
MAX_WARM_TIME, MAX_EXTRA_TIME = Fraction(1, 2), Fraction(1, 3)
"""These targets are fractions of the baseline's times. The extra time is how much longer a first
run takes than a warm one.
"""


@dataclass(frozen=True)
class Installation:
    """A copy of a checkout's package, with its bytecode and with a kernel cache of its own."""

    folder: Path

    @property
    def cache(self) -> Path:
        """Returns the folder that holds everything that this copy caches."""
        return self.folder / "cache"

    @property
    def environment(self) -> dict[str, str]:
        """Returns variables that select this copy and its cache, and hide the user's cache."""
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME"], str(self.cache))
        return importing_from(self.folder / "etl", ENVIRONMENT) | caches

    def first_run(self, raw: Path, watch: bool) -> Run:
        """Empties the cache, and times a `run`, which must fill it."""
        emptied(self.cache).mkdir()
        timed = self._run(raw)
        if not self._cached_files():
            sys.exit(f"The first run left {self.cache} empty, so it may have used another cache.")
        return timed

    def warm_run(self, raw: Path, watch: bool) -> Run:
        """Times a `run`, which must find all its kernels in the cache."""
        cached_before = self._cached_files()
        timed = self._run(raw)
        if added := self._cached_files() - cached_before:
            sys.exit(f"The second run was not warm: it added {min(added)} to the cache.")
        return timed

    def _run(self, raw: Path) -> Run:
        base = emptied(self.folder / "workspace")
        command = [*CLICKMILL, "run", raw, "--base-dir", base, "--quiet"]
        return run(command, environment=self.environment)

    def _cached_files(self) -> set[Path]:
        return {path for path in self.cache.rglob("*") if path.is_file()}


def install(checkout: Path, folder: Path) -> Installation:
    """Copies the checkout's package to the folder, and compiles its bytecode as pip would."""
    installation = Installation(emptied(folder.resolve()))
    package = installation.folder / "etl/clickmill"
    shutil.copytree(
        checkout / "etl/clickmill", package, ignore=shutil.ignore_patterns("__pycache__")
    )
    if not compileall.compile_dir(package, quiet=1):
        sys.exit(f"Could not compile the bytecode of {checkout}.")
    # If an installed clickmill took precedence, it would be compared with itself.
    command = [sys.executable, "-c", "import clickmill; print(clickmill.__path__[0])"]
    imported = Path(run(command, environment=installation.environment).output.strip())
    if imported != package:
        sys.exit(f"Python imports clickmill from {imported} instead of {package}.")
    return installation


def bench_startup(options: argparse.Namespace, report: Report) -> None:
    """Times a first and a warm `run` of this checkout, and of the one that --baseline names.

    Every run starts with a new workspace. Without a baseline, no target is judged.
    """
    raw = chosen_days(options, "text", 1, ROWS)
    checkouts = {"clickmill": CHECKOUT}
    if options.baseline:
        checkouts["baseline"] = options.baseline
    contenders = {}
    for name, checkout in checkouts.items():
        installation = install(checkout, options.data / f"startup-{name}")
        # The contenders run in this order, so each warm run follows a first run.
        contenders[f"{name}, first"] = partial(installation.first_run, raw)
        contenders[f"{name}, warm"] = partial(installation.warm_run, raw)
    timings = side_by_side(contenders, options.repeats)
    first = [timings[f"{name}, first"] for name in checkouts]
    warm = [timings[f"{name}, warm"] for name in checkouts]
    extra = [cold.seconds - warmed.seconds for cold, warmed in zip(first, warm, strict=True)]

    titles = [f"run of {ROWS:,} rows", *checkouts]
    first_row = ["first, with an empty kernel cache", *first]
    warm_row = ["warm", *warm]
    extra_row = ["extra time of the first", *(f"{seconds:.2f} s" for seconds in extra)]
    if options.baseline:
        print(f"\nThe baseline is the checkout in {options.baseline}.")
        titles.append("share of the baseline's")
        first_row.append(f"{first[0].seconds / first[1].seconds:.1%}")
        warm_row.append(_judge_share(report, warm[0].seconds / warm[1].seconds, MAX_WARM_TIME))
        extra_row.append(_judge_share(report, extra[0] / extra[1], MAX_EXTRA_TIME))
    else:
        print("\nNo start-up target is judged, because there is no --baseline.")
    report.table(*titles)
    for row in first_row, warm_row, extra_row:
        report.row(*row)


def _judge_share(report: Report, share: float, target: Fraction) -> str:
    return report.judge(f"{share:.1%} (target {target})", met=share <= target)
