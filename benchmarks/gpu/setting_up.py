"""This module extracts the baseline, generates the rows and compiles the CPU kernels.

All of this happens before anything is timed.
"""

import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.bench import Bench, RunError
from benchmarks.gpu.options import MIN_ROWS, RELEASE
from benchmarks.measure import CLICKMILL, emptied

MARKER = "set-up"
"""--set-up-only leaves this file so that the next run skips the set-up. That run removes it."""


def set_up(bench: Bench) -> tuple[Bench, str]:
    """Runs the set-up, and returns the bench with its baseline and a sentence on its origin."""
    marker, baseline = bench.data / MARKER, bench.data / "baseline/etl"
    if marker.exists():
        origin = marker.read_text()
        marker.unlink()
    else:
        # Compilation uses one core, so the checkout and the baseline are compiled concurrently.
        with ThreadPoolExecutor(1) as thread:
            pending = thread.submit(_set_up_baseline, replace(bench, baseline=baseline))
            _set_up_checkout(bench)
            origin = pending.result()
    if bench.options.set_up_only:
        marker.write_text(origin)
    return replace(bench, baseline=baseline if baseline.exists() else None), origin


def _set_up_checkout(bench: Bench) -> None:
    _compile_kernels(bench, "checkout", bench.environment)
    forms = ["text", *(form for form in ("gzip", "parquet") if form in bench.options.only)]
    # Each day is one file, so generating one format at a time would leave most cores idle.
    with ThreadPoolExecutor() as threads:
        list(threads.map(bench.raw_days, forms))


def _set_up_baseline(bench: Bench) -> str:
    """Sets up the baseline, and returns a sentence on its origin or on why there is none."""
    assert bench.baseline
    folder, given = emptied(bench.baseline.parent), bench.options.baseline
    instead = "Ratios are against this checkout's CPU backend instead."
    if bench.options.no_baseline:
        return f"No baseline was asked for. {instead}"
    try:
        if given:
            shutil.copytree(given / "etl", bench.baseline)
        else:
            _extract_release(bench, folder)
        _check_imports(bench)
        _compile_kernels(bench, "baseline", bench.baseline_environment)
    except (RunError, OSError) as error:
        emptied(folder)
        reason = error if isinstance(error, RunError) else f"failed ({error})"
        source = given or "git's history"
        return f"There is no baseline: taking it from {source} {reason}. {instead}"
    return f"The baseline is the CPU backend of {given or RELEASE}."


def _extract_release(bench: Bench, folder: Path) -> None:
    folder.mkdir()
    archive = folder / "release.zip"
    bench.run(["git", "archive", "--format=zip", "--output", archive, RELEASE, "etl"])
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)


def _check_imports(bench: Bench) -> None:
    """Raises RunError unless the baseline's environment really imports the baseline.

    If an installed clickmill took precedence, it would be compared with itself.
    """
    command = [sys.executable, "-c", "import clickmill; print(clickmill.__path__[0])"]
    found = Path(bench.run(command, bench.baseline_environment).output.strip())
    if found.parent != bench.baseline:
        raise RunError(f"failed, as Python imports clickmill from {found}")


def _compile_kernels(bench: Bench, tree: str, environment: dict[str, str]) -> None:
    """Runs each job on a few rows, so that no timed run waits for Numba."""
    if not bench.options.warm_up:
        return
    flags = ["--base-dir", emptied(bench.data / f"warm-{tree}"), "--backend", "cpu", "--quiet"]
    for job in ["synth", "--rows", MIN_ROWS], ["prepare"], ["cluster"]:
        bench.run([*CLICKMILL, *job, *flags], environment)
