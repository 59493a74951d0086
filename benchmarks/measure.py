"""Times whole processes, and samples their memory and scratch space."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

SAMPLE_SECONDS = 0.05
CLICKMILL = [sys.executable, "-m", "clickmill"]

UNSET = (
    "CLICKMILL_",  # It would change what clickmill is asked.
    "OPENBLAS_CORETYPE",  # These two would hold the peers' BLAS to an older CPU's kernels.
    "OPENBLAS_L2_SIZE",
    "PYTHONDONTWRITEBYTECODE",  # A checkout would be compiled at every start, unlike a wheel.
)
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(UNSET)}
ENVIRONMENT["CLICKMILL_BACKEND"] = "cpu"  # A benchmark that wants a GPU says so.


@dataclass(frozen=True)
class Run:
    seconds: float
    output: str
    peak_memory: int = 0
    peak_scratch: int = 0


@dataclass(frozen=True)
class Timing:
    watched: Run
    """A first run, which warms the caches. Watching slows it, so it gives only the peaks."""
    runs: list[Run]

    @property
    def seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs)

    def __str__(self) -> str:
        times = [run.seconds for run in self.runs]
        return f"{self.seconds:.1f} s ({min(times):.1f}-{max(times):.1f})"


def run(command: Sequence[object], *, watch: bool = False, scratch: Path | None = None) -> Run:
    os.sync()  # No run pays for the writes that the last one left behind.
    memory = scratch_bytes = 0
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=output, env=ENVIRONMENT) as process:
            while watch and process.poll() is None:
                memory = max(memory, memory_of(process.pid))
                scratch_bytes = max(scratch_bytes, bytes_in(scratch) if scratch else 0)
                time.sleep(SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
        if process.returncode:
            sys.exit(f"Failed with status {process.returncode}: {command}")
        output.seek(0)
        return Run(seconds, output.read(), memory, scratch_bytes)


def side_by_side(contenders: dict[str, Callable[[bool], Run]], repeats: int) -> dict[str, Timing]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    timings = {name: Timing(go(True), []) for name, go in contenders.items()}
    for _ in range(repeats):
        for name, go in contenders.items():
            timings[name].runs.append(go(False))
    return timings


def memory_of(pid: int) -> int:
    """Pss_Anon + Pss_Shmem of a process and all its descendants. Mapped files do not count."""
    total = 0
    with suppress(psutil.Error):
        for each in pid, *(child.pid for child in psutil.Process(pid).children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{each}/smaps_rollup").read_text().splitlines()
                counted = (line for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
                total += 1024 * sum(int(line.split()[1]) for line in counted)
    return total


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def synthetic_days(data: Path, form: str, days: int, rows: int) -> Path:
    """The folder of raw days, made on first use."""
    base = data / f"{form}-{days}x{rows}"
    options = ["--days", f"0-{days - 1}", "--rows", rows, "--format", form]
    run([*CLICKMILL, "synth", *options, "--base-dir", base, "--quiet"])
    return base / "crit_orig"


def check_same_rows(ours: Path, theirs: Path, tolerance: float = 1e-4) -> None:
    """A ratio means nothing unless both did the same work."""
    folders = [
        sorted(folder.glob("*.parquet"), key=lambda path: (len(path.name), path.name))
        for folder in (ours, theirs)
    ]
    for name in pq.read_schema(folders[0][0]).names:
        first, second = (
            np.concatenate([pq.read_table(path, columns=[name])[name] for path in files])
            for files in folders
        )
        np.testing.assert_allclose(first, second, rtol=0, atol=tolerance, err_msg=name)


def inertia(rows: np.ndarray, centers: np.ndarray) -> float:
    """One yardstick for all, since the libraries sum their own in different precisions."""
    centers, total = np.asarray(centers, np.float64), 0.0
    for chunk in np.array_split(rows, len(rows) // 20_000 + 1):
        chunk = chunk.astype(np.float64)
        scores = (centers**2).sum(axis=1) - 2 * chunk @ centers.T
        total += scores.min(axis=1).sum() + (chunk**2).sum()
    return total


def describe_machine(packages: Sequence[str]) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    return (
        f"{model or platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in packages)
    )


class Report:
    """Prints Markdown tables, and remembers whether every target was met."""

    def __init__(self) -> None:
        self.missed = 0

    def table(self, *titles: str) -> None:
        print()
        self.row(*titles)
        self.row(*["---"] * len(titles))

    def row(self, *cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def judge(self, text: str, *, met: bool) -> str:
        self.missed += not met
        return text if met else f"{text} MISSED"

    def finish(self) -> None:
        print(f"\n{self.missed} targets missed." if self.missed else "\nAll targets met.")
        sys.exit(1 if self.missed else 0)
