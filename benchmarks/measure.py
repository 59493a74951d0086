"""These helpers time whole processes, sample their memory and scratch space, and print results."""

import os
import platform
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

SAMPLE_SECONDS = 0.05
"""This is the pause between two samples of memory and scratch space."""
CLICKMILL = [sys.executable, "-m", "clickmill"]
PEERS = Path(__file__).parent / "peers"
MAX_MEMORY = 1.5e9
"""Wherever a speedup has a memory target, clickmill's peak must stay below this many bytes."""

UNSET = (
    "CLICKMILL_",  # These variables would change clickmill's options.
    "OPENBLAS_CORETYPE",  # These two would limit the baselines' BLAS to an older CPU's kernels.
    "OPENBLAS_L2_SIZE",
    "PYTHONDONTWRITEBYTECODE",  # A checkout would be compiled at every start, unlike a wheel.
)
"""The timed processes do not inherit environment variables whose names start with one of these."""
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(UNSET)}
ENVIRONMENT["CLICKMILL_BACKEND"] = "cpu"  # A benchmark that needs a GPU passes --backend.


@dataclass(frozen=True)
class Run:
    """The wall-clock time and standard output of one run, with its peak usage in bytes.

    The peaks are 0 unless the run was monitored.
    """

    seconds: float
    output: str
    peak_memory: int = 0
    peak_scratch: int = 0
    cpu_seconds: float = 0
    """This is the user and system time of the process, and of the children that it waited for."""


@dataclass(frozen=True)
class Timing:
    """The repeated runs of one command, which print as their median time and range."""

    watched: Run
    """This first run warms the caches. Monitoring slows it down, so its time is not used."""
    runs: list[Run]
    """These runs are timed, and are not monitored."""

    @property
    def seconds(self) -> float:
        """Returns the median time of the timed runs."""
        return statistics.median(run.seconds for run in self.runs)

    @property
    def busy_cores(self) -> float:
        """Returns the median of the timed runs' CPU time divided by their wall-clock time."""
        return statistics.median(run.cpu_seconds / run.seconds for run in self.runs)

    def __str__(self) -> str:
        times = [run.seconds for run in self.runs]
        digits = 2 if self.seconds < 10 else 1
        return f"{self.seconds:.{digits}f} s ({min(times):.{digits}f}-{max(times):.{digits}f})"


def run(
    command: Sequence[object],
    *,
    watch: bool = False,
    scratch: Path | None = None,
    environment: Mapping[str, str] = ENVIRONMENT,
) -> Run:
    """Runs a command and measures its time. Exits the benchmark if the command fails.

    With `watch`, it also samples the peak memory of the process tree, and the peak size of the
    `scratch` folder if one is given.
    """
    os.sync()  # This keeps the previous run's pending writes out of this run's time.
    memory = scratch_bytes = 0
    with tempfile.TemporaryFile("w+") as output:
        cpu_before = _cpu_seconds_of_children()
        began = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=output, env=environment) as process:
            while watch and process.poll() is None:
                memory = max(memory, memory_of(process.pid))
                scratch_bytes = max(scratch_bytes, bytes_in(scratch) if scratch else 0)
                time.sleep(SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
        if process.returncode:
            sys.exit(f"Failed with status {process.returncode}: {command}")
        output.seek(0)
        cpu_seconds = _cpu_seconds_of_children() - cpu_before
        return Run(seconds, output.read(), memory, scratch_bytes, cpu_seconds)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def side_by_side(contenders: dict[str, Callable[[bool], Run]], repeats: int) -> dict[str, Timing]:
    """Runs each contender once with monitoring, and then `repeats` times without it.

    A contender is a function that takes the `watch` flag and makes one run. The contenders
    alternate, so that a temporary slowdown of the machine affects all of them.
    """
    timings = {name: Timing(go(True), []) for name, go in contenders.items()}
    for _ in range(repeats):
        for name, go in contenders.items():
            timings[name].runs.append(go(False))
    return timings


def memory_of(pid: int) -> int:
    """Returns the memory of a process and all its descendants, in bytes.

    This is the sum of Pss_Anon and Pss_Shmem, so memory-mapped files do not count.
    """
    total = 0
    with suppress(psutil.Error):
        for each in pid, *(child.pid for child in psutil.Process(pid).children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{each}/smaps_rollup").read_text().splitlines()
                counted = (line for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
                total += 1024 * sum(int(line.split()[1]) for line in counted)
    return total


def bytes_in(folder: Path) -> int:
    """Returns the total size of the files under a folder, ignoring any that vanish meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def emptied(folder: Path) -> Path:
    """Deletes the folder if it exists, and returns its path. It does not create it again."""
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def synthetic_days(data: Path, form: str, days: int, rows: int) -> Path:
    """Returns a folder of synthetic days with `rows` rows each, which is generated on first use."""
    base = data / f"{form}-{days}x{rows}"
    options = ["--days", f"0-{days - 1}", "--rows", rows, "--format", form]
    run([*CLICKMILL, "synth", *options, "--base-dir", base, "--quiet"])
    return base / "crit_orig"


def check_same_rows(ours: Path, theirs: Path, tolerance: float = 1e-4) -> None:
    """Asserts that two folders of Parquet files hold the same rows, within an absolute tolerance.

    A speedup is only meaningful if both programs did the same work.
    """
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
    """Returns the sum of squared distances from each row to its nearest center, in float64.

    All fits are evaluated with this function, because the libraries compute their own inertia in
    different precisions.
    """
    centers, total = np.asarray(centers, np.float64), 0.0
    for chunk in np.array_split(rows, len(rows) // 20_000 + 1):
        chunk = chunk.astype(np.float64)
        scores = (centers**2).sum(axis=1) - 2 * chunk @ centers.T
        total += scores.min(axis=1).sum() + (chunk**2).sum()
    return total


def usable_cores() -> int:
    """Returns the number of cores that this process and its children may run on."""
    return len(os.sched_getaffinity(0))


def describe_machine(packages: Sequence[str]) -> str:
    """Returns one line with the CPU, usable cores, memory, and Python and package versions."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    return (
        f"{model or platform.machine()}, {usable_cores()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in packages)
    )


class Report:
    """A report that prints Markdown tables and counts the targets that were missed."""

    def __init__(self) -> None:
        self.missed = 0

    def table(self, *titles: str) -> None:
        """Starts a table with these column titles."""
        print()
        self.row(*titles)
        self.row(*["---"] * len(titles))

    def row(self, *cells: object) -> None:
        """Prints one table row immediately."""
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def judge(self, text: str, *, met: bool) -> str:
        """Returns the text for a cell. If its target was not met, marks it and counts the miss."""
        self.missed += not met
        return text if met else f"{text} MISSED"

    def judge_speedup(self, ratio: float, target: float) -> str:
        """Returns the cell for a speedup that must reach the target."""
        return self.judge(f"{ratio:.2f}x (target {target}x)", met=ratio >= target)

    def judge_memory(self, ours: Timing, *peers: Timing) -> str:
        """Returns the cell with each peak in GB. Only clickmill's must stay below MAX_MEMORY."""
        peaks = [timing.watched.peak_memory for timing in (ours, *peers)]
        text = " / ".join(f"{peak / 1e9:.2f}" for peak in peaks)
        return self.judge(text, met=peaks[0] < MAX_MEMORY)

    def finish(self) -> None:
        """Prints a summary and exits, with status 1 if any target was missed."""
        print(f"\n{self.missed} targets missed." if self.missed else "\nAll targets met.")
        sys.exit(1 if self.missed else 0)
