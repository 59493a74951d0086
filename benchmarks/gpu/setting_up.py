"""Gets the baseline, makes the rows and compiles the CPU's kernels, before anything is timed."""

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
"""--set-up-only leaves this file for the next run, which removes it."""


def set_up(bench: Bench) -> tuple[Bench, str]:
    """Returns the bench with its baseline, and a sentence on where that comes from."""
    marker, baseline = bench.data / MARKER, bench.data / "baseline/etl"
    if marker.exists():
        origin = marker.read_text()
        marker.unlink()
    else:
        # Each tree's kernels compile on one core, so the two are compiled side by side.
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
    with ThreadPoolExecutor() as threads:  # A day is one file, so one form leaves most cores idle.
        list(threads.map(bench.raw_days, forms))


def _set_up_baseline(bench: Bench) -> str:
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
    """An installed clickmill that took the baseline's place would be compared with itself."""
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
