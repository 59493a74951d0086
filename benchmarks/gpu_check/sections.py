"""This module defines the sections of the GPU check, their order and their time limits."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.contenders import missing
from benchmarks.gpu_check.running import Section
from clickmill.backends.gpu.environment import ON_HOST, is_simulated

TOTAL_SECONDS = 465
"""The check must fit in 8 minutes. The remainder is for killing a section that hangs, and for
removing the files.
"""
DOCTOR_SECONDS, TEST_SECONDS = 90, 150
QUIET_FROM_SECONDS = DOCTOR_SECONDS + TEST_SECONDS
"""All other sections have ended by this time, so the benchmark has at least the rest to itself."""

SANITIZER = "compute-sanitizer"
SANITIZER_STATUS = 86
"""This exit status distinguishes the sanitizer's errors from failures of the program itself."""
PYTHON = sys.executable, "-m"
PARITY_TESTS = "(gpu_check or not (slow or extended)) and not (fuzz or hardware)"
"""This expression selects the quick GPU tests, and the slow ones that are marked for this check."""


def all_sections(benchmark: Sequence[object], figures: Path, patience: float) -> list[Section]:
    """Returns all sections. The benchmark comes last, and runs alone so that nothing slows it.

    `benchmark` holds the benchmark's options, `figures` is the file for its tables, and `patience`
    multiplies every time limit.
    """
    no_gpu = f"It needs a real GPU, and {ON_HOST} is set." if is_simulated() else None
    on_gpu = [] if is_simulated() else ["--gpu"]
    rapids = ["--gpu", "-m", "hardware", "tests/backends/gpu", "-k"]
    training = ["-m", "hardware", "tests/training/test_gpu_training.py"]
    bench = [*PYTHON, "benchmarks.gpu", *benchmark]
    # doctor compiles the kernels, which the sections that wait for it then find in the caches.
    sections = [
        Section("doctor", [*PYTHON, "clickmill", "doctor", "--backend", "gpu"], DOCTOR_SECONDS),
        _at_once(_tests("parity", [*on_gpu, "-m", PARITY_TESTS, "tests/backends/gpu"], None)),
        _tests("cuDF", [*rapids, "cudf"], no_gpu or _lacking("cuDF", "pylibcudf")),
        _tests("cuML", [*rapids, "cuml"], no_gpu or _lacking("cuML", "cuml", "raft_dask")),
        _at_once(_tests("training", training, no_gpu or _lacking("torch", "torch"))),
        # CuPy's pool allocates arrays inside large blocks, where memcheck cannot detect an overrun.
        _sanitized("memcheck", ["--no-pool"], no_gpu),
        _sanitized("racecheck", [], no_gpu),
        Section("benchmark set-up", [*bench, "--set-up-only"], QUIET_FROM_SECONDS),
    ]
    others = [each.name for each in sections]
    sections.append(Section("benchmark", bench, TOTAL_SECONDS, after=others, figures=figures))
    return [replace(each, seconds=each.seconds * patience) for each in sections]


def _tests(name: str, arguments: Sequence[str], skip: str | None) -> Section:
    """Returns a section that runs pytest with these arguments after `doctor` has ended."""
    command = [*PYTHON, "pytest", "-v", "--durations=10", "-p", "no:cacheprovider", *arguments]
    skip = skip or _lacking("pytest", "pytest")
    return Section(name, command, TEST_SECONDS, after=["doctor"], skip=skip)


def _at_once(section: Section) -> Section:
    """Makes a long section start without waiting for `doctor`, and adds that time to its limit."""
    return replace(section, seconds=QUIET_FROM_SECONDS, after=())


def _sanitized(tool: str, arguments: Sequence[str], skip: str | None) -> Section:
    """Returns a section that runs every kernel under one of compute-sanitizer's tools."""
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    program = shutil.which(SANITIZER) or shutil.which(SANITIZER, path=toolkit / "bin")
    if not program:
        skip = skip or f"{SANITIZER} is neither on the PATH nor in {toolkit / 'bin'}."
    command = [program, "--tool", tool, "--error-exitcode", SANITIZER_STATUS]
    # CUDA's libraries probe the driver with calls that may fail harmlessly. If one of our own calls
    # fails, CuPy raises an exception.
    command += ["--report-api-errors", "no"]
    command += [*PYTHON, "tests.support.every_kernel", *arguments]
    return Section(tool, command, TEST_SECONDS, after=["doctor"], skip=skip)


def _lacking(library: str, *modules: str) -> str | None:
    """Returns the reason to skip a section if one of the library's modules is not installed."""
    reason = missing(*modules)
    return reason and f"It needs {library}, and {reason}."
